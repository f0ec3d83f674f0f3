"""Resizing, one axis at a time. A coordinate is a ratio of integers, so every node rounds alike."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.nn.windows import spatial_rank
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    ShapeLike,
    as_array,
    as_shape,
    at_least,
    device_of,
    fused,
    is_sequence,
    replaced,
)
from mgrt.ops.dtypes import astype
from mgrt.ops.manipulation import repeated, reshape, take
from mgrt.ops.primitives.elementwise import clamp, maximum, where
from mgrt.ops.ranges import arange

Mode = Literal["nearest", "linear", "cubic"]
# An element's weight as a function of its distance: one piece from 0 to 1, the next from 1 to 2.
Filter = tuple[Callable[[Array], Array], ...]

LINEAR: Filter = (lambda distance: 1 - distance,)
CUBIC_SLOPE = -0.75  # as in PyTorch and OpenCV


@fused
def resize(
    x: ArrayLike, size: ShapeLike, *, mode: Mode = "linear", align_corners: bool = False
) -> Array:
    """`x` with new spatial sizes, as from PyTorch's `interpolate` without antialiasing."""
    x = as_array(x)
    rank = spatial_rank(x)
    sizes = as_shape(size) * (1 if is_sequence(size) else rank)
    if len(sizes) != rank or not all(at_least(n, 1) for n in sizes + x.shape[2:]):
        raise GraphError(f"cannot resize {x.shape} to {sizes}")
    if mode not in ("nearest", "linear", "cubic") or (mode == "nearest" and align_corners):
        raise GraphError(f"mode must be 'linear', 'cubic' or, unaligned, 'nearest'; got {mode!r}")
    factors = list(map(whole_factor, sizes, x.shape[2:]))
    if mode == "nearest" and all(factors):
        return repeated(x, (1, 1, *factors), whole=False)
    values = x if mode == "nearest" else to_working_float(x)
    for axis, new in enumerate(sizes, 2):
        old, index = x.shape[axis], arange(new, device=device_of(x))
        if mode == "nearest":
            values = take(values, index * old // new, axis=axis)
            continue
        numerators, denominator = (
            corners_aligned(index, old, new) if align_corners else centres_aligned(index, new, old)
        )
        if mode == "linear":
            numerators = maximum(numerators, 0)  # so that the first element is not a blend
        pieces = LINEAR if mode == "linear" else cubic(CUBIC_SLOPE)
        values = interpolate(values, axis, numerators, denominator, pieces)
    return values if mode == "nearest" else narrowed(values, x)


def whole_factor(up: Length, down: Length) -> int:
    """`up / down`, if it is the same whole number at every run-time size; else 0."""
    factor = up // size_max(down, 1)
    if not isinstance(factor, int):
        return 0
    rest = up - factor * down
    return factor if isinstance(rest, int) and rest == 0 else 0


# Where the new elements at `index` lie among the old, as numerators and their denominator.


def corners_aligned(index: Array, old: Length, new: Length) -> tuple[Array, Length]:
    return index * (old - 1), size_max(new - 1, 1)


def centres_aligned(index: Array, up: Length, down: Length) -> tuple[Array, Length]:
    """At a scale of `up / down`."""
    return (2 * index + 1) * down - up, 2 * up


def cubic(slope: float) -> Filter:
    """Keys's filter, which has this slope at a distance of 1."""
    return (
        lambda distance: ((slope + 2) * distance - (slope + 3)) * distance * distance + 1,
        lambda distance: (((distance - 5) * distance + 8) * distance - 4) * slope,
    )


def tap_weights(pieces: Filter, beyond: Array, scale: float = 1) -> dict[int, Array]:
    """The weight of each element, by its offset from the one that a coordinate is `beyond`.

    A `scale` under 1 widens the filter, which then removes what would alias.
    """
    reach = math.ceil(len(pieces) / scale)
    weights = {}
    for tap in range(1 - reach, 1 + reach):
        distance = tap - beyond if tap > 0 else beyond - tap
        if scale == 1:
            weights[tap] = pieces[max(tap - 1, -tap)](distance)
            continue
        weight: Any = 0
        for start, piece in reversed(list(enumerate(pieces))):
            weight = where(distance * scale < start + 1, piece(distance * scale), weight)
        weights[tap] = weight
    return weights


def interpolate(
    x: Array,
    axis: int,
    numerators: Array,
    denominator: Length,
    pieces: Filter,
    scale: float = 1,
    exclude_outside: bool = False,
) -> Array:
    """`x` at the coordinates `numerators / denominator`. Its edges repeat, unless excluded."""
    below = numerators // denominator
    weights = tap_weights(pieces, astype(numerators % denominator, x.dtype) / denominator, scale)
    if exclude_outside:
        for tap, weight in weights.items():
            weights[tap] = where((below + tap >= 0) & (below + tap < x.shape[axis]), weight, 0)
    if exclude_outside or scale < 1:
        total = functools.reduce(operator.add, weights.values())
        weights = {tap: weight / total for tap, weight in weights.items()}
    terms = (
        take_clamped(x, axis, below + tap) * along(weight, axis, x.ndim)
        for tap, weight in weights.items()
    )
    return functools.reduce(operator.add, terms)


def take_clamped(x: Array, axis: int, indices: Array) -> Array:
    return take(x, clamp(astype(indices, np.int64, copy=False), 0, x.shape[axis] - 1), axis=axis)


def along(values: Array, axis: int, ndim: int) -> Array:
    """A vector as one axis of an array that broadcasts along the others."""
    return reshape(values, replaced((1,) * ndim, axis, values.shape[0]))
