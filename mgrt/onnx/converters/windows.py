"""Convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from mgrt import nn
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import size_max
from mgrt.nn.windows import per_axis, reach, spatial_rank
from mgrt.onnx.registry import Ints, converter
from mgrt.ops.arguments import Array, Length

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Margins = list[tuple[Length, Length]]


def _steps(x: Array, given: Ints | None, name: str) -> tuple[int, ...]:
    return per_axis(given or 1, spatial_rank(x), name)


def _halves(total: Length, auto_pad: AutoPad) -> tuple[Length, Length]:
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _explicit_margins(x: Array, pads: Ints | None, auto_pad: AutoPad) -> Margins:
    rank = spatial_rank(x)
    if not pads or auto_pad != "NOTSET":
        return [(0, 0)] * rank
    if len(pads) != 2 * rank:
        raise GraphError(f"expected {2 * rank} pads for the shape {x.shape}, got {pads}")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def _geometry(
    x: Array,
    extents: Sequence[Length],
    auto_pad: AutoPad,
    pads: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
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


def _extents(weights: Array, kernel_shape: Ints | None) -> Sequence[Length]:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ModelError(f"kernel_shape is {kernel_shape}, but the weights are {weights.shape}")
    return weights.shape[2:]


@converter("Conv", since=1)
def conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    geometry = _geometry(x, _extents(weights, kernel_shape), auto_pad, pads, strides, dilations)
    return nn.conv(x, weights, bias, groups=group, **geometry)


@converter("ConvTranspose", since=1)
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    extents, sizes = _extents(weights, kernel_shape), x.shape[2:]
    strides, dilations = _steps(x, strides, "strides"), _steps(x, dilations, "dilations")
    extras = list(per_axis(output_padding or 0, len(sizes), "output_padding", least=0))
    padding = _explicit_margins(x, pads, auto_pad)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [size * step for size, step in zip(sizes, strides, strict=True)]
        if not len(wanted) == len(extents) == len(sizes):
            raise GraphError(f"the weights or the output shape {wanted} do not suit {x.shape}")
        for axis, size in enumerate(sizes):
            whole = (size - 1) * strides[axis] + reach(extents[axis], dilations[axis])
            excess = whole + extras[axis] - wanted[axis]
            if excess >= 0:
                padding[axis] = _halves(excess, auto_pad)
            elif output_shape:
                padding[axis], extras[axis] = (0, 0), int(wanted[axis] - whole)
            else:
                raise ModelError(f"{auto_pad} with a window under the stride is not supported")
    return nn.conv_transpose(
        x,
        weights,
        bias,
        stride=strides,
        padding=padding,
        output_padding=extras,
        dilation=dilations,
        groups=group,
    )


@converter("MaxPool", since=1)
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
) -> Array:
    """`storage_order` concerns only the second output, the indices, which is refused."""
    geometry = _geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    return nn.max_pool(x, kernel_shape, ceil_mode=_rounds_up(ceil_mode, auto_pad), **geometry)


@converter("AveragePool", since=1)
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    return nn.avg_pool(
        x,
        kernel_shape,
        ceil_mode=_rounds_up(ceil_mode, auto_pad),
        count_include_pad=bool(count_include_pad),
        **_geometry(x, kernel_shape, auto_pad, pads, strides, dilations),
    )


def _rounds_up(ceil_mode: int, auto_pad: AutoPad) -> bool:
    """With `auto_pad`, the spec's sizes come out the same in both modes."""
    return bool(ceil_mode) and auto_pad == "NOTSET"
