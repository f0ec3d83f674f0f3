"""log, and the functions that are built on it."""

from __future__ import annotations

import math

import numpy as np

from mgrt.kernel.functions import coefficients as tables
from mgrt.kernel.functions.exponential import LN2, exp, exp_limit
from mgrt.kernel.functions.floats import (
    bits_of,
    flip_sign,
    fraction_bits,
    is_finite,
    like,
    polynomial,
    sign_bit,
    signed_bits_of,
)
from mgrt.kernel.scalar import (
    INT32,
    Scalar,
    bitcast,
    convert,
    equal,
    fma,
    maximum,
    not_equal,
    rarely,
    select,
    sqrt,
    trunc,
)

# A number with twice the precision: a float, and what its rounding left out.
Pair = tuple[Scalar, Scalar]


def _smallest_normal(x: Scalar) -> float:
    return float(np.finfo(x.dtype).smallest_normal)


def _split_normal(x: Scalar) -> tuple[Scalar, Scalar]:
    """The e and m in [sqrt(1/2), sqrt(2)) for which a positive normal `x` is m * 2**e."""
    origin = signed_bits_of(like(x, math.sqrt(0.5)))
    distance = signed_bits_of(x) - origin
    mantissa = bitcast((distance & ((1 << fraction_bits(x)) - 1)) + origin, x.dtype)
    return convert(convert(distance >> fraction_bits(x), INT32), x.dtype), mantissa


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """`_split_normal` for denormals too."""
    denormal = x < _smallest_normal(x)
    exponent, mantissa = _split_normal(select(denormal, x * 2.0**64, x))
    return select(denormal, exponent - 64, exponent), mantissa


def _with_special_values(x: Scalar, result: Scalar) -> Scalar:
    outside = select(equal(x, 0), like(x, -math.inf), math.nan)
    return select(x > 0, select(x < math.inf, result, x), outside)


def _log_near_one(mantissa: Scalar) -> Scalar:
    f = mantissa - 1
    return fma(polynomial(tables.LOG, f), f * f, f)


def _log_of_parts(exponent: Scalar, mantissa: Scalar) -> Scalar:
    return fma(exponent, LN2, _log_near_one(mantissa))


def _log_of_any(x: Scalar) -> Scalar:
    return _with_special_values(x, _log_of_parts(*_split(x)))


def _is_unusual(x: Scalar) -> Scalar:
    """One unsigned comparison finds zeros, denormals, negatives, infinity and NaN."""
    least, infinity = (bits_of(like(x, v)).number for v in (_smallest_normal(x), math.inf))
    return bits_of(x) - least >= infinity - least


def log(x: Scalar) -> Scalar:
    return rarely(_is_unusual(x), _log_of_any, (x,), _log_of_parts(*_split_normal(x)))


def log2(x: Scalar) -> Scalar:
    exponent, mantissa = _split(x)
    return _with_special_values(x, fma(_log_near_one(mantissa), 1 / LN2, exponent))


def log10(x: Scalar) -> Scalar:
    # With the extra precision, powers of ten give whole numbers.
    (high, low), (first, second) = _log_pair(*_split(x)), tables.LOG10_E[x.dtype]
    return _with_special_values(x, fma(high, first, fma(high, second, low * first)))


def log1p(x: Scalar) -> Scalar:
    total = x + 1
    result = _log_of_parts(*_split_normal(total)) + (x - (total - 1)) / total
    return select(equal(x, 0), x, _with_special_values(total, result))


def logaddexp(a: Scalar, b: Scalar) -> Scalar:
    # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp(-abs(select(equal(a, b), 0, a - b))))


def _log1p_or_doubled(x: Scalar, usual: Scalar) -> Scalar:
    """log1p(usual); but log(2x) where x is so large that they are equal, and x * x may overflow."""
    large = x > 2.0 ** (fraction_bits(x) + 1)
    result = log1p(select(large, x, usual))
    return select(large, result + LN2, result)


def asinh(x: Scalar) -> Scalar:
    return flip_sign(_log1p_or_doubled(abs(x), abs(x) + x * x / (1 + sqrt(fma(x, x, 1)))), x)


def acosh(x: Scalar) -> Scalar:
    t = x - 1
    return select(x < 1, math.nan, _log1p_or_doubled(x, t + sqrt(fma(t, t, t + t))))


def atanh(x: Scalar) -> Scalar:
    a = abs(x)
    return flip_sign(log1p((a + a) / (1 - a)) * 0.5, x)


def _exact_sum(larger: Scalar, smaller: Scalar) -> Pair:
    total = larger + smaller
    return total, smaller - (total - larger)


def _exact_product(a: Scalar, b: Scalar | float) -> Pair:
    product = a * b
    return product, fma(a, b, -product)


def _series_argument(mantissa: Scalar) -> Pair:
    """s = (m - 1) / (m + 1), for which log(m) = 2s + 2s**3 / 3 + s**5 P(s**2)."""
    f, inverse = mantissa - 1, 1 / (mantissa + 1)
    s = f * inverse
    return s, fma(-s, f, fma(s, -2, f)) * inverse


def _log_in_two_terms(exponent: Scalar, mantissa: Scalar) -> Pair:
    """The logarithm of a split number, as an exact leading term and a rounded rest."""
    s, s_low = _series_argument(mantissa)
    square, (ln2, ln2_low) = s * s, tables.LN2[s.dtype]
    high, error = _exact_sum(exponent * ln2, s + s)
    low = fma(s_low, fma(square, 2, 2), fma(exponent, ln2_low, error))  # times the derivative
    return high, fma(square * s, polynomial(tables.LOG_PAIR, square, 2 / 3), low)


def _log_pair(exponent: Scalar, mantissa: Scalar) -> Pair:
    """The same with the cubic term exact too, which gives about eleven bits more than the dtype."""
    s, s_low = _series_argument(mantissa)
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(square, s)
    two_thirds, two_thirds_low = tables.TWO_THIRDS[s.dtype]
    cubic, low = _exact_product(cube, two_thirds)
    low = fma(fma(square_low, s, cube_low), two_thirds, low)
    low = fma(s_low, fma(square + square, square + 1, 2), low)  # times the derivative

    ln2, ln2_low = tables.LN2[s.dtype]
    high, first_error = _exact_sum(exponent * ln2, s + s)
    high, second_error = _exact_sum(high, cubic)
    low = fma(exponent, ln2_low, low + first_error + second_error)
    return _exact_sum(high, fma(cube, polynomial(tables.LOG_PAIR, square, two_thirds_low), low))


def _power_of_any(magnitude: Scalar, y: Scalar) -> Scalar:
    high, low = _log_pair(*_split(magnitude))
    product, tail = _exact_product(_with_special_values(magnitude, high), y)
    result = exp(product, select(abs(product) < exp_limit(y), fma(low, y, tail), 0))
    return select(equal(magnitude, 1) | equal(y, 0), 1, result)


def _power_of_negative(x: Scalar, y: Scalar, of_magnitude: Scalar) -> Scalar:
    fractional, half = not_equal(trunc(y), y), y * 0.5
    result = select(~fractional & not_equal(trunc(half), half), -of_magnitude, of_magnitude)
    return select(fractional & (x < 0) & is_finite(x), math.nan, result)


def power(x: Scalar, y: Scalar) -> Scalar:
    """C's `pow`."""
    high, low = _log_in_two_terms(*_split_normal(abs(x)))
    rest = low * y
    product = fma(high, y, rest)
    tail = fma(high, y, -product) + rest
    # While the rest is this small, its rounding costs the result under two ulp. NaN fails too.
    is_precise = abs(rest) + abs(tail) < 0.5
    result = rarely(
        _is_unusual(abs(x)) | ~is_precise, _power_of_any, (abs(x), y), exp(product, tail)
    )
    return rarely(sign_bit(x), _power_of_negative, (x, y, result), result)
