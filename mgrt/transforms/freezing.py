"""Keeps captured NumPy arrays read-only for as long as a trace has a copy of them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Iterable

import numpy as np

from mgrt._core.forking import new_lock
from mgrt._core.ndarrays import is_writable

# Reentrant, because the collector may release one set of arrays in the middle of any other change.
_lock = new_lock(threading.RLock)
# By id, for the arrays that were writable: how many freezers hold each.
_holders: Counter[int] = Counter()
# Views that nobody holds, but whose owner somebody still does.
_waiting: dict[int, np.ndarray] = {}


class Freezer:
    """Makes arrays, and those that they are views of, read-only until it is released or freed."""

    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}
        self.release = weakref.finalize(self, _thaw, self._arrays)

    def hold(self, arrays: Iterable[np.ndarray]) -> None:
        with _lock:
            for array in arrays:
                self._hold(array)

    def _hold(self, array: np.ndarray) -> None:
        # Owners come first, since a view can be made writable only after its owner.
        if isinstance(array.base, np.ndarray):
            self._hold(array.base)
        if id(array) not in self._arrays and (is_writable(array) or id(array) in _holders):
            self._arrays[id(array)] = array
            _holders[id(array)] += 1
            array.flags.writeable = False


def _thaw(arrays: dict[int, np.ndarray]) -> None:
    with _lock:
        _holders.subtract(arrays.keys())
        candidates = {**arrays, **_waiting}
        _waiting.clear()
        for key, array in candidates.items():
            if _holders[key]:
                continue
            if id(array.base) in _holders:
                _waiting[key] = array
                continue
            _holders.pop(key, None)
            with contextlib.suppress(ValueError):  # its owner has since been made read-only
                array.flags.writeable = True
