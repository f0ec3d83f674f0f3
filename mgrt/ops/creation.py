"""Functions that make arrays: Tensors at once, or Vars while a function is being traced."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import numpy as np

from mgrt._core import intake
from mgrt._core.dtypes import as_dtype
from mgrt._core.env import env
from mgrt._core.errors import GraphError
from mgrt._core.graph import Graph
from mgrt._core.guards import Size, as_size, size_max
from mgrt._core.intake import from_numpy
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.node import as_node
from mgrt._core.primitive import Composite
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import current_graph
from mgrt._core.var import Var, graph_of
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    Length,
    ShapeLike,
    as_array,
    as_arrays,
    as_shape,
    at_least,
    check_scalar,
    converted,
    converter,
    copied,
    device_of,
    from_values,
    fused,
    holds_arrays,
    is_always,
    leaves_of,
    replaced,
    type_of,
)
from mgrt.ops.dtypes import astype, bool_, float64, int64
from mgrt.ops.manipulation import broadcast_to, reshape, stack
from mgrt.ops.primitives.checks import refusal
from mgrt.ops.primitives.control import dynamic_size
from mgrt.ops.primitives.elementwise import ceil, floor, isfinite, maximum, where
from mgrt.ops.primitives.movement import positions
from mgrt.ops.primitives.promotion import is_weak, promote

_PLAIN = (int, float)
_BAD_RANGE = "the step of arange cannot be zero, and its bounds must be finite"


def _creation_dtype(dtype: DTypeLike, *values: ArrayLike) -> np.dtype:
    """The dtype asked for, else that of the values, in which Python floats take the default."""
    if dtype is not None:
        return as_dtype(dtype)
    types = [type_of(value) for value in values]
    common = promote(*types)
    return env.default_float if is_float(common) and all(map(is_weak, types)) else common


@converter
def asarray(
    obj: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None, copy: bool | None = None
) -> Array:
    """An array from an array, a number or nested sequences.

    It shares memory with `obj` where it can, unless `copy=True`. `copy=False` raises if it cannot.
    """
    if current_graph() is None and (device is None or not isinstance(device, Graph)):
        if type(obj) is np.ndarray and dtype is None:
            return from_numpy(obj, device, copy)
        if device is None and copy is None:
            if type(obj) is np.ndarray or type(obj) is Tensor:
                x: Array = intake.as_tensor(obj)
                return x if dtype is None or as_dtype(dtype) is x.dtype else astype(x, dtype)
            if (made := intake.from_numbers(obj, dtype)) is not None:
                return made
    if isinstance(obj, bool | int | float | Size | list | tuple):
        if copy is False:
            raise ValueError(f"an array cannot share memory with a {type(obj).__name__}")
        return _from_python(obj, dtype, device)
    if not isinstance(obj, Tensor | Var) and not hasattr(obj, "__dlpack__"):
        obj = np.asarray(obj)
    if isinstance(obj, np.ndarray) and current_graph() is None and not isinstance(device, Graph):
        obj, copy = from_numpy(obj, device, copy), False if copy is False else None
    x = as_array(obj, device)
    dtype = _creation_dtype(dtype, x)
    moves = isinstance(x, Tensor) and device is not None and as_node(device) is not x.device
    if copy is False and (moves or dtype != x.dtype):
        raise ValueError("copy=False, but a change of dtype or device needs a copy")
    if isinstance(x, Tensor) and not (copy or moves) and dtype == x.dtype:
        return x
    return astype(x, dtype, copy=bool(copy), device=device)


def _from_python(obj: ArrayLike, dtype: DTypeLike, device: Device) -> Array:
    if dtype is device is None and isinstance(obj, Sequence) and set(map(type, obj)) == {Tensor}:
        return stack(obj)
    leaves = leaves_of(obj) or [0.0]
    dtype = _creation_dtype(dtype, *leaves)
    if not holds_arrays(leaves):
        check_unmasked(leaves)
        return from_values(np.array(obj, dtype), device)
    if isinstance(obj, Sequence):
        device = device or device_of(*leaves)
        return stack([asarray(item, dtype=dtype, device=device) for item in obj])
    return astype(obj, dtype)


def from_dlpack(x: ArrayLike, /, *, device: Device = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of another library's, as `asarray` does."""
    source = x if isinstance(x, Var | np.ndarray) else intake.from_dlpack(x)
    return asarray(source, device=device, copy=copy)


@fused
def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Device = None
) -> Array:
    """An array with `fill_value` everywhere."""
    fill = as_array(fill_value, device) if isinstance(fill_value, Sequence) else fill_value
    return copied(broadcast_to(asarray(fill, dtype=dtype, device=device), shape))


@fused
def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype=dtype, device=device)


@fused
def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """An array whose elements are undefined."""
    made = intake.try_empty(shape, dtype, device)
    return zeros(shape, dtype=dtype, device=device) if made is None else made


@fused
def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: Device = None
) -> Array:
    """`full` with the shape of `x`, and by default its dtype and device."""
    x = as_array(x)
    dtype = x.dtype if dtype is None else dtype
    return full(x.shape, fill_value, dtype=dtype, device=device or device_of(x))


@fused
def zeros_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """`zeros` with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


@fused
def ones_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """`ones` with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, dtype: DTypeLike = None, *, device: Device = None) -> Array:
    """`empty` with the shape of `x`, and by default its dtype and device."""
    if type(x) is Tensor:
        made = intake.try_empty(x.shape, x.dtype if dtype is None else dtype, device or x.device)
        if made is not None:
            return made
    x = as_array(x)
    return empty(x.shape, dtype=x.dtype if dtype is None else dtype, device=device or device_of(x))


def outline(shape: ShapeLike, device: Device) -> Array:
    """An array that only has a shape and a node, which is how a cached program is given sizes."""
    shape = as_shape(shape)
    if graph_of(shape) is None and not isinstance(device, Graph):
        return intake.empty((), bool_, device)._broadcast(tuple(map(int, shape)))
    return broadcast_to(converted(False, bool_, device), shape)


def _arange(outline: Var, start: Var, step: Var, dtype: np.dtype) -> Array:
    steps = positions.apply((outline,), (0,))
    # Bare positions are never stored, however few of them are read.
    plain = is_always(start._size, 0) and is_always(step._size, 1)
    return astype(steps if plain else steps * step + start, dtype)


_ARANGE = Composite("arange", _arange)


def _count_steps(start: ArrayLike, stop: ArrayLike, step: ArrayLike) -> Length:
    """How many steps go from a start to a stop. It depends on data if one of the three does."""
    if type(start) is type(stop) is type(step) is int and step:
        return -((start - stop) // step)
    if type(start) in _PLAIN and type(stop) in _PLAIN and type(step) in _PLAIN and step:
        return _round_up((stop - start) / step)
    bounds = (start, stop, step)
    if any(np.ndim(x) for x in bounds if not isinstance(x, Size)):
        raise GraphError("the start, stop and step of arange must each be one number")
    whole = not is_float(promote(*map(type_of, bounds)))
    start, stop, step = (
        x._size if isinstance(x, Var) and x._size is not None else x for x in bounds
    )
    if not isinstance(step, Var) and step == 0:
        raise GraphError(_BAD_RANGE)
    if any(isinstance(x, Var) for x in (start, stop, step)):
        start, stop, step = (astype(x, int64 if whole else float64) for x in (start, stop, step))
        count = -((start - stop) // step) if whole else ceil((stop - start) / step)
        wrong = (step == 0) | ~isfinite(count)
        count = astype(maximum(where(wrong, 0, count), 0), int64)
        return dynamic_size(count + refusal(wrong, _BAD_RANGE))
    if whole:
        return -((as_size(start) - as_size(stop)) // int(as_size(step)))
    return _round_up((float(stop) - float(start)) / float(step))


def _round_up(steps: float) -> int:
    if not math.isfinite(steps):
        raise GraphError(_BAD_RANGE)
    return math.ceil(steps)


def arange(
    start: Length | float,
    /,
    stop: Length | float | None = None,
    step: Length | float = 1,
    dtype: DTypeLike = None,
    *,
    device: Device = None,
) -> Array:
    """`start`, `start + step` and so on, up to but without `stop`."""
    if stop is None:
        start, stop = 0, start
    return _progression(_count_steps(start, stop, step), start, stop, step, dtype, device)


@fused
def _progression(
    count: Length,
    start: ArrayLike,
    stop: ArrayLike,
    step: ArrayLike,
    dtype: DTypeLike,
    device: Device,
) -> Array:
    dtype = _creation_dtype(dtype, start, stop, step)
    return _ARANGE.apply((outline(size_max(count, 0), device), start, step), (dtype,))


def _linspace(outline: Var, start: Var, stop: Var, endpoint: bool, dtype: np.dtype) -> Array:
    first, last = astype(start, float64), astype(stop, float64)
    steps = size_max(outline.shape[0] - int(endpoint), 1)
    index = reshape(positions.apply((outline,), (0,)), (outline.size, *[1] * (last - first).ndim))
    values = where(index == steps, last, index * ((last - first) / steps) + first)
    return astype(floor(values) if dtype.kind in "iu" else values, dtype)


_LINSPACE = Composite("linspace", _linspace)


@fused
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: Length = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = None,
    device: Device = None,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first axis."""
    if not at_least(num := as_size(num), 0):
        raise GraphError(f"linspace cannot give {num} numbers")
    ends = [end if is_float(promote(type_of(end))) else 0.0 for end in (start, stop)]
    attributes = (bool(endpoint), _creation_dtype(dtype, *ends))
    device = device or device_of(start, stop)
    return _LINSPACE.apply((outline(num, device), start, stop), attributes)


def _offset(k: ArrayLike) -> ArrayLike:
    """A diagonal's offset within int64. Those further out miss every matrix all the same."""
    return max(min(k, sys.maxsize), -sys.maxsize) if type(k) is int else k


def _diagonals(matrices: Var, k: Var) -> Array:
    """Which diagonal each element is on, to be compared with `k`."""
    check_scalar(k, "k")
    if is_float(k.dtype):
        raise TypeError(f"k must be an integer, got {k.dtype}")
    row, column = (positions.apply((matrices,), (matrices.ndim - back,)) for back in (2, 1))
    return column - row


def _eye(outline: Var, k: Var, dtype: np.dtype) -> Array:
    return astype(_diagonals(outline, k) == k, dtype)


_EYE = Composite("eye", _eye)


@fused
def eye(
    n_rows: Length,
    n_cols: Length | None = None,
    /,
    k: Length = 0,
    dtype: DTypeLike = None,
    *,
    device: Device = None,
) -> Array:
    """A matrix with ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    return _EYE.apply((outline(shape, device), _offset(k)), (_creation_dtype(dtype, 0.0),))


def _triangle(x: Var, k: Var, upper: bool) -> Array:
    if x.ndim < 2:
        raise GraphError(f"a triangle needs two axes or more, got the shape {x.shape}")
    diagonals = _diagonals(x, k)
    return where(diagonals >= k if upper else diagonals <= k, x, False)


_TRIANGLE = Composite("triangle", _triangle)


@fused
def tril(x: ArrayLike, /, k: ArrayLike = 0) -> Array:
    """Each matrix with zeros above the diagonal that is `k` above the main one."""
    return _TRIANGLE.apply((as_array(x), _offset(k)), (False,))


@fused
def triu(x: ArrayLike, /, k: ArrayLike = 0) -> Array:
    """Each matrix with zeros below the diagonal that is `k` above the main one."""
    return _TRIANGLE.apply((as_array(x), _offset(k)), (True,))


@fused
def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Array, ...]:
    """A grid for each vector, which it runs along one axis of. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise GraphError(f"indexing must be 'xy' or 'ij', got {indexing!r}")
    vectors = [reshape(x, -1) for x in as_arrays(*arrays)]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(vectors[axis].shape[0] for axis in axes)
    return tuple(
        copied(broadcast_to(reshape(x, replaced((1,) * len(axes), axis, x.shape[0])), shape))
        for x, axis in zip(vectors, axes, strict=True)
    )
