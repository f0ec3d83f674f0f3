"""Arithmetic that has to look at its arguments before it can name a primitive."""

from __future__ import annotations

import math
import operator
import sys

import numpy as np

from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    as_array,
    converted,
    copied,
    device_of,
    fused,
    type_of,
)
from mgrt.ops.creation import zeros_like
from mgrt.ops.dtypes import as_reals, astype, finfo, widened
from mgrt.ops.primitives.elementwise import (
    clamp,
    isfinite,
    isnan,
    maximum,
    minimum,
    nearest,
    next_after,
    where,
)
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
def round(x: ArrayLike, /, decimals: int = 0) -> Array:
    """`x` rounded to so many decimals, ties to even. As in NumPy, it is scaled to do so."""
    x, places = as_array(x), operator.index(decimals)
    if places == 0 or (places > 0 and not is_float(x.dtype)):
        return nearest(x)
    scale = 10.0 ** abs(places) if abs(places) <= sys.float_info.max_10_exp else math.inf
    wide = widened(x)
    scaled = wide * scale if places > 0 else wide / scale
    whole = nearest(scaled)
    rounded = whole / scale if places > 0 else where(whole == 0, whole, whole * scale)
    return astype(where(isfinite(scaled), rounded, wide), x.dtype)


@fused
def isclose(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    *,
    equal_nan: bool = False,
) -> Array:
    """Whether |x1 - x2| <= atol + rtol * |x2|. An infinity is close only to itself."""
    a, b = map(widened, as_reals(x1, x2))
    close = (abs(a - b) <= atol + rtol * abs(b)) & isfinite(b) | (a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@fused
def nan_to_num(
    x: ArrayLike, /, *, nan: float = 0.0, posinf: ArrayLike = None, neginf: ArrayLike = None
) -> Array:
    """`x` with numbers in place of NaN and the infinities: by default 0 and the dtype's limits."""
    x = as_array(x)
    if not is_float(x.dtype):
        return copied(x)
    limits = finfo(x.dtype)
    given = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    other, high, low = (converted(value, x.dtype, device_of(x)) for value in given)
    return where(isfinite(x), x, where(isnan(x), other, where(x > 0, high, low)))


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
