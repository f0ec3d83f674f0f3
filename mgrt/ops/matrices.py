"""Diagonals and triangles, and the products of two vectors that are no contraction."""

from __future__ import annotations

import sys

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_size, size_max, size_min
from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.kernel.scalar import is_float
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    Length,
    as_array,
    as_shape,
    check_scalar,
    device_of,
    fused,
    promoted,
    same_size,
)
from mgrt.ops.creation import creation_dtype, outline
from mgrt.ops.dtypes import astype, bool_, widened
from mgrt.ops.manipulation import moveaxis, reshape, stack, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives.elementwise import where
from mgrt.ops.primitives.movement import positions
from mgrt.ops.ranges import arange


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
    return _EYE.apply((outline(shape, device), _offset(k)), (creation_dtype(dtype, 0.0),))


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
