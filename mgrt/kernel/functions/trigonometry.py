"""The circular functions and their inverses."""

from __future__ import annotations

import math

from mgrt.kernel.functions import coefficients as tables
from mgrt.kernel.functions.floats import (
    bits_of,
    clamp,
    exponent_bias,
    flip_sign,
    fraction_bits,
    odd_polynomial,
    rounder,
    sign_bit,
    subtract_multiple,
    width,
)
from mgrt.kernel.scalar import (
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    Scalar,
    bitcast,
    const,
    convert,
    equal,
    fma,
    rarely,
    select,
    sqrt,
)

# An angle as n * unit + r: the remainder r, and a float whose sign bit says whether n is odd.
Reduced = tuple[Scalar, Scalar]


def _is_huge(x: Scalar) -> Scalar:
    """Whether three pieces of pi are too few to reduce `x`."""
    return abs(x) > (2.0**16 if x.dtype == FLOAT32 else 2.0**40)


def _reduce(x: Scalar, *, halves: bool = False, ahead: bool = False) -> Reduced:
    """In units of pi, or of its `halves`; of the angle x, or of the one half a unit `ahead`."""
    scale, magic = 0.5 if halves else 1.0, rounder(x)
    inverse = 1 / (math.pi * scale)
    shifted = fma(x, inverse, 0.5) + magic if ahead else fma(x, inverse, magic)
    n = shifted - magic
    parity = bitcast(bits_of(shifted) << (width(x) - 1), x.dtype)
    return subtract_multiple(x, n - 0.5 if ahead else n, tables.PI, scale), parity


def _reduce_huge(x: Scalar, *, halves: bool = False, ahead: bool = False) -> Reduced:
    """`_reduce` by Payne and Hanek's method, in integers."""
    high, low = _turns(abs(x), halves)
    high += (ahead << 62) + (1 << 62)  # the second rounds n, which is the top bit, to the nearest
    parity = convert(bitcast(high & (1 << 63) | 1, INT64), x.dtype)
    # The rest is split in two signed parts of which the first is exact, so that nothing cancels.
    whole = bitcast((high & ((1 << 63) - 1)) - (1 << 62) + (low >> 63), INT64)
    head = (whole + 512) & -1024
    tail = fma(convert(bitcast(low, INT64), FLOAT64), 2.0**-64, convert(whole - head, FLOAT64))
    first, second = (piece * 2.0 ** -(63 + halves) for piece in tables.PI[FLOAT64][:2])
    head = convert(head, FLOAT64)
    r = convert(fma(head, first, fma(tail, first, head * second)), x.dtype)
    return r + (x - x), parity  # an infinite angle gives NaN


def _turns(x: Scalar, doubled: bool) -> tuple[Scalar, Scalar]:
    """The first 128 binary places of x / 2pi, or of twice that, as two words."""
    bits, places = convert(bits_of(x), UINT64), fraction_bits(x)
    mantissa = (bits & ((1 << places) - 1)) | (1 << places)
    # x is mantissa * 2**e. The places of 1 / pi that this makes whole turns are skipped, and a
    # word of zeros in front allows for a negative e.
    origin = exponent_bias(x) + places + 1 - doubled - 64
    skipped = (bits >> places) - origin
    last = (2 * exponent_bias(x) - origin) // 64
    table = [const(word, UINT64) for word in (0, *tables.INVERSE_PI)]
    words = table[:4]
    for start in range(1, last + 1):
        reached = skipped >= 64 * start
        words = [select(reached, table[start + i], word) for i, word in enumerate(words)]
    shift = skipped & 63
    window = [(words[i] << shift) | ((words[i + 1] >> 1) >> (63 - shift)) for i in range(3)]

    low = mantissa * window[1] + (carried := _high_product(mantissa, window[2]))
    carry = convert(low < carried, UINT64)
    return mantissa * window[0] + _high_product(mantissa, window[1]) + carry, low


def _high_product(a: Scalar, b: Scalar) -> Scalar:
    """The upper word of the product of two words."""
    mask = (1 << 32) - 1
    inner = (a >> 32) * (b & mask) + (((a & mask) * (b & mask)) >> 32)
    outer = (a & mask) * (b >> 32) + (inner & mask)
    return (a >> 32) * (b >> 32) + (inner >> 32) + (outer >> 32)


def _sine(r: Scalar, parity: Scalar) -> Scalar:
    # Rounding can carry the peak past 1, and then a later acos or sqrt would give NaN.
    return clamp(odd_polynomial(tables.SIN, flip_sign(r, parity)), -1, 1)


def _tangent(r: Scalar, parity: Scalar) -> Scalar:
    t = odd_polynomial(tables.TAN, r)
    return select(sign_bit(parity), -1 / t, t)


def _huge_sin(x: Scalar) -> Scalar:
    return flip_sign(_sine(*_reduce_huge(x)), x)


def _huge_cos(x: Scalar) -> Scalar:
    return _sine(*_reduce_huge(x, ahead=True))


def _huge_tan(x: Scalar) -> Scalar:
    return flip_sign(_tangent(*_reduce_huge(x, halves=True)), x)


def sin(x: Scalar) -> Scalar:
    return rarely(_is_huge(x), _huge_sin, (x,), _sine(*_reduce(x)))


def cos(x: Scalar) -> Scalar:
    return rarely(_is_huge(x), _huge_cos, (x,), _sine(*_reduce(x, ahead=True)))


def tan(x: Scalar) -> Scalar:
    return rarely(_is_huge(x), _huge_tan, (x,), _tangent(*_reduce(x, halves=True)))


def _arc(x: Scalar) -> tuple[Scalar, Scalar]:
    """Whether |x| is near 1; and there half of acos(|x|), elsewhere asin(x)."""
    steep = abs(x) > 0.5
    return steep, odd_polynomial(tables.ASIN, select(steep, sqrt(fma(abs(x), -0.5, 0.5)), x))


def asin(x: Scalar) -> Scalar:
    steep, arc = _arc(x)
    return select(steep, flip_sign(fma(arc, -2, math.pi / 2), x), arc)


def acos(x: Scalar) -> Scalar:
    steep, arc = _arc(x)
    return select(steep, select(x < 0, fma(arc, -2, math.pi), arc + arc), math.pi / 2 - arc)


def _first_quadrant(steep: Scalar, ratio: Scalar) -> Scalar:
    """The angle with a slope of `ratio`, at most 1, or where `steep` of its reciprocal."""
    angle = odd_polynomial(tables.ATAN, ratio)
    return select(steep, math.pi / 2 - angle, angle)


def atan(x: Scalar) -> Scalar:
    steep = abs(x) > 1
    return flip_sign(_first_quadrant(steep, select(steep, 1 / abs(x), abs(x))), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    steep = abs(y) > abs(x)
    ratio = select(steep, abs(x), abs(y)) / select(steep, abs(y), abs(x))
    # Two zeros lie on the x axis, and two infinities on the diagonal.
    ratio = select(equal(abs(x), abs(y)), convert(abs(x) > 0, x.dtype), ratio)
    angle = _first_quadrant(steep, ratio)
    return flip_sign(select(sign_bit(x), math.pi - angle, angle), y)
