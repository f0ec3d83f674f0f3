"""Products, activations and normalisations, each with what comes before or after it."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import ModelError
from mgrt.onnx.converters import elementwise, layers, windows
from mgrt.onnx.converters.microsoft import contributed
from mgrt.onnx.registry import Floats, attributes_of, converter, converters_of
from mgrt.ops.arguments import Array
from mgrt.ops.dtypes import widened

Activation = Literal[
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]

EPSILON = 1e-12  # BERT's


def plus(x: Array, *terms: Array | None) -> Array:
    """The sum of those that are given."""
    return sum((term for term in terms if term is not None), x)


@contributed("FusedConv")
@attributes_of(windows.conv)
def conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: Activation | None = None,
    activation_params: Floats = (),
    **window: Any,
) -> Array:
    y = plus(windows.conv(x, weights, bias, **window), residual)
    if activation is None:
        return y
    (activate,) = converters_of(activation)
    _, *names = activate.annotations
    return activate.function(y, **dict(zip(names, activation_params, strict=False)))


@contributed("FusedGemm")
@attributes_of(layers.gemm)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: Activation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Array:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: value for name, value in parameters.items() if value is not None}
    return converters_of(activation)[0].function(layers.gemm(a, b, c, **attributes), **given)


@contributed("FusedMatMul")
def matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Array:
    def arranged(x: Array, rows_first: bool, transposed: bool) -> Array:
        x = ops.moveaxis(x, 0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    product = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return product if alpha == 1 else product * alpha


@contributed("Gelu")
@contributed("BiasGelu")
def gelu(x: Array, bias: Array | None = None) -> Array:
    return nn.gelu(plus(x, bias))


@contributed("FastGelu")
def approximate_gelu(x: Array, bias: Array | None = None) -> Array:
    return nn.gelu(plus(x, bias), approximate=True)


@contributed("QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return elementwise.swish(x, alpha=alpha)


# These are ONNX Runtime's too, though it puts them in the default domain.
converter("SimplifiedLayerNormalization", since=1)(layers.rms_norm)
converter("MemcpyFromHost", since=1)(elementwise.identity)
converter("MemcpyToHost", since=1)(elementwise.identity)


@contributed("SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    output_count: int,
    epsilon: float = EPSILON,
) -> list[Array]:
    total = plus(widened(x), skip, bias)
    y, *moments = layers.layer_norm(total, scale, shift, output_count=output_count, epsilon=epsilon)
    return [y.astype(x.dtype), *moments, total.astype(x.dtype)]


@contributed("SkipSimplifiedLayerNormalization", outputs=4)
def skip_rms_norm(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = EPSILON
) -> list[Array]:
    total = plus(widened(x), skip, bias)
    inverse = 1 / ops.sqrt(ops.mean(total * total, axis=-1, keepdims=True) + epsilon)
    y = layers.rms_norm(total, scale, epsilon=epsilon)
    return [y, ops.zeros_like(inverse), inverse, total.astype(x.dtype)]


@contributed("EmbedLayerNormalization", outputs=3)
def embed(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> list[Array]:
    """`mask_index_type` serves only shape inference."""
    places = ops.arange(ids.shape[1]) if position_ids is None else position_ids
    total = nn.embedding(ids, words) + nn.embedding(places, positions)
    if has_segments(segment_ids, segments):
        total = total + nn.embedding(segment_ids, segments)
    return [nn.layer_norm(total, scale, shift, eps=epsilon), token_counts(ids, mask), total]


def has_segments(ids: Array | None, table: Array | None) -> bool:
    if (ids is None) != (table is None):
        raise ModelError("the segments' ids and their table must be given together")
    return ids is not None


def token_counts(ids: Array, mask: Array | None) -> Array:
    """What the embedding layers call the mask index."""
    if mask is None:
        return ops.zeros(ids.shape[:1], dtype=np.int32)
    return ops.sum(mask > 0, axis=1, dtype=np.int32)
