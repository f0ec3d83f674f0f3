"""Arithmetic that has to look at its arguments before it can name a primitive."""

from __future__ import annotations

import numpy as np

from mgrt.ops.arguments import Array, ArrayLike, as_array, copied, fused, type_of
from mgrt.ops.creation import zeros_like
from mgrt.ops.primitives.elementwise import clamp, maximum, minimum, next_after
from mgrt.ops.primitives.promotion import promote_to_float


def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Array:
    """`x` held between two bounds, either of which may be None. NaN stays NaN."""
    if (type(min) is int or type(max) is int) and getattr(type_of(x), "kind", "f") in "iu":
        # An int beyond the dtype's range cannot be converted, and is no bound at all.
        limits = np.iinfo(type_of(x))
        min = None if type(min) is int and min < limits.min else min
        max = None if type(max) is int and max > limits.max else max
    if min is None:
        return copied(as_array(x)) if max is None else minimum(x, max)
    return maximum(x, min) if max is None else clamp(x, min, max)


@fused
def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The float that is next to x1 in the direction of x2."""
    return next_after[promote_to_float(type_of(x1), type_of(x2)).name](x1, x2)


def real(x: ArrayLike, /) -> Array:
    """The real part, which is `x` itself."""
    return as_array(x)


def imag(x: ArrayLike, /) -> Array:
    """The imaginary part, which is zero."""
    return zeros_like(x)


@fused
def conj(x: ArrayLike, /) -> Array:
    """The complex conjugate, which is a copy of `x`."""
    return copied(as_array(x))
