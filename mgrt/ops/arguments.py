"""Brings what users pass (arrays, dtypes, axes, shapes) into the forms that primitives take."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.errors import GraphError
from mgrt._core.fusing import Fused
from mgrt._core.graph import Constant, Graph
from mgrt._core.guards import Size, as_size
from mgrt._core.intake import Converter, from_dlpack, from_numpy
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.node import CompNode
from mgrt._core.primitive import cast
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, current_graph, graph_of
from mgrt.ops.primitives.promotion import OperandType, promote

Array: TypeAlias = Tensor | Var
ArrayLike: TypeAlias = Any  # an Array, a NumPy or DLPack array, a number, a Size or nested lists
DTypeLike: TypeAlias = Any
Device: TypeAlias = CompNode | str | Graph | None  # a Graph only from `device_of`
Length: TypeAlias = int | Size
Shape: TypeAlias = tuple[Length, ...]
ShapeLike: TypeAlias = Length | Sequence[Length]
Axes: TypeAlias = int | Sequence[int] | None
Index: TypeAlias = Any  # what stands between the brackets


Function = TypeVar("Function", bound=Callable[..., Any])


def fused(function: Function) -> Function:
    """Makes an eager call of `function` one cached program. `Fused` says which arguments suit."""
    wrapper: Any = Fused(function)
    return wrapper


def layout_only(function: Function) -> Function:
    """Repeats the views or the plain value that `function` gave for arguments laid out alike."""
    wrapper: Any = Fused(function, views=True)
    return wrapper


def converter(function: Function) -> Function:
    """Lets the plainest calls of `asarray` skip it."""
    wrapper: Any = Converter(function)
    return wrapper


def device_of(*operands: ArrayLike) -> Device:
    """Where host data joins these operands: the graph of a Var, else the node of a Tensor."""
    return graph_of(operands) or next((x.device for x in operands if isinstance(x, Tensor)), None)


def as_array(x: ArrayLike, device: Device = None) -> Array:
    """A Tensor or Var as it is. Host data becomes a Tensor on `device`, or a traced constant."""
    if isinstance(device, Graph) and isinstance(x, Tensor | np.ndarray):
        return as_var(x, device)
    if isinstance(x, Tensor | Var):
        return x
    if isinstance(x, Size):
        return as_var(x)
    if hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray):
        return from_dlpack(x)
    if isinstance(x, np.ndarray) and current_graph() is not None:
        return as_var(x)
    check_unmasked(x)
    return from_values(np.asarray(x), device)


def from_values(values: np.ndarray, device: Device) -> Array:
    """An array of values that nobody will change, so that a trace need not watch them."""
    place = current_graph() or device
    if isinstance(place, Graph):
        return place.constant(Constant(values))
    # Moved rather than shared, so that a queue has read the values when the call returns.
    return from_numpy(values) if place is None else from_numpy(values).to_device(place)


def type_of(x: ArrayLike) -> OperandType:
    """What `x` counts as in promotion."""
    if isinstance(x, Size):
        return int
    if type(x) in (bool, int, float):
        return type(x)
    if isinstance(x, Var) and x.weak:
        return type(x.dtype.type().item())
    return as_dtype(x.dtype if isinstance(x, Tensor | Var | np.ndarray) else as_array(x).dtype)


def converted(x: ArrayLike, dtype: np.dtype, device: Device = None) -> Array:
    """`x` as an array of `dtype`, copied only if it has another."""
    if type(x) in (bool, int, float):
        return from_values(np.array(x, dtype), device)
    x = as_array(x, device)
    return x if x.dtype == dtype and not x.weak else cast.apply((x,), (dtype,))


def promoted(*operands: ArrayLike) -> list[Array]:
    """The operands as arrays of their common dtype; host data joins the Tensors on their node."""
    first = operands[0]
    if type(first) is Var or (type(first) is Tensor and current_graph() is None):
        kind, dtype = type(first), first.dtype
        for x in operands:  # mostly nothing has to change, which is quick to see
            if type(x) is not kind or x.weak or x.dtype is not dtype:
                break
        else:
            return list(operands)
    dtype, device = promote(*map(type_of, operands)), device_of(*operands)
    return [converted(x, dtype, device) for x in operands]


def copied(x: Array) -> Array:
    """A writable array that shares nothing with `x`."""
    return cast.apply((x,), (x.dtype,))


def at_least(size: Length, least: Length) -> bool:
    """`size >= least`, for the usual case: a graph that cannot know yet assumes it."""
    margin = size - least
    return margin.context.require(margin.dim) if isinstance(margin, Size) else margin >= 0


def same_size(a: Length, b: Length) -> bool:
    """`a == b`, assumed as in `at_least`."""
    return at_least(a, b) and at_least(b, a)


def is_always(size: object, value: int) -> bool:
    """Whether a size is this very int. It is False for a run-time size, which takes no guard."""
    return isinstance(size, int) and size == value


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim > 0)


def as_shape(shape: ShapeLike) -> Shape:
    lengths: Any = shape if is_sequence(shape) else [shape]
    return tuple(map(as_size, lengths))


def as_axis(axis: int, ndim: int) -> int:
    """The position of an axis that may be counted from the end."""
    if not -ndim <= (position := operator.index(axis)) < ndim:
        raise GraphError(f"axis {axis} is out of range for an array with {ndim} axes")
    return position % ndim


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """The positions of distinct axes, in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    given: Any = axes if is_sequence(axes) else [axes]
    positions = tuple(as_axis(axis, ndim) for axis in given)
    if len(set(positions)) < len(positions):
        raise GraphError(f"the axes {axes} name one axis twice")
    return positions


def replaced(shape: Shape, axis: int, *lengths: Length) -> Shape:
    """`shape` with any number of lengths in the place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])
