"""Sorting and searching. NaN sorts after every number, and equal elements keep their order."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from mgrt._core.errors import GraphError
from mgrt.kernel.scalar import is_float
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    as_array,
    as_arrays,
    as_axis,
    as_length,
    at_least,
    copied,
    device_of,
    fused,
    promoted,
    same_shape,
    surely_at_least,
    type_of,
)
from mgrt.ops.dtypes import astype
from mgrt.ops.manipulation import (
    along_or_flat,
    broadcast_to,
    concat,
    flip,
    moveaxis,
    narrow,
    reshape,
    take,
)
from mgrt.ops.padding import pad
from mgrt.ops.primitives import routines
from mgrt.ops.primitives.elementwise import isnan, logical_not, where
from mgrt.ops.primitives.promotion import promote
from mgrt.ops.ranges import arange
from mgrt.ops.selection import take_along_axis

_BLOCK = 32  # elements for which one extreme stands, in the search for a few


@fused
def sort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """A copy that is sorted along an axis, or flattened. It is stable, asked for or not."""
    x, axis = along_or_flat(x, axis)
    if not descending:
        return routines.sort.apply((x,), (axis,))
    return copied(flip(sort(flip(x, axis), axis), axis))


@fused
def argsort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """The int64 indices that sort `x` along an axis, or the flattened `x`."""
    x, axis = along_or_flat(x, axis)
    if not descending:
        return routines.argsort.apply((x,), (axis,))
    return (x.shape[axis] - 1) - flip(argsort(flip(x, axis), axis), axis)


class TopK(NamedTuple):
    values: Array
    indices: Array


@fused
def top_k(x: ArrayLike, k: Length, /, axis: int = -1, *, largest: bool = True) -> TopK:
    """The first `k` of a descending `sort` and `argsort`; of an ascending one unless `largest`."""
    x, count = as_array(x), as_length(k)
    axis = as_axis(axis, x.ndim)
    if not (at_least(count, 0) and at_least(x.shape[axis], count)):
        raise GraphError(f"cannot take {count} elements of an axis of size {x.shape[axis]}")
    rows = moveaxis(x, axis, -1)
    few = surely_at_least(rows.shape[-1] // _BLOCK, 4 * count + 1)
    indices = (_first_by_blocks if few else _first_in_order)(rows, count, bool(largest))
    indices = copied(moveaxis(indices, -1, axis))
    return TopK(take_along_axis(x, indices, axis), indices)


def _first_in_order(rows: Array, count: Length, descending: bool) -> Array:
    return narrow(argsort(rows, descending=descending), rows.ndim - 1, 0, count)


def _first_by_blocks(rows: Array, count: Length, descending: bool) -> Array:
    """They lie in the blocks whose own first elements come first, or after the last whole block."""
    (*batch, length), device = rows.shape, device_of(rows)
    whole = length // _BLOCK * _BLOCK
    blocks = reshape(narrow(rows, rows.ndim - 1, 0, whole), (*batch, length // _BLOCK, _BLOCK))
    leaders = statistics.max(blocks, -1) if descending else _least_number(blocks)
    starts = sort(_first_in_order(leaders, count, descending))[..., None] * _BLOCK
    chosen = reshape(starts + arange(_BLOCK, device=device), (*batch, count * _BLOCK))
    rest = broadcast_to(arange(whole, length, device=device), (*batch, length - whole))
    places = concat([chosen, rest], -1)
    return take_along_axis(
        places, _first_in_order(take_along_axis(rows, places), count, descending)
    )


def _least_number(rows: Array) -> Array:
    """The element of each row that sorts first, which is NaN only if all are."""
    if not is_float(rows.dtype):
        return statistics.min(rows, -1)
    least = statistics.min(where(isnan(rows), math.inf, rows), -1)
    return where(statistics.all(isnan(rows), -1), math.nan, least)


def _comparable(x1: ArrayLike, x2: ArrayLike) -> list[Array]:
    """The two as arrays. As in a comparison, a Python int need not fit the other's dtype."""
    if any(is_float(promote(type_of(x))) for x in (x1, x2)):
        return promoted(x1, x2)
    return [astype(x, x.dtype, copy=False) for x in as_arrays(x1, x2)]


def _search(ordered: Array, values: Array, side: str) -> Array:
    if ordered.dtype.kind + values.dtype.kind not in ("iu", "ui"):
        return routines.search.apply(tuple(promoted(ordered, values)), (side,))
    # A signed and an unsigned integer may promote to a float, which holds neither exactly.
    limits = np.iinfo(ordered.dtype)
    place = _search(ordered, astype(values, ordered.dtype), side)
    return where(values < limits.min, 0, where(values > limits.max, ordered.shape[0], place))


@fused
def searchsorted(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike = None,
) -> Array:
    """Where in the sorted vector `x1` each of `x2` would go: left or right of its equals."""
    ordered, values = _comparable(x1, x2)
    if ordered.ndim != 1:
        raise GraphError(f"searchsorted searches a vector, got the shape {ordered.shape}")
    if side not in ("left", "right"):
        raise GraphError(f"side must be 'left' or 'right', got {side!r}")
    if sorter is not None:
        length, ordered = ordered.size, take(ordered, sorter)
        if not same_shape(ordered.shape, (length,)):
            raise GraphError(f"the sorter needs the shape ({length},), got {ordered.shape}")
    return _search(ordered, values, side)


@fused
def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` equals one of `x2`."""
    values, members = _comparable(x1, x2)
    ordered = sort(members, None)
    place = _search(ordered, values, "left")
    # One more element gives the places after the last something to read.
    found = (place < ordered.shape[0]) & (take(pad(ordered, (0, 1)), place) == values)
    return logical_not(found) if invert else found
