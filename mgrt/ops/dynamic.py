"""Functions whose results have sizes that depend on the elements."""

from __future__ import annotations

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.guards import Size, as_size
from mgrt._core.var import Var
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    as_array,
    as_integers,
    converted,
    device_of,
    fused,
    holds_arrays,
    replaced,
)
from mgrt.ops.cumulative import cumulative_sum
from mgrt.ops.dtypes import bool_, int16, int64
from mgrt.ops.manipulation import along_or_flat, broadcast_to, repeated, reshape, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives.checks import refusal
from mgrt.ops.primitives.compaction import CHUNK, compact, sources
from mgrt.ops.primitives.control import dynamic_size
from mgrt.ops.selection import unraveled


def _totals_by_chunk(mask: Array) -> Array:
    """How many true elements precede each chunk, and the end."""
    (length,) = mask.shape
    if type(length) is int and length < CHUNK:
        return pad(statistics.sum(mask, keepdims=True), (1, 0))
    chunks = length // CHUNK + 1
    padded = pad(mask, (0, chunks * CHUNK - length))
    counts = statistics.sum(reshape(padded, (chunks, CHUNK)), axis=1, dtype=int16)
    return cumulative_sum(counts, include_initial=True)


@fused
def flat_nonzero(x: Array) -> Array:
    """The row-major positions of the nonzero elements."""
    mask = reshape(converted(x, bool_), -1)
    totals = _totals_by_chunk(mask)
    if isinstance(x, Var) and x.constant is not None:  # its shape can stay static
        count: Length = int(np.count_nonzero(x.constant.array))
    else:
        count = dynamic_size(totals[-1])
    return compact.apply((mask, totals), (count,))


@fused
def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    """The int64 indices of the nonzero elements in row-major order, as a vector for each axis."""
    x = as_array(x)
    if x.ndim == 0:
        raise GraphError("nonzero needs an array with an axis")
    return unraveled(flat_nonzero(x), x.shape)


def repeat(x: ArrayLike, repeats: ArrayLike, /, axis: int | None = None) -> Array:
    """Each element `repeats` times along an axis, where that is one count or one for each.

    With `axis=None`, `x` is flattened first.
    """
    if isinstance(repeats, _ONE_COUNT) or getattr(repeats, "weak", False):
        return _repeat_evenly(x, repeats, axis)
    return _repeat_each(x, repeats, axis)


_ONE_COUNT = (int, np.integer, Size)
_NEGATIVE = "repeats cannot be negative"


@fused
def _repeat_evenly(x: ArrayLike, count: Length, axis: int | None) -> Array:
    x, axis = along_or_flat(x, axis)
    return repeated(x, replaced((1,) * x.ndim, axis, as_size(count)), whole=False)


@fused
def _repeat_each(x: ArrayLike, repeats: ArrayLike, axis: int | None) -> Array:
    x, axis = along_or_flat(x, axis)
    device = device_of(x, repeats)
    counts = as_integers(repeats, device)
    if counts.dtype.kind not in "biu":
        raise TypeError(f"repeats must be integers, got {counts.dtype}")
    counts = converted(counts, int64)
    if counts.dims != (x.dims[axis],):  # else it would only cost a copy
        counts = broadcast_to(counts, x.shape[axis])
    ends = cumulative_sum(counts)
    total: Length
    if holds_arrays(repeats):
        refused = refusal(statistics.any(counts < 0), _NEGATIVE)
        total = dynamic_size(statistics.sum(ends[-1:]) + refused)  # there may be no last end
    elif np.any(np.less(repeats, 0)):
        raise GraphError(_NEGATIVE)
    else:  # known now, so the shape stays static
        total = int(np.sum(repeats)) * (x.shape[axis] if np.size(repeats) == 1 else 1)
    return take(x, sources.apply((ends,), (total,)), axis=axis)
