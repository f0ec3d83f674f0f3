"""Reductions over axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from mgrt import ops
from mgrt.kernel.scalar import identity
from mgrt.onnx.known import Known, as_var, surely
from mgrt.onnx.registry import Ints, Operand, converter
from mgrt.ops.arguments import Array, as_axes, as_axis
from mgrt.ops.dtypes import widened
from mgrt.ops.manipulation import narrow

# Takes a Var, `axis` and `keepdims`.
Reducer = Callable[..., Array]


def _reduction(name: str, reducer: Reducer, fold: Callable[[Any], Any] | None = None) -> None:
    @converter(name, since=1)
    def convert(
        x: Operand,
        axes: Ints | None = None,
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
    ) -> Operand:
        axes = as_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
        if (
            fold
            and isinstance(x, Known)
            and x.dtype == np.int64
            and len(axes) == x.ndim
            and not x.has_data
        ):
            return Known(fold(x.elements.flat), x.dtype).reshape([1] * x.ndim if keepdims else [])
        result = reducer(widened(as_var(x)), axis=axes, keepdims=keepdims)
        return ops.astype(result, x.dtype, copy=False)


def extreme(x: Array, *, axis: tuple[int, ...], keepdims: bool, largest: bool) -> Array:
    """Over no elements, the maximum is the lowest value of the dtype, and vice versa."""
    if not surely(lambda: all(x.shape[each] != 0 for each in axis)):
        widths = [(0, int(each in axis)) for each in range(x.ndim)]
        x = ops.pad(
            x, widths, constant_values=identity("max" if largest else "min", x.dtype).number
        )
    return (ops.max if largest else ops.min)(x, axis=axis, keepdims=keepdims)


_reduction("ReduceSum", ops.sum, sum)
_reduction("ReduceProd", ops.prod, math.prod)
_reduction("ReduceMean", ops.mean)
_reduction("ReduceMax", partial(extreme, largest=True))
_reduction("ReduceMin", partial(extreme, largest=False))
_reduction("ReduceL1", lambda x, **over: ops.sum(ops.abs(x), **over))
_reduction("ReduceL2", lambda x, **over: ops.sqrt(ops.sum(x * x, **over)))
_reduction("ReduceSumSquare", lambda x, **over: ops.sum(x * x, **over))
_reduction("ReduceLogSum", lambda x, **over: ops.log(ops.sum(x, **over)))
_reduction("ReduceLogSumExp", ops.logsumexp)


def _position(name: str, find: Reducer) -> None:
    @converter(name, since=1)
    def convert(
        x: Array, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False
    ) -> Array:
        axis = as_axis(axis, x.ndim)
        if not select_last_index:
            return find(x, axis=axis, keepdims=keepdims)
        return x.shape[axis] - 1 - find(ops.flip(x, axis=axis), axis=axis, keepdims=keepdims)


_position("ArgMax", ops.argmax)
_position("ArgMin", ops.argmin)


@converter("GlobalAveragePool", since=1)
def global_average_pool(x: Array) -> Array:
    return ops.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@converter("GlobalMaxPool", since=1)
def global_max_pool(x: Array) -> Array:
    return ops.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)


def norm(x: Array, p: int, total: Callable[[Array], Array]) -> Array:
    """`total` sums the powers over the elements that each norm is taken of."""
    sizes = ops.abs(widened(x))
    if p in (1, 2):
        return total(sizes) if p == 1 else ops.sqrt(total(sizes * sizes))
    return total(sizes**p) ** (1 / p)


@converter("GlobalLpPool", since=2)
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return norm(x, p, partial(ops.sum, axis=tuple(range(2, x.ndim)), keepdims=True)).astype(x.dtype)


@converter("LpNormalization", since=1)
def lp_normalize(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    length = norm(x, p, partial(ops.sum, axis=axis, keepdims=True))
    return ops.where(length == 0, 0, x / length).astype(x.dtype)


def _cumulative(name: str, since: int, accumulate: Callable[..., Array]) -> None:
    @converter(name, since=since)
    def convert(x: Array, axis: Ints, *, exclusive: bool = False, reverse: bool = False) -> Array:
        position = as_axis(axis[0], x.ndim)
        source = ops.flip(x, axis=position) if reverse else x
        result = accumulate(source, axis=position, dtype=x.dtype, include_initial=exclusive)
        result = narrow(result, position, 0, x.shape[position])
        return ops.flip(result, axis=position) if reverse else result


_cumulative("CumSum", 11, ops.cumulative_sum)
_cumulative("CumProd", 26, ops.cumulative_prod)
