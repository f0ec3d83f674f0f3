"""Operators that read an image between its pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from mgrt import ops
from mgrt._core.errors import GraphError
from mgrt._core.limits import MAX_PARTS, check_limit
from mgrt.nn.resizing import CUBIC_SLOPE, LINEAR, Filter, cubic, tap_weights
from mgrt.onnx.converters.indexing import numbered
from mgrt.onnx.converters.windows import convolution_geometry, window_places
from mgrt.onnx.registry import attributes_of, converter
from mgrt.ops.arguments import Array, Length
from mgrt.ops.dtypes import widened
from mgrt.ops.primitives.control import dynamic_size

Padding = Literal["zeros", "border", "reflection"]
# The pixels that a coordinate reads along its axis, as whole floats, each with its weight.
Taps = list[tuple[Array, Any]]


def _nearest(place: Array) -> Taps:
    return [(ops.round(place), 1)]


def _filtered(pieces: Filter, place: Array) -> Taps:
    below = ops.floor(place)
    return [(below + tap, weight) for tap, weight in tap_weights(pieces, place - below).items()]


_linear, _cubic = partial(_filtered, LINEAR), partial(_filtered, cubic(CUBIC_SLOPE))
_FILTERS: dict[str, Callable[[Array], Taps]] = {
    "nearest": _nearest,
    "linear": _linear,
    "cubic": _cubic,
}


def _sample(x: Array, images: Array, taps: Sequence[Taps]) -> Array:
    """Weighted pixels of `x[images]`, with channels last. Pixels outside the image are zero."""
    sizes = x.shape[2:]
    pixels = ops.moveaxis(x, 1, -1).reshape((x.shape[0] * math.prod(sizes), x.shape[1]))
    check_limit(math.prod(map(len, taps)), MAX_PARTS, "pixels in a sample")
    terms = []
    for corner in itertools.product(*taps):
        flat, inside = images, ops.asarray(True)
        for (place, _), size in zip(corner, sizes, strict=True):
            within = (place >= 0) & (place < size)
            flat, inside = (
                flat * size + ops.where(within, place, 0).astype(np.int64),
                inside & within,
            )
        weight = ops.asarray(math.prod(weight for _, weight in corner))
        term = widened(ops.take(pixels, flat, axis=0))
        if weight.ndim:
            term = term * weight[..., None]
        terms.append(ops.where(inside[..., None], term, 0))
    return reduce(ops.add, terms)


def _confined(place: Array, size: Length, padding: Padding, align_corners: bool) -> Array:
    if padding != "reflection":
        return place if padding == "zeros" else ops.clip(place, 0, size - 1)
    margin = 0 if align_corners else 0.5
    span = ops.asarray(size - 1, dtype=place.dtype) + 2 * margin
    folded = span - ops.abs((place + margin) % (2 * span) - span) - margin
    return ops.clip(ops.where(span > 0, folded, 0), 0, size - 1)


@converter("GridSample", since=16)
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: bool = False,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Padding = "zeros",
) -> Array:
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise GraphError(f"a grid of the shape {grid.shape} does not suit {x.shape}")
    find_taps, taps = _FILTERS[mode.removeprefix("bi")], []
    for unit, size in zip(ops.unstack(widened(grid), axis=-1)[::-1], x.shape[2:], strict=True):
        place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        confine = partial(_confined, size=size, padding=padding_mode, align_corners=align_corners)
        if find_taps is _cubic:
            taps.append([(confine(pixel), weight) for pixel, weight in _cubic(place)])
        else:
            taps.append(find_taps(confine(place)))
    sampled = _sample(x, numbered(x.shape[0], 0, x.ndim - 1), taps)
    return ops.moveaxis(sampled, -1, 1).astype(x.dtype)


@converter("RoiAlign", since=16)
def roi_align(
    x: Array,
    regions: Array,
    images: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """Samples have the axes (region, row, column, sample in the row, sample in the column)."""
    centred = coordinate_transformation_mode == "half_pixel"
    corners = (
        widened(regions).reshape((regions.shape[0], 1, 1, 1, 1, 4)) * spatial_scale - 0.5 * centred
    )
    taps = []
    for axis, bins in enumerate((output_height, output_width)):
        size, start = x.shape[2 + axis], corners[..., 1 - axis]
        extent = corners[..., 3 - axis] - start
        step = (extent if centred else ops.maximum(extent, 1)) / bins
        counts = ops.full_like(step, sampling_ratio) if sampling_ratio > 0 else ops.ceil(step)
        most = sampling_ratio if sampling_ratio > 0 else _largest(counts)
        sample, cell = (
            numbered(n, at + axis, 5).astype(step.dtype) for n, at in ((most, 3), (bins, 1))
        )
        place = start + cell * step + (sample + 0.5) * step / counts
        share = ops.where((sample < counts) & (place >= -1) & (place <= size), 1 / counts, 0)
        inner = _linear(ops.where(share > 0, ops.clip(place, 0, size - 1), 0))
        taps.append([(pixel, weight * share) for pixel, weight in inner])
    sampled = _sample(x, images.reshape((images.shape[0], 1, 1, 1, 1)), taps)
    return ops.moveaxis(ops.sum(sampled, axis=(3, 4)), -1, 1).astype(x.dtype)


def _largest(counts: Array) -> Length:
    return dynamic_size(ops.max(ops.pad(counts.reshape(counts.shape[0]), (0, 1))).astype(np.int64))


@converter("RoiAlign", since=10, until=15)
@attributes_of(roi_align)
def roi_align_from_corners(x: Array, regions: Array, images: Array, **attributes: Any) -> Array:
    attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")
    return roi_align(x, regions, images, **attributes)


@converter("DeformConv", since=19)
@attributes_of(convolution_geometry)
def deform_conv(
    x: Array,
    weights: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **spacing: Any,
) -> Array:
    """Each group of channels that shares offsets is sampled as an image of its own."""
    window, (batch, channels, *sizes) = weights.shape[2:], x.shape
    places, parts, count = offsets.shape[2:], batch * offset_group, math.prod(window)
    regular = window_places(places, window, **convolution_geometry(x, weights, **spacing))
    shifts = ops.unstack(widened(offsets).reshape((parts, count, len(sizes), *places)), axis=2)
    taps = [_linear(a.astype(b.dtype) + b) for a, b in zip(regular, shifts, strict=True)]
    sampled = _sample(
        x.reshape((parts, channels // offset_group, *sizes)), numbered(parts, 0, x.ndim), taps
    )
    if mask is not None:
        sampled = sampled * mask.reshape((parts, count, *places, 1))
    depth = channels // group * count
    columns = ops.moveaxis(sampled, -1, 1).reshape((batch, group, depth, math.prod(places)))
    result = widened(weights).reshape((group, weights.shape[0] // group, depth)) @ columns
    result = result.reshape((batch, weights.shape[0], *places))
    if bias is not None:
        result = result + bias.reshape((weights.shape[0], *[1] * len(sizes)))
    return result.astype(x.dtype)
