"""Watches memory that something other than NumPy can write to, whatever an array's flags say.

Every call compares some of it. The arrays of one function share an allowance, smallest first, so
small ones are compared whole, and a model's weights only where each begins.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np

from mgrt._core import bindings
from mgrt._core.bindings import Binding
from mgrt.transforms.captures import owner_of

WATCHED_BYTES = 8192
LINE_BYTES = 64  # what an array gets once that is spent, and the least that a run costs


def is_exposed(array: np.ndarray) -> bool:
    """Whether its memory is another object's, and may change."""
    return not isinstance(owner_of(array).base, bytes | None)


def samples(arrays: Sequence[np.ndarray]) -> Binding:
    """That the first elements of each array stay as they are."""
    found, left = [], WATCHED_BYTES
    for array in sorted(arrays, key=lambda array: array.nbytes):
        for run in _runs(array):
            found.append(run[: ceil(max(left, LINE_BYTES) / run.itemsize)])
            left -= max(found[-1].nbytes, LINE_BYTES)
            if left <= 0:
                break
    return bindings.memory(found)


def _runs(array: np.ndarray) -> Iterator[np.ndarray]:
    """Contiguous views that together hold its elements."""
    if array.nbytes == 0:
        return
    if array.flags.forc:
        yield array.ravel("K")
        return
    outermost = np.moveaxis(array, np.argmax(np.abs(array.strides)), 0)
    for position in range(len(outermost)):
        yield from _runs(outermost[position, ...])
