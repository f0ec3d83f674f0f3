"""Operators on 8-bit integers. Most are a float operator between two conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import ModelError
from mgrt.onnx.converters import elementwise, layers, quantized, recurrent, reductions, windows
from mgrt.onnx.converters.microsoft import contributed, fused
from mgrt.onnx.converters.microsoft.attention import self_attention
from mgrt.onnx.converters.quantized import dequantize, quantize
from mgrt.onnx.registry import attributes_of
from mgrt.ops.arguments import Array

contributed("QuantizeLinear")(quantize)
contributed("DequantizeLinear")(dequantize)


def _channels_first(x: Array, channels_last: bool) -> Array:
    return ops.moveaxis(x, -1, 1) if channels_last else x


def _channels_back(y: Array, channels_last: bool) -> Array:
    return ops.moveaxis(y, 1, -1) if channels_last else y


def _unary(name: str, function: Callable[..., Array]) -> None:
    @contributed(name)
    @attributes_of(function)
    def convert(
        x: Array,
        x_scale: Array,
        x_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
        *,
        channels_last: bool = False,
        **attributes: Any,
    ) -> Array:
        y = function(_channels_first(dequantize(x, x_scale, x_zero), channels_last), **attributes)
        return quantize(_channels_back(y, channels_last), y_scale, y_zero, output_dtype=x.dtype)


def _softmax(x: Array, *, opset: int, axis: int = -1) -> Array:
    return nn.softmax(x, axis if opset >= 13 else layers.from_axis_on(x, axis))


_unary("QLinearAveragePool", windows.average_pool)
_unary("QLinearGlobalAveragePool", reductions.global_average_pool)
_unary("QLinearLeakyRelu", elementwise.leaky_relu)
_unary("QLinearSigmoid", lambda x: nn.sigmoid(x))  # a native function has no signature
_unary("QLinearSoftmax", _softmax)


def _binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    @contributed(name)
    def convert(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        y_scale: Array,
        y_zero: Array | None = None,
    ) -> Array:
        y = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return quantize(y, y_scale, y_zero, output_dtype=a.dtype)


_binary("QLinearAdd", ops.add)
_binary("QLinearMul", ops.multiply)


def _dequantized(triples: tuple[Array, ...]) -> list[Array]:
    """Each tensor is followed by its scale and zero point."""
    return [dequantize(*triples[first : first + 3]) for first in range(0, len(triples), 3)]


@contributed("QLinearConcat")
def concatenate(y_scale: Array, y_zero: Array, *triples: Array, axis: int) -> Array:
    return quantize(ops.concat(_dequantized(triples), axis=axis), y_scale, y_zero)


@contributed("QLinearWhere")
def where(condition: Array, *operands: Array) -> Array:
    return quantize(ops.where(condition, *_dequantized(operands[:6])), *operands[6:])


@contributed("QLinearConv")
@attributes_of(quantized.quantized_conv)
def conv(x: Array, *operands: Array, channels_last: bool = False, **window: Any) -> Array:
    y = quantized.quantized_conv(_channels_first(x, channels_last), *operands, **window)
    return _channels_back(y, channels_last)


@contributed("NhwcMaxPool")
@attributes_of(windows.max_pool)
def max_pool(x: Array, **window: Any) -> Array:
    return _channels_back(windows.max_pool(_channels_first(x, True), **window)[0], True)


@contributed("QGemm")
def gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Array:
    product = quantized.matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y = fused.plus(product, c).astype(np.float32) * (alpha * a_scale * b_scale)
    return y if y_scale is None else quantize(y, y_scale, y_zero)


@contributed("MatMulIntegerToFloat")
def matmul_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    product = quantized.matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    return fused.plus(product * (a_scale * b_scale), bias).astype(a_scale.dtype)


@contributed("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    a, a_scale, a_zero = quantized.quantize_dynamically(a)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@contributed("DynamicQuantizeLSTM", outputs=3)
@attributes_of(recurrent.lstm)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    **attributes: Any,
) -> list[Array]:
    """The inputs and states stay floats. How ONNX Runtime rounds them depends on its threads."""

    def restored(weights: Array, *parameters: Array) -> Array:
        scale, zero = (each.reshape((weights.shape[0], 1, -1)) for each in parameters)
        return ((weights.astype(scale.dtype) - zero) * scale).mT

    w, r = restored(w, w_scale, w_zero), restored(r, r_scale, r_zero)
    return recurrent.lstm(x, w, r, b, lengths, h, c, peepholes, **attributes)


@contributed("QAttention", outputs=2)
@attributes_of(self_attention)
def attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    projected = matmul_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return self_attention(projected, mask, past, **attributes)


@contributed("QEmbedLayerNormalization", outputs=2)
def embed(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None,
    *parameters: Array | None,
    epsilon: float = fused.EPSILON,
    mask_index_type: int = 1,
) -> list[Array]:
    """The parameters are the scales of the five weights, and then their zero points."""
    if len(parameters) != 10:
        raise ModelError(f"expected 5 scales and 5 zero points, got {len(parameters)} in all")

    def restored(x: Array, position: int) -> Array:
        own_scale, zero = parameters[position::5]
        if own_scale is None:
            raise ModelError("a weight has no scale")
        return dequantize(x, own_scale, zero)

    total = restored(nn.embedding(ids, words), 0) + restored(positions[: ids.shape[1]], 1)
    if fused.has_segments(segment_ids, segments):
        total = total + restored(nn.embedding(segment_ids, segments), 2)
    y = nn.layer_norm(total, restored(scale, 3), restored(shift, 4), eps=epsilon)
    return [y, fused.token_counts(ids, mask)]
