"""The integer hash behind `mgrt.random`."""

from __future__ import annotations

import numpy as np

from mgrt._core.primitive import Elementwise
from mgrt.kernel import scalar
from mgrt.kernel.scalar import UINT64, Scalar

_UINT32 = np.dtype("uint32")
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def _halves(word: Scalar) -> tuple[Scalar, Scalar]:
    return scalar.cast(word, _UINT32), scalar.cast(word >> 32, _UINT32)


def _threefry(key: Scalar, counter: Scalar) -> Scalar:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011), low halves first."""
    low, high = _halves(key)
    keys = (low, high, low ^ high ^ _KEY_PARITY)
    a, b = _halves(counter)
    a, b = a + low, b + high
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = (b << bits | b >> (32 - bits)) ^ a
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return scalar.cast(a, UINT64) | scalar.cast(b, UINT64) << 32


threefry = Elementwise("threefry", 2, lambda key, counter: ((UINT64, UINT64), UINT64), _threefry)
