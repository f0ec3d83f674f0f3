"""Division, powers, shifts and comparisons, with a result for every operand and no traps."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mgrt.kernel.functions import logarithm
from mgrt.kernel.functions.floats import (
    bits_of,
    copy_sign,
    exponent_bias,
    flip_sign,
    fraction_bits,
    is_finite,
    is_infinite,
    like,
    width,
)
from mgrt.kernel.scalar import (
    INT64,
    UINT64,
    Scalar,
    bitcast,
    const,
    convert,
    equal,
    floor,
    fma,
    is_float,
    minimum,
    not_equal,
    rarely,
    rem,
    select,
    sqrt,
    trunc,
)


def _is_signed(x: Scalar) -> bool:
    return x.dtype.kind != "u"


def multiply_add(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return fma(a, b, c) if is_float(a.dtype) else a * b + c


def sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, select(x < 0, -1, abs(x)) if _is_signed(x) else x)


def reciprocal(x: Scalar) -> Scalar:
    return 1 / x if is_float(x.dtype) else select(equal(abs(x), 1), x, 0)


def hypot(a: Scalar, b: Scalar) -> Scalar:
    # Scale by a power of two, so that the larger square is a normal float.
    larger = select(abs(a) > abs(b), abs(a), abs(b))
    edge, step = 2.0 ** (exponent_bias(a) // 3), like(a, 2.0 ** (exponent_bias(a) * 3 // 4))
    tiny, huge = larger < 1 / edge, larger > edge
    scale = select(tiny, step, select(huge, like(a, 1 / step.number), 1))
    undo = select(huge, step, select(tiny, like(a, 1 / step.number), 1))
    x, y = a * scale, b * scale
    return select(is_infinite(a) | is_infinite(b), math.inf, sqrt(fma(x, x, y * y)) * undo)


def compare(relation: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar) -> Scalar:
    """The relation between two values. Integers may differ in dtype, if one of them has 64 bits."""
    if a.dtype == b.dtype:
        return relation(a, b)
    if INT64 not in (a.dtype, b.dtype):
        return compare(relation, *(x if x.dtype == UINT64 else convert(x, INT64) for x in (a, b)))
    if b.dtype != INT64:
        return compare(lambda x, y: relation(y, x), b, a)
    limits = np.iinfo(a.dtype)
    if b.op == "const" and limits.min <= b.number <= limits.max:
        return relation(a, const(b.number, a.dtype))
    if a.dtype != UINT64:
        return relation(convert(a, INT64), b)
    return select(b < 0, relation(like(b, 0), b), relation(a, bitcast(b, UINT64)))


# Division


def _safe_divisor(b: Scalar) -> Scalar:
    """The integer `b`, but 1 for the two divisors that can trap: 0 and -1."""
    if b.op == "const":
        return like(b, 1) if b.number in (0, -1) else b
    return select(bits_of(b) + 1 <= 1 if _is_signed(b) else equal(b, 0), 1, b)


def _reduce_once(a: Scalar, b: Scalar) -> Scalar:
    """The exact remainder of nonnegative floats whose quotient is an exact integer's size."""
    rest = fma(-trunc(a / b), b, a)
    return select(a < b, a, select(rest < 0, rest + b, rest))


def _reduce_fully(a: Scalar, b: Scalar) -> Scalar:
    """The same for any quotient, by multiples of `b` that each take off a mantissa's length."""
    bits = fraction_bits(a)
    multiples = [b]
    for _ in range((2 * exponent_bias(a) + bits) // bits):
        multiples.append(multiples[-1] * 2.0**bits)
    for multiple in reversed(multiples):
        a = _reduce_once(a, multiple)
    return a


def fmod(a: Scalar, b: Scalar) -> Scalar:
    if not is_float(a.dtype):
        return rem(a, _safe_divisor(b))
    x, y = abs(a), abs(b)
    return flip_sign(
        rarely(x / y > 2.0 ** fraction_bits(a), _reduce_fully, (x, y), _reduce_once(x, y)), a
    )


def _overshoots(rest: Scalar, b: Scalar) -> Scalar:
    """Whether the truncated quotient that left `rest` is above the floor."""
    return not_equal(rest, 0) & ((rest < 0) ^ (b < 0))


def remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = fmod(a, b)
    if not _is_signed(a):
        return rest
    rest = select(_overshoots(rest, b), rest + b, rest)
    return copy_sign(rest, b) if is_float(a.dtype) else rest


def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    if is_float(a.dtype):
        return _floor_divide_floats(a, b)
    divisor = _safe_divisor(b)
    result = a / divisor
    if _is_signed(a):
        result = select(_overshoots(a - result * divisor, b), result - 1, result)
        result = select(equal(b, -1), -a, result)
    return select(equal(b, 0), 0, result)


def _floor_divide_floats(a: Scalar, b: Scalar) -> Scalar:
    # As in Python, it agrees with the exact remainder: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    rest = fmod(a, b)
    near = (a - rest) / b
    near = select(_overshoots(rest, b), near - 1, near)
    whole = select(near - floor(near) > 0.5, floor(near) + 1, floor(near))
    return select(equal(b, 0), a / b, copy_sign(whole, a / b))


# Powers


def _multiplied(x: Scalar, count: int) -> Scalar:
    if count < 2:
        return x if count else like(x, 1)
    half = _multiplied(x, count // 2)
    return half * half * x if count % 2 else half * half


def power(x: Scalar, y: Scalar) -> Scalar:
    known = y.number if y.op == "const" else math.nan
    if not is_float(x.dtype):
        return _multiplied(x, int(known)) if known >= 0 else _integer_power(x, y)
    if known in (0, 1, 2, 3, 4):
        return _multiplied(x, int(known))
    if known == -1:
        return 1 / x
    if known == 0.5:
        return select(is_finite(x), abs(sqrt(x)), abs(x))
    return logarithm.power(x, y)


def _power_of_bits(x: Scalar, y: Scalar, bits: int) -> Scalar:
    """`x` to the power that the lowest bits of `y` spell, by squaring."""
    result = like(x, 1)
    for _ in range(bits):
        result, x, y = select(equal(y & 1, 0), result, result * x), x * x, y >> 1
    return result


def _power_of_all_bits(x: Scalar, y: Scalar) -> Scalar:
    result = _power_of_bits(x, y, width(y))
    return select((y < 0) & not_equal(abs(x), 1), 0, result)


def _integer_power(x: Scalar, y: Scalar) -> Scalar:
    return rarely(bits_of(y) >= 64, _power_of_all_bits, (x, y), _power_of_bits(x, y, 6))


# Shifts. A count that is negative, or not below the width, shifts every bit out.


def _capped(count: Scalar) -> Scalar:
    if count.op == "const":
        return like(count, min(bits_of(count).number, width(count) - 1))
    return bitcast(minimum(bits_of(count), width(count) - 1), count.dtype)


def shift_left(x: Scalar, count: Scalar) -> Scalar:
    return select(bits_of(count) < width(x), x << _capped(count), 0)


def shift_right(x: Scalar, count: Scalar) -> Scalar:
    shifted = x >> _capped(count)
    return shifted if _is_signed(x) else select(count < width(x), shifted, 0)
