"""Losses, with PyTorch's meaning. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Literal

from mgrt._core.errors import GraphError
from mgrt.kernel.scalar import is_float
from mgrt.nn.activations import softplus
from mgrt.nn.normalization import log_softmax
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Shape,
    as_arrays,
    converted,
    device_of,
    fused,
    promoted,
    replaced,
    same_shape,
)
from mgrt.ops.dtypes import astype, int64
from mgrt.ops.manipulation import expand_dims, reshape, squeeze, take
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.primitives.elementwise import isinf, log, minimum, square, where
from mgrt.ops.selection import take_along_axis

Reduction = Literal["mean", "sum", "none"]


def _reduced(losses: Array, reduction: Reduction, like: Array) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise GraphError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    total = statistics.mean if reduction == "mean" else statistics.sum
    return narrowed(losses if reduction == "none" else total(losses), like)


def _check_shape(target: Array, shape: Shape) -> None:
    """Broadcasting (n, 1) against (n,) would quietly give a loss over every pair."""
    if not same_shape(target.shape, shape):
        raise GraphError(f"expected a target of the shape {shape}, got {target.shape}")


def _pair(x: ArrayLike, target: ArrayLike) -> tuple[Array, Array, Array]:
    """The two in working precision, and `x` in the dtype that they promote to."""
    x, target = promoted(x, target)
    _check_shape(target, x.shape)
    return to_working_float(x), to_working_float(target), x


@fused
def mse_loss(x: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Array:
    """(x - target) ** 2."""
    x, target, like = _pair(x, target)
    return _reduced(square(x - target), reduction, like)


@fused
def l1_loss(x: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Array:
    """|x - target|."""
    x, target, like = _pair(x, target)
    return _reduced(abs(x - target), reduction, like)


@fused
def huber_loss(
    x: ArrayLike, target: ArrayLike, *, delta: float = 1.0, reduction: Reduction = "mean"
) -> Array:
    """Half the squared error up to an error of `delta`, and a straight line from there on."""
    x, target, like = _pair(x, target)
    limit = converted(delta, x.dtype, device_of(x))
    limit = refusing(limit, ~(limit > 0), "the delta of huber_loss must be positive")
    slope = minimum(error := abs(x - target), limit)
    return _reduced(slope * (error - slope * 0.5), reduction, like)


@fused
def binary_cross_entropy_with_logits(
    x: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean"
) -> Array:
    """The cross-entropy of the probabilities `sigmoid(x)` from those in `target`."""
    x, target, like = _pair(x, target)
    return _reduced(
        _weighted(target, softplus(-x)) + _weighted(1 - target, softplus(x)), reduction, like
    )


@fused
def kl_div(x: ArrayLike, target: ArrayLike, *, reduction: Reduction = "mean") -> Array:
    """target * (log(target) - x), where `x` has log-probabilities."""
    x, target, like = _pair(x, target)
    return _reduced(_weighted(target, log(where(target == 0, 1, target)) - x), reduction, like)


def _weighted(probability: Array, cost: Array) -> Array:
    """Their product, in which what never happens costs nothing, even at an infinite price."""
    return probability * where((probability == 0) & isinf(cost), 0, cost)


def _class_axis(x: Array) -> int:
    if x.ndim == 0:
        raise GraphError("expected the axes (class,) or (batch, class, ...), got a 0-d array")
    return min(x.ndim - 1, 1)


def _class_weights(weight: ArrayLike, x: Array) -> Array:
    weight = converted(weight, x.dtype, device_of(x))
    if not same_shape(weight.shape, (x.shape[_class_axis(x)],)):
        raise GraphError(f"expected a weight for each class of {x.shape}, got {weight.shape}")
    return weight


@fused
def nll_loss(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Array:
    """Minus the log-probability in `x`, of the shape (batch, class, ...), of each target class.

    The mean is weighted by the classes' `weight`, and leaves out targets of `ignore_index`.
    """
    x, target = as_arrays(x, target)
    wide, axis = to_working_float(x), _class_axis(x)
    if target.dtype.kind not in "iu":
        raise TypeError(f"the target classes must be integers, got {target.dtype}")
    _check_shape(target, replaced(x.shape, axis))
    counted = target != ignore_index
    classes = where(counted, astype(target, int64), 0)
    classes = refusing(classes, classes < 0, "a target class cannot be negative")
    picked = squeeze(take_along_axis(wide, expand_dims(classes, axis), axis=axis), axis)
    shares = astype(counted, wide.dtype)
    if weight is not None:
        shares = shares * take(_class_weights(weight, wide), classes)
    losses = where(counted, -picked, 0) * shares
    if reduction == "mean":
        return narrowed(statistics.sum(losses) / statistics.sum(shares), x)
    return _reduced(losses, reduction, x)


@fused
def cross_entropy(
    x: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Array:
    """`nll_loss` of the logits' `log_softmax`. A float target has a probability for each class."""
    x, target = as_arrays(x, target)
    axis = _class_axis(x)
    logs = log_softmax(to_working_float(x), axis)
    if not is_float(target.dtype):
        loss = nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)
        return narrowed(loss, x)
    _check_shape(target, x.shape)
    costs = _weighted(astype(target, logs.dtype), -logs)
    if weight is not None:
        costs = costs * reshape(_class_weights(weight, logs), (-1, *[1] * (x.ndim - axis - 1)))
    return _reduced(statistics.sum(costs, axis=axis), reduction, x)
