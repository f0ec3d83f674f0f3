"""Convolutions of any rank, on arrays with the axes (batch, channel, *spatial)."""

from __future__ import annotations

import math
import operator

from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max, size_min
from mgrt.nn.windows import Padding, Steps, margins, per_axis, reach, spatial_rank
from mgrt.ops.arguments import Array, ArrayLike, Length, at_least, promoted, replaced, same_size
from mgrt.ops.manipulation import broadcast_to, expand_dims, flip, narrow, permute_dims, reshape
from mgrt.ops.padding import pad
from mgrt.ops.primitives.contractions import Window, convolution


def _operands(
    x: ArrayLike, weights: ArrayLike, bias: ArrayLike
) -> tuple[Array, Array, Array | None]:
    x, weights, *rest = promoted(x, weights, *([] if bias is None else [bias]))
    if weights.ndim != x.ndim:
        raise GraphError(f"the input {x.shape} and the weights {weights.shape} need the same rank")
    return x, weights, rest[0] if rest else None


def _check_bias(bias: Array, channels: Length) -> None:
    if bias.shape != (channels,):
        raise GraphError(f"expected a bias of shape ({channels},), got {bias.shape}")


def conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlation with weights of the shape (outputs, inputs / groups, *window).

    `padding` is one width, a width for each spatial axis, or a (before, after) pair for each.
    """
    x, weights, bias = _operands(x, weights, bias)
    rank = spatial_rank(x)
    steps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    window = Window(*steps, *margins(padding, rank))
    result = convolution.apply((x, weights), (window, operator.index(groups)))
    if bias is None:
        return result
    _check_bias(bias, weights.shape[0])
    return result + reshape(bias, bias.shape + (1,) * rank)


def conv_transpose(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    output_padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Array:
    """The adjoint of `conv`, with weights of the shape (inputs, outputs / groups, *window).

    `padding` is cut from the result, and `output_padding` lengthens it at the end.
    """
    # Outputs whose positions are equal modulo the stride (a phase) meet the same taps. So one
    # plain convolution computes every phase as channels of its own, which are then interleaved.
    x, weights, bias = _operands(x, weights, bias)
    rank = spatial_rank(x)
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    extras = per_axis(output_padding, rank, "output_padding", least=0)
    inputs, outputs, *extents = weights.shape
    if groups < 1 or not same_size(x.shape[1], inputs) or inputs % groups != 0:
        raise GraphError(f"weights {weights.shape} in {groups} groups do not suit {x.shape}")

    phased = _weights_by_phase(weights, strides, dilations, groups)
    kept_dilations = [d if s == 1 else 1 for s, d in zip(strides, dilations, strict=True)]
    paddings, cuts = [], []
    for axis, (before, after) in enumerate(zip(*margins(padding, rank), strict=True)):
        size, step = x.shape[2 + axis], strides[axis]
        end = (size - 1) * step + reach(extents[axis], dilations[axis]) + extras[axis] - after
        if not at_least(end, before + 1):
            raise GraphError(f"the padding {padding} leaves nothing of the result")
        # Pad only for the places that are kept, and cut the rest off afterwards.
        overlap = reach(phased.shape[2 + axis], kept_dilations[axis]) - 1
        skipped = size_min(before // step, overlap)
        paddings.append((overlap - skipped, size_max(-(-end // step) - size, 0)))
        cuts.append((before - skipped * step, end - before))

    if bias is not None:
        _check_bias(bias, groups * outputs)
        by_phase = (groups, math.prod(strides), outputs)
        bias = reshape(broadcast_to(reshape(bias, (groups, 1, outputs)), by_phase), phased.shape[0])
    result = conv(x, phased, bias, padding=paddings, dilation=kept_dilations, groups=groups)
    result = _interleave_phases(result, strides, groups)
    for axis, (start, length) in enumerate(cuts, 2):
        result = narrow(result, axis, start, length)
    return result


def _weights_by_phase(
    weights: Array, strides: tuple[int, ...], dilations: tuple[int, ...], groups: int
) -> Array:
    """Weights for `conv`, whose output channels are ordered (group, *phase, channel)."""
    rank = len(strides)
    for axis, (stride, dilation) in enumerate(zip(strides, dilations, strict=True), 2):
        extent = weights.shape[axis]
        if stride > 1 and dilation > 1:
            spaced = _extended(expand_dims(weights, axis + 1), axis + 1, dilation - 1)
            spaced = reshape(spaced, replaced(weights.shape, axis, extent * dilation))
            weights = narrow(spaced, axis, 0, reach(extent, dilation))
        weights = _extended(weights, axis, -weights.shape[axis] % stride)
    inputs, outputs, *extents = weights.shape
    taps = [extent // stride for extent, stride in zip(extents, strides, strict=True)]
    pairs = [n for pair in zip(taps, strides, strict=True) for n in pair]
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 3 + 2 * rank, 2)
    weights = flip(reshape(weights, (groups, inputs // groups, outputs, *pairs)), axis=tap_axes)
    weights = permute_dims(weights, (0, *phase_axes, 2, 1, *tap_axes))
    return reshape(weights, (groups * math.prod(strides) * outputs, inputs // groups, *taps))


def _extended(x: Array, axis: int, zeros: Length) -> Array:
    return x if zeros == 0 else pad(x, [(0, zeros if a == axis else 0) for a in range(x.ndim)])


def _interleave_phases(x: Array, strides: tuple[int, ...], groups: int) -> Array:
    batch, channels, *places = x.shape
    rank, outputs = len(strides), channels // (groups * math.prod(strides))
    x = reshape(x, (batch, groups, *strides, outputs, *places))
    place_then_phase = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    x = permute_dims(x, (0, 1, 2 + rank, *place_then_phase))
    return reshape(x, (batch, groups * outputs, *map(operator.mul, places, strides)))
