"""Arithmetic that has to look at its arguments before it can name a primitive."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt.ops.arguments import Array, ArrayLike, as_array, copied, promoted, type_of
from mgrt.ops.manipulation import expand_dims, squeeze
from mgrt.ops.primitives import contractions
from mgrt.ops.primitives.elementwise import clamp, maximum, minimum, next_after
from mgrt.ops.primitives.promotion import promote_to_float


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 @ x2. Leading axes broadcast; a vector is a row on the left and a column on the right."""
    a, b = promoted(x1, x2)
    if a.ndim == 0 or b.ndim == 0:
        raise GraphError(f"matmul needs operands with an axis, got shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    return contractions.matmul.apply((a, b))


def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """`x` held between two bounds, either of which may be None. NaN stays NaN."""
    if min is None:
        return copied(as_array(x)) if max is None else minimum(x, max)
    return maximum(x, min) if max is None else clamp(x, min, max)


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The float that is next to x1 in the direction of x2."""
    return next_after[promote_to_float(type_of(x1), type_of(x2))](x1, x2)
