"""Sorting and searching. NaN sorts after every number, and equal elements keep their order."""

from __future__ import annotations

from typing import Literal

from mgrt._core.errors import GraphError
from mgrt.ops.arguments import Array, ArrayLike, as_array, as_axis, copied, fused, promoted
from mgrt.ops.manipulation import flip, reshape, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives import routines
from mgrt.ops.primitives.elementwise import logical_not


@fused
def sort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    """A copy that is sorted along an axis. It is stable whether or not that is asked for."""
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    if not descending:
        return routines.sort.apply((x,), (axis,))
    return copied(flip(sort(flip(x, axis=axis), axis=axis), axis=axis))


@fused
def argsort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    """The int64 indices that sort `x` along an axis."""
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    if not descending:
        return routines.argsort.apply((x,), (axis,))
    return (x.shape[axis] - 1) - flip(argsort(flip(x, axis=axis), axis=axis), axis=axis)


def _search(ordered: Array, values: Array, side: str) -> Array:
    return routines.search.apply((ordered, values), (side,))


@fused
def searchsorted(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike = None,
) -> Array:
    """Where in the sorted vector `x1` each of `x2` would go: left or right of its equals."""
    ordered, values = promoted(x1, x2)
    if ordered.ndim != 1:
        raise GraphError(f"searchsorted searches a vector, got the shape {ordered.shape}")
    if side not in ("left", "right"):
        raise GraphError(f"side must be 'left' or 'right', got {side!r}")
    return _search(ordered if sorter is None else take(ordered, sorter), values, side)


@fused
def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` equals one of `x2`."""
    values, members = promoted(x1, x2)
    ordered = sort(reshape(members, -1))
    place = _search(ordered, values, "left")
    # One more element gives the places after the last something to read.
    found = (place < ordered.shape[0]) & (take(pad(ordered, (0, 1)), place) == values)
    return logical_not(found) if invert else found
