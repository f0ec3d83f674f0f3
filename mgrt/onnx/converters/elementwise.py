"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import ModelError
from mgrt._core.guards import size_max, size_min
from mgrt.kernel.scalar import is_float
from mgrt.onnx import folding, known
from mgrt.onnx.known import Edge, Known, as_var
from mgrt.onnx.registry import ALL, Decisive, Ints, Operand, Unread, converter
from mgrt.ops.arguments import Array, Length
from mgrt.ops.dtypes import widened

Rule = Callable[..., Any]


def _unary(name: str, since: int, function: Rule, fold: Rule | None = None) -> None:
    @converter(name, since=since, fold=fold, folds_floats=True)
    def convert(x: Array) -> Array:
        return function(x)


def _binary(
    name: str, since: int, function: Rule, fold: Rule | None = None, dtype: type | None = None
) -> None:
    @converter(
        name, since=since, alike=ALL, fold=fold, fold_dtype=dtype, folds_floats=dtype is None
    )
    def convert(a: Array, b: Array) -> Array:
        return function(a, b)


def _variadic(name: str, function: Rule, fold: Rule) -> None:
    @converter(name, since=6, alike=ALL, fold=lambda *elements: reduce(fold, elements))
    def convert(*terms: Array) -> Array:
        return reduce(function, terms)


_unary("Abs", 6, ops.abs, lambda n: size_max(n, -n))
_unary("Acos", 7, ops.acos)
_unary("Acosh", 9, ops.acosh)
_unary("Asin", 7, ops.asin)
_unary("Asinh", 9, ops.asinh)
_unary("Atan", 7, ops.atan)
_unary("Atanh", 9, ops.atanh)
_unary("BitwiseNot", 18, ops.bitwise_invert)
_unary("Ceil", 6, ops.ceil, operator.pos)
_unary("Cos", 7, ops.cos)
_unary("Cosh", 9, ops.cosh)
_unary("Exp", 6, ops.exp)
_unary("Expm1", 29, ops.expm1)
_unary("Floor", 6, ops.floor, operator.pos)
_unary("HardSwish", 14, nn.hard_swish)
_unary("IsNaN", 9, ops.isnan)
_unary("Log", 6, ops.log)
_unary("Log1p", 29, ops.log1p)
_unary("Mish", 18, nn.mish)
_unary("Neg", 6, ops.negative, operator.neg)
_unary("Not", 1, ops.logical_not, operator.not_)
_unary("Reciprocal", 6, ops.reciprocal)
_unary("Relu", 6, nn.relu)
_unary("Round", 11, ops.round)
_unary("Sigmoid", 6, nn.sigmoid)
_unary("Sign", 9, ops.sign)
_unary("Sin", 7, ops.sin)
_unary("Sinh", 9, ops.sinh)
_unary("Softplus", 1, nn.softplus)
_unary("Softsign", 1, nn.softsign)
_unary("Sqrt", 6, ops.sqrt)
_unary("Tan", 7, ops.tan)
_unary("Tanh", 6, ops.tanh)
_unary("Erf", 9, lambda x: ops.astype(ops.erf(x), x.dtype, copy=False))

_binary("Add", 7, ops.add, operator.add)
_binary("Sub", 7, ops.subtract, operator.sub)
_binary("Mul", 7, ops.multiply, operator.mul)
_binary("And", 7, ops.logical_and, operator.and_)
_binary("Or", 7, ops.logical_or, operator.or_)
_binary("Xor", 7, ops.logical_xor, operator.xor)
_binary("BitwiseAnd", 18, ops.bitwise_and)
_binary("BitwiseOr", 18, ops.bitwise_or)
_binary("BitwiseXor", 18, ops.bitwise_xor)
_binary("Equal", 7, ops.equal, operator.eq, bool)
_binary("Greater", 7, ops.greater, operator.gt, bool)
_binary("GreaterOrEqual", 12, ops.greater_equal, operator.ge, bool)
_binary("Less", 7, ops.less, operator.lt, bool)
_binary("LessOrEqual", 12, ops.less_equal, operator.le, bool)
_binary("PRelu", 7, lambda x, slope: ops.where(x < 0, x * slope, x))

_variadic("Max", ops.maximum, size_max)
_variadic("Min", ops.minimum, size_min)
_variadic("Sum", ops.add, operator.add)


@converter("BitShift", since=11, alike=ALL)
def shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << count if direction == "LEFT" else x >> count


@converter("Mean", since=6, alike=ALL)
def mean(*terms: Array) -> Array:
    return (reduce(ops.add, map(widened, terms)) / len(terms)).astype(terms[0].dtype)


def _truncated_quotient(a: Length, b: Length) -> Length:
    if b == 0:
        return 0
    return a // b if (a < 0) == (b < 0) else -(-a // b)


@converter("Div", since=7, alike=ALL, fold=_truncated_quotient)
def divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, as in C."""
    return a / b if is_float(a.dtype) else (a - ops.fmod(a, b)) // b


@converter("Mod", since=10, alike=ALL)
def modulo(a: Unread, b: Unread, *, fmod: bool = False) -> Edge:
    if fmod:
        return ops.fmod(as_var(a), as_var(b))
    return folding.fold(lambda n, m: n % m if m else 0, (a, b), None) or as_var(a) % as_var(b)


@converter("Pow", since=7)
def power(x: Array, exponent: Operand) -> Array:
    """The result has the dtype of the base."""
    if (
        isinstance(exponent, Known)
        and exponent.is_constant
        and exponent.ndim <= x.ndim
        and exponent.elements.ravel().tolist() in ([2], [3])
    ):
        # Exporters write squares and cubes this way, and a general power is far slower.
        return reduce(ops.multiply, [x] * int(exponent.elements.item()))
    return ops.astype(ops.pow(x, as_var(exponent)), x.dtype, copy=False)


@converter("Where", since=9, alike=slice(1, 3), fold=lambda condition, a, b: a if condition else b)
def where(condition: Array, a: Array, b: Array) -> Array:
    return ops.where(condition, a, b)


@converter("Clip", since=6, alike=ALL)
def clip(x: Array, min: Array | float | None = None, max: Array | float | None = None) -> Array:
    """Where the bounds cross, the upper one wins."""
    return ops.clip(x, min, max)


@converter("IsInf", since=10)
def is_infinite(x: Array, *, detect_negative: bool = True, detect_positive: bool = True) -> Array:
    return ops.isinf(x) & ops.where(x < 0, detect_negative, detect_positive)


@converter("Identity", since=1)
def identity(x: Unread) -> Edge:
    return x


@converter("Dropout", since=7, outputs=2)
def dropout(
    x: Unread,
    ratio: Decisive | float | None = None,
    training: Ints = (0,),
    *,
    output_count: int,
    seed: int = 0,
) -> list[Edge]:
    if any(training) and not (isinstance(ratio, Known) and ratio.elements == 0):
        raise ModelError("training mode is not supported")
    return [x] if output_count == 1 else [x, ops.ones(known.shape_of(x), dtype=np.bool_)]


@converter("Cast", since=6)
def cast(x: Operand, *, to: np.dtype, saturate: bool = True, round_mode: str = "up") -> Edge:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused as dtypes."""
    if x.dtype == to:
        return x
    return folding.fold(operator.pos, [x], to, floats=True) or as_var(x).astype(to)


@converter("CastLike", since=15)
def cast_like(x: Operand, like: Unread, *, saturate: bool = True, round_mode: str = "up") -> Edge:
    return cast(x, to=known.dtype_of(like))


def saturated(x: Array, zero: Array | None, dtype: np.dtype) -> Array:
    """The nearest integers to `x + zero` that the dtype holds."""
    if dtype.kind not in "iu":
        raise ModelError(f"cannot quantise to {dtype}")
    shifted = ops.round(widened(x))
    if zero is not None:
        shifted = shifted + zero.astype(shifted.dtype)
    return ops.clip(shifted, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@converter("HardSigmoid", since=6)
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return nn.hard_sigmoid(x, alpha, beta)


@converter("LeakyRelu", since=6)
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return nn.leaky_relu(x, alpha)


@converter("ThresholdedRelu", since=10)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return ops.where(x > alpha, x, 0)


@converter("Celu", since=12)
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    """The schema's body holds only for a positive `alpha`."""
    return nn.celu(x, alpha)


@converter("Elu", since=6)
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return nn.elu(x, alpha)


@converter("Selu", since=6)
def selu(x: Array, *, alpha: float = 1.67326324, gamma: float = 1.05070099) -> Array:
    return gamma * elu(x, alpha=alpha)


@converter("Swish", since=24)
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * nn.sigmoid(alpha * x)


@converter("Gelu", since=20)
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return nn.gelu(x, approximate=approximate == "tanh")
