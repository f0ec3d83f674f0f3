"""Attention. Inputs have the axes (batch, position, feature), and caches have heads second."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import size_max
from mgrt.onnx.converters.indexing import numbered, tensor_scatter
from mgrt.onnx.converters.microsoft import contributed
from mgrt.onnx.converters.microsoft.fused import plus
from mgrt.onnx.converters.slicing import split
from mgrt.onnx.registry import Ints, Lengths, attributes_of
from mgrt.ops.arguments import Array, Length, at_least, same_size
from mgrt.ops.primitives.checks import refusing


def _by_head(x: Array, heads: Length) -> Array:
    if x.ndim != 3:
        raise GraphError(f"expected the axes (batch, position, feature), got the shape {x.shape}")
    if not (at_least(heads, 1) and same_size(x.shape[2] % heads, 0)):
        raise GraphError(f"cannot divide {x.shape[2]} features among {heads} heads")
    return ops.moveaxis(x.reshape((*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _joined(x: Array) -> Array:
    batch, heads, length, depth = x.shape
    return ops.moveaxis(x, 1, 2).reshape((batch, length, heads * depth))


def _parts(x: Array, widths: Lengths) -> list[Any]:
    return split(x, widths, output_count=len(widths), axis=-1)


def _unpadded(mask: Array, batch: Length, keys: Length) -> Array:
    """Whether each key counts, from a mask, or from each row's end and perhaps its start."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch):
        raise GraphError(f"a mask of the shape {mask.shape} does not suit a batch of {batch}")
    places, bounds = ops.arange(keys), mask[:, None, None, None]
    before_end = places < bounds[:batch]
    return before_end if mask.shape[0] == batch else before_end & (places >= bounds[batch:])


def _attend(
    query: Array,
    key: Array,
    value: Array,
    past: tuple[Array, ...],
    mask: Array | None,
    bias: Array | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> list[Array]:
    """The output, and the keys and values so far. All but the output are by head."""
    first: Length = 0
    if past:
        first = past[0].shape[2]
        key, value = (ops.concat(pair, axis=2) for pair in zip(past, (key, value), strict=True))
    if mask is not None:
        counts = _unpadded(mask, query.shape[0], key.shape[2])
        bias = plus(ops.where(counts, 0, ops.asarray(mask_filter_value, dtype=np.float32)), bias)
    if unidirectional:
        seen = ops.arange(key.shape[2]) <= first + ops.arange(query.shape[2])[:, None]
        bias = seen if bias is None else ops.where(seen, bias, -math.inf)
    return [_joined(nn.attention(query, key, value, bias, scale=scale or None)), key, value]


@attributes_of(_attend)
def self_attention(
    projected: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None = None,
    *,
    num_heads: int,
    output_count: int,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints | None = None,
    **attributes: Any,
) -> list[Array]:
    """On queries, keys and values side by side. A cache is of keys and values, stacked."""
    widths = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    query, key, value = (_by_head(part, num_heads) for part in _parts(projected, widths))
    before = () if past is None else ops.unstack(past)
    output, *present = _attend(query, key, value, before, mask, bias, **attributes)
    return [output, ops.stack(present)] if output_count > 1 else [output]


@contributed("Attention", outputs=2)
@attributes_of(self_attention)
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    return self_attention(plus(x @ weights, bias), mask, past, attention_bias, **attributes)


@contributed("MultiHeadAttention", outputs=3)
@attributes_of(_attend)
def multi_head_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Array]:
    """Keys and values that come by head are a cache, and have had their bias."""
    width = query.shape[-1]
    biases = [None] * 3 if bias is None else _parts(bias, [width, width, bias.shape[0] - 2 * width])
    query, key, value = (
        x if x.ndim == 4 else _by_head(plus(x, own), num_heads)
        for x, own in zip((query, key, value), biases, strict=True)
    )
    past = tuple(each for each in (past_key, past_value) if each is not None)
    return _attend(query, key, value, past, mask, attention_bias, **attributes)


def _rotated(x: Array, positions: Array, cosines: Array, sines: Array, interleaved: bool) -> Array:
    """Turns pairs of each head's first features, by the angles in a row of the two tables."""
    positions = refusing(positions, positions < 0, "a position cannot be negative")
    cos, sin = (nn.embedding(positions, table)[:, None] for table in (cosines, sines))
    width = 2 * cosines.shape[1]
    pairs, axis = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)
    real, imaginary = ops.unstack(x[..., :width].reshape((*x.shape[:3], *pairs)), axis=axis)
    turned = ops.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis=axis)
    return ops.concat([turned.reshape((*x.shape[:3], width)), x[..., width:]], axis=-1)


@contributed("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    positions: Array,
    cosines: Array,
    sines: Array,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A single position is that of the first token."""
    width = 2 * cosines.shape[1]
    if scale != 1 or rotary_embedding_dim not in (0, width):
        raise ModelError(f"its scale must be 1, and its rotary_embedding_dim 0 or {width}")
    if positions.ndim < 2:
        positions = positions.reshape((1, 1)) + ops.arange(x.shape[-2])
    if x.ndim == 4:
        return _rotated(x, positions, cosines, sines, interleaved)
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // width
    return _joined(_rotated(_by_head(x, heads), positions, cosines, sines, interleaved))


@contributed("GroupQueryAttention", outputs=3)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Lengths,
    cosines: Array | None = None,
    sines: Array | None = None,
    position_ids: None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Array]:
    """Each row's tokens end at its last position, but for a prompt, which is padded after that.

    `qk_norm_epsilon` concerns only inputs that are refused.
    """
    if softcap:
        raise ModelError("softcap is not supported")
    if key is None or value is None:
        heads = _by_head(query, num_heads + 2 * kv_num_heads)
        query, key, value = ops.split(heads, [num_heads, num_heads + kv_num_heads], axis=1)
    else:
        query = _by_head(query, num_heads)
        key, value = _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    batch, _, length, _ = query.shape
    starts = ops.maximum(last_positions.reshape(batch) + 1 - length, 0)
    positions = starts[:, None] + ops.arange(length)
    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        query, key = (
            _rotated(x, positions, cosines, sines, rotary_interleaved) for x in (query, key)
        )
    (total,) = total_length
    key, value = (
        _appended(*pair, starts, total) for pair in ((past_key, key), (past_value, value))
    )
    ages = positions[:, None, :, None] - ops.arange(total)
    seen = (ages >= 0) & (ages < local_window_size) if local_window_size >= 0 else ages >= 0
    mask = seen if attention_bias is None else ops.where(seen, attention_bias, -math.inf)
    output = nn.attention(query, key[:, :, :total], value[:, :, :total], mask, scale=scale or None)
    return [_joined(output), key, value]


def _appended(past: Array | None, new: Array, starts: Array, total: Length) -> Array:
    """The cache, of at least `total` positions, with `new` at each row's start and then zeros."""
    past = new[:, :, :0] if past is None else past
    kept = ops.where(numbered(past.shape[2], 2, 4) < starts[:, None, None, None], past, 0)
    room = size_max(total - past.shape[2], 0)
    return tensor_scatter(ops.pad(kept, [(0, 0), (0, 0), (0, room), (0, 0)]), new, starts, axis=2)
