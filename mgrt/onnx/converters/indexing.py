"""Gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from mgrt import ops
from mgrt._core.errors import GraphError
from mgrt.kernel.scalar import is_float
from mgrt.nn.resizing import along
from mgrt.onnx.known import as_lengths, as_var
from mgrt.onnx.registry import Decisive, converter
from mgrt.ops.arguments import Array, Length, as_axis
from mgrt.ops.primitives.routines import scatter
from mgrt.ops.selection import flat_index, gather_along_axis, scatter_along_axis

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_KINDS = {"none": "set", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def numbered(length: Length, axis: int, ndim: int) -> Array:
    """0, 1, 2 and so on, along one axis of an array that broadcasts along the others."""
    return along(ops.arange(length, dtype=np.int64), axis, ndim)


@converter("GatherElements", since=11)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return gather_along_axis(x, indices, as_axis(axis, x.ndim))


def _reduce_into(
    x: Array, updates: Array, reduction: Reduction, write: Callable[[Array, Array, str], Array]
) -> Array:
    """A mean is over the element that was there and those that are sent to it."""
    if reduction != "mean":
        return write(x, updates, _KINDS[reduction])
    wide = np.float64 if is_float(x.dtype) else np.uint64 if x.dtype.kind == "u" else np.int64
    start, sent = x.astype(wide), updates.astype(wide)
    totals = write(start, sent, "sum")
    counts = write(ops.ones_like(start), ops.ones_like(sent), "sum")
    return (totals / counts if is_float(x.dtype) else totals // counts).astype(x.dtype)


@converter("ScatterElements", since=11)
@converter("Scatter", since=9, until=10)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    axis = as_axis(axis, x.ndim)
    return _reduce_into(
        x, updates, reduction, lambda a, b, kind: scatter_along_axis(a, indices, b, axis, kind)
    )


def _flattened(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, Array]:
    """`x` with the indexed axes as one, and the index into it of each tuple of `indices`."""
    if indices.ndim <= batch_dims or batch_dims + indices.shape[-1] > x.ndim:
        raise GraphError(f"indices of the shape {indices.shape} do not suit {x.shape}")
    rank = batch_dims + int(indices.shape[-1])
    columns = [numbered(x.shape[axis], axis, indices.ndim - 1) for axis in range(batch_dims)]
    columns += ops.unstack(indices, axis=-1)
    flat = flat_index(columns, x.shape[:rank]) if rank else ops.zeros((), dtype=np.int64)
    merged = x.reshape((math.prod(x.shape[:rank]), *x.shape[rank:]))
    return merged, ops.broadcast_to(flat, indices.shape[:-1])


@converter("GatherND", since=11)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return ops.take(*_flattened(x, indices, batch_dims), axis=0)


@converter("ScatterND", since=11)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    merged, flat = _flattened(x, indices)
    return _reduce_into(
        merged, updates, reduction, lambda a, b, kind: scatter.apply((a, flat, b), (0, kind))
    ).reshape(x.shape)


@converter("TensorScatter", since=24)
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = as_axis(axis, cache.ndim)
    places = numbered(update.shape[axis], axis, cache.ndim)
    if starts is not None:
        places = places + starts.reshape((cache.shape[0], *[1] * (cache.ndim - 1)))
    if mode == "circular":
        places = places % cache.shape[axis]
    return scatter_along_axis(cache, ops.broadcast_to(places, update.shape), update, axis)


@converter("OneHot", since=9)
def one_hot(indices: Array, depth: Decisive, values: Array, *, axis: int = -1) -> Array:
    """An index that is out of range selects nothing."""
    (count,) = as_lengths(depth if depth.dtype.kind in "iu" else as_var(depth).astype(np.int64))
    axis = as_axis(axis, indices.ndim + 1)
    indices = ops.expand_dims(indices.astype(np.int64), axis)
    hot = ops.where(indices < 0, indices + count, indices) == numbered(count, axis, indices.ndim)
    return ops.where(hot, values[1], values[0])


@converter("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    axis = as_axis(axis, x.ndim)
    best = ops.argmax(x, axis=axis, keepdims=True)
    return (best == numbered(x.shape[axis], axis, x.ndim)).astype(x.dtype)


@converter("Hardmax", since=1, until=12)
def hardmax_over_trailing_axes(x: Array, *, axis: int = 1) -> Array:
    axis = as_axis(axis, x.ndim)
    return hardmax(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))).reshape(x.shape)


@converter("ReverseSequence", since=10)
def reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    time = numbered(x.shape[time_axis], time_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    sources = ops.where(time < ends, ends - 1 - time, time)
    return gather_along_axis(x, ops.broadcast_to(sources, x.shape), time_axis)


@converter("NonZero", since=9)
def nonzero(x: Array) -> Array:
    if x.ndim == 0:
        return nonzero(x.reshape(1))[:0]
    return ops.stack(ops.nonzero(x))


@converter("Compress", since=9)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return ops.take(x.reshape(-1) if axis is None else x, ops.nonzero(condition)[0], axis=axis or 0)
