"""Activation functions. Each is one kernel when called eagerly, and rounds half types once."""

from __future__ import annotations

import math

from mgrt._core.primitive import Composite
from mgrt._core.var import Var
from mgrt.kernel import scalar
from mgrt.kernel.functions import exponential
from mgrt.kernel.scalar import Scalar
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops.arguments import Array, ArrayLike, as_array
from mgrt.ops.primitives.elementwise import binary, erf, sigmoid, ternary, unary
from mgrt.ops.primitives.promotion import floating, numeric

relu = unary("relu", numeric, lambda x: scalar.maximum(x, 0), "maximum(x, 0). NaN stays NaN.")
silu = unary("silu", floating, lambda x: x * exponential.sigmoid(x), "x * sigmoid(x).")

_LEAKY_RELU = binary(
    "leaky_relu", floating, lambda x, slope: scalar.select(x < 0, x * slope, x), "See `leaky_relu`."
)


def leaky_relu(x: ArrayLike, /, negative_slope: ArrayLike = 0.01) -> Array:
    """`x`, multiplied by `negative_slope` where it is negative. The slope may be an array."""
    return _LEAKY_RELU(x, negative_slope)


def _hard_sigmoid(x: Scalar, slope: Scalar, offset: Scalar) -> Scalar:
    return scalar.minimum(scalar.maximum(scalar.fma(x, slope, offset), 0), 1)


_HARD_SIGMOID = ternary("hard_sigmoid", floating, _hard_sigmoid, "See `hard_sigmoid`.")


def hard_sigmoid(x: ArrayLike, /, alpha: float = 1 / 6, beta: float = 0.5) -> Array:
    """clip(alpha * x + beta, 0, 1)."""
    return _HARD_SIGMOID(x, alpha, beta)


def _gelu(x: Var, approximate: bool) -> Array:
    wide = to_working_float(x)
    if approximate:
        # (1 + tanh(u)) / 2 is sigmoid(2 * u).
        scale = 2 * math.sqrt(2 / math.pi)
        gate = sigmoid(wide * (wide * wide * (0.044715 * scale) + scale))
    else:
        gate = erf(wide * math.sqrt(0.5)) * 0.5 + 0.5
    return narrowed(wide * gate, x)


_GELU = Composite("gelu", _gelu)


def gelu(x: ArrayLike, /, *, approximate: bool = False) -> Array:
    """`x` times the standard normal distribution function, or its approximation by tanh."""
    if not isinstance(approximate, bool):
        raise TypeError(f"approximate must be True or False, got {approximate!r}")
    return _GELU.apply((as_array(x),), (approximate,))
