"""Counting how many elements fall in each bin."""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_size, size_max
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    as_array,
    as_integers,
    at_least,
    converted,
    copied,
    device_of,
    fused,
    is_sequence,
    same_shape,
)
from mgrt.ops.creation import zeros
from mgrt.ops.cumulative import diff
from mgrt.ops.dtypes import as_real, astype, float64, int64, widened
from mgrt.ops.manipulation import reshape, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives.checks import refusal, refusing
from mgrt.ops.primitives.control import dynamic_size
from mgrt.ops.primitives.elementwise import clamp, isfinite, where
from mgrt.ops.ranges import linspace
from mgrt.ops.selection import scatter
from mgrt.ops.sorting import searchsorted


def _totals(bins: Array, weights: ArrayLike, count: Length) -> Array:
    """For each of `count` bins, the number of its elements or the sum of their weights."""
    device = device_of(bins)
    if weights is None:
        return scatter(zeros(count, int64, device=device), reshape(bins, -1), 1, 0, "sum")
    weights = as_array(weights, device)
    if not same_shape(weights.shape, bins.shape):
        raise GraphError(f"expected weights of the shape {bins.shape}, got {weights.shape}")
    start = zeros(count, float64, device=device)  # as each is one running total
    return scatter(start, reshape(bins, -1), reshape(weights, -1), 0, "sum")


@fused
def bincount(
    x: ArrayLike,
    /,
    weights: ArrayLike = None,
    minlength: Length = 0,
    *,
    length: Length | None = None,
) -> Array:
    """How often each integer from 0 up occurs in a vector, or the float64 sum of its `weights`.

    The result's size depends on the data unless it is given as `length`. Then an element that is
    too large raises IndexError.
    """
    x = as_integers(x, device_of(x, weights))
    if x.dtype.kind not in "biu":
        raise TypeError(f"bincount counts integers, got {x.dtype}")
    if x.ndim != 1:
        raise GraphError(f"bincount counts a vector, got the shape {x.shape}")
    if not at_least(as_size(minlength), 0):
        raise GraphError(f"minlength cannot be negative, got {as_size(minlength)}")
    bins = converted(x, int64)
    negative = refusal(statistics.any(bins < 0), "bincount cannot count a negative number")
    if length is None:
        most = statistics.max(pad(bins, (0, 1), constant_values=-1))
        length = size_max(dynamic_size(most + 1 + negative), minlength)
    elif not at_least(as_size(length), as_size(minlength)):
        raise GraphError(f"the length {as_size(length)} is below {as_size(minlength)}")
    return _totals(bins + negative, weights, length)


class Histogram(NamedTuple):
    counts: Array
    edges: Array


def histogram(
    x: ArrayLike,
    /,
    bins: Length | ArrayLike = 10,
    range: tuple[float, float] | None = None,
    *,
    weights: ArrayLike = None,
    density: bool = False,
) -> Histogram:
    """The count in each of so many equal bins, or of those between the given edges, as in NumPy.

    A bin has its left edge, and the last has both. `range` defaults to that of the elements.
    """
    if isinstance(bins, str):
        raise TypeError(f"bins is a count or the edges; there are no rules such as {bins!r}")
    if is_sequence(bins):
        if range is not None:
            raise GraphError("a histogram takes edges or a range, not both")
        return _between_edges(x, bins, weights, bool(density))
    low, high = (None, None) if range is None else range
    return _in_equal_bins(x, bins, low, high, weights, bool(density))


@fused
def _between_edges(x: ArrayLike, edges: ArrayLike, weights: ArrayLike, density: bool) -> Histogram:
    device = device_of(x, edges, weights)
    x, edges = as_array(x, device), as_array(edges, device)
    if edges.ndim != 1 or not at_least(edges.size, 2):
        raise GraphError(f"the edges must be a vector of two or more, got the shape {edges.shape}")
    wrong = ~statistics.all(edges[1:] >= edges[:-1])
    bins = refusing(searchsorted(edges[1:-1], x, "right"), wrong, "the edges must ascend")
    return _counted(x, bins, copied(edges), weights, density)


@fused
def _in_equal_bins(
    x: ArrayLike, count: Length, low: ArrayLike, high: ArrayLike, weights: ArrayLike, density: bool
) -> Histogram:
    x, count = widened(as_real(as_array(x, device_of(x, weights)))), as_size(count)
    if not at_least(count, 1):
        raise GraphError(f"a histogram needs a bin, got {count}")
    if low is None:
        low, high = statistics.extreme_or(0, "min", x), statistics.extreme_or(1, "max", x)
    low, high = (converted(end, float64, device_of(x)) for end in (low, high))
    wrong = ~isfinite(high - low) | (high < low)
    low = refusing(low, wrong, "the range of a histogram must be finite, and ascend")
    margin = where(low == high, 0.5, 0)
    low, high = low - margin, high + margin
    edges = linspace(low, high, count + 1, dtype=x.dtype)
    crowded = statistics.any(edges[1:] <= edges[:-1])
    edges = refusing(edges, crowded, f"the range is too narrow for so many bins in {x.dtype}")
    # Rounding may put an element next to its bin, which the edges then settle.
    bins = clamp(astype((x - low) * (count / (high - low)), int64), 0, count - 1)
    bins = clamp(bins - (x < take(edges, bins)) + (x >= take(edges, bins + 1)), 0, count - 1)
    return _counted(x, bins, edges, weights, density)


def _counted(x: Array, bins: Array, edges: Array, weights: ArrayLike, density: bool) -> Histogram:
    outside = edges.size - 1  # one more bin, which is dropped
    bins = where((x >= edges[0]) & (x <= edges[-1]), bins, outside)
    counts = copied(_totals(bins, weights, outside + 1)[:-1])
    if density:
        counts = counts / diff(astype(edges, float64)) / statistics.sum(counts)
    return Histogram(counts, edges)
