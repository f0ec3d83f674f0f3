"""Softmax and the normalisations."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops import statistics
from mgrt.ops.arguments import Array, ArrayLike, Axes, as_array, at_least
from mgrt.ops.dtypes import astype, widened
from mgrt.ops.manipulation import reshape
from mgrt.ops.primitives.elementwise import exp, log, reciprocal, sqrt, square
from mgrt.ops.statistics import mean, sorted_axes


def _below_largest(x: Var, axes: tuple[int, ...]) -> Array:
    """`x` shifted so that its exponentials cannot overflow."""
    wide = to_working_float(x)
    if not all(at_least(x.shape[axis], 1) for axis in axes):
        return wide
    return wide - statistics.max(wide, axis=axes, keepdims=True)


def _softmax(x: Var, axes: tuple[int, ...]) -> Array:
    weights = exp(_below_largest(x, axes))
    return narrowed(weights * reciprocal(statistics.sum(weights, axis=axes, keepdims=True)), x)


_SOFTMAX = Composite("softmax", _softmax)


def softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """exp(x), scaled to sum to 1 along the axis."""
    x = as_array(x)
    return _SOFTMAX.apply((x,), (sorted_axes(x, axis),))


def _log_softmax(x: Var, axes: tuple[int, ...]) -> Array:
    shifted = _below_largest(x, axes)
    return narrowed(shifted - log(statistics.sum(exp(shifted), axis=axes, keepdims=True)), x)


_LOG_SOFTMAX = Composite("log_softmax", _log_softmax)


def log_softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """log(softmax(x)), which stays finite where softmax underflows."""
    x = as_array(x)
    return _LOG_SOFTMAX.apply((x,), (sorted_axes(x, axis),))


def _affine(weight: ArrayLike, bias: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    return 1 if weight is None else weight, 0 if bias is None else bias


def _layer_norm(x: Var, weight: Var, bias: Var, eps: Var, axes: tuple[int, ...]) -> Array:
    wide = to_working_float(x)
    centred = wide - mean(wide, axis=axes, keepdims=True)
    scale = reciprocal(sqrt(mean(square(centred), axis=axes, keepdims=True) + eps))
    return narrowed(centred * scale * weight + bias, x, weight, bias)


_LAYER_NORM = Composite("layer_norm", _layer_norm)


def layer_norm(
    x: ArrayLike,
    /,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with the statistics taken over `axis`."""
    x = as_array(x)
    return _LAYER_NORM.apply((x, *_affine(weight, bias), eps), (sorted_axes(x, axis),))


def _batch_norm(x: Var, mean: Var, variance: Var, weight: Var, bias: Var, eps: Var) -> Array:
    for statistic in (mean, variance, weight, bias):
        if x.ndim < 2 or (statistic.ndim and statistic.shape != x.shape[1:2]):
            raise GraphError(f"expected one value for each channel of {x.shape}: {statistic.shape}")
    # With constant statistics these two are constants, which fold into a convolution before them.
    scale = weight / sqrt(to_working_float(variance) + eps)
    shift = bias - widened(mean) * scale
    wide, along_channels = to_working_float(x), (-1,) + (1,) * (x.ndim - 2)
    scale, shift = (reshape(astype(v, wide.dtype), along_channels) for v in (scale, shift))
    return narrowed(wide * scale + shift, x)


_BATCH_NORM = Composite("batch_norm", _batch_norm)


def batch_norm(
    x: ArrayLike,
    /,
    mean: ArrayLike,
    variance: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with given values for each of axis 1."""
    return _BATCH_NORM.apply((as_array(x), mean, variance, *_affine(weight, bias), eps))
