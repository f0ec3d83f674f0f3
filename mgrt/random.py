"""Random numbers that are the same on every node, eagerly and compiled.

A generator is a key and a counter in a Tensor. Element `i` of a draw is a hash of the key and of
`counter + i`, and the draw then adds its size to the counter. That is an ordinary write, so a
compiled function that captures the generator advances it at every run and every loop step.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.env import env
from mgrt._core.errors import GraphError
from mgrt._core.guards import TraceError
from mgrt._core.provenance import located
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, current_graph
from mgrt.kernel.scalar import is_float
from mgrt.ops import astype, cos, finfo, log, reshape, sqrt, zeros
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    Length,
    ShapeLike,
    as_array,
    converted,
    device_of,
    from_values,
    fused,
)
from mgrt.ops.creation import arange, outline
from mgrt.ops.dtypes import float32, float64, int64, uint64
from mgrt.ops.manipulation import broadcast_shapes, broadcast_to
from mgrt.ops.primitives.bits import threefry
from mgrt.ops.primitives.checks import refusal
from mgrt.ops.primitives.elementwise import multiply_add, where

__all__ = ["Generator", "default_rng"]

# The places in a generator's state.
_KEY, _DRAWN, _SPAWNED = range(3)
# What a key is hashed with, to give the keys of separate streams.
_FIRST_WORD, _SECOND_WORD, _CHILDREN, _SEEDS = range(4)
_LOW_HALF = 2**32 - 1


def default_rng(seed: Any = None, *, device: Device = None) -> Generator:
    """A generator from a non-negative int or a sequence of them; None takes the system's entropy.

    Its draws are on `device`. A Generator is returned as it is.
    """
    if isinstance(seed, Generator):
        return seed
    if seed is None and current_graph() is not None:
        raise TraceError(
            located("every call would share this entropy; make the generator outside the function")
        )
    words = seed if isinstance(seed, list | tuple) else [seed]
    if seed is None:
        words = [np.random.SeedSequence().entropy]
    device = device or device_of(*words)
    key = from_values(np.array(_SEEDS, uint64), device)
    for word in words:
        for part in _seed_parts(word, device):
            key = threefry(key, part)
    return Generator(key)


def _seed_parts(word: Any, device: Device) -> list[Array]:
    """One integer of a seed, 64 bits at a time."""
    if isinstance(word, Tensor | Var):
        if word.ndim or word.dtype.kind not in "iu":
            raise TypeError(f"a seed is an integer, got {word.dtype} of the shape {word.shape}")
        return [_as_word(word + refusal(word < 0, "a seed cannot be negative").astype(word.dtype))]
    if (word := operator.index(word)) < 0:
        raise GraphError("a seed cannot be negative")
    shifts = range(0, max(word.bit_length(), 1), 64)
    return [from_values(np.array((word >> shift) % 2**64, uint64), device) for shift in shifts]


class Generator:
    """NumPy's methods, though not NumPy's numbers. Make one with `default_rng`.

    `size=None` gives the shape to which the parameters broadcast. Floats are `env.default_float`
    unless `dtype` says otherwise.
    """

    def __init__(self, key: Array) -> None:
        self._state = zeros(3, dtype=uint64, device=device_of(key))
        self._state[_KEY] = key

    def random(self, size: ShapeLike | None = None, dtype: DTypeLike = None) -> Array:
        """Floats that are uniform in [0, 1)."""
        return _random(self._state, size, dtype)

    def uniform(
        self,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = None,
    ) -> Array:
        """Floats that are uniform in [low, high). Rounding can give `high`, as in NumPy."""
        low, high = self._parameter(low), self._parameter(high)
        return _uniform(self._state, size, low, high, dtype)

    def normal(
        self,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        *,
        dtype: DTypeLike = None,
    ) -> Array:
        """Floats that are normal, with the mean `loc` and the standard deviation `scale`."""
        loc, scale = self._parameter(loc), self._parameter(scale)
        return _normal(self._state, size, loc, scale, dtype)

    def integers(
        self,
        low: ArrayLike,
        high: ArrayLike = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = int64,
        endpoint: bool = False,
    ) -> Array:
        """Integers that are uniform in [low, high), or [0, low); with `high` too if `endpoint`."""
        if high is None:
            low, high = 0, low
        if not endpoint and isinstance(high, int | np.integer):
            high, endpoint = int(high) - 1, True  # it may be one more than the dtype holds
        low, high = self._bound(low, dtype), self._bound(high, dtype)
        return _integers(self._state, size, low, high, dtype, bool(endpoint))

    def spawn(self, n_children: int) -> list[Generator]:
        """New generators, independent of each other, of this one and of its earlier children."""
        if (count := operator.index(n_children)) < 0:
            raise GraphError(f"cannot spawn {count} generators")
        keys = _child_keys(self._state, count)
        return [Generator(keys[child]) for child in range(count)]

    def _parameter(self, value: ArrayLike) -> ArrayLike:
        return float(value) if type(value) in (int, float) else self._array(value)

    def _bound(self, value: ArrayLike, dtype: DTypeLike) -> ArrayLike:
        if type(value) is int:
            if -(2**63) <= value < 2**63:
                return value
            if not 0 <= value < 2**64:
                raise GraphError(_BAD_BOUNDS.format(as_dtype(dtype)))
            value = np.uint64(value)
        bound = self._array(value)
        if is_float(bound.dtype):
            raise TypeError(f"the bounds of integers must be integers, got {bound.dtype}")
        return bound

    def _array(self, value: ArrayLike) -> Array:
        return as_array(value, device_of(self._state, value))


def _outline(state: Array, size: ShapeLike | None, *parameters: ArrayLike) -> Array:
    if size is None:
        size = broadcast_shapes(*(getattr(each, "shape", ()) for each in parameters))
    return outline(size, device_of(state, *parameters))


def _float(dtype: DTypeLike) -> np.dtype:
    dtype = env.default_float if dtype is None else as_dtype(dtype)
    if not is_float(dtype):
        raise TypeError(f"expected a floating-point dtype, got {dtype}")
    return dtype


def _advance(state: Array, place: int, shaped: Array) -> tuple[Array, Array]:
    """The key, and a fresh counter for each element of an outline."""
    state = as_array(state, device_of(shaped))
    numbers = reshape(arange(shaped.size, device=device_of(shaped)), shaped.shape)
    counters = state[place] + _as_word(numbers)
    state[place] += _as_word(shaped.size, device_of(shaped))
    return state[_KEY], counters


def _as_word(x: ArrayLike, device: Device = None) -> Array:
    """Integers modulo 2**64. A Python int counts as an int64, so that a negative one wraps too."""
    return astype(_strong(x, device), uint64)


def _strong(x: ArrayLike, device: Device) -> Array:
    x = as_array(x, device)
    return astype(x, x.dtype)


def _words(state: Array, shaped: Array) -> tuple[Array, Array]:
    """Two times 64 fresh bits for each element. One that is not used costs nothing."""
    key, counters = _advance(state, _DRAWN, shaped)
    first, second = (threefry(key, stream) for stream in (_FIRST_WORD, _SECOND_WORD))
    return threefry(first, counters), threefry(second, counters)


@fused
def _child_keys(state: Array, count: Length) -> Array:
    key, counters = _advance(state, _SPAWNED, _outline(state, count))
    return threefry(threefry(key, _CHILDREN), counters)


def _working(dtype: np.dtype) -> np.dtype:
    return float64 if dtype == float64 else float32


def _unit(word: Array, dtype: np.dtype) -> Array:
    """The top bits of a word as a fraction of 1, which `dtype` holds exactly."""
    bits = 1 - round(math.log2(finfo(dtype).eps))
    whole = astype(word >> (64 - bits), int64 if bits > 31 else "int32")
    return astype(whole, _working(dtype)) * 2.0**-bits


def _fitted(parameter: ArrayLike, shaped: Array, dtype: np.dtype) -> Array:
    return broadcast_to(converted(parameter, _working(dtype), device_of(shaped)), shaped.shape)


@fused
def _random(state: Array, size: ShapeLike | None, dtype: DTypeLike) -> Array:
    shaped, dtype = _outline(state, size), _float(dtype)
    return astype(_unit(_words(state, shaped)[0], dtype), dtype)


@fused
def _uniform(
    state: Array, size: ShapeLike | None, low: ArrayLike, high: ArrayLike, dtype: DTypeLike
) -> Array:
    shaped, dtype = _outline(state, size, low, high), _float(dtype)
    low, high = _fitted(low, shaped, dtype), _fitted(high, shaped, dtype)
    return astype(multiply_add(_unit(_words(state, shaped)[0], dtype), high - low, low), dtype)


@fused
def _normal(
    state: Array, size: ShapeLike | None, loc: ArrayLike, scale: ArrayLike, dtype: DTypeLike
) -> Array:
    """Box and Muller's transform. float32 takes its radius and its angle from a single word."""
    shaped, dtype = _outline(state, size, loc, scale), _float(dtype)
    working = _working(dtype)
    scale = converted(scale, working, device_of(shaped))
    scale = scale + astype(refusal(scale < 0, "the scale of normal cannot be negative"), working)
    first, second = _words(state, shaped)
    if working == float64:
        tail, turn = 1 - _unit(first, working), _unit(second, working)
    else:
        # 31 bits rather than 24, with which the radius reaches 6.6 instead of 5.8.
        tail = (astype(astype(first & (_LOW_HALF >> 1), "int32"), working) + 0.5) * 2.0**-31
        turn = _unit(first, working)
    standard = sqrt(log(tail) * -2) * cos(turn * math.tau)
    loc, scale = _fitted(loc, shaped, dtype), _fitted(scale, shaped, dtype)
    return astype(multiply_add(standard, scale, loc), dtype)


_BAD_BOUNDS = "the range of integers is empty, or has values that {} does not hold"


@fused
def _integers(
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
    shaped = _outline(state, size, low, high)
    low, high = (_strong(bound, device_of(shaped)) for bound in (low, high))
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    wrong = (low > high if endpoint else low >= high) | (low < least)
    wrong = wrong | ((high if endpoint else high - 1) > np.uint64(most))
    start = _as_word(low) + _as_word(refusal(wrong, _BAD_BOUNDS.format(dtype)))
    span = broadcast_to(_as_word(high) - start + int(endpoint), shaped.shape)
    first, second = _words(state, shaped)
    carried = _high_product(second, span)
    offset = _high_product(first, span) + (first * span + carried < carried)
    return astype(start + where(span == 0, first, offset), dtype)  # 0 stands for 2**64


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits of the product of two words."""
    a_low, a_high, b_low, b_high = a & _LOW_HALF, a >> 32, b & _LOW_HALF, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    other = a_low * b_high + (middle & _LOW_HALF)
    return a_high * b_high + (middle >> 32) + (other >> 32)
