"""Resizing, one axis at a time. A coordinate is a ratio of integers, so every node rounds alike."""

from __future__ import annotations

import functools
import operator
from typing import Literal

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
from mgrt.ops.creation import arange, outline
from mgrt.ops.dtypes import astype
from mgrt.ops.manipulation import reshape, take
from mgrt.ops.primitives.elementwise import clamp, maximum

Mode = Literal["nearest", "linear", "cubic"]

_CUBIC_SLOPE = -0.75  # of Keys's kernel at a distance of 1, as in PyTorch and OpenCV


def resize(
    x: ArrayLike, size: ShapeLike, *, mode: Mode = "linear", align_corners: bool = False
) -> Array:
    """`x` with new spatial sizes, as from PyTorch's `interpolate` without antialiasing."""
    x = as_array(x)
    rank = spatial_rank(x)
    sizes = as_shape(size) * (1 if is_sequence(size) else rank)
    if len(sizes) != rank or not all(at_least(n, 1) for n in sizes + x.shape[2:]):
        raise GraphError(f"cannot resize {x.shape} to {size}")
    if mode not in ("nearest", "linear", "cubic") or (mode == "nearest" and align_corners):
        raise GraphError(f"mode must be 'linear', 'cubic' or, unaligned, 'nearest'; got {mode!r}")
    return _resize(x, outline(sizes, device_of(x)), mode, bool(align_corners))


@fused
def _resize(x: Array, result: Array, mode: Mode, align_corners: bool) -> Array:
    values = x if mode == "nearest" else to_working_float(x)
    for axis, new in enumerate(result.shape, 2):
        old, index = x.shape[axis], arange(new, device=device_of(x))
        if mode == "nearest":
            values = take(values, index * old // new, axis=axis)
        elif align_corners:
            values = _interpolate(values, axis, index * (old - 1), size_max(new - 1, 1), mode)
        else:
            values = _interpolate(values, axis, (2 * index + 1) * old - new, 2 * new, mode)
    return values if mode == "nearest" else narrowed(values, x)


def _interpolate(x: Array, axis: int, numerators: Array, denominator: Length, mode: Mode) -> Array:
    """`x` at the coordinates `numerators / denominator`. Its edges repeat."""
    if mode == "linear":
        numerators = maximum(numerators, 0)
    below = numerators // denominator
    beyond = astype(numerators % denominator, x.dtype) / denominator
    beyond = reshape(beyond, replaced((1,) * x.ndim, axis, beyond.shape[0]))
    if mode == "linear":
        weights = {0: 1 - beyond, 1: beyond}
    else:
        weights = {
            -1: _far(beyond + 1),
            0: _near(beyond),
            1: _near(1 - beyond),
            2: _far(2 - beyond),
        }
    terms = (
        take(x, clamp(below + tap, 0, x.shape[axis] - 1), axis=axis) * weight
        for tap, weight in weights.items()
    )
    return functools.reduce(operator.add, terms)


def _near(distance: Array) -> Array:
    return ((_CUBIC_SLOPE + 2) * distance - (_CUBIC_SLOPE + 3)) * distance * distance + 1


def _far(distance: Array) -> Array:
    return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC_SLOPE
