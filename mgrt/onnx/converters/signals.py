"""Fourier transforms and mel filters."""

from __future__ import annotations

import math

import numpy as np

from mgrt import ops
from mgrt._core.errors import GraphError
from mgrt._core.guards import size_min
from mgrt.onnx import fourier
from mgrt.onnx.registry import Floats, Ints, Lengths, attributes_of, converter
from mgrt.ops.arguments import Array, Length, as_axis
from mgrt.ops.dtypes import float32, widened


def _transform(x: Array, length: Length, inverse: bool, onesided: bool) -> Array:
    """Along the last axis but one. The last holds real parts, and imaginary ones if any."""
    if x.shape[-1] not in (1, 2) or length < 1:
        raise GraphError(f"cannot take a transform of length {length} of the shape {x.shape}")
    half = length // 2 + 1
    given = size_min(x.shape[-2], half if onesided and inverse else length)
    *batch, _, parts = x.shape
    signals = widened(x[..., :given, :]).mT.reshape((math.prod(batch), parts, given))
    if inverse and onesided:
        # In half a spectrum, a term stands for its mirror image too.
        signals = ops.where(2 * ops.arange(given) % length == 0, signals, 2 * signals)
    kept = half if onesided and not inverse else length
    result = fourier.transform(signals, length, kept, 1 if inverse else -1)
    if inverse:
        result = result[:, : 1 if onesided else 2] / length
    return result.mT.reshape((*batch, kept, result.shape[1])).astype(x.dtype)


@converter("DFT", since=20)
def dft(
    x: Array,
    length: Lengths | None = None,
    axis: Ints = (-2,),
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Array:
    position = as_axis(axis[0], x.ndim)
    size = x.shape[position]
    (count,) = length or [2 * (size - 1) if inverse and onesided else size]
    result = _transform(ops.moveaxis(x, position, -2), count, inverse, onesided)
    return ops.moveaxis(result, -2, position)


@converter("DFT", since=17, until=19)
@attributes_of(dft)
def dft_with_fixed_axis(
    x: Array, length: Lengths | None = None, *, axis: int = 1, **kind: bool
) -> Array:
    return dft(x, length, [axis], **kind)


@converter("STFT", since=17)
def stft(
    x: Array,
    step: Ints,
    window: Array | None = None,
    length: Ints | None = None,
    *,
    onesided: bool = True,
) -> Array:
    x = x[..., None] if x.ndim == 2 else x
    (size,) = length or [x.shape[1] if window is None else window.shape[0]]
    starts = ops.arange(0, x.shape[1] - size + 1, step[0])
    frames = ops.take(x, starts[:, None] + ops.arange(size), axis=1)
    if window is not None:
        frames = frames * window[:, None]
    return _transform(frames, size, False, onesided)


@converter("MelWeightMatrix", since=17)
def mel_weights(
    bands: Ints,
    length: Ints,
    rate: Ints,
    low: Floats,
    high: Floats,
    *,
    output_datatype: np.dtype = float32,
) -> Array:
    lowest, highest = (math.log1p(hertz / 700) for (hertz,) in (low, high))
    count = bands[0] + 2
    hertz = 700 * ops.expm1(
        lowest + ops.arange(count, dtype=np.float64) * (highest - lowest) / count
    )
    edges = (length[0] + 1) * hertz // rate[0]
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = ops.arange(length[0] // 2 + 1, dtype=np.float64)[:, None]
    slope = ops.where(
        bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre)
    )
    weights = ops.where(bins == centre, 1, ops.where((left < bins) & (bins < right), slope, 0))
    return weights.astype(output_datatype)
