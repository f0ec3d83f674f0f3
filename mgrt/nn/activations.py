"""Activation functions. Each is one kernel when called eagerly, and rounds half types once."""

from __future__ import annotations

import math
from typing import Any

from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.kernel import scalar
from mgrt.kernel.functions import exponential
from mgrt.kernel.scalar import Scalar
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops.arguments import Array, ArrayLike, as_array, fused
from mgrt.ops.manipulation import split
from mgrt.ops.primitives.elementwise import (
    binary,
    clamp,
    erf,
    exp,
    expm1,
    logaddexp,
    sigmoid,
    tanh,
    ternary,
    unary,
    where,
)
from mgrt.ops.primitives.promotion import floating, numeric

relu = unary(
    "relu",
    numeric,
    lambda x: scalar.maximum(x, 0),
    "maximum(x, 0). NaN stays NaN.",
    vjp=lambda g, x, y: where(y > 0, g, 0),
)
silu = unary(
    "silu",
    floating,
    lambda x: x * exponential.sigmoid(x),
    "x * sigmoid(x).",
    vjp=lambda g, x, y: g * (sigmoid(x) + y * sigmoid(-x)),
)

_LEAKY_RELU = binary(
    "leaky_relu",
    floating,
    lambda x, slope: scalar.select(x < 0, x * slope, x),
    "See `leaky_relu`.",
    vjp=lambda g, x, slope, y: (where(x > 0, g, g * slope), where(x < 0, g * x, 0)),
)


def leaky_relu(x: ArrayLike, /, negative_slope: ArrayLike = 0.01) -> Array:
    """`x`, multiplied by `negative_slope` where it is negative. The slope may be an array."""
    return _LEAKY_RELU(x, negative_slope)


def _hard_sigmoid(x: Scalar, slope: Scalar, offset: Scalar) -> Scalar:
    return scalar.minimum(scalar.maximum(scalar.fma(x, slope, offset), 0), 1)


def _hard_sigmoid_vjp(g: Var, x: Var, slope: Var, offset: Var, y: Var) -> Any:
    inside = where((y > 0) & (y < 1), g, 0)
    return inside * slope, inside * x, inside


_HARD_SIGMOID = ternary(
    "hard_sigmoid", floating, _hard_sigmoid, "See `hard_sigmoid`.", vjp=_hard_sigmoid_vjp
)


def hard_sigmoid(x: ArrayLike, /, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """clip(alpha * x + beta, 0, 1)."""
    return _HARD_SIGMOID(x, alpha, beta)


def _unsaturated(x: Array) -> Array:
    """Further out a gate is 0 or 1, and its slope of 0 would meet factors that have overflowed."""
    return clamp(x, -1000, 1000)


# (1 + tanh(u)) / 2 is sigmoid(2 * u), and 2 * u has these coefficients.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_gate(x: Array, approximate: bool) -> Array:
    if approximate:
        return sigmoid(x * (x * x * _CUBIC + _LINEAR))
    return (erf(x * math.sqrt(0.5)) + 1) * 0.5


def _gelu(x: Var, approximate: bool) -> Array:
    wide = to_working_float(x)
    return narrowed(wide * _gelu_gate(wide, approximate), x)


def _gelu_vjp(g: Var, x: Var, y: Var, approximate: bool) -> Array:
    near = _unsaturated(to_working_float(x))
    gate = _gelu_gate(near, approximate)
    if approximate:
        slope = gate * (1 - gate) * (near * near * (3 * _CUBIC) + _LINEAR)
    else:
        slope = exp(near * near * -0.5) * math.tau**-0.5
    return g * (gate + near * slope)


_GELU = Composite("gelu", _gelu, vjp=_gelu_vjp)


@fused
def gelu(x: ArrayLike, /, *, approximate: bool = False) -> Array:
    """`x` times the standard normal distribution function, or its approximation by tanh."""
    if not isinstance(approximate, bool):
        raise TypeError(f"approximate must be True or False, got {approximate!r}")
    return _GELU.apply((as_array(x),), (approximate,))


@fused
def hard_swish(x: ArrayLike, /) -> Array:
    """x * hard_sigmoid(x)."""
    wide = to_working_float(x := as_array(x))
    return narrowed(wide * hard_sigmoid(wide), x)


def _exponential_tail(x: ArrayLike, depth: ArrayLike, width: ArrayLike, scale: float = 1) -> Array:
    wide = to_working_float(x := as_array(x))
    # The exponential is kept from overflowing where it is not used, or its gradient would be NaN.
    tail = expm1(where(wide > 0, 0, wide) / width) * depth
    return narrowed(where(wide > 0, wide, tail) * scale, x)


@fused
def elu(x: ArrayLike, /, alpha: float = 1.0) -> Array:
    """`x` where it is positive, else alpha * (exp(x) - 1)."""
    return _exponential_tail(x, alpha, 1)


@fused
def celu(x: ArrayLike, /, alpha: float = 1.0) -> Array:
    """`x` where it is positive, else alpha * (exp(x / alpha) - 1)."""
    return _exponential_tail(x, alpha, alpha)


@fused
def selu(x: ArrayLike, /) -> Array:
    """`elu`, with the alpha and the scale that keep a mean of 0 and a variance of 1."""
    return _exponential_tail(x, 1.6732632423543772, 1, 1.0507009873554805)


def softplus(x: ArrayLike, /) -> Array:
    """log(1 + exp(x)), without overflow."""
    return logaddexp(x, 0)


@fused
def softsign(x: ArrayLike, /) -> Array:
    """x / (1 + |x|)."""
    wide = to_working_float(x := as_array(x))
    return narrowed(wide / (1 + abs(wide)), x)


@fused
def mish(x: ArrayLike, /) -> Array:
    """x * tanh(softplus(x))."""
    wide = to_working_float(x := as_array(x))
    return narrowed(wide * tanh(softplus(_unsaturated(wide))), x)


@fused
def glu(x: ArrayLike, /, axis: int = -1) -> Array:
    """The first half of an axis, times the sigmoid of the second."""
    values, gates = split(to_working_float(x := as_array(x)), 2, axis)
    return narrowed(values * sigmoid(gates), x)
