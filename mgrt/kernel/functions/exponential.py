"""exp, and the functions that grow or saturate as it does."""

from __future__ import annotations

import math
from functools import reduce

from mgrt.kernel.functions import coefficients as tables
from mgrt.kernel.functions.floats import (
    clamp,
    exponent_bias,
    flip_sign,
    fraction_bits,
    nearest_integer,
    odd_polynomial,
    polynomial,
    rounder,
    signed_bits_of,
    subtract_multiple,
)
from mgrt.kernel.scalar import Scalar, fma, lookup, minimum, select

LN2 = math.log(2)


def exp_limit(x: Scalar) -> float:
    """Well beyond where exp(x) and exp(-x) leave the floats, even the denormal ones."""
    return 2 * (exponent_bias(x) - 3) * LN2


def _exp_factors(x: Scalar, tail: Scalar | None = None) -> tuple[Scalar, Scalar]:
    """Two floats whose product is exp(x + tail), and which are in range even if it is not."""
    # x = 2n ln(2) + r. Scaling twice by 2**n overflows and underflows just as it should, and that
    # is cheaper than the two more terms that the doubled range of r costs.
    x = clamp(x, -exp_limit(x), exp_limit(x))
    n, scale = nearest_integer(x, 0.5 / LN2)
    r = subtract_multiple(x, n, tables.LN2, 2)
    return polynomial(tables.EXP, r if tail is None else r + tail, 1.0) * scale, scale


def exp(x: Scalar, tail: Scalar | None = None) -> Scalar:
    """e ** (x + tail), where the tail is a correction to the last bits of `x`."""
    rest, scale = _exp_factors(x, tail)
    return rest * scale


def _half_exp(x: Scalar) -> Scalar:
    rest, scale = _exp_factors(x)
    return rest * (scale * 0.5)


def _saturation(x: Scalar) -> float:
    """Where exp(x) is so large that adding 1 is lost in rounding."""
    return (fraction_bits(x) + 4) * LN2


def expm1(x: Scalar) -> Scalar:
    held = clamp(x, -_saturation(x), (exponent_bias(x) + 1.25) * LN2)
    # Half of the result is computed, as 2**n may overflow where the result does not.
    n, half_scale = nearest_integer(held, 1 / LN2, -1)
    r = subtract_multiple(held, n, tables.LN2)
    half = fma(fma(polynomial(tables.EXPM1, r), r * r, r), half_scale, half_scale - 0.5)
    return select(abs(x) < 2.0**-60, x, half + half)


def sigmoid(x: Scalar) -> Scalar:
    # e / (e + 1), both scaled so that e = exp(x) is a normal float where the result is denormal.
    headroom = 64
    x = clamp(x, -(exponent_bias(x) + headroom - 2) * LN2, _saturation(x))
    n, scale = nearest_integer(x, 1 / LN2, headroom)
    rest = polynomial(tables.SIGMOID, subtract_multiple(x, n, tables.LN2), 1.0)
    return rest * scale / fma(rest, scale, 2.0**headroom)


def tanh(x: Scalar) -> Scalar:
    # With x = n ln(2) / 2 + r, the addition formula on tanh(x - r) = (2**n - 1) / (2**n + 1).
    # One piece of ln(2) is enough: as n grows, the result depends ever less on r.
    x = clamp(x, -_saturation(x) / 2, _saturation(x) / 2)
    n, scale = nearest_integer(x, 2 / LN2)
    t = odd_polynomial(tables.TANH, fma(n, -LN2 / 2, x))
    below, above = -(1 - scale), scale + 1  # the first is -0.0 for n = 0, which keeps -0.0
    return fma(above, t, below) / fma(below, t, above)


def sinh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    return select(abs(x) < 2, odd_polynomial(tables.SINH, x), flip_sign(half - 0.25 / half, x))


def cosh(x: Scalar) -> Scalar:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def erf(x: Scalar) -> Scalar:
    # 1 - 2**u, where u = |x| P(|x|) = n + r. Computed as expm1 is, one formula serves small and
    # large x alike. A plain rational function is shorter, but its rounding errors pass 4 ulp.
    a = minimum(abs(x), tables.ERF_LIMIT[x.dtype])
    slope = polynomial(tables.ERF, a)
    n, scale = nearest_integer(a, slope)
    r = fma(a, slope, -n)
    return flip_sign(fma(r * scale, polynomial(tables.EXP2M1, r), 1 - scale), x)


def erf_plus_one(x: Scalar, factor: float, pieces: int) -> Scalar:
    """1 + erf(factor * x) in float32, from a short polynomial for each piece of the range.

    The sum hides erf's relative accuracy near zero, which is what makes `erf` long.
    """
    scale = factor * (pieces - 1.5) / tables.ERFC_LIMIT
    a = minimum(abs(x), (pieces - 1) / scale)
    shifted = fma(a, scale, rounder(x))
    r = fma(a, scale, rounder(x) - shifted)
    terms = (lookup(table, signed_bits_of(shifted)) for table in tables.ERFC_PIECES[pieces])
    erfc = reduce(lambda total, term: fma(total, r, term), terms)
    return select(x < 0, erfc, 2 - erfc)
