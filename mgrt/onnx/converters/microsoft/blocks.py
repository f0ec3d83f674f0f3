"""Weights of a few bits, packed into bytes, with a scale for each block of a row."""

from __future__ import annotations

from typing import Literal

import numpy as np

from mgrt import ops
from mgrt._core.errors import ModelError
from mgrt._core.guards import size_min
from mgrt.onnx.converters.microsoft import contributed
from mgrt.onnx.converters.microsoft.fused import plus
from mgrt.ops.arguments import Array, as_axis, same_size
from mgrt.ops.dtypes import widened

Bits = Literal[2, 4, 8]


def _unpacked(packed: Array, bits: int) -> Array:
    """The numbers in each row of bytes, the low bits first."""
    if packed.dtype != np.uint8:
        raise ModelError(f"expected packed uint8, got {packed.dtype}")
    fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return ops.stack(fields, axis=-1).reshape((*packed.shape[:-1], packed.shape[-1] * len(fields)))


def _restored(
    packed: Array, scales: Array, zeros: Array | None, bits: int, block_size: int
) -> Array:
    """The rows as floats. Zero points are packed too, or floats."""
    *rows, blocks = scales.shape
    numbers = _unpacked(packed, bits)
    length = numbers.shape[-1]
    if block_size < 1 or not same_size(blocks, -(-length // block_size)):
        raise ModelError(f"rows of {length} numbers are not {blocks} blocks of {block_size}")
    width = size_min(block_size, length)  # so that the weights bound the work
    numbers = ops.pad(numbers, [*[(0, 0)] * len(rows), (0, blocks * width - length)])
    if zeros is not None and zeros.dtype != scales.dtype:
        zeros = _unpacked(zeros, bits)[..., :blocks]
    centred = numbers.reshape((*rows, blocks, width)).astype(np.float32) - (
        1 << bits - 1 if zeros is None else zeros[..., None]
    )
    weights = centred * widened(scales)[..., None]
    return weights.reshape((*rows, blocks * width))[..., :length].astype(scales.dtype)


@contributed("MatMulNBits")
def matmul(
    x: Array,
    weights: Array,
    scales: Array,
    zeros: Array | None = None,
    g_idx: None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    """`accuracy_level` permits rounding `x`, which is never done."""
    zeros = None if zeros is None else zeros.reshape((N, -1))
    rows = _restored(weights.reshape((N, -1)), scales.reshape((N, -1)), zeros, bits, block_size)
    if not same_size(rows.shape[1], -(-K // block_size) * block_size):
        raise ModelError(f"rows of {rows.shape[1]} numbers are not K={K} in blocks of {block_size}")
    return plus(x @ rows[:, :K].T, bias)


@contributed("GatherBlockQuantized")
def gather(
    table: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: Literal[0] = 0,
    quantize_axis: int = 1,
) -> Array:
    """An index that is out of range gives zeros."""
    if not 0 < as_axis(quantize_axis, table.ndim) == table.ndim - 1:
        raise ModelError("blocks along an axis other than the last are not supported")
    inside = (-table.shape[0] <= indices) & (indices < table.shape[0])

    def taken(x: Array) -> Array:
        return ops.take(x, ops.where(inside, indices, 0), axis=0)

    zeros = None if zeros is None else taken(zeros)
    rows = _restored(taken(table), taken(scales), zeros, bits, block_size)
    return ops.where(inside[(..., *[None] * (table.ndim - 1))], rows, 0)
