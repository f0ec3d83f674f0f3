"""Diagonals, and the products of two vectors that sum nothing."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_size, size_max, size_min
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    as_array,
    device_of,
    fused,
    promoted,
    same_size,
)
from mgrt.ops.creation import arange, eye
from mgrt.ops.dtypes import astype, bool_, widened
from mgrt.ops.manipulation import moveaxis, reshape, stack, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives.elementwise import where


@fused
def diagonal(x: ArrayLike, /, offset: Length = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A copy of the diagonal that is `offset` above the main one of two axes, as a last axis."""
    x, offset = moveaxis(x, (axis1, axis2), (-2, -1)), as_size(offset)
    *others, rows, columns = x.shape
    row, column = size_max(-offset, 0), size_max(offset, 0)
    length = size_max(size_min(rows - row, columns - column), 0)
    places = arange(length, device=device_of(x)) * (columns + 1) + (row * columns + column)
    return take(reshape(x, (*others, rows * columns)), places, -1)


@fused
def trace(x: ArrayLike, /, offset: Length = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum of a `diagonal`."""
    return statistics.sum(diagonal(x, offset, axis1, axis2), -1)


@fused
def diag(x: ArrayLike, /, k: Length = 0) -> Array:
    """A square matrix with a vector on its diagonal `k`, or that `diagonal` of a matrix."""
    x, offset = as_array(x), as_size(k)
    if x.ndim == 2:
        return diagonal(x, offset)
    if x.ndim != 1:
        raise GraphError(f"diag takes a vector or a matrix, got the shape {x.shape}")
    by_column = pad(x, (size_max(offset, 0), size_max(-offset, 0)))
    return where(eye(by_column.size, k=offset, dtype=bool_, device=device_of(x)), by_column, False)


@fused
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of the products of each element of `x1` with each of `x2`."""
    a, b = promoted(x1, x2)
    return reshape(a, (a.size, 1)) * reshape(b, (1, b.size))


@fused
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross products of the vectors of three along an axis. The other axes broadcast."""
    given = [moveaxis(x, axis, -1) for x in promoted(x1, x2)]
    for x in given:
        if not same_size(x.shape[-1], 3):
            raise GraphError(f"a cross product needs vectors of 3, got {x.shape[-1]}")
    a, b = ([widened(x)[..., i] for i in range(3)] for x in given)
    parts = [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]
    return astype(stack(parts, axis), given[0].dtype)
