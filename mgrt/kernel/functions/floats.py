"""The parts of floats, and the steps that several functions share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from mgrt.kernel import scalar
from mgrt.kernel.scalar import Operand, Scalar, bitcast, equal, fma, not_equal, select

# Numbers for float32 and for float64.
Table = Mapping[np.dtype, Sequence[float]]


def fraction_bits(x: Scalar) -> int:
    return int(np.finfo(x.dtype).nmant)


def exponent_bias(x: Scalar) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def width(x: Scalar) -> int:
    return 8 * x.dtype.itemsize


def bits_of(x: Scalar) -> Scalar:
    return bitcast(x, np.dtype(f"uint{width(x)}"))


def signed_bits_of(x: Scalar) -> Scalar:
    return bitcast(x, np.dtype(f"int{width(x)}"))


def like(x: Scalar, value: float) -> Scalar:
    return scalar.const(value, x.dtype)


def is_nan(x: Scalar) -> Scalar:
    return not_equal(x, x)


def is_infinite(x: Scalar) -> Scalar:
    return equal(abs(x), math.inf)


def is_finite(x: Scalar) -> Scalar:
    return abs(x) < math.inf


def sign_bit(x: Scalar) -> Scalar:
    return signed_bits_of(x) < 0


def flip_sign(x: Scalar, by: Scalar) -> Scalar:
    """`x`, negated if the sign bit of `by` is set."""
    return bitcast(bits_of(x) ^ (bits_of(by) & (1 << width(x) - 1)), x.dtype)


def copy_sign(magnitude: Scalar, sign: Scalar) -> Scalar:
    return flip_sign(abs(magnitude), sign)


def next_after(dtype: np.dtype, x: Scalar, towards: Scalar) -> Scalar:
    """The neighbour of `x` among the values of `dtype`."""
    bits = bits_of(scalar.cast(x, dtype))
    from_zero = (bits_of(scalar.cast(towards, dtype)) & (1 << width(bits) - 1)) | 1
    moved = select(equal(x, 0), from_zero, select((x < towards) ^ (x < 0), bits + 1, bits - 1))
    result = select(equal(x, towards), towards, scalar.widen(bitcast(moved, dtype)))
    return select(is_nan(x) | is_nan(towards), math.nan, result)


def clamp(x: Scalar, low: float, high: float) -> Scalar:
    return scalar.minimum(scalar.maximum(x, low), high)


def polynomial(table: Table, x: Scalar, *lowest: Operand) -> Scalar:
    """Horner's rule on the table's coefficients, highest first, and then on any `lowest`."""
    first, *rest = table[x.dtype]
    return reduce(lambda total, term: fma(total, x, term), (*rest, *lowest), like(x, first))


def odd_polynomial(table: Table, x: Scalar) -> Scalar:
    """x + x**3 * P(x**2)."""
    # Adding zero costs nothing, and turns a product of -0.0 into +0.0, so that -0.0 stays -0.0.
    return fma(polynomial(table, x * x, 0.0), x, x)


def rounder(x: Scalar) -> float:
    """Adding this to a small float rounds it to an integer, which is then in the lowest bits."""
    return 1.5 * 2.0 ** fraction_bits(x)


def nearest_integer(x: Scalar, factor: Operand, offset: int = 0) -> tuple[Scalar, Scalar]:
    """The integer n nearest to x * factor, and 2 ** (n + offset), which must be a normal float."""
    magic = rounder(x) + exponent_bias(x) + offset
    shifted = fma(x, factor, magic)
    return shifted - magic, bitcast(bits_of(shifted) << fraction_bits(x), x.dtype)


def subtract_multiple(x: Scalar, n: Scalar, pieces: Table, scale: float = 1) -> Scalar:
    """x - n * scale * c, for a constant c in pieces and a scale that is a power of two."""
    return reduce(lambda rest, piece: fma(n, -piece * scale, rest), pieces[x.dtype], x)
