"""`pad`, with NumPy's signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    PadWidths,
    Shape,
    as_array,
    as_list,
    as_shape,
    at_least,
    converted,
    copied,
    device_of,
    fused,
    is_sequence,
    replaced,
    surely_at_least,
)
from mgrt.ops.manipulation import broadcast_to, concat, flip, narrow, take
from mgrt.ops.primitives import movement
from mgrt.ops.primitives.elementwise import clamp, where
from mgrt.ops.ranges import arange


@fused
def pad(
    x: ArrayLike, pad_width: PadWidths, mode: str = "constant", *, constant_values: ArrayLike = None
) -> Array:
    """`x` with a border: "constant", "edge", "reflect" (about the edge), "symmetric" or "wrap".

    `pad_width` and `constant_values` are each one value, one (before, after) pair, or a pair for
    each axis. The constant is zero by default.
    """
    x = as_array(x)
    widths = [as_shape(pair) for pair in _pairs(pad_width, x.ndim, "pad_width")]
    if not all(at_least(width, 0) for pair in widths for width in pair):
        raise GraphError(f"padding cannot be negative, got {widths}")
    if mode == "constant":
        return _pad_with_constants(x, widths, 0 if constant_values is None else constant_values)
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise GraphError(
            f"the mode must be constant, edge, reflect, symmetric or wrap; got {mode!r}"
        )
    if constant_values is not None:
        raise GraphError(f"constant_values is for the mode 'constant', not {mode!r}")
    result = x
    for axis, (before, after) in enumerate(widths):
        if surely_at_least(0, before + after):
            continue
        if not at_least(x.shape[axis], 1):
            raise GraphError(f"only a constant can pad the empty axis {axis} of {x.shape}")
        if axis < x.ndim - 1:  # whole rows move, so choosing among the parts would cost more
            result = take(
                result, _sources(result, axis, -before, before + x.shape[axis] + after, mode), axis
            )
            continue
        head = flip(_border(flip(result, axis), axis, before, mode), axis)
        result = concat([head, result, _border(result, axis, after, mode)], axis)
    return copied(x) if result is x else result


def _pairs(given: Any, ndim: int, name: str) -> list[tuple[Any, Any]]:
    """A (before, after) pair for each axis, by broadcasting."""
    rows = as_list(given)
    if not all(map(is_sequence, rows)):
        rows = [rows]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise GraphError(f"{name} must be a value, a pair, or {ndim} pairs")
    return [(row[0], row[-1]) for row in (rows * ndim)[:ndim]]


def _pad_with_constants(x: Array, widths: list[Shape], values: Any) -> Array:
    def surround(
        inner: Array, value: Any, before: Sequence[Length], after: Sequence[Length]
    ) -> Array:
        fill = converted(value, x.dtype, device_of(x))
        return movement.pad.apply((inner, fill), (tuple(before), tuple(after)))

    if not is_sequence(values):
        return surround(x, values, [w[0] for w in widths], [w[1] for w in widths])
    nothing, x = (0,) * x.ndim, x if x.ndim else copied(x)
    for axis, (first, last) in enumerate(_pairs(values, x.ndim, "constant_values")):
        x = surround(x, first, replaced(nothing, axis, widths[axis][0]), nothing)
        x = surround(x, last, nothing, replaced(nothing, axis, widths[axis][1]))
    return x


def _border(x: Array, axis: int, width: Length, mode: str) -> Array:
    """What follows `x` along an axis. That of the flipped `x`, flipped, precedes it."""
    length = x.shape[axis]
    if mode == "edge":
        return broadcast_to(narrow(x, axis, length - 1, 1), replaced(x.shape, axis, width))
    skipped = int(mode == "reflect")  # the edge, which is not repeated
    if surely_at_least(length - skipped, width):
        return narrow(x if mode == "wrap" else flip(x, axis), axis, skipped, width)
    return take(x, _sources(x, axis, length, width, mode), axis)


def _sources(x: Array, axis: int, start: Length, count: Length, mode: str) -> Array:
    """The element of `x` that is at each of `count` places along an axis, within it or beyond."""
    length, places = x.shape[axis], arange(count, device=device_of(x)) + start
    if mode == "edge":
        return clamp(places, 0, length - 1)
    if mode == "wrap":
        return places % length
    period = size_max(2 * length - 2, 1) if mode == "reflect" else 2 * length
    places = places % period
    return where(places < length, places, period - (mode == "symmetric") - places)
