"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.kernel.routines import Extreme
from mgrt.kernel.scalar import ReductionKind, is_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Axes,
    DTypeLike,
    as_array,
    as_axes,
    as_axis,
    check_scalar,
    converted,
    device_of,
    fused,
)
from mgrt.ops.dtypes import as_real, astype, bool_, boosted, int64, uint64, widened
from mgrt.ops.primitives.elementwise import exp, isfinite, log1p, maximum, sqrt, square, where
from mgrt.ops.primitives.movement import stop_gradient
from mgrt.ops.primitives.reductions import reduce
from mgrt.ops.primitives.routines import locate

Order: TypeAlias = float  # under this name a setting, not an operand of a fused function


def sorted_axes(x: Array, axis: Axes) -> tuple[int, ...]:
    return tuple(sorted(as_axes(axis, x.ndim)))


def total_dtype(x: Array, dtype: DTypeLike) -> np.dtype:
    """The dtype of a sum or product: the one asked for, else 64 bits for integers and bools."""
    if dtype is not None:
        return as_dtype(dtype)
    return boosted(x.dtype) if is_float(x.dtype) else uint64 if x.dtype.kind == "u" else int64


def _reduce(
    kind: ReductionKind, x: ArrayLike, axis: Axes, keepdims: bool, dtype: DTypeLike = None
) -> Array:
    x = as_array(x)
    if kind in ("sum", "prod"):
        dtype = total_dtype(x, dtype)
    dtype = x.dtype if dtype is None else dtype
    return reduce.apply((x,), (kind, sorted_axes(x, axis), bool(keepdims), dtype))


@fused
def sum(
    x: ArrayLike, /, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Array:
    """The sum. Integers and bools are added in 64 bits, unless `dtype` says otherwise."""
    return _reduce("sum", x, axis, keepdims, dtype)


@fused
def prod(
    x: ArrayLike, /, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Array:
    """The product. Integers and bools are multiplied in 64 bits, unless `dtype` says otherwise."""
    return _reduce("prod", x, axis, keepdims, dtype)


@fused
def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one."""
    return _reduce("max", x, axis, keepdims)


@fused
def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one."""
    return _reduce("min", x, axis, keepdims)


def extreme_or(
    if_empty: int, kind: Extreme, x: Array, axis: Axes = None, keepdims: bool = False
) -> Array:
    """`max` or `min`, for axes that may have no elements."""
    axes = sorted_axes(x, axis)
    found = reduce.apply((x,), (kind, axes, bool(keepdims), x.dtype, True))
    count = converted(math.prod(x.shape[each] for each in axes), int64, device_of(x))
    return where(count == 0, if_empty, found)


@fused
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether some element is nonzero."""
    return _reduce("max", x, axis, keepdims, bool_)


@fused
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether no element is zero."""
    return _reduce("min", x, axis, keepdims, bool_)


@fused
def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero, as int64."""
    return sum(astype(x, bool_, copy=False), axis=axis, keepdims=keepdims)


def _mean(x: Var, axes: tuple[int, ...], keepdims: bool) -> Array:
    real = as_real(x)
    total = sum(widened(real), axis=axes, keepdims=keepdims)
    return astype(
        total / math.prod(x.shape[axis] for axis in axes), boosted(real.dtype), copy=False
    )


_MEAN = Composite("mean", _mean)


@fused
def mean(
    x: ArrayLike, /, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False
) -> Array:
    """The arithmetic mean: NaN over no elements, and float64 for integers unless `dtype` says."""
    x = as_array(x)
    if dtype is not None:
        if not is_float(as_dtype(dtype)):
            raise TypeError(f"a mean needs a floating-point dtype, got {as_dtype(dtype)}")
        x = astype(x, dtype, copy=False)
    return _MEAN.apply((x,), (sorted_axes(x, axis), bool(keepdims)))


def flat_root(x: Array) -> Array:
    """The square root of a sum of squares. At zero, where that has a kink, the gradient is zero."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


def _spread(x: Var, correction: Var, axes: tuple[int, ...], keepdims: bool, root: bool) -> Array:
    check_scalar(correction, "correction")
    # Two passes: the mean of the squares less the square of the mean would cancel.
    real = as_real(x)
    wide = widened(real)
    total = sum(square(wide - mean(wide, axis=axes, keepdims=True)), axis=axes, keepdims=keepdims)
    freedom = maximum(math.prod(x.shape[axis] for axis in axes) - correction, 0)
    variance = total / astype(freedom, wide.dtype)
    return astype(flat_root(variance) if root else variance, boosted(real.dtype), copy=False)


_SPREAD = Composite("spread", _spread)


@fused
def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The variance: the sum of squared deviations, over the count less `correction`."""
    x = as_array(x)
    return _SPREAD.apply((x, correction), (sorted_axes(x, axis), bool(keepdims), False))


@fused
def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The square root of `var`."""
    x = as_array(x)
    return _SPREAD.apply((x, correction), (sorted_axes(x, axis), bool(keepdims), True))


def _flat_power(x: Array, exponent: float) -> Array:
    """As for `flat_root`, the gradient at zero is zero."""
    return where(x == 0, 0.0 if exponent > 0 else math.inf, where(x == 0, 1, x) ** exponent)


@fused
def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Order = 2
) -> Array:
    """sum(|x| ** ord) ** (1 / ord). An `ord` of 0 counts, and an infinite one takes an extreme."""
    real = as_real(as_array(x))
    sizes = abs(widened(real))
    if ord == 2:
        norm = flat_root(sum(square(sizes), axis, keepdims=keepdims))
    elif ord in (0, 1):
        norm = sum(sizes if ord else sizes != 0, axis, sizes.dtype, keepdims=keepdims)
    elif ord == math.inf:
        norm = extreme_or(0, "max", sizes, axis, keepdims)
    elif ord == -math.inf:
        norm = min(sizes, axis, keepdims=keepdims)
    else:
        norm = _flat_power(sum(_flat_power(sizes, ord), axis, keepdims=keepdims), 1 / ord)
    return astype(norm, boosted(real.dtype), copy=False)


@fused
def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """log(sum(exp(x))), without overflow. It is -inf over no elements."""
    real = as_real(as_array(x))
    wide, axes = widened(real), sorted_axes(real, axis)
    peak = stop_gradient.apply((reduce.apply((wide,), ("max", axes, True, wide.dtype, True)),))
    peak = where(isfinite(peak), peak, 0)
    # The largest terms are counted apart, so that the others are not lost beside 1. They are all
    # 1, but as terms they have a gradient.
    terms, largest = exp(wide - peak), wide == peak
    rest = sum(where(largest, 0, terms), axes, keepdims=keepdims)
    ones = sum(where(largest, terms, 0), axes, keepdims=keepdims)
    total = log1p(rest + (ones - 1)) + peak.reshape(rest.shape)
    return astype(total, boosted(real.dtype), copy=False)


def _locate(x: ArrayLike, kind: Extreme, axis: int | None, keepdims: bool) -> Array:
    x = as_array(x)
    axes = tuple(range(x.ndim)) if axis is None else (as_axis(axis, x.ndim),)
    return locate.apply((x,), (kind, axes, bool(keepdims)))


@fused
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The int64 index of the first largest element, or of the first NaN."""
    return _locate(x, "max", axis, keepdims)


@fused
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The int64 index of the first smallest element, or of the first NaN."""
    return _locate(x, "min", axis, keepdims)
