"""Matrix products, softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Literal

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import GraphError
from mgrt._core.limits import MAX_PARTS, check_limit
from mgrt.onnx.registry import ALL, converter
from mgrt.ops.arguments import Array, as_axis
from mgrt.ops.dtypes import widened


@converter("MatMul", since=1, alike=ALL)
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@converter("Einsum", since=12, alike=ALL)
def einsum(*operands: Array, equation: str) -> Array:
    return ops.einsum(equation.replace(" ", ""), *operands).astype(operands[0].dtype)


@converter("Gemm", since=7, alike=ALL)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise GraphError(f"the second operand must be a matrix, got the shape {b.shape}")
    result = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b)
    if alpha != 1:
        result = result * alpha
    if c is not None and beta != 0:
        ops.broadcast_to(c, result.shape)  # only c may stretch
        result = result + (c if beta == 1 else c * beta)
    return ops.astype(result, a.dtype, copy=False)


def from_axis_on(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(as_axis(axis, x.ndim), x.ndim))


def _softmax_family(name: str, function: Callable[..., Array]) -> None:
    @converter(name, since=1, until=12)
    def over_trailing_axes(x: Array, *, axis: int = 1) -> Array:
        return function(x, from_axis_on(x, axis))

    @converter(name, since=13)
    def over_one_axis(x: Array, *, axis: int = -1) -> Array:
        return function(x, axis)


_softmax_family("Softmax", nn.softmax)
_softmax_family("LogSoftmax", nn.log_softmax)


@converter("BatchNormalization", since=14, outputs=3)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: bool = False,
) -> list[Array]:
    shape, x = x.shape, x[:, None] if x.ndim == 1 else x  # a vector has one channel
    if not training_mode:
        return [nn.batch_norm(x, mean, variance, scale, bias, eps=epsilon).reshape(shape)]
    axes = (0, *range(2, x.ndim))
    seen = ops.mean(widened(x), axis=axes), ops.var(widened(x), axis=axes)
    running = [
        (old * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), seen, strict=True)
    ]
    return [nn.batch_norm(x, *seen, scale, bias, eps=epsilon).reshape(shape), *running]


@converter("BatchNormalization", since=7, until=13)
def batch_norm_for_inference(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
) -> list[Array]:
    """Here it is the outputs after the first that ask for training."""
    return batch_norm(x, scale, bias, mean, variance, epsilon=epsilon)


@converter("LRN", since=1)
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    check_limit(size, MAX_PARTS, "channels in its window")
    wide, channels = widened(x), x.shape[1]
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    squares = ops.pad(wide * wide, widths)
    total = reduce(ops.add, (squares[:, first : first + channels] for first in range(size)))
    return (wide * (bias + alpha / size * total) ** -beta).astype(x.dtype)


@converter("GroupNormalization", since=21)
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Array:
    return nn.group_norm(x, num_groups, scale, bias, eps=epsilon)


@converter("GroupNormalization", since=18, until=20)
def group_norm_by_group(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    scale, bias = (ops.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


# ONNX Runtime had it before ONNX did, and writes it into models of any opset.
@converter("LayerNormalization", since=1, outputs=3)
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    output_count: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[Array]:
    axes = from_axis_on(x, axis)
    result = nn.layer_norm(x, scale, bias, axis=axes, eps=epsilon)
    if output_count == 1:
        return [result]
    stashed = x.astype(np.float32)
    variance = ops.var(stashed, axis=axes, keepdims=True)
    return [result, ops.mean(stashed, axis=axes, keepdims=True), 1 / ops.sqrt(variance + epsilon)]


@converter("RMSNormalization", since=23)
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Array:
    normalized = nn.rms_norm(x, scale, axis=from_axis_on(x, axis), eps=epsilon)
    return ops.astype(normalized, scale.dtype, copy=False)


@converter("InstanceNormalization", since=6)
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return nn.instance_norm(x, scale, bias, eps=epsilon)
