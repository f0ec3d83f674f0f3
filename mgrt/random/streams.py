"""A generator's state, and the bits that come from it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var
from mgrt.ops import astype, reshape, zeros
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    Length,
    ShapeLike,
    as_array,
    device_of,
    from_values,
    fused,
)
from mgrt.ops.creation import outline
from mgrt.ops.dtypes import uint64
from mgrt.ops.manipulation import broadcast_shapes
from mgrt.ops.primitives.bits import threefry
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.ranges import arange

# The places in a generator's state.
_KEY, _DRAWN, _SPAWNED = range(3)
# What a key is hashed with, to give the keys of separate streams.
_FIRST_WORD, _SECOND_WORD, _CHILDREN, _SEEDS = range(4)


def seeded_key(words: Sequence[Any], device: Device) -> Array:
    """The key for a seed of one or more integers."""
    key = from_values(np.array(_SEEDS, uint64), device)
    for word in words:
        for part in _seed_parts(word, device):
            key = threefry(key, part)
    return key


def _seed_parts(word: Any, device: Device) -> list[Array]:
    """One integer of a seed, 64 bits at a time."""
    if isinstance(word, Tensor | Var):
        if word.ndim or word.dtype.kind not in "iu":
            raise TypeError(f"a seed is an integer, got {word.dtype} of the shape {word.shape}")
        return [as_word(refusing(word, word < 0, "a seed cannot be negative"))]
    if (word := operator.index(word)) < 0:
        raise GraphError("a seed cannot be negative")
    shifts = range(0, max(word.bit_length(), 1), 64)
    return [from_values(np.array((word >> shift) % 2**64, uint64), device) for shift in shifts]


def new_state(key: Array) -> Array:
    state = zeros(3, uint64, device=device_of(key))
    state[_KEY] = key
    return state


def outline_of_draw(state: Array, size: ShapeLike | None, *parameters: ArrayLike) -> Array:
    if size is None:
        size = broadcast_shapes(*(getattr(each, "shape", ()) for each in parameters))
    return outline(size, device_of(state, *parameters))


def _advance(state: Array, place: int, shaped: Array) -> tuple[Array, Array]:
    """The key, and a fresh counter for each element of an outline."""
    state = as_array(state, device_of(shaped))
    numbers = reshape(arange(shaped.size, device=device_of(shaped)), shaped.shape)
    counters = state[place] + as_word(numbers)
    state[place] += as_word(shaped.size, device_of(shaped))
    return state[_KEY], counters


def as_word(x: ArrayLike, device: Device = None) -> Array:
    """Integers modulo 2**64. A Python int counts as an int64, so that a negative one wraps too."""
    return astype(strong(x, device), uint64)


def strong(x: ArrayLike, device: Device) -> Array:
    x = as_array(x, device)
    return astype(x, x.dtype)


def fresh_words(state: Array, shaped: Array) -> tuple[Array, Array]:
    """Two times 64 fresh bits for each element. One that is not used costs nothing."""
    key, counters = _advance(state, _DRAWN, shaped)
    first, second = (threefry(key, stream) for stream in (_FIRST_WORD, _SECOND_WORD))
    return threefry(first, counters), threefry(second, counters)


@fused
def child_keys(state: Array, count: Length) -> Array:
    key, counters = _advance(state, _SPAWNED, outline_of_draw(state, count))
    return threefry(threefry(key, _CHILDREN), counters)
