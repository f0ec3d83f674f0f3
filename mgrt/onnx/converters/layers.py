"""Matrix products, softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import GraphError
from mgrt.onnx.registry import converter
from mgrt.ops.arguments import Array, as_axis
from mgrt.ops.dtypes import widened


@converter("MatMul", since=1)
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@converter("Gemm", since=7)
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


def _from_axis_on(x: Array, axis: int) -> tuple[int, ...]:
    return tuple(range(as_axis(axis, x.ndim), x.ndim))


def _softmax_family(name: str, function: Callable[..., Array]) -> None:
    @converter(name, since=1, until=12)
    def over_trailing_axes(x: Array, *, axis: int = 1) -> Array:
        return function(x, _from_axis_on(x, axis))

    @converter(name, since=13)
    def over_one_axis(x: Array, *, axis: int = -1) -> Array:
        return function(x, axis)


_softmax_family("Softmax", nn.softmax)
_softmax_family("LogSoftmax", nn.log_softmax)


@converter("BatchNormalization", since=9)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Array:
    """`momentum` concerns only training."""
    return nn.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@converter("LayerNormalization", since=17, outputs=3, counts_outputs=True)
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
    axes = _from_axis_on(x, axis)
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
    wide = widened(x)
    power = ops.mean(wide * wide, axis=_from_axis_on(x, axis), keepdims=True)
    return ops.astype(wide / ops.sqrt(power + epsilon) * scale, scale.dtype, copy=False)


@converter("InstanceNormalization", since=6)
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    by_channel = (x.shape[1], *[1] * (x.ndim - 2))
    scale, bias = scale.reshape(by_channel), bias.reshape(by_channel)
    return nn.layer_norm(x, scale, bias, axis=_from_axis_on(x, 2), eps=epsilon)
