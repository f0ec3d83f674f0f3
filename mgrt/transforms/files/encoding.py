"""From graphs to what `json` can write. docs/saving.md describes the result."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.graph import Block, Operator, Value
from mgrt._core.node import CompNode
from mgrt._core.ports import Port
from mgrt._core.primitive import CONSTANT, Primitive
from mgrt._core.sizes import Expr
from mgrt.kernel import Dim
from mgrt.transforms.files import vocabulary

Json = Any


class Encoder:
    """Encodes operators. The sizes and constants that they use go in tables, each once."""

    def __init__(self) -> None:
        self.sizes: list[Json] = []
        self.constants: dict[Constant, int] = {}
        self._size_places: dict[Expr, int] = {}

    def tables(self) -> dict[str, Json]:
        """What everything that has been encoded refers to."""
        constants = [array_type(constant.array) for constant in self.constants]
        return {"sizes": self.sizes, "constants": constants}

    def operators(self, operators: Iterable[Operator]) -> list[Json]:
        return [self.operator(op) for op in operators]

    def operator(self, op: Operator) -> dict[str, Json]:
        optional = {
            "attributes": [self.attribute(item, op) for item in op.attributes],
            "assumptions": [self.dim(dim) for dim in op.assumptions],
            "dependencies": [value.id for value in op.dependencies],
            "trackers": [str(tag) for tag in op.trackers],
            "location": self.location(op),
            "priority": op.scope.priority,
            "forward": op.forward and op.forward.id,
        }
        return {
            "id": op.id,
            "primitive": op.primitive.name,
            "inputs": [value.id for value in op.inputs],
            "outputs": [self.value(value) for value in op.outputs],
        } | {key: item for key, item in optional.items() if item not in (None, [])}

    def value(self, value: Value) -> dict[str, Json]:
        shape = [self.dim(dim) for dim in value.dims]
        encoded = {"id": value.id, "dtype": value.dtype.name, "shape": shape}
        if value.given_name is not None:
            encoded["name"] = value.given_name
        if value.checkpoint:
            encoded["checkpoint"] = True
        return encoded

    def dim(self, dim: Dim) -> Json:
        if not isinstance(dim, Expr):
            return dim
        if dim not in self._size_places:
            self.sizes.append(self._definition(dim))  # after those of its parts
            self._size_places[dim] = len(self.sizes) - 1
        return {"size": self._size_places[dim]}

    def _definition(self, dim: Expr) -> Json:
        if dim.atom is None:
            terms = [[factor, *(self.dim(a.expr) for a in atoms)] for atoms, factor in dim.terms]
            return {"sum": [*terms, [dim.constant]] if dim.constant else terms}
        if dim.atom.kind == "symbol":
            return {"symbol": [dim.atom.name, dim.atom.left]}
        return {dim.atom.kind: [self.dim(dim.atom.left), self.dim(dim.atom.right)]}

    def attribute(self, item: Any, op: Operator) -> Json:
        """A list is a tuple, and an object's one key says what it stands for."""
        kind = type(item)
        if item is None or kind in (bool, int, str):
            return item
        if kind is tuple:
            return [self.attribute(part, op) for part in item]
        if kind is Expr:
            return self.dim(item)
        if kind is float:
            return {"float": repr(item)}  # JSON's numbers lack NaN and the infinities
        if kind is bytes:
            return {"bytes": item.hex()}
        if kind is Constant:
            return {"constant": self.constants.setdefault(item, len(self.constants))}
        if kind is Block:
            operators = self.operators(self.contents(item, op))
            return {"block": {"operators": operators, "results": [v.id for v in item.results]}}
        if isinstance(item, np.dtype):
            return {"dtype": item.name}
        if isinstance(item, np.generic):
            return {"scalar": [item.dtype.name, self.attribute(item.item(), op)]}
        if isinstance(item, Primitive):
            return {"primitive": item.name}
        if isinstance(item, CompNode):
            return {"node": str(item)}
        if isinstance(item, type) and item in vocabulary.error_classes().values():
            return {"error": item.__name__}
        if vocabulary.records().get(kind.__name__) is not kind:
            return self.opaque(item, op)
        if isinstance(item, enum.Enum):
            return {"member": [kind.__name__, item.name]}
        names = vocabulary.fields_of(kind) or ()
        return {"record": [kind.__name__, {n: self.attribute(getattr(item, n), op) for n in names}]}

    def contents(self, block: Block, op: Operator) -> Iterable[Operator]:
        """The operators of a block that are worth encoding."""
        return block.operators

    def location(self, op: Operator) -> str | None:
        return None if op.primitive is CONSTANT else op.location

    def opaque(self, item: Any, op: Operator) -> Json:
        """Stands for an attribute that is not plain data, such as a callback."""
        return {"opaque": repr(item)}


def array_type(array: Any) -> Json:
    return {"dtype": array.dtype.name, "shape": list(array.shape)}


def encode_ports(ports: Iterable[Port] | None) -> Json:
    if ports is None:
        return None
    return [{"name": name, "dtype": np.dtype(dtype).name, "shape": s} for name, dtype, s in ports]
