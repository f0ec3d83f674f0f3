"""Small tensors whose elements are known while tracing: shapes, and what is made from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgrt import ops
from mgrt._core import var
from mgrt._core.constant import Constant
from mgrt._core.errors import ModelError
from mgrt._core.guards import Size, TraceError
from mgrt._core.limits import MAX_PARTS, check_limit
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import current_graph
from mgrt._core.var import Var
from mgrt.kernel.scalar import is_float
from mgrt.onnx.evaluation import evaluate
from mgrt.ops.arguments import Length
from mgrt.ops.primitives.control import dynamic_size

# Enough for the pads of any tensor. Larger constants are the compiler's to fold.
MAX_ELEMENTS = 64


class Known:
    """A tensor of Python numbers and run-time Sizes, which NumPy only arranges.

    Where a shape is joined from known sizes and from data, the latter are elements too: 0-d Vars.
    """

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
        """Whether no element depends on a run-time size, or on data."""
        return not any(isinstance(element, Size | Var) for element in self.elements.flat)

    @property
    def has_data(self) -> bool:
        return any(isinstance(element, Var) for element in self.elements.flat)

    @classmethod
    def split(cls, x: Var) -> Known:
        """A small vector, element by element."""
        known = cls([0] * x.shape[0], x.dtype)
        for position, element in enumerate(ops.unstack(x)):
            known.elements[position] = element
        return known

    def reshape(self, shape: Sequence[Length]) -> Known:
        return Known(self.elements.reshape([int(size) for size in shape]), self.dtype)

    def __getitem__(self, index: tuple[slice, ...]) -> Known | Var:
        if any(isinstance(end, Size) for part in index for end in (part.start, part.stop)):
            return as_var(self)[index]
        return Known(self.elements[index], self.dtype)


# What flows along an edge of a model. A Constant is a weight, and a Tensor a trainable one.
Edge = Var | Known | Constant | Tensor


@dataclass(frozen=True)
class Series:
    """What ONNX calls a sequence. Its length is known while tracing."""

    items: tuple[Edge, ...]


def _array_of(edge: Edge | Series) -> Any:
    if isinstance(edge, Series):
        raise ModelError("expected a tensor, got a sequence")
    return edge.array if isinstance(edge, Constant) else edge


def dtype_of(edge: Edge) -> np.dtype:
    dtype: np.dtype = _array_of(edge).dtype
    return dtype


def shape_of(edge: Edge) -> tuple[Length, ...]:
    return tuple(_array_of(edge).shape)


def describe(edge: Edge | Series | None) -> str:
    """An input of a node, for a message."""
    if edge is None or isinstance(edge, Series):
        return "nothing" if edge is None else "a sequence"
    return f"{dtype_of(edge)}{list(shape_of(edge))}"


def surely(question: Callable[[], Any]) -> bool:
    """The answer to a question about sizes, or False if only the data of a run could give it."""
    try:
        return bool(question())
    except TraceError:
        return False


def is_small(shape: Sequence[Length]) -> bool:
    """Whether a tensor of this shape may be Known."""
    return all(isinstance(size, int) for size in shape) and math.prod(shape) <= MAX_ELEMENTS


def as_var(edge: Edge) -> Var:
    """An edge as a value in the graph that is being traced."""
    graph = current_graph()
    assert graph is not None
    if isinstance(edge, Constant):
        return graph.constant(edge)
    if not isinstance(edge, Known):
        return var.as_var(_array_of(edge), graph)
    if edge.is_constant:
        return graph.constant(Constant(edge.elements.astype(edge.dtype)))
    return var.as_var(ops.asarray(edge.elements.tolist(), dtype=edge.dtype), graph)


def as_operand(edge: Edge) -> Var | Known:
    """An edge as a Known where it can be one."""
    if isinstance(edge, Constant) and is_small(edge.array.shape):
        return Known(edge.array.tolist(), edge.array.dtype).reshape(edge.array.shape)
    return edge if isinstance(edge, Known) else as_var(edge)


def as_known(edge: Edge) -> Var | Known:
    """`as_operand`, after computing what is small and does not depend on data."""
    operand = as_operand(edge)
    if isinstance(operand, Var) and is_small(operand.shape):
        array = evaluate(operand)
        if array is not None:
            return as_operand(Constant(array))
    return operand


def as_lengths(edge: Edge) -> list[Length]:
    """The elements of a shape, or the like. One that comes from data cannot be negative."""
    return [dynamic_size(n) if isinstance(n, Var) else n for n in _elements(edge, "iu", "integers")]


def as_ints(edge: Edge) -> list[int]:
    """The elements of a list of axes, or the like. The variant is tied to any sizes among them."""
    return [int(number) for number in _without_data(_elements(edge, "biu", "integers"))]


def as_floats(edge: Edge) -> list[float]:
    """The elements of a list of scales."""
    return [float(number) for number in _without_data(_elements(edge, "f", "floats"))]


def _elements(edge: Edge, kinds: str, description: str) -> list[Any]:
    dtype = dtype_of(edge)
    if ("f" if is_float(dtype) else dtype.kind) not in kinds:
        raise ModelError(f"expected {description}, got {dtype}")
    if isinstance(edge, Constant):
        check_limit(edge.array.size, MAX_PARTS, description)
        return list(edge.array.ravel().tolist())
    operand = as_known(edge)
    if isinstance(operand, Var):
        if not is_small(operand.shape):
            raise ModelError(f"expected a few {description}, got the shape {operand.shape}")
        return list(ops.unstack(operand.reshape(-1)))
    return [_computed(element) for element in operand.elements.flat]


def _computed(element: Any) -> Any:
    array = evaluate(element) if isinstance(element, Var) else None
    return element if array is None else array.item()


def _without_data(elements: list[Any]) -> list[Any]:
    if any(isinstance(element, Var) for element in elements):
        raise ModelError(
            "it decides what is compiled, so it must come from constants, shapes or the model's "
            "own small inputs, not from data that is computed or traced"
        )
    return elements
