"""Brings what users pass (arrays, dtypes, axes, shapes) into the forms that primitives take."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mgrt._core import hooks
from mgrt._core.aliasing import overlaps_itself
from mgrt._core.constant import Constant
from mgrt._core.dtypes import as_dtype
from mgrt._core.errors import AxisError, GraphError
from mgrt._core.fusing import Fused
from mgrt._core.graph import Graph
from mgrt._core.guards import Size, as_size
from mgrt._core.intake import Converter, from_dlpack, from_numpy
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.node import CompNode
from mgrt._core.primitive import cast
from mgrt._core.sizes import symbols_of
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import current_graph
from mgrt._core.var import Var, as_var, graph_of
from mgrt.ops.primitives.control import dynamic_size
from mgrt.ops.primitives.promotion import OperandType, promote

Array: TypeAlias = Tensor | Var
ArrayLike: TypeAlias = Any  # an Array, a NumPy or DLPack array, a number, a Size or nested lists
DTypeLike: TypeAlias = Any
Device: TypeAlias = CompNode | str | Graph | None  # a Graph only from `device_of`
Length: TypeAlias = int | Size
Shape: TypeAlias = tuple[Length, ...]
ShapeLike: TypeAlias = Length | Sequence[Length]
PadWidths: TypeAlias = Length | Sequence[Length | Sequence[Length]]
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
    if isinstance(x, list | tuple) and holds_arrays(x):
        dtype = promote(*(np.dtype(type_of(leaf)) for leaf in leaves_of(x)))  # as in NumPy
        stacked: Array = hooks.operator("asarray")(x, dtype, device=device)  # defined over this
        return stacked
    check_unmasked(x)
    return from_values(np.asarray(x), device)


def as_integers(x: ArrayLike, device: Device = None) -> Array:
    """`as_array` for indices and counts, of which an empty list is one: NumPy makes it float64."""
    return as_array(np.zeros(0, np.int64) if isinstance(x, Sequence) and not x else x, device)


def as_arrays(*operands: ArrayLike) -> list[Array]:
    """The operands as arrays; host data joins the Tensors on their node."""
    device = device_of(*operands)
    return [as_array(x, device) for x in operands]


def destination(name: str, dst: ArrayLike, *operands: ArrayLike) -> Array:
    """The array through which the function of this name writes to `dst`, which is never a copy."""
    graph = graph_of((dst, *operands))
    if graph is None and isinstance(dst, np.ndarray):
        dst = from_numpy(dst, copy=False)
    if dst.weak if isinstance(dst, Var) else not hasattr(dst, "__dlpack__"):
        raise TypeError(f"{name} writes to an array, not to a {type(dst).__name__}")
    if isinstance(dst, Tensor) and overlaps_itself(dst):
        raise GraphError(
            f"{name}: dst overlaps itself; its shape is {dst.shape} and its strides {dst.strides}"
        )
    return as_array(dst, graph)


def leaves_of(nested: ArrayLike) -> list[ArrayLike]:
    """One of each kind of number in nested lists, and every array."""
    if not isinstance(nested, list | tuple):
        return [nested]
    kinds = set(map(type, nested))
    if kinds <= {bool, int, float}:
        return [kind() for kind in kinds]
    return [leaf for item in nested for leaf in leaves_of(item)]


def holds_arrays(nested: ArrayLike) -> bool:
    """Whether nested lists have an item whose value the host may not know."""
    return any(isinstance(leaf, Tensor | Var | Size) for leaf in leaves_of(nested))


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


def surely_at_least(size: Length, least: Length) -> bool:
    """`size >= least`, to choose between two right ways: it is False if a graph cannot know yet."""
    margin = size - least
    if not isinstance(margin, Size):
        return margin >= 0
    sizes = margin.context
    return not sizes.trusting and symbols_of(margin.dim) <= sizes.hints.keys() and margin >= 0


def same_size(a: Length, b: Length) -> bool:
    """`a == b`, assumed as in `at_least`."""
    return at_least(a, b) and at_least(b, a)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def is_always(size: object, value: int) -> bool:
    """Whether a size is this very int. It is False for a run-time size, which takes no guard."""
    return isinstance(size, int) and size == value


def is_sequence(value: object) -> bool:
    if isinstance(value, np.ndarray | Tensor | Var):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str)


def as_list(one_or_more: Any) -> list[Any]:
    return list(one_or_more) if is_sequence(one_or_more) else [one_or_more]


def check_scalar(x: Array, name: str) -> None:
    """Refuses an array that would broadcast against the result, and so give some answer."""
    if x.ndim:
        raise GraphError(f"{name} must be one number, got the shape {x.shape}")


def as_length(value: Any) -> Length:
    """An int or a Size. For a traced array, that is a size which depends on the data."""
    return dynamic_size(value) if is_from_data(value) else as_size(value)


def is_from_data(value: object) -> bool:
    """Whether it is a traced array, and so no integer that a trace can reason about."""
    return isinstance(value, Var) and value._size is None


def as_shape(shape: ShapeLike) -> Shape:
    return tuple(map(as_length, as_list(shape)))


def as_axis(axis: int, ndim: int) -> int:
    """The position of an axis that may be counted from the end."""
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"an axis is an integer, got {axis!r}")
    if not -ndim <= (position := operator.index(axis)) < ndim:
        raise AxisError(f"axis {axis} is out of range for an array with {ndim} axes")
    return position % ndim


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """The positions of distinct axes, in the order given. None means all."""
    if axes is None:
        return tuple(range(ndim))
    positions = tuple(as_axis(axis, ndim) for axis in as_list(axes))
    if len(set(positions)) < len(positions):
        raise GraphError(f"the axes {axes} name one axis twice")
    return positions


def replaced(shape: Shape, axis: int, *lengths: Length) -> Shape:
    """`shape` with any number of lengths in the place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])
