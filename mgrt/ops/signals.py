"""Functions of a vector of samples."""

from __future__ import annotations

import math
from typing import Literal

from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max, size_min
from mgrt.kernel.scalar import is_float
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    at_least,
    check_scalar,
    converted,
    device_of,
    fused,
    promoted,
    same_size,
    surely_at_least,
)
from mgrt.ops.cumulative import cumulative_sum
from mgrt.ops.dtypes import as_reals, astype, widened
from mgrt.ops.manipulation import concat, flip, reshape, take
from mgrt.ops.padding import pad
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.primitives.convolution import convolution
from mgrt.ops.primitives.elementwise import clamp, isnan, maximum, minimum, where
from mgrt.ops.primitives.windows import Window
from mgrt.ops.ranges import arange
from mgrt.ops.sorting import argsort, searchsorted


def _check_samples(*vectors: Array) -> None:
    for x in vectors:
        if x.ndim != 1 or not at_least(x.size, 1):
            raise GraphError(f"expected a vector with an element, got the shape {x.shape}")


@fused
def convolve(
    x1: ArrayLike, x2: ArrayLike, /, mode: Literal["full", "same", "valid"] = "full"
) -> Array:
    """The convolution of two vectors.

    It is "full" wherever they overlap, "valid" where one lies within the other, and "same" in the
    middle, as long as the longer.
    """
    signal, taps = promoted(x1, x2)
    _check_samples(signal, taps)
    if surely_at_least(taps.size, signal.size + 1):
        signal, taps = taps, signal
    shorter, longer = size_min(signal.size, taps.size), size_max(signal.size, taps.size)
    parts = {
        "full": (0, longer + shorter - 1),
        "same": ((shorter - 1) // 2, longer),
        "valid": (shorter - 1, longer - shorter + 1),
    }
    if mode not in parts:
        raise GraphError(f"the mode must be 'full', 'same' or 'valid', got {mode!r}")
    start, length = parts[mode]
    if (mode == "valid" and surely_at_least(signal.size, taps.size)) or not is_float(taps.dtype):
        return _slide(signal, taps, start, length)
    # A NaN tap would also spoil the results for which it meets only padding.
    is_missing, ends = isnan(taps), arange(length, device=device_of(taps)) + (start + 1)
    clean = _slide(signal, where(is_missing, 0, taps), start, length)
    return where(_any_before(is_missing, ends, signal.size), math.nan, clean)


def _any_before(flags: Array, ends: Array, width: Length) -> Array:
    """For each end, whether a flag is set in the `width` places before it."""
    if surely_at_least(width, flags.size):  # no window fits between two flags
        places = arange(flags.size, device=device_of(flags))
        first = statistics.min(where(flags, places, flags.size + width))
        last = statistics.max(where(flags, places, -1))
        return (first < ends) & (last >= ends - width)
    counts = cumulative_sum(flags, include_initial=True)
    to_end, to_start = (take(counts, clamp(at, 0, flags.size)) for at in (ends, ends - width))
    return to_end > to_start


def _slide(signal: Array, taps: Array, start: Length, length: Length) -> Array:
    """A part of the full convolution."""
    padded = pad(signal, (taps.size - 1 - start, start + length - signal.size))
    operands = tuple(reshape(x, (1, 1, x.size)) for x in (padded, flip(taps)))
    return reshape(convolution.apply(operands, (Window((1,), (1,), (0,), (0,)), 1)), length)


@fused
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    /,
    left: ArrayLike = None,
    right: ArrayLike = None,
    period: ArrayLike = None,
) -> Array:
    """At `x`, the line through the values `fp` at the ascending points `xp`.

    Beyond those it is `left` or `right`, by default the first or the last value. With a `period`
    the points repeat instead, and may come in any order.
    """
    given = as_reals(x, xp, fp)
    at, points, values = map(widened, given)
    _check_samples(points, values)
    if not same_size(points.size, values.size):
        raise GraphError(f"there are {points.size} points, but {values.size} values")
    if period is not None:
        return astype(_on_line(*_in_one_period(at, points, values, period)), given[0].dtype)
    result = _on_line(at, points, values)
    for outside, value in ((at < points[0], left), (at > points[-1], right)):
        if value is not None:
            result = where(outside, converted(value, result.dtype, device_of(at)), result)
    return astype(result, given[0].dtype)


def _in_one_period(at: Array, points: Array, values: Array, given: ArrayLike) -> list[Array]:
    """The same from 0 to the period, with the nearest point beyond each end."""
    period = abs(converted(given, at.dtype, device_of(at)))
    check_scalar(period, "period")
    period = refusing(period, period == 0, "the period cannot be zero")
    order = argsort(points % period)
    points, values = take(points % period, order), take(values, order)
    points = concat([points[-1:] - period, points, points[:1] + period])
    return [at % period, points, pad(values, 1, "wrap")]


def _on_line(at: Array, points: Array, values: Array) -> Array:
    after = searchsorted(points, at, "right")
    ends = maximum(after - 1, 0), minimum(after, points.size - 1)
    (x0, x1), (y0, y1) = ([take(each, end) for end in ends] for each in (points, values))
    beyond = x0 == x1
    slope = (y1 - y0) / where(beyond, 1, x1 - x0)
    line, from_right = (y + slope * where(beyond, 0, at - x) for x, y in ((x0, y0), (x1, y1)))
    # As in NumPy, an infinity at one end need not make it NaN.
    line = where(isnan(line), where(beyond | (at == x0) | (y0 == y1), y0, from_right), line)
    return where(isnan(at), at, line)
