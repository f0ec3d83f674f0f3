"""Convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from mgrt import nn, ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import size_max
from mgrt._core.limits import MAX_PARTS, check_limit
from mgrt.nn.resizing import along
from mgrt.nn.windows import per_axis, reach, spatial_rank
from mgrt.onnx.converters.reductions import norm
from mgrt.onnx.registry import ALL, Ints, Lengths, attributes_of, converter
from mgrt.ops.arguments import Array, Length
from mgrt.ops.primitives.routines import scatter

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
_EXPLICIT = ("NOTSET", "")
Margins = list[tuple[Length, Length]]


def _steps(x: Array, given: Ints | None, name: str) -> tuple[int, ...]:
    return per_axis(given or 1, spatial_rank(x), name)


def _halves(total: Length, auto_pad: AutoPad) -> tuple[Length, Length]:
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _explicit_margins(x: Array, pads: Ints | None, auto_pad: AutoPad) -> Margins:
    rank = spatial_rank(x)
    if not pads or auto_pad not in _EXPLICIT:
        return [(0, 0)] * rank
    if len(pads) != 2 * rank:
        raise GraphError(f"expected {2 * rank} pads for the shape {x.shape}, got {pads}")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def geometry(
    x: Array,
    extents: Sequence[Length],
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> dict[str, Any]:
    """The `stride`, `dilation` and `padding` of `mgrt.nn`."""
    strides, dilations = _steps(x, strides, "strides"), _steps(x, dilations, "dilations")
    padding = _explicit_margins(x, pads, auto_pad)
    if len(extents) != len(padding):
        raise GraphError(f"a window of {extents} does not suit the shape {x.shape}")
    if auto_pad.startswith("SAME"):
        for axis, size in enumerate(x.shape[2:]):
            last_place = (size - 1) // strides[axis] * strides[axis]
            total = size_max(last_place + reach(extents[axis], dilations[axis]) - size, 0)
            padding[axis] = _halves(total, auto_pad)
    return {"stride": strides, "dilation": dilations, "padding": padding}


@attributes_of(geometry)
def convolution_geometry(
    x: Array, weights: Array, *, kernel_shape: Ints | None = None, **window: Any
) -> dict[str, Any]:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ModelError(f"kernel_shape is {kernel_shape}, but the weights are {weights.shape}")
    return geometry(x, weights.shape[2:], **window)


def window_places(
    counts: Sequence[Length],
    window: Sequence[Length],
    stride: Ints,
    dilation: Ints,
    padding: Margins,
) -> list[Array]:
    """For each spatial axis, where each tap of each window lies: arrays of (tap, *counts)."""
    taps, places = ops.arange(math.prod(window)).reshape((-1, *[1] * len(counts))), []
    for axis, count in enumerate(counts):
        tap = taps // math.prod(window[axis + 1 :]) % window[axis]
        start = along(ops.arange(count), axis, len(counts)) * stride[axis]
        place = start + tap * dilation[axis] - padding[axis][0]
        places.append(ops.broadcast_to(place, (math.prod(window), *counts)))
    return places


def _flat_places(places: Sequence[Array], sizes: Sequence[Length]) -> tuple[Array, Array]:
    """Row-major indices, with 0 in the padding, and whether each place is not in the padding."""
    flat, inside = ops.asarray(0), ops.asarray(True)
    for place, size in zip(places, sizes, strict=True):
        flat, inside = flat * size + place, inside & (place >= 0) & (place < size)
    return ops.where(inside, flat, 0), inside


@converter("Conv", since=1, alike=ALL)
@attributes_of(convolution_geometry)
def conv(
    x: Array, weights: Array, bias: Array | None = None, *, group: int = 1, **window: Any
) -> Array:
    return nn.conv(x, weights, bias, groups=group, **convolution_geometry(x, weights, **window))


@converter("ConvTranspose", since=1, alike=ALL)
@attributes_of(convolution_geometry)
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    **window: Any,
) -> Array:
    how, sizes = convolution_geometry(x, weights, auto_pad=auto_pad, **window), x.shape[2:]
    strides, padding = how["stride"], how["padding"]
    check_limit(math.prod(strides), MAX_PARTS, "phases in its strides")
    extras = list(per_axis(output_padding or 0, len(sizes), "output_padding", least=0))
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [size * step for size, step in zip(sizes, strides, strict=True)]
        if len(wanted) != len(sizes):
            raise GraphError(f"the output shape {wanted} does not suit {x.shape}")
        for axis, size in enumerate(sizes):
            whole = (size - 1) * strides[axis]
            whole += reach(weights.shape[2 + axis], how["dilation"][axis])
            excess = whole + extras[axis] - wanted[axis]
            if excess >= 0:
                padding[axis] = _halves(excess, auto_pad)
            elif output_shape:
                padding[axis], extras[axis] = (0, 0), int(wanted[axis] - whole)
            else:
                raise ModelError(f"{auto_pad} with a window under the stride is not supported")
    return nn.conv_transpose(x, weights, bias, output_padding=extras, groups=group, **how)


@converter("MaxPool", since=1, outputs=2)
@attributes_of(geometry)
def max_pool(
    x: Array,
    *,
    output_count: int,
    kernel_shape: Ints,
    ceil_mode: bool = False,
    storage_order: bool = False,
    **window: Any,
) -> list[Array]:
    how = geometry(x, kernel_shape, **window)
    largest = nn.max_pool(x, kernel_shape, ceil_mode=_rounds_up(ceil_mode, window), **how)
    if output_count == 1:
        return [largest]
    (batch, channels, *sizes), area = x.shape, math.prod(x.shape[2:])
    places = window_places(largest.shape[2:], kernel_shape, **how)
    flat, inside = _flat_places(places, sizes)
    seen = ops.take(x.reshape((batch, channels, area)), flat, axis=2)
    wins = inside & ((seen == largest[:, :, None]) | (seen != seen))
    if storage_order:
        flat, _ = _flat_places(places[::-1], sizes[::-1])
    first = ops.argmax(wins, axis=2, keepdims=True)
    found = ops.take_along_axis(ops.broadcast_to(flat, seen.shape), first, axis=2)[:, :, 0]
    planes = ops.arange(batch * channels).reshape((batch, channels, *[1] * len(sizes)))
    return [largest, planes * area + found]


@converter("MaxUnpool", since=9)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Lengths | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """The indices count the elements of the result, of whichever shape."""
    steps, padding = _steps(x, strides, "strides"), _explicit_margins(x, pads, "NOTSET")
    sizes = [
        (size - 1) * step + extent - sum(margins)
        for size, step, extent, margins in zip(
            x.shape[2:], steps, kernel_shape, padding, strict=True
        )
    ]
    shape = tuple(output_shape or (*x.shape[:2], *sizes))
    zeros = ops.zeros(math.prod(shape), dtype=x.dtype)
    return scatter.apply((zeros, indices, x), (0, "set")).reshape(shape)


@converter("Col2Im", since=18)
@attributes_of(geometry)
def columns_to_image(columns: Array, sizes: Lengths, window: Ints, **spacing: Any) -> Array:
    planes = (columns.shape[0], columns.shape[1] // math.prod(window))
    image = ops.zeros((*planes, *sizes), dtype=columns.dtype)
    how = geometry(image, window, **spacing)
    counts = nn.max_pool(image, window, **how).shape[2:]
    flat, inside = _flat_places(window_places(counts, window, **how), sizes)
    updates = ops.where(inside, columns.reshape((*planes, *flat.shape)), 0)
    summed = scatter.apply((image.reshape((*planes, math.prod(sizes))), flat, updates), (2, "sum"))
    return summed.reshape(image.shape)


@converter("LpPool", since=2)
@attributes_of(geometry)
def lp_pool(
    x: Array, *, kernel_shape: Ints, ceil_mode: bool = False, p: int = 2, **window: Any
) -> Array:
    how, ceil_mode = geometry(x, kernel_shape, **window), _rounds_up(ceil_mode, window)
    counts = nn.max_pool(x, kernel_shape, ceil_mode=ceil_mode, **how).shape[2:]
    if ceil_mode:
        # Padded for one more place than may be needed, so that every window has as many taps.
        pairs = zip(how["padding"], how["stride"], strict=True)
        how["padding"] = [(before, after + step - 1) for (before, after), step in pairs]
    taps = math.prod(kernel_shape)
    norms = norm(x, p, lambda powers: nn.avg_pool(powers, kernel_shape, **how) * taps)
    return norms[(..., *map(slice, counts))].astype(x.dtype)


@converter("AveragePool", since=1)
@attributes_of(geometry)
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    **window: Any,
) -> Array:
    how, ceil_mode = geometry(x, kernel_shape, **window), _rounds_up(ceil_mode, window)
    if ceil_mode and count_include_pad and max(how["dilation"]) > 1:
        raise ModelError("implementations differ on dilations with ceil_mode and count_include_pad")
    return nn.avg_pool(
        x, kernel_shape, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **how
    )


def _rounds_up(ceil_mode: bool, window: dict[str, Any]) -> bool:
    """With `auto_pad`, the spec's sizes come out the same in both modes."""
    return ceil_mode and window.get("auto_pad", "") in _EXPLICIT
