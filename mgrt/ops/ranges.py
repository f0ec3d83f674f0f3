"""Evenly spaced numbers, and grids of them."""

from __future__ import annotations

import math

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.guards import Size, as_size, size_max
from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    Length,
    as_array,
    as_arrays,
    at_least,
    copied,
    device_of,
    fused,
    holds_arrays,
    is_always,
    replaced,
    type_of,
)
from mgrt.ops.creation import creation_dtype, outline
from mgrt.ops.dtypes import astype, float64, int64
from mgrt.ops.manipulation import broadcast_to, reshape
from mgrt.ops.primitives.checks import refusal
from mgrt.ops.primitives.control import dynamic_size
from mgrt.ops.primitives.elementwise import ceil, floor, isfinite, maximum, where
from mgrt.ops.primitives.movement import positions
from mgrt.ops.primitives.promotion import promote

_PLAIN = (int, float)
_BAD_RANGE = "the step of arange cannot be zero, and its bounds must be finite"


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
    *,
    dtype: DTypeLike = None,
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
    dtype = creation_dtype(dtype, start, stop, step)
    return _ARANGE.apply((outline(size_max(count, 0), device), start, step), (dtype,))


def _linspace(outline: Var, start: Var, stop: Var, endpoint: bool, dtype: np.dtype) -> Array:
    first, last = astype(start, float64), astype(stop, float64)
    steps = size_max(outline.shape[0] - int(endpoint), 1)
    index = reshape(positions.apply((outline,), (0,)), (outline.size, *[1] * (last - first).ndim))
    values = where(index == steps, last, index * ((last - first) / steps) + first)
    return astype(floor(values) if dtype.kind in "iu" else values, dtype)


_LINSPACE = Composite("linspace", _linspace)


def _stacked(end: ArrayLike) -> ArrayLike:
    return as_array(end) if isinstance(end, list | tuple) and holds_arrays(end) else end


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
    start, stop = (_stacked(end) for end in (start, stop))
    ends = [end if is_float(promote(type_of(end))) else 0.0 for end in (start, stop)]
    attributes = (bool(endpoint), creation_dtype(dtype, *ends))
    device = device or device_of(start, stop)
    return _LINSPACE.apply((outline(num, device), start, stop), attributes)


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
