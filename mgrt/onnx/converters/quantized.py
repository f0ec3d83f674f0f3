"""Quantisation, and products of 8-bit integers.

A product is taken of the stored integers themselves, as activations times int8 weights, which is
what processors have instructions for. Zero points are taken off afterwards, by sums over rows and
columns.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.var import Var
from mgrt.onnx.converters.elementwise import saturated
from mgrt.onnx.converters.reductions import extreme
from mgrt.onnx.converters.windows import convolution_geometry
from mgrt.onnx.registry import attributes_of, converter
from mgrt.ops.arguments import Array, as_axis, replaced
from mgrt.ops.dtypes import widened


def _spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point for the whole tensor, an axis or its blocks, to broadcast with `x`."""
    if math.prod(parameter.shape) == 1:
        return parameter.reshape(())
    axis = as_axis(axis, x.ndim)
    if block_size:
        return ops.take(parameter, ops.arange(x.shape[axis]) // block_size, axis=axis)
    return parameter.reshape(replaced((1,) * x.ndim, axis, x.shape[axis]))


def _unless_zero(zero: Array | None) -> Array | None:
    constant = zero.constant if isinstance(zero, Var) else None
    return None if constant is not None and not constant.array.any() else zero


@converter("QuantizeLinear", since=10)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    precision: np.dtype | None = None,
    saturate: bool = True,
) -> Array:
    """`saturate` concerns only 8-bit floats, which are refused as dtypes."""
    dtype = zero.dtype if zero is not None else output_dtype or np.dtype(np.uint8)
    precision = precision or scale.dtype
    scaled = x.astype(precision) / _spread(scale, x, axis, block_size).astype(precision)
    return saturated(scaled, None if zero is None else _spread(zero, x, axis, block_size), dtype)


@converter("DequantizeLinear", since=10)
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
) -> Array:
    centred, zero = x.astype(np.int32), _unless_zero(zero)
    if zero is not None:
        centred = centred - _spread(zero, x, axis, block_size).astype(np.int32)
    scaled = centred.astype(np.float32) * _spread(scale, x, axis, block_size)
    return scaled.astype(output_dtype or scale.dtype)


@converter("DynamicQuantizeLinear", since=11, outputs=3)
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    whole: dict[str, Any] = {"axis": tuple(range(x.ndim)), "keepdims": False}
    low = ops.minimum(extreme(x, largest=False, **whole), 0)
    high = ops.maximum(extreme(x, largest=True, **whole), 0)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low / scale, None, np.dtype(np.uint8))
    return saturated(x / scale, zero, zero.dtype), scale, zero


def _signed(weights: Array, zero: Array | None) -> tuple[Array, Array | None]:
    """Weights as int8 widened to int32, and their zero point as int32."""
    if weights.dtype not in (np.int8, np.uint8):
        raise ModelError(f"expected 8-bit integers, got {weights.dtype}")
    if weights.dtype == np.uint8:
        weights = (weights ^ 0x80).astype(np.int8)
        if isinstance(zero, Var) and zero.constant is not None:
            zero = None if (zero.constant.array == 0x80).all() else zero.astype(np.int32) - 0x80
        else:
            zero = ops.asarray(-0x80) if zero is None else zero.astype(np.int32) - 0x80
    zero = _unless_zero(zero)
    return weights.astype(np.int32), None if zero is None else zero.astype(np.int32)


def _by_row(parameter: Array) -> Array:
    """A scale or zero point of a left operand, to broadcast with the product."""
    if math.prod(parameter.shape) == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


@converter("MatMulInteger", since=10)
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    if a.ndim == 1:
        product = matmul_integer(a[None], b, a_zero, b_zero)
        return product[..., 0, :] if b.ndim > 1 else product[0]
    if b.ndim == 1:
        return matmul_integer(a, b[:, None], a_zero, b_zero)[..., 0]
    a, a_zero, (b, b_zero) = a.astype(np.int32), _unless_zero(a_zero), _signed(b, b_zero)
    product = a @ b
    if b_zero is not None:
        product = product - ops.sum(a, axis=-1, keepdims=True, dtype=np.int32) * b_zero
    if a_zero is not None:
        columns = ops.sum(
            b if b_zero is None else b - b_zero, axis=-2, keepdims=True, dtype=np.int32
        )
        product = product - _by_row(a_zero).astype(np.int32) * columns
    return product


@converter("QLinearMatMul", since=10)
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    scale = widened(_by_row(a_scale)) * widened(b_scale) / widened(_by_row(y_scale))
    product = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    return saturated(product * scale, _by_row(y_zero), y_zero.dtype)


@converter("ConvInteger", since=10)
@attributes_of(convolution_geometry)
def conv_integer(
    x: Array,
    weights: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    group: int = 1,
    **window: Any,
) -> Array:
    how = convolution_geometry(x, weights, **window)
    x_zero, (weights, w_zero) = _unless_zero(x_zero), _signed(weights, w_zero)
    if x_zero is not None:
        if math.prod(x_zero.shape) != 1:
            raise GraphError(f"the input has one zero point, got the shape {x_zero.shape}")
        x = ops.pad(x, [(0, 0), (0, 0), *how.pop("padding")], constant_values=x_zero.reshape(()))
    x = x.astype(np.int32)
    result = nn.conv(x, weights, groups=group, **how)
    if w_zero is not None:
        ones = ops.ones((group, *weights.shape[1:]), dtype=np.int8).astype(np.int32)
        sums = ops.repeat(nn.conv(x, ones, groups=group, **how), weights.shape[0] // group, axis=1)
        result = result - sums * _spread(w_zero, result, 1)
        weights = weights - _spread(w_zero, weights, 0)
    if x_zero is not None:
        totals = ops.sum(weights, axis=tuple(range(1, weights.ndim)), dtype=np.int32)
        result = result - x_zero.reshape(()).astype(np.int32) * _spread(totals, result, 1)
    return result


@converter("QLinearConv", since=10)
@attributes_of(conv_integer)
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weights: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    total = conv_integer(x, weights, x_zero, w_zero, **attributes)
    if bias is not None:
        total = total + _spread(bias, total, 1)
    scale = x_scale.reshape(()) * _spread(w_scale, total, 1) / y_scale.reshape(())
    return saturated(total.astype(np.float32) * scale, y_zero.reshape(()), y_zero.dtype)
