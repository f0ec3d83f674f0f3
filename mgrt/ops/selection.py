"""Reading and writing elements at computed positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_dim
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    Shape,
    ShapeLike,
    as_arrays,
    as_integers,
    as_shape,
    at_least,
    converted,
    destination,
    device_of,
    fused,
    replaced,
)
from mgrt.ops.manipulation import along_or_flat, broadcast_to, reshape, take
from mgrt.ops.primitives import routines
from mgrt.ops.primitives.checks import in_range, refusing
from mgrt.ops.ranges import arange


def flat_index(indices: Sequence[ArrayLike], lengths: Sequence[Length]) -> Array:
    """The row-major position among axes of these lengths. Each wraps and checks its own indices."""
    flat: Any = None
    for index, length in zip(as_arrays(*indices), lengths, strict=True):
        checked = in_range.apply((index,), (as_dim(length),))
        flat = checked if flat is None else flat * length + checked
    return flat


def _flat_along_axis(x: Array, indices: Array, axis: int, *, stretch: bool) -> Array:
    """Flat positions in `x`: `indices` on one axis, and each element's own place on the others.

    There the two shapes broadcast if `stretch`; else that of the indices may be the smaller.
    """
    if indices.ndim != x.ndim:
        raise GraphError(f"the indices {indices.shape} need as many axes as the array {x.shape}")
    flat = flat_index([indices], [x.shape[axis]]) * math.prod(x.shape[axis + 1 :])
    for other in range(x.ndim):
        if other != axis:
            length = (x if stretch else indices).shape[other]
            if not at_least(x.shape[other], length):
                raise GraphError(f"the indices {indices.shape} reach beyond the array {x.shape}")
            places = arange(length, device=device_of(x)) * math.prod(x.shape[other + 1 :])
            flat = flat + reshape(places, replaced((1,) * x.ndim, other, length))
    return flat


def _joined(x: ArrayLike, indices: ArrayLike, axis: int | None) -> tuple[Array, Array, int]:
    x, indices = as_arrays(x, indices)
    x, axis = along_or_flat(x, axis)
    return x, indices, axis


@fused
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """An element of each line along `axis` for each index on that line. Other axes broadcast."""
    x, indices, axis = _joined(x, indices, axis)
    return take(x, _flat_along_axis(x, indices, axis, stretch=True))


def put_along_axis(
    x: ArrayLike, indices: ArrayLike, values: ArrayLike, /, axis: int | None
) -> None:
    """Writes `values`, converted and broadcast, to the elements that `take_along_axis` reads."""
    _put_along_axis(destination("put_along_axis", x, indices, values), indices, values, axis)


@fused
def _put_along_axis(target: Array, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    lines, indices, axis = _joined(target, indices, axis)
    flat = _flat_along_axis(lines, indices, axis, stretch=True)
    target._assign(reshape(scatter(reshape(lines, -1), flat, values, 0), target.shape))


@fused
def unravel_index(indices: ArrayLike, shape: ShapeLike, /) -> tuple[Array, ...]:
    """For row-major positions in an array of this shape, the int64 indices along each axis."""
    given, lengths = as_integers(indices), as_shape(shape)
    positions = flat_index([given], [math.prod(lengths)])
    return unraveled(refusing(positions, given < 0, "a position cannot be negative"), lengths)


def unraveled(positions: Array, shape: Shape) -> tuple[Array, ...]:
    """`unravel_index` for positions that are known to be in range."""
    indices = []
    for length in shape[:0:-1]:
        indices.append(positions % length)
        positions = positions // length
    return (positions, *reversed(indices))[: len(shape)]


def gather_along_axis(x: ArrayLike, indices: ArrayLike, axis: int) -> Array:
    """`take_along_axis` with the shape of `indices`, which may cover only a corner of `x`."""
    x, indices, axis = _joined(x, indices, axis)
    return take(x, _flat_along_axis(x, indices, axis, stretch=False))


def scatter_along_axis(
    x: ArrayLike, indices: ArrayLike, updates: ArrayLike, axis: int, kind: str = "set"
) -> Array:
    """A copy of `x` with `updates` combined into the elements that `gather_along_axis` reads."""
    x, indices, axis = _joined(x, indices, axis)
    flat = _flat_along_axis(x, indices, axis, stretch=False)
    return reshape(scatter(reshape(x, -1), flat, updates, 0, kind), x.shape)


def scatter(x: Array, indices: Array, updates: ArrayLike, axis: int, kind: str = "set") -> Array:
    """A copy of `x` with `updates`, converted and broadcast, in the elements that `take` reads."""
    updates = converted(updates, x.dtype, device_of(x))
    if updates.dims != replaced(x.dims, axis, *indices.dims):  # else it would only cost a copy
        updates = broadcast_to(updates, replaced(x.shape, axis, *indices.shape))
    return routines.scatter.apply((x, indices, updates), (axis, kind))
