"""The reverse of `encoding`. What is malformed raises whatever built-in error it leads to."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.dtypes import NAMES, as_dtype
from mgrt._core.errors import ModelError
from mgrt._core.graph import Block, Graph, Scope, Value, primitives
from mgrt._core.limits import check_extent, check_shape
from mgrt._core.node import as_node
from mgrt._core.sizes import Expr, maximum, symbol
from mgrt.kernel import Dim
from mgrt.transforms.files import vocabulary
from mgrt.transforms.files.checking import check_declared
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


def entry(what: str, table: Sequence[Any], position: int) -> Any:
    if type(position) is not int or not 0 <= position < len(table):
        raise ModelError(f"it refers to {what} {position!r}, but has {len(table)} so far")
    return table[position]


def expect(item: Any, *kinds: type | None) -> Any:
    """An item of JSON that must be of one of these types."""
    if not any(item is None if kind is None else type(item) is kind for kind in kinds):
        raise TypeError(f"expected {kinds[0] and kinds[0].__name__}, got {item!r:.80}")
    if type(item) is int and abs(item) >= 2**63:
        raise OverflowError(f"{item!r:.80} needs more than 64 bits")
    return item


class Decoder:
    """Decodes the graphs that share one table of sizes and one of constants."""

    def __init__(self, sizes: Sequence[Json], constants: Sequence[Constant]) -> None:
        self.graph = Graph()
        self.values: dict[int, Value] = {}
        self._depth = 0
        self._records = vocabulary.records()
        self._sizes: list[Dim] = []
        self._readers: dict[str, Callable[[Any], Any]] = {
            "size": partial(entry, "size", self._sizes),
            "float": float,
            "bytes": bytes.fromhex,
            "constant": partial(entry, "constant", constants),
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
            self._sizes.append(_bounded(self._size(definition)))

    def read_graph(self, operators: Sequence[Json]) -> Graph:
        """A new graph. Until the next, `values` holds its values by their ids in the file."""
        self.graph, self.values = Graph(), {}
        self._operators(operators)
        return self.graph

    def dim(self, encoded: Json) -> Dim:
        is_entry = type(encoded) is dict
        dim: Dim = entry("size", self._sizes, encoded["size"]) if is_entry else expect(encoded, int)
        return dim

    def value(self, number: Json) -> Value:
        if number not in self.values:
            raise ModelError(f"it reads the value {number!r}, which nothing before defines")
        self.graph.check_visible(self.values[number])
        return self.values[number]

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
            name, lowest = parts
            return symbol(expect(name, str), expect(lowest, int, None))
        if kind == "sum":
            terms = (_combined(operator.mul, map(self.dim, factors)) for factors in parts)
            return _combined(operator.add, terms)
        return {"max": maximum, "floordiv": operator.floordiv}[kind](*map(self.dim, parts))

    def _record(self, encoded: Json) -> Any:
        name, fields = encoded
        kind = _known(self._records, "class", name)
        return kind(**{field: self.attribute(item) for field, item in fields.items()})

    def _block(self, encoded: Json) -> Block:
        block = self.graph.new_block()
        self._depth += 1
        with self.graph.tracing(block):
            self._operators(encoded["operators"])
            results = list(map(self.value, encoded["results"]))
        self._depth -= 1
        block.close(results)
        return block

    def _operators(self, operators: Sequence[Json]) -> None:
        check_extent(len(self.values) + len(operators), self._depth)
        for encoded in operators:
            self._operator(encoded)
        for encoded in operators:
            for number in encoded.get("dependencies", ()):
                self.graph.add_dependency(self.value(encoded["id"]), self.value(number))

    def _operator(self, encoded: Json) -> None:
        outputs = encoded["outputs"]
        trackers = tuple(expect(tag, str) for tag in encoded.get("trackers", ()))
        op = self.graph.restore(
            _known(primitives, "primitive", encoded["primitive"]),
            tuple(map(self.value, encoded["inputs"])),
            self.attribute(expect(encoded.get("attributes", []), list)),
            [(tuple(map(self.dim, v["shape"])), decode_dtype(v["dtype"])) for v in outputs],
            tuple(map(self.dim, encoded.get("assumptions", ()))),
            expect(encoded.get("location"), str, None),
            Scope(expect(encoded.get("priority"), int, None), trackers),
        )
        check_declared(op)
        for value, described in zip(op.outputs, outputs, strict=True):
            if self.values.setdefault(described["id"], value) is not value:
                raise ModelError(f"it defines the value {described['id']!r} twice")
            value.checkpoint = expect(described.get("checkpoint", False), bool)
            if "name" in described:
                value.name = described["name"]


def _bounded(size: Dim) -> Dim:
    check_shape([size], 0)
    for number in (size.constant, *(n for _, n in size.terms)) if type(size) is Expr else [size]:
        expect(number, int)
    return size


def _combined(operation: Callable[[Dim, Dim], Dim], sizes: Iterable[Dim]) -> Dim:
    return reduce(lambda left, right: _bounded(operation(left, right)), sizes)
