"""Convolutions of any rank, on arrays with the axes (batch, channel, *spatial)."""

from __future__ import annotations

import math
import operator
from typing import Literal, NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max
from mgrt._core.var import Var
from mgrt.nn.layers import check_bias
from mgrt.nn.windows import Padding, Steps, Widths, margins, per_axis, reach, spatial_rank
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    at_least,
    converted,
    device_of,
    fused,
    promoted,
    same_size,
)
from mgrt.ops.manipulation import broadcast_to, concat, flip, narrow, permute_dims, reshape
from mgrt.ops.padding import pad
from mgrt.ops.primitives.convolution import convolution
from mgrt.ops.primitives.views import strided_slice
from mgrt.ops.primitives.windows import Window


def _operands(
    x: ArrayLike, weights: ArrayLike, bias: ArrayLike
) -> tuple[Array, Array, Array | None]:
    x, weights, *rest = promoted(x, weights, *([] if bias is None else [bias]))
    if weights.ndim != x.ndim:
        raise GraphError(f"the input {x.shape} and the weights {weights.shape} need the same rank")
    if not all(at_least(extent, 1) for extent in weights.shape[2:]):
        raise GraphError(f"the weights {weights.shape} have an empty window")
    return x, weights, rest[0] if rest else None


def _with_fixed_sizes(weights: Array) -> Array:
    """Compiles for each shape of grouped weights, as a run-time group size rules out tiling."""
    if not isinstance(weights, Var) or not weights.graph.sizes.hints:
        return weights
    starts, steps = (0,) * weights.ndim, (1,) * weights.ndim
    return strided_slice.apply((weights,), (starts, steps, tuple(map(int, weights.shape))))


@fused
def conv(
    x: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike = None,
    *,
    stride: Steps = 1,
    padding: Padding | Literal["same"] = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Array:
    """Cross-correlation with weights of the shape (outputs, inputs / groups, *window).

    `padding` is one width, a width for each spatial axis, or a (before, after) pair for each.
    "same" keeps the sizes, with a stride of 1; what is odd goes after, as in PyTorch.
    """
    x, weights, bias = _operands(x, weights, bias)
    rank = spatial_rank(x)
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    if isinstance(padding, str):
        if padding != "same" or max(strides) > 1:
            raise GraphError(f"padding is widths, or 'same' with a stride of 1; got {padding!r}")
        totals = [reach(*axis) - 1 for axis in zip(weights.shape[2:], dilations, strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    window = Window(strides, dilations, *margins(padding, rank))
    weights = weights if groups == 1 else _with_fixed_sizes(weights)
    result = convolution.apply((x, weights), (window, operator.index(groups)))
    check_bias(bias, weights.shape[0])
    return result if bias is None else result + reshape(bias, bias.shape + (1,) * rank)


@fused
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
    # Outputs whose positions are equal modulo the stride (a phase) meet the same taps. So a plain
    # convolution computes phases as channels of their own, which are then interleaved. Phases that
    # meet fewer taps get another convolution, as a zero weight would turn an infinity into NaN.
    x, weights, bias = _operands(x, weights, bias)
    rank = spatial_rank(x)
    strides, dilations = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    extras = per_axis(output_padding, rank, "output_padding", least=0)
    inputs, outputs, *extents = weights.shape
    if groups < 1 or not same_size(x.shape[1], inputs) or inputs % groups != 0:
        raise GraphError(f"weights {weights.shape} in {groups} groups do not suit {x.shape}")

    check_bias(bias, groups * outputs)

    axes, cuts = [], []
    for size, extent, step, spacing, extra, before, after in zip(
        x.shape[2:], extents, strides, dilations, extras, *margins(padding, rank), strict=True
    ):
        end = (size - 1) * step + reach(extent, spacing) + extra - after
        if not at_least(end, before + 1):
            raise GraphError(f"the padding {padding} leaves nothing of the result")
        axes.append(_bands(int(extent), step, spacing, before // step, -(-end // step)))
        cuts.append((before % step, end - before))
    taps = _taps_by_column(weights, [bands[0].period for bands in axes], groups)

    def phases(*chosen: _Band) -> Array:
        if len(chosen) == rank:
            return _convolved(x, taps, bias, chosen)
        parts = [phases(*chosen, band) for band in axes[len(chosen)]]
        return parts[0] if len(parts) == 1 else concat(parts, axis=2 + len(chosen))

    result = _interleaved(phases(), strides)
    for axis, (start, length) in enumerate(cuts, 2):
        result = narrow(result, axis, start, length)
    return result


class _Band(NamedTuple):
    """Neighbouring phases of one axis that meet equally many taps.

    The window's taps are laid out in rows of `period`, so that a column holds those of one phase.
    The input at `i` and the tap in row `t` meet at the place `i + offset + t * spacing`.
    """

    period: int
    column: int
    columns: int
    rows: int
    offset: int
    spacing: int
    start: Length  # of the places that are wanted
    end: Length


def _bands(extent: int, stride: int, dilation: int, start: Length, end: Length) -> list[_Band]:
    common = math.gcd(stride, dilation)
    period = stride // common
    column_of = {column * dilation % stride: column for column in range(min(period, extent))}
    bands: list[_Band] = []
    for phase in range(stride):
        column = column_of.get(phase, 0)
        rows = len(range(column, extent, period)) if phase in column_of else 0
        if bands and bands[-1].rows == rows and (dilation == 1 or rows == 0):
            bands[-1] = bands[-1]._replace(columns=bands[-1].columns + 1)
        else:
            offset = column * dilation // stride
            bands.append(_Band(period, column, 1, rows, offset, dilation // common, start, end))
    return bands


def _taps_by_column(weights: Array, periods: list[int], groups: int) -> Array:
    """The weights with the axes (group, *column, output, input, *row)."""
    inputs, outputs, *extents = weights.shape
    fills = [-int(extent) % period for extent, period in zip(extents, periods, strict=True)]
    if any(fills):
        weights = pad(weights, [(0, 0), (0, 0), *((0, fill) for fill in fills)])
    pairs = [n for size, k in zip(weights.shape[2:], periods, strict=True) for n in (size // k, k)]
    weights = reshape(weights, (groups, inputs // groups, outputs, *pairs))
    return permute_dims(weights, (0, *range(4, weights.ndim, 2), 2, 1, *range(3, weights.ndim, 2)))


def _convolved(x: Array, taps: Array, bias: Array | None, bands: tuple[_Band, ...]) -> Array:
    """The result for a band of each axis, with the axes (batch, group, *phase, output, *place)."""
    rank = len(bands)
    groups, outputs, inputs = taps.shape[0], taps.shape[1 + rank], taps.shape[2 + rank]
    channels = (groups, *(band.columns for band in bands), outputs)
    shape = (x.shape[0], *channels, *(band.end - band.start for band in bands))
    if bias is not None:
        bias = broadcast_to(reshape(bias, (groups, *[1] * rank, outputs)), channels)
    if not all(band.rows for band in bands):
        fill = converted(0, x.dtype, device_of(x)) if bias is None else bias
        return broadcast_to(reshape(fill, fill.shape + (1,) * rank), shape)

    paddings: Widths = ()
    skipped: list[Length] = []
    for axis, (band, size) in enumerate(zip(bands, x.shape[2:], strict=True)):
        taps = narrow(taps, 1 + axis, band.column, band.columns)
        taps = flip(narrow(taps, 3 + rank + axis, 0, band.rows), axis=3 + rank + axis)
        # Pad only for the places that are wanted, and cut the rest off afterwards.
        lead = (band.rows - 1) * band.spacing + band.offset - band.start
        paddings += ((size_max(lead, 0), size_max(band.end - band.offset - size, 0)),)
        skipped.append(size_max(-lead, 0))
    result = conv(
        x,
        reshape(taps, (math.prod(channels), inputs, *taps.shape[-rank:])),
        None if bias is None else reshape(bias, math.prod(channels)),
        padding=paddings,
        dilation=[band.spacing for band in bands],
        groups=int(groups),
    )
    for axis, (band, start) in enumerate(zip(bands, skipped, strict=True), 2):
        result = narrow(result, axis, start, band.end - band.start)
    return reshape(result, shape)


def _interleaved(phases: Array, strides: tuple[int, ...]) -> Array:
    rank = len(strides)
    (batch, groups), (outputs, *places) = phases.shape[:2], phases.shape[2 + rank :]
    place_then_phase = [axis for i in range(rank) for axis in (3 + rank + i, 2 + i)]
    phases = permute_dims(phases, (0, 1, 2 + rank, *place_then_phase))
    return reshape(phases, (batch, groups * outputs, *map(operator.mul, places, strides)))
