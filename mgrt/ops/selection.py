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
    as_array,
    as_axis,
    at_least,
    converted,
    device_of,
    fused,
    replaced,
)
from mgrt.ops.creation import arange
from mgrt.ops.manipulation import broadcast_to, reshape, take
from mgrt.ops.primitives import routines
from mgrt.ops.primitives.checks import in_range


def flat_index(indices: Sequence[ArrayLike], lengths: Sequence[Length]) -> Array:
    """The row-major position among axes of these lengths. Each wraps and checks its own indices."""
    device = device_of(*indices)
    flat: Any = None
    for index, length in zip(indices, lengths, strict=True):
        checked = in_range.apply((as_array(index, device),), (as_dim(length),))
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


def _joined(x: ArrayLike, indices: ArrayLike, axis: int) -> tuple[Array, Array, int]:
    device = device_of(x, indices)
    x = as_array(x, device)
    return x, as_array(indices, device), as_axis(axis, x.ndim)


@fused
def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Array:
    """An element of each line along `axis` for each index on that line. Other axes broadcast."""
    x, indices, axis = _joined(x, indices, axis)
    return take(x, _flat_along_axis(x, indices, axis, stretch=True))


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
