"""The reverse of `encoding`. What is malformed raises whatever built-in error it leads to."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgrt._core.dtypes import NAMES, as_dtype
from mgrt._core.errors import ModelError
from mgrt._core.graph import Block, Constant, Graph, Scope, Value, primitives
from mgrt._core.node import as_node
from mgrt._core.sizes import maximum, product, symbol
from mgrt.kernel import Dim
from mgrt.transforms.files import vocabulary
from mgrt.transforms.files.encoding import Json


def decode_dtype(name: str) -> np.dtype:
    return as_dtype(_known(dict(zip(NAMES, NAMES, strict=True)), "dtype", name))


def _known(table: dict[str, Any], what: str, name: str) -> Any:
    if name not in table:
        message = f"it uses the {what} {name!r}, which this version of mgrt lacks"
        if table is primitives:
            message += "; if it is a custom operator, first define it or load its library"
        raise ModelError(message)
    return table[name]


class Decoder:
    """Decodes the graphs that share one table of sizes and one of constants."""

    def __init__(self, sizes: Sequence[Json], constants: Sequence[Constant]) -> None:
        self.graph = Graph()
        self.values: dict[int, Value] = {}
        self._records = vocabulary.records()
        self._sizes: list[Dim] = []
        self._readers: dict[str, Callable[[Any], Any]] = {
            "size": self._sizes.__getitem__,
            "float": float,
            "bytes": bytes.fromhex,
            "constant": constants.__getitem__,
            "block": self._block,
            "dtype": decode_dtype,
            "scalar": lambda pair: decode_dtype(pair[0]).type(self.attribute(pair[1])),
            "primitive": lambda name: _known(primitives, "primitive", name),
            "node": as_node,
            "error": lambda name: _known(vocabulary.error_classes(), "error", name),
            "member": lambda pair: _known(self._records, "class", pair[0])[pair[1]],
            "record": self._record,
        }
        for definition in sizes:
            self._sizes.append(self._size(definition))

    def read_graph(self, operators: Sequence[Json]) -> Graph:
        """A new graph. Until the next, `values` holds its values by their ids in the file."""
        self.graph, self.values = Graph(), {}
        self._operators(operators)
        return self.graph

    def dim(self, encoded: Json) -> Dim:
        return self._sizes[encoded["size"]] if type(encoded) is dict else operator.index(encoded)

    def attribute(self, encoded: Json) -> Any:
        if type(encoded) is list:
            return tuple(map(self.attribute, encoded))
        if type(encoded) is not dict:
            return encoded
        ((key, content),) = encoded.items()
        return _known(self._readers, "kind of attribute", key)(content)

    def _size(self, definition: Json) -> Dim:
        ((kind, parts),) = definition.items()
        if kind == "symbol":
            return symbol(*parts)
        if kind == "sum":
            return sum(product(map(self.dim, factors)) for factors in parts)
        return {"max": maximum, "floordiv": operator.floordiv}[kind](*map(self.dim, parts))

    def _record(self, encoded: Json) -> Any:
        name, fields = encoded
        kind = _known(self._records, "class", name)
        return kind(**{field: self.attribute(item) for field, item in fields.items()})

    def _block(self, encoded: Json) -> Block:
        block = self.graph.new_block()
        with self.graph.tracing(block):
            self._operators(encoded["operators"])
        block.close([self.values[number] for number in encoded["results"]])
        return block

    def _operators(self, operators: Sequence[Json]) -> None:
        for encoded in operators:
            self._operator(encoded)
        for encoded in operators:
            for number in encoded.get("dependencies", ()):
                self.graph.add_dependency(self.values[encoded["id"]], self.values[number])

    def _operator(self, encoded: Json) -> None:
        outputs = encoded["outputs"]
        op = self.graph.restore(
            _known(primitives, "primitive", encoded["primitive"]),
            tuple(self.values[number] for number in encoded["inputs"]),
            self.attribute(encoded.get("attributes", [])),
            [(tuple(map(self.dim, v["shape"])), decode_dtype(v["dtype"])) for v in outputs],
            tuple(map(self.dim, encoded.get("assumptions", ()))),
            encoded.get("location"),
            Scope(encoded.get("priority"), tuple(encoded.get("trackers", ()))),
        )
        for value, described in zip(op.outputs, outputs, strict=True):
            self.values[described["id"]] = value
            value.checkpoint = described.get("checkpoint", False)
            if "name" in described:
                value.name = described["name"]
