"""Softmax and the normalisations."""

from __future__ import annotations

import math
import operator

from mgrt._core.errors import GraphError
from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops import statistics
from mgrt.ops.arguments import Array, ArrayLike, Axes, as_array, fused, same_shape, same_size
from mgrt.ops.creation import ones_like
from mgrt.ops.dtypes import astype, finfo, widened
from mgrt.ops.manipulation import reshape
from mgrt.ops.primitives.elementwise import exp, log1p, maximum, reciprocal, sqrt, square, where
from mgrt.ops.primitives.movement import stop_gradient
from mgrt.ops.primitives.reductions import reduce
from mgrt.ops.statistics import mean, sorted_axes


def _below_largest(x: Var, axes: tuple[int, ...]) -> Array:
    """`x` shifted so that its exponentials cannot overflow."""
    wide = to_working_float(x)
    shifted: Array = wide - reduce.apply((wide,), ("max", axes, True, wide.dtype, True))
    return shifted


def _softmax(x: Var, axes: tuple[int, ...]) -> Array:
    weights = exp(_below_largest(x, axes))
    return narrowed(weights * reciprocal(statistics.sum(weights, axis=axes, keepdims=True)), x)


def _softmax_vjp(g: Var, x: Var, y: Var, axes: tuple[int, ...]) -> Array:
    grad, weights = to_working_float(g), to_working_float(y)
    return weights * (grad - statistics.sum(grad * weights, axis=axes, keepdims=True))


_SOFTMAX = Composite("softmax", _softmax, vjp=_softmax_vjp)


@fused
def softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """exp(x), scaled to sum to 1 along the axis."""
    x = as_array(x)
    return _SOFTMAX.apply((x,), (sorted_axes(x, axis),))


def _log_softmax(x: Var, axes: tuple[int, ...]) -> Array:
    shifted = _below_largest(x, axes)
    # The largest term is 1. Leaving it out of the sum keeps a result near zero accurate.
    peaks = shifted == 0
    ties = statistics.sum(peaks, axis=axes, keepdims=True, dtype=shifted.dtype) - 1
    rest = statistics.sum(where(peaks, 0, exp(shifted)), axis=axes, keepdims=True)
    return narrowed(shifted - log1p(rest + ties), x)


def _log_softmax_vjp(g: Var, x: Var, y: Var, axes: tuple[int, ...]) -> Array:
    grad = to_working_float(g)
    return grad - exp(to_working_float(y)) * statistics.sum(grad, axis=axes, keepdims=True)


_LOG_SOFTMAX = Composite("log_softmax", _log_softmax, vjp=_log_softmax_vjp)


@fused
def log_softmax(x: ArrayLike, /, axis: Axes = -1) -> Array:
    """log(softmax(x)), which stays finite where softmax underflows."""
    x = as_array(x)
    return _LOG_SOFTMAX.apply((x,), (sorted_axes(x, axis),))


def _affine(weight: ArrayLike, bias: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    return 1 if weight is None else weight, 0 if bias is None else bias


def _check_aligned(x: Var, axes: tuple[int, ...], *parameters: Var) -> None:
    """Parameters broadcast from the last axis, which is seldom meant if that is not normalised."""
    for each in parameters:
        if axes and 0 < each.ndim < x.ndim - axes[-1]:
            raise GraphError(
                f"a weight or bias of the shape {each.shape} would lie along the last axes of "
                f"{x.shape}, not along {axes}; give it trailing axes of size 1"
            )


def _layer_norm(x: Var, weight: Var, bias: Var, eps: Var, axes: tuple[int, ...]) -> Array:
    _check_aligned(x, axes, weight, bias)
    wide = to_working_float(x)
    centred = wide - mean(wide, axis=axes, keepdims=True)
    scale = reciprocal(sqrt(mean(square(centred), axis=axes, keepdims=True) + eps))
    return narrowed(centred * scale * weight + bias, x, weight, bias)


_LAYER_NORM = Composite("layer_norm", _layer_norm)


@fused
def layer_norm(
    x: ArrayLike,
    /,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    axis: Axes = -1,
    eps: ArrayLike = 1e-5,
) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, with the statistics taken over `axis`."""
    x = as_array(x)
    return _LAYER_NORM.apply((x, *_affine(weight, bias), eps), (sorted_axes(x, axis),))


def _rms_norm(x: Var, weight: Var, eps: Var, axes: tuple[int, ...]) -> Array:
    _check_aligned(x, axes, weight)
    wide = to_working_float(x)
    scale = reciprocal(sqrt(mean(square(wide), axis=axes, keepdims=True) + eps))
    return narrowed(wide * scale * weight, x, weight)


_RMS_NORM = Composite("rms_norm", _rms_norm)


@fused
def rms_norm(
    x: ArrayLike, /, weight: ArrayLike = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Array:
    """x / sqrt(mean(x ** 2) + eps) * weight, with the mean taken over `axis`."""
    x = as_array(x)
    return _RMS_NORM.apply((x, 1 if weight is None else weight, eps), (sorted_axes(x, axis),))


@fused
def normalize(x: ArrayLike, /, axis: Axes = -1, *, eps: float = 1e-12) -> Array:
    """`x` over its Euclidean length along `axis`, or over `eps` if that is more."""
    wide = to_working_float(x := as_array(x))
    scale = _safe_to_square(wide, axis)
    length = statistics.vector_norm(wide * scale, axis=axis, keepdims=True)
    return narrowed(wide * scale / maximum(length, scale * eps), x)


def _safe_to_square(x: Array, axis: Axes) -> Array:
    """A power of two, times which the largest square along `axis` is far from 0 and infinity."""
    exponents = math.frexp(finfo(x).max)[1]
    far, back = (2.0 ** round(share * exponents) for share in (0.3, 0.7))
    peak = stop_gradient.apply((statistics.extreme_or(1, "max", abs(x), axis, True),))
    tiny = (peak > 0) & (peak < 1 / far)
    return where(peak > far, 1 / back, where(tiny, back, ones_like(peak)))


def _check_channels(x: Array, *parameters: Array) -> None:
    if x.ndim < 2:
        raise GraphError(f"expected the axes (batch, channel, ...), got the shape {x.shape}")
    for each in parameters:
        if each.ndim and not same_shape(each.shape, x.shape[1:2]):
            raise GraphError(f"expected one value for each channel of {x.shape}: {each.shape}")


def _group_norm(x: Var, weight: Var, bias: Var, eps: Var, groups: int | None) -> Array:
    _check_channels(x, weight, bias)
    batch, channels, *spatial = x.shape
    if groups is not None and (groups < 1 or not same_size(channels % groups, 0)):
        raise GraphError(f"cannot divide the channels of {x.shape} into {groups} groups")
    grouped = (channels, 1) if groups is None else (groups, channels // groups)
    wide = reshape(to_working_float(x), (batch, *grouped, math.prod(spatial)))
    scale, shift = (reshape(v, (*grouped, 1)) if v.ndim else v for v in (weight, bias))
    return narrowed(reshape(layer_norm(wide, scale, shift, axis=(2, 3), eps=eps), x.shape), x)


_GROUP_NORM = Composite("group_norm", _group_norm)


@fused
def group_norm(
    x: ArrayLike,
    /,
    groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """`layer_norm` over each group of channels of each item, with parameters for each channel."""
    return _GROUP_NORM.apply((as_array(x), *_affine(weight, bias), eps), (operator.index(groups),))


@fused
def instance_norm(
    x: ArrayLike, /, weight: ArrayLike = None, bias: ArrayLike = None, *, eps: float = 1e-5
) -> Array:
    """`group_norm` with a group for each channel."""
    return _GROUP_NORM.apply((as_array(x), *_affine(weight, bias), eps), (None,))


def _batch_norm(x: Var, mean: Var, variance: Var, weight: Var, bias: Var, eps: Var) -> Array:
    _check_channels(x, mean, variance, weight, bias)
    # With constant statistics these two are constants, which fold into a convolution before them.
    scale = weight / sqrt(to_working_float(variance) + eps)
    shift = bias - widened(mean) * scale
    wide, along_channels = to_working_float(x), (-1,) + (1,) * (x.ndim - 2)
    scale, shift = (reshape(astype(v, wide.dtype), along_channels) for v in (scale, shift))
    return narrowed(wide * scale + shift, x)


_BATCH_NORM = Composite("batch_norm", _batch_norm)


@fused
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
