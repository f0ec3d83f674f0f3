"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mgrt import ops
from mgrt.kernel.scalar import is_float
from mgrt.onnx.known import Known, as_var
from mgrt.onnx.registry import Ints, Operand, converter
from mgrt.ops.arguments import Array, as_axes, as_axis
from mgrt.ops.dtypes import widened

# Takes a Var, `axis` and `keepdims`.
Reducer = Callable[..., Array]


def _reduction(name: str, reducer: Reducer, fold: Callable[[Any], Any] | None = None) -> None:
    @converter(name, since=1)
    def convert(
        x: Operand, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Operand:
        axes = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        if fold and isinstance(x, Known) and x.dtype == np.int64 and len(axes) == x.ndim:
            return Known(fold(x.elements.flat), x.dtype).reshape([1] * x.ndim if keepdims else [])
        result = reducer(widened(as_var(x)), axis=axes, keepdims=bool(keepdims))
        return ops.astype(result, x.dtype, copy=False)


def _extreme(x: Array, *, axis: tuple[int, ...], keepdims: bool, largest: bool) -> Array:
    """Over no elements, the maximum is the lowest value of the dtype, and vice versa."""
    if all(x.shape[each] != 0 for each in axis):
        return (ops.max if largest else ops.min)(x, axis=axis, keepdims=keepdims)
    if is_float(x.dtype):
        limits: tuple[float, float] = (math.inf, -math.inf)
    elif x.dtype == np.bool_:
        limits = (True, False)
    else:
        limits = (np.iinfo(x.dtype).max, np.iinfo(x.dtype).min)
    shape = ops.sum(x, axis=axis, keepdims=keepdims).shape
    return ops.full(shape, limits[largest], dtype=x.dtype)


def _log_sum_exp(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    peak = _extreme(x, axis=axis, keepdims=True, largest=True)
    peak = ops.where(ops.isfinite(peak), peak, 0)
    total = ops.sum(ops.exp(x - peak), axis=axis, keepdims=keepdims)
    return ops.log(total) + peak.reshape(total.shape)


_reduction("ReduceSum", ops.sum, sum)
_reduction("ReduceProd", ops.prod, math.prod)
_reduction("ReduceMean", ops.mean)
_reduction("ReduceMax", partial(_extreme, largest=True))
_reduction("ReduceMin", partial(_extreme, largest=False))
_reduction("ReduceL1", lambda x, **over: ops.sum(ops.abs(x), **over))
_reduction("ReduceL2", lambda x, **over: ops.sqrt(ops.sum(x * x, **over)))
_reduction("ReduceSumSquare", lambda x, **over: ops.sum(x * x, **over))
_reduction("ReduceLogSum", lambda x, **over: ops.log(ops.sum(x, **over)))
_reduction("ReduceLogSumExp", _log_sum_exp)


def _position(name: str, find: Reducer) -> None:
    @converter(name, since=1)
    def convert(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        axis = as_axis(axis, x.ndim)
        if not select_last_index:
            return find(x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - find(ops.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))


_position("ArgMax", ops.argmax)
_position("ArgMin", ops.argmin)


@converter("GlobalAveragePool", since=1)
def global_average_pool(x: Array) -> Array:
    return ops.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@converter("GlobalMaxPool", since=1)
def global_max_pool(x: Array) -> Array:
    return ops.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)
