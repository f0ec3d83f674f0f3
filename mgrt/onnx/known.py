"""Small tensors whose elements are known while tracing: shapes, and what is made from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgrt import ops
from mgrt._core import var
from mgrt._core.errors import ModelError
from mgrt._core.graph import Constant
from mgrt._core.guards import Size
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var
from mgrt.ops.arguments import Length

# Enough for the pads of any tensor. Larger constants are the compiler's to fold.
MAX_ELEMENTS = 64


class Known:
    """A tensor of Python numbers and run-time Sizes, which NumPy only arranges."""

    def __init__(self, elements: Any, dtype: np.typing.DTypeLike) -> None:
        self.elements = np.array(elements, dtype=object)
        self.dtype = np.dtype(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def ndim(self) -> int:
        return self.elements.ndim

    @property
    def is_constant(self) -> bool:
        """Whether no element depends on a run-time size."""
        return not any(isinstance(element, Size) for element in self.elements.flat)

    def reshape(self, shape: Sequence[Length]) -> Known:
        return Known(self.elements.reshape([int(size) for size in shape]), self.dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> Known | Var:
        if any(isinstance(end, Size) for part in index for end in (part.start, part.stop)):
            return as_var(self)[index]
        return Known(self.elements[index], self.dtype)


# What flows along an edge of a model. A Constant is a weight, and a Tensor a trainable one.
Edge = Var | Known | Constant | Tensor


def is_small(shape: Sequence[Length]) -> bool:
    """Whether a tensor of this shape may be Known."""
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= MAX_ELEMENTS


def as_var(edge: Edge) -> Var:
    """An edge as a value in the graph that is being traced."""
    graph = var.current_graph()
    assert graph is not None
    if isinstance(edge, Constant):
        return graph.constant(edge)
    if not isinstance(edge, Known):
        return var.as_var(edge, graph)
    if edge.is_constant:
        return graph.constant(Constant(edge.elements.astype(edge.dtype)))
    return var.as_var(ops.asarray(edge.elements.tolist(), dtype=edge.dtype), graph)


def as_operand(edge: Edge) -> Var | Known:
    """An edge as a Known where it can be one."""
    if isinstance(edge, Constant) and is_small(edge.array.shape):
        return Known(edge.array.tolist(), edge.array.dtype).reshape(edge.array.shape)
    return edge if isinstance(edge, Known) else as_var(edge)


def as_lengths(edge: Edge) -> list[Length]:
    """The elements of a shape, or the like, which may depend on run-time sizes."""
    return _elements(edge, "iu", "integers")


def as_ints(edge: Edge) -> list[int]:
    """The elements of a list of axes, or the like. The variant is tied to any sizes among them."""
    return [int(element) for element in as_lengths(edge)]


def as_floats(edge: Edge) -> list[float]:
    """The elements of a list of scales."""
    return _elements(edge, "f", "floats")


def _elements(edge: Edge, kinds: str, description: str) -> list[Any]:
    if isinstance(edge, Constant):
        elements, dtype = edge.array, edge.array.dtype
    elif isinstance(edge, Known):
        elements, dtype = edge.elements, edge.dtype
    else:
        raise ModelError(
            "it decides the shape of a result, so it must come from constants and integer "
            "arithmetic on shapes, not from data"
        )
    if dtype.kind not in kinds:
        raise ModelError(f"expected {description}, got {dtype}")
    return list(elements.ravel().tolist())


def fold(rule: Callable[..., Any], edges: Sequence[Edge], dtype: np.dtype | None) -> Known | None:
    """`rule` of each element, if all are known integers. The dtype defaults to the last edge's."""
    if not all(map(_is_known_integer, edges)):
        return None
    operands = [edge for edge in map(as_operand, edges) if isinstance(edge, Known)]
    grid = np.broadcast(*(operand.elements for operand in operands))
    if not is_small(grid.shape):
        return None
    dtype = operands[-1].dtype if dtype is None else dtype
    results = [rule(*elements) for elements in grid]
    # Sizes are taken to fit in int32, as every exporter that casts them assumes.
    if dtype not in (np.bool_, np.int32, np.int64) and any(isinstance(r, Size) for r in results):
        return None
    return Known([_wrap(result, dtype) for result in results], dtype).reshape(grid.shape)


def _is_known_integer(edge: Edge) -> bool:
    if isinstance(edge, Constant):
        return is_small(edge.array.shape) and edge.array.dtype.kind in "biu"
    return isinstance(edge, Known) and edge.dtype.kind in "biu"


def _wrap(number: Length, dtype: np.dtype) -> Length:
    if dtype == np.bool_:
        return bool(number)
    if isinstance(number, Size):
        return number
    limits = np.iinfo(dtype)
    return (number - limits.min) % (limits.max - limits.min + 1) + limits.min
