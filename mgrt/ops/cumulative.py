"""Running totals along an axis, and the differences that undo them."""

from __future__ import annotations

import operator

from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max, size_min
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    DTypeLike,
    as_array,
    as_axis,
    converted,
    copied,
    fused,
    promoted,
    replaced,
)
from mgrt.ops.manipulation import broadcast_to, concat, narrow, reshape
from mgrt.ops.padding import pad
from mgrt.ops.primitives import routines
from mgrt.ops.statistics import total_dtype


def _running(
    kind: str, x: ArrayLike, axis: int | None, dtype: DTypeLike, include_initial: bool
) -> Array:
    x = as_array(x)
    if axis is None:
        if x.ndim > 1:
            raise GraphError(f"name the axis of the shape {x.shape} to accumulate along")
        x, axis = reshape(x, -1), 0
    axis = as_axis(axis, x.ndim)
    totals = routines.accumulate.apply((converted(x, total_dtype(x, dtype)),), (kind, axis))
    if not include_initial:
        return totals
    widths = [(int(other == axis), 0) for other in range(x.ndim)]
    return pad(totals, widths, constant_values=int(kind == "prod"))


@fused
def cumulative_sum(
    x: ArrayLike,
    /,
    axis: int | None = None,
    dtype: DTypeLike = None,
    *,
    include_initial: bool = False,
) -> Array:
    """The sum up to and with each element, after a zero if `include_initial`."""
    return _running("sum", x, axis, dtype, include_initial)


@fused
def cumulative_prod(
    x: ArrayLike,
    /,
    axis: int | None = None,
    dtype: DTypeLike = None,
    *,
    include_initial: bool = False,
) -> Array:
    """The product up to and with each element, after a one if `include_initial`."""
    return _running("prod", x, axis, dtype, include_initial)


def _difference(x: Array, axis: int) -> Array:
    length = size_max(x.shape[axis] - 1, 0)
    later, earlier = narrow(x, axis, size_min(length, 1), length), narrow(x, axis, 0, length)
    return later != earlier if x.dtype.kind == "b" else later - earlier


@fused
def diff(
    x: ArrayLike,
    /,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike = None,
    append: ArrayLike = None,
) -> Array:
    """Each element less the one before it, `n` times over. For bools, whether the two differ."""
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    if operator.index(n) < 0:
        raise GraphError(f"the order of a difference cannot be negative, got {n}")
    if n and (prepend is not None or append is not None):
        parts = promoted(*(part for part in (prepend, x, append) if part is not None))
        edge = replaced(x.shape, axis, 1)
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    for _ in range(n):
        x = _difference(x, axis)
    return x if n else copied(x)
