"""Statistics that need the elements in order."""

from __future__ import annotations

import math

from mgrt._core.guards import size_max
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Axes,
    as_array,
    converted,
    device_of,
    fused,
)
from mgrt.ops.dtypes import as_real, astype, boosted, float64, int64, widened
from mgrt.ops.manipulation import moveaxis, reshape, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.primitives.elementwise import ceil, floor, isfinite, isnan, where
from mgrt.ops.sorting import sort
from mgrt.ops.statistics import sorted_axes


@fused
def quantile(x: ArrayLike, /, q: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The value below which the share `q` of the elements lies, interpolated linearly.

    The axes of `q` come first. It is NaN if an element is, or if there are none.
    """
    x = as_real(as_array(x, device_of(x, q)))
    axes = sorted_axes(x, axis)
    shares = converted(q, float64, device_of(x))
    wrong = ~((shares >= 0) & (shares <= 1))
    shares = refusing(where(wrong, 0, shares), wrong, "a quantile must be from 0 to 1")
    count = math.prod(x.shape[a] for a in axes)
    kept = [1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes]
    rows = reshape(moveaxis(x, axes, range(-len(axes), 0)), (*kept, count))
    ordered = moveaxis(sort(widened(rows)), -1, 0)
    # One more element gives an empty row something to read.
    ordered = pad(ordered, [(0, 1), *[(0, 0)] * len(kept)], constant_values=math.nan)
    last = size_max(count - 1, 0)
    place = shares * last
    low, high = (take(ordered, astype(to(place), int64), 0) for to in (floor, ceil))
    beyond = reshape(astype(place - floor(place), low.dtype), shares.shape + (1,) * len(kept))
    tied = low + where(isfinite(low), high - low, 0) * beyond  # exact, with a gradient for both
    between = where(low == high, tied, low * (1 - beyond) + high * beyond)
    return astype(where(isnan(ordered[last]), math.nan, between), boosted(x.dtype))


@fused
def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the middle two."""
    return quantile(x, 0.5, axis, keepdims=keepdims)
