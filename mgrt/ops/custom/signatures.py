"""Shape rules as text: `float32[..., n], int64[k] -> float32[..., n + k]`.

Unlike a function, text works on symbolic sizes whatever language the operator is written in.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt.ops.primitives.rules import Inferred

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class ArrayType(NamedTuple):
    dtype: np.dtype
    batched: bool  # whether `...` stands before the axes
    axes: list[ast.expr]


class Signature:
    """The types of an operator's inputs and of its output."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            self._parse()
        except (SyntaxError, TypeError, ValueError) as error:
            raise ValueError(
                f"bad signature {text!r}: {error}; "
                "expected one like 'float32[..., n], int64[k] -> float32[..., n + k]'"
            ) from None

    def _parse(self) -> None:
        given, arrow, result = self.text.replace("[]", "[()]").partition("->")
        if not arrow:
            raise ValueError("it has no '->'")
        self.inputs = [_array_type(each) for each in _items(_expression(given))]
        self.output = _array_type(_expression(result))
        axes = [axis for each in self.inputs for axis in each.axes]
        if not self.inputs or any(isinstance(axis, ast.BinOp) for axis in axes):
            raise ValueError("it needs inputs, whose axes are names and numbers")
        if self.output.batched and not any(each.batched for each in self.inputs):
            raise ValueError("no input has the output's '...'")
        names = {axis.id for axis in axes if isinstance(axis, ast.Name)}
        for axis in (*axes, *self.output.axes):
            _check_size(axis, names)

    def infer(self, sizes: SizeContext, inputs: Sequence[Value]) -> Inferred:
        """The output's dims and dtype."""
        known: dict[Any, Any] = {}
        for value, wanted in zip(inputs, self.inputs, strict=True):
            if not _matches(sizes, value, wanted, known):
                given = ", ".join(f"{each.dtype}{list(each.dims)}" for each in inputs)
                raise GraphError(f"its signature is {self.text}, but it got {given}")
        dims = tuple(_size(axis, known) for axis in self.output.axes)
        if not all(map(sizes.require, dims)):
            raise GraphError(f"these inputs give its result the axes {list(dims)}")
        return (known[...] if self.output.batched else ()) + dims, self.output.dtype


def _expression(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]


def _array_type(node: ast.expr) -> ArrayType:
    if not (isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name)):
        raise ValueError(f"{ast.unparse(node)} is not of the form dtype[axes]")
    axes = _items(node.slice)
    batched = bool(axes) and ast.unparse(axes[0]) == "..."
    return ArrayType(as_dtype(node.value.id), batched, axes[batched:])


def _check_size(node: ast.expr, names: set[str]) -> None:
    match node:
        case ast.Constant(int()):
            pass
        case ast.Name(name) if name in names:
            pass
        case ast.BinOp(left, operation, right) if type(operation) in _ARITHMETIC:
            _check_size(left, names)
            _check_size(right, names)
        case _:
            raise ValueError(f"{ast.unparse(node)} is not a size that the inputs give")


def _size(node: Any, known: dict[Any, Any]) -> Any:
    if isinstance(node, ast.BinOp):
        return _ARITHMETIC[type(node.op)](_size(node.left, known), _size(node.right, known))
    return known[node.id] if isinstance(node, ast.Name) else node.value


def _matches(sizes: SizeContext, value: Value, wanted: ArrayType, known: dict[Any, Any]) -> bool:
    """Whether a value has a type. The names that it is the first to give are added to `known`."""
    split = len(value.dims) - len(wanted.axes)
    if value.dtype != wanted.dtype or split < 0 or (split and not wanted.batched):
        return False
    for axis, dim in zip(wanted.axes, value.dims[split:], strict=True):
        if isinstance(axis, ast.Name):
            known.setdefault(axis.id, dim)
    leading = known.setdefault(..., value.dims[:split]) if wanted.batched else ()
    dims = (*leading, *(_size(axis, known) for axis in wanted.axes))
    return len(dims) == len(value.dims) and all(map(sizes.require_equal, dims, value.dims))
