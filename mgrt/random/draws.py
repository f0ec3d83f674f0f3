"""The distributions. Each takes a generator's state, and advances it by the size of its draw."""

from __future__ import annotations

import math

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.env import env
from mgrt.kernel.scalar import is_float
from mgrt.ops import astype, cos, finfo, isfinite, log, sqrt
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    DTypeLike,
    ShapeLike,
    converted,
    device_of,
    fused,
)
from mgrt.ops.dtypes import float32, float64, int64
from mgrt.ops.manipulation import broadcast_to
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.primitives.elementwise import multiply_add, where
from mgrt.random.streams import as_word, fresh_words, outline_of_draw, strong

_LOW_HALF = 2**32 - 1


def _float(dtype: DTypeLike) -> np.dtype:
    dtype = env.default_float if dtype is None else as_dtype(dtype)
    if not is_float(dtype):
        raise TypeError(f"expected a floating-point dtype, got {dtype}")
    return dtype


def _working(dtype: np.dtype) -> np.dtype:
    return float64 if dtype == float64 else float32


def _unit(word: Array, dtype: np.dtype) -> Array:
    """The top bits of a word as a fraction of 1, which `dtype` holds exactly."""
    bits = 1 - round(math.log2(finfo(dtype).eps))
    whole = astype(word >> (64 - bits), int64 if bits > 31 else "int32")
    return astype(whole, _working(dtype)) * 2.0**-bits


def _tail(word: Array, working: np.dtype) -> Array:
    """A fraction in (0, 1], to take the logarithm of. In float32, from the low half of a word."""
    if working == float64:
        return 1 - _unit(word, working)
    # 31 bits rather than 24, with which a normal draw reaches 6.6 instead of 5.8.
    return (astype(astype(word & (_LOW_HALF >> 1), "int32"), working) + 0.5) * 2.0**-31


def _fitted(parameter: ArrayLike, shaped: Array, dtype: np.dtype) -> Array:
    return broadcast_to(converted(parameter, _working(dtype), device_of(shaped)), shaped.shape)


def _scale(given: ArrayLike, shaped: Array, dtype: np.dtype) -> Array:
    scale = converted(given, _working(dtype), device_of(shaped))
    checked: Array = refusing(scale, scale < 0, "the scale of a distribution cannot be negative")
    return checked


@fused
def random(state: Array, size: ShapeLike | None, dtype: DTypeLike) -> Array:
    shaped, dtype = outline_of_draw(state, size), _float(dtype)
    return astype(_unit(fresh_words(state, shaped)[0], dtype), dtype)


@fused
def uniform(
    state: Array, size: ShapeLike | None, low: ArrayLike, high: ArrayLike, dtype: DTypeLike
) -> Array:
    shaped, dtype = outline_of_draw(state, size, low, high), _float(dtype)
    low, high = (converted(end, _working(dtype), device_of(shaped)) for end in (low, high))
    span = high - low
    span = refusing(span, (span < 0) | ~isfinite(span), "uniform needs finite bounds, low <= high")
    share = _unit(fresh_words(state, shaped)[0], dtype)
    return astype(multiply_add(share, _fitted(span, shaped, dtype), low), dtype)


@fused
def normal(
    state: Array, size: ShapeLike | None, loc: ArrayLike, scale: ArrayLike, dtype: DTypeLike
) -> Array:
    """Box and Muller's transform. float32 takes its radius and its angle from a single word."""
    shaped, dtype = outline_of_draw(state, size, loc, scale), _float(dtype)
    working, scale = _working(dtype), _scale(scale, shaped, dtype)
    first, second = fresh_words(state, shaped)
    turn = _unit(second if working == float64 else first, working)
    standard = sqrt(log(_tail(first, working)) * -2) * cos(turn * math.tau)
    loc, scale = _fitted(loc, shaped, dtype), _fitted(scale, shaped, dtype)
    return astype(multiply_add(standard, scale, loc), dtype)


@fused
def exponential(state: Array, size: ShapeLike | None, scale: ArrayLike, dtype: DTypeLike) -> Array:
    shaped, dtype = outline_of_draw(state, size, scale), _float(dtype)
    scale = _fitted(_scale(scale, shaped, dtype), shaped, dtype)
    return astype(abs(log(_tail(fresh_words(state, shaped)[0], _working(dtype)))) * scale, dtype)


BAD_BOUNDS = "the range of integers is empty, or has values that {} does not hold"


@fused
def integers(
    state: Array,
    size: ShapeLike | None,
    low: ArrayLike,
    high: ArrayLike,
    dtype: DTypeLike,
    endpoint: bool,
) -> Array:
    """The span times a fraction of 128 bits, so the bias is below 2**-64 with no rejection."""
    if is_float(dtype := as_dtype(dtype)):
        raise TypeError(f"integers needs an integer or bool dtype, got {dtype}")
    shaped = outline_of_draw(state, size, low, high)
    low, high = (strong(bound, device_of(shaped)) for bound in (low, high))
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    wrong = (low > high if endpoint else low >= high) | (low < least)
    wrong = wrong | ((high if endpoint else high - 1) > np.uint64(most))
    start = refusing(as_word(low), wrong, BAD_BOUNDS.format(dtype))
    span = broadcast_to(as_word(high) - start + int(endpoint), shaped.shape)
    first, second = fresh_words(state, shaped)
    carried = _high_product(second, span)
    offset = _high_product(first, span) + (first * span + carried < carried)
    return astype(start + where(span == 0, first, offset), dtype)  # 0 stands for 2**64


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits of the product of two words."""
    a_low, a_high, b_low, b_high = a & _LOW_HALF, a >> 32, b & _LOW_HALF, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    other = a_low * b_high + (middle & _LOW_HALF)
    return a_high * b_high + (middle >> 32) + (other >> 32)
