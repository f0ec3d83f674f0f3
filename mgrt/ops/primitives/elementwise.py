"""The elementwise operators. Each is a promotion rule, a scalar body and a gradient.

A gradient takes that of the result (`g`), the operands, and the result (`y`).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from mgrt._core.dtypes import as_dtype
from mgrt._core.primitive import Elementwise
from mgrt._core.var import Var
from mgrt.kernel import scalar
from mgrt.kernel.functions import arithmetic, exponential, logarithm, trigonometry
from mgrt.kernel.functions import floats as parts
from mgrt.kernel.scalar import BOOL, Scalar
from mgrt.ops.primitives.promotion import (
    Rule,
    bitwise,
    classifying,
    common,
    comparing,
    counting,
    floating,
    logical,
    numeric,
    quotient,
    selecting,
    shifting,
)
from mgrt.ops.primitives.rules import flat

Body = Callable[..., Scalar]
Gradient = Callable[..., Any]


def _define(
    arity: int, name: str, rule: Rule, body: Body, doc: str, vjp: Gradient | None = None
) -> Elementwise:
    primitive = Elementwise(name, arity, rule, body, vjp=vjp)
    primitive.__doc__ = doc
    return primitive


unary, binary, ternary = (partial(_define, arity) for arity in (1, 2, 3))


def _real(name: str, body: Body, doc: str, vjp: Gradient) -> Elementwise:
    return unary(name, floating, body, doc, vjp)


def _rounding(name: str, body: Body, doc: str) -> Elementwise:
    return unary(name, common, lambda x: body(x) if scalar.is_float(x.dtype) else x, doc, flat)


def _comparison(name: str, body: Body, doc: str) -> Elementwise:
    return binary(name, comparing, partial(arithmetic.compare, body), doc)


def _or_for_bools(for_numbers: Body, for_bools: Body) -> Body:
    return lambda *xs: (for_bools if xs[0].dtype == BOOL else for_numbers)(*xs)


def _same(x: Scalar) -> Scalar:
    return x


def _power_vjp(g: Var, x: Var, power: Var, y: Var) -> Any:
    known = power.constant
    if known is not None and known.array.size == 1 and known.array == 2:
        return g * (x + x)
    # At a zero base or power, the limits are taken in place of 0 * inf.
    return g * power * x ** where(power == 0, 1, power - 1), g * y * log(where(x == 0, 1, x))


def _hypot_vjp(g: Var, a: Var, b: Var, y: Var) -> Any:
    length = where(y == 0, 1, y)
    return g * (a / length), g * (b / length)


def _choice_vjp(g: Var, a: Var, b: Var, y: Var) -> Any:
    share = where(a == b, g * 0.5, g)
    return where(a == y, share, 0), where(b == y, share, 0)


def _clamp_vjp(g: Var, x: Var, low: Var, high: Var, y: Var) -> Any:
    rest = where(x == y, 0, g)
    return where(x == y, g, 0), where((low == y) & (high != y), rest, 0), where(high == y, rest, 0)


def _atan2_vjp(g: Var, a: Var, b: Var, y: Var) -> Any:
    length = where(hypot(a, b) == 0, 1, hypot(a, b))
    return g * (b / length) / length, -g * (a / length) / length


def _logaddexp_vjp(g: Var, a: Var, b: Var, y: Var) -> Any:
    lead = where(isinf(a) & (a == b), 0, a - b)  # equal infinities share it, as other ties do
    return g * sigmoid(lead), g * sigmoid(-lead)


# Arithmetic

add = binary(
    "add",
    common,
    _or_for_bools(operator.add, operator.or_),
    "x1 + x2.",
    vjp=lambda g, a, b, y: (g, g),
)
subtract = binary("subtract", numeric, operator.sub, "x1 - x2.", vjp=lambda g, a, b, y: (g, -g))
multiply = binary(
    "multiply",
    common,
    _or_for_bools(operator.mul, operator.and_),
    "x1 * x2.",
    vjp=lambda g, a, b, y: (g * b, g * a),
)
divide = binary(
    "divide",
    quotient,
    operator.truediv,
    "x1 / x2. Integers give float64.",
    vjp=lambda g, a, b, y: (g / b, -(g / b) * y),
)
floor_divide = binary(
    "floor_divide",
    counting,
    arithmetic.floor_divide,
    "x1 // x2. An integer over zero gives 0.",
    vjp=flat,
)
remainder = binary(
    "remainder",
    counting,
    arithmetic.remainder,
    "x1 % x2, with the sign of x2. Integer x % 0 is 0.",
    vjp=lambda g, a, b, y: (g, -g * (a // b)),
)
fmod = binary(
    "fmod",
    counting,
    arithmetic.fmod,
    "C's remainder, which has the sign of x1.",
    vjp=lambda g, a, b, y: (g, -g * nearest((a - y) / b)),
)
pow = binary(
    "pow",
    counting,
    arithmetic.power,
    "x1 ** x2. A negative power of an integer is truncated.",
    vjp=_power_vjp,
)
multiply_add = ternary(
    "multiply_add",
    numeric,
    arithmetic.multiply_add,
    "a * b + c, rounded once.",
    vjp=lambda g, a, b, c, y: (g * b, g * a, g),
)
negative = unary("negative", numeric, operator.neg, "-x.", vjp=lambda g, x, y: -g)
positive = unary("positive", common, _same, "A copy of x.", vjp=lambda g, x, y: g)
abs = unary(
    "abs",
    common,
    _or_for_bools(operator.abs, _same),
    "The magnitude of x.",
    vjp=lambda g, x, y: g * sign(x),
)
sign: Elementwise = unary("sign", numeric, arithmetic.sign, "-1, 0, 1 or NaN.", vjp=flat)
square = unary("square", counting, lambda x: x * x, "x * x.", vjp=lambda g, x, y: g * (x + x))
reciprocal = unary(
    "reciprocal",
    counting,
    arithmetic.reciprocal,
    "1 / x, truncated for integers.",
    vjp=lambda g, x, y: -g * y * y,
)
sqrt = _real("sqrt", scalar.sqrt, "The square root.", vjp=lambda g, x, y: g / (y + y))
hypot = binary(
    "hypot", floating, arithmetic.hypot, "sqrt(x1**2 + x2**2), without overflow.", vjp=_hypot_vjp
)

# Choosing

maximum = binary(
    "maximum",
    common,
    _or_for_bools(scalar.maximum, operator.or_),
    "The larger; NaN if either is.",
    vjp=_choice_vjp,
)
minimum = binary(
    "minimum",
    common,
    _or_for_bools(scalar.minimum, operator.and_),
    "The less; NaN if either is.",
    vjp=_choice_vjp,
)
clamp = ternary(
    "clamp",
    common,
    lambda x, low, high: minimum.body(maximum.body(x, low), high),
    "minimum(maximum(x, low), high).",
    vjp=_clamp_vjp,
)
where: Elementwise = ternary(
    "where",
    selecting,
    scalar.select,
    "x1 where the condition is true, else x2.",
    vjp=lambda g, test, a, b, y: (None, where(test, g, 0), where(test, 0, g)),
)

# Rounding, and the parts of floats

floor = _rounding("floor", scalar.floor, "x rounded down.")
ceil = _rounding("ceil", scalar.ceil, "x rounded up.")
trunc = _rounding("trunc", scalar.trunc, "x rounded towards zero.")
nearest: Elementwise = _rounding(
    "round", scalar.rint, "x rounded to the nearest integer, ties to even."
)
isnan = unary("isnan", classifying, parts.is_nan, "Whether x is NaN.")
isinf = unary("isinf", classifying, parts.is_infinite, "Whether x is infinite.")
isfinite = unary("isfinite", classifying, parts.is_finite, "Whether x is neither infinite nor NaN.")
signbit = unary("signbit", classifying, parts.sign_bit, "Whether the sign bit is set, as in -0.0.")
copysign = binary(
    "copysign",
    floating,
    parts.copy_sign,
    "The magnitude of x1 with the sign of x2.",
    vjp=lambda g, a, b, y: g * sign(a) * sign(y),
)


def _next_after(name: str) -> Elementwise:
    def body(x: Scalar, towards: Scalar) -> Scalar:
        return parts.next_after(as_dtype(name), x, towards)

    return binary(f"nextafter_{name}", floating, body, "One step towards x2.", lambda g, a, b, y: g)


# A body sees half types as float32, so each dtype needs its own to know the length of a step.
next_after = {name: _next_after(name) for name in ("float16", "bfloat16", "float32", "float64")}

# Comparisons, logic and bits

equal = _comparison("equal", scalar.equal, "x1 == x2.")
not_equal = _comparison("not_equal", scalar.not_equal, "x1 != x2.")
less = _comparison("less", operator.lt, "x1 < x2.")
less_equal = _comparison("less_equal", operator.le, "x1 <= x2.")
greater = _comparison("greater", operator.gt, "x1 > x2.")
greater_equal = _comparison("greater_equal", operator.ge, "x1 >= x2.")
logical_and = binary("logical_and", logical, operator.and_, "Whether both are nonzero.")
logical_or = binary("logical_or", logical, operator.or_, "Whether either is nonzero.")
logical_xor = binary("logical_xor", logical, operator.xor, "Whether exactly one is nonzero.")
logical_not = unary("logical_not", logical, operator.invert, "Whether x is zero.")
bitwise_and = binary("bitwise_and", bitwise, operator.and_, "x1 & x2.")
bitwise_or = binary("bitwise_or", bitwise, operator.or_, "x1 | x2.")
bitwise_xor = binary("bitwise_xor", bitwise, operator.xor, "x1 ^ x2.")
bitwise_invert = unary("bitwise_invert", bitwise, operator.invert, "~x.")
bitwise_left_shift = binary(
    "bitwise_left_shift", shifting, arithmetic.shift_left, "x1 << x2; 0 if x2 is out of range."
)
bitwise_right_shift = binary(
    "bitwise_right_shift", shifting, arithmetic.shift_right, "x1 >> x2, which keeps the sign."
)

# Transcendental functions, each within 4 ulp

exp = _real("exp", exponential.exp, "e ** x.", vjp=lambda g, x, y: g * y)
expm1 = _real(
    "expm1", exponential.expm1, "exp(x) - 1, accurate near zero.", vjp=lambda g, x, y: g * exp(x)
)
sigmoid = _real(
    "sigmoid", exponential.sigmoid, "1 / (1 + exp(-x)).", vjp=lambda g, x, y: g * y * (1 - y)
)
erf = _real(
    "erf",
    exponential.erf,
    "The error function.",
    vjp=lambda g, x, y: g * (2 / math.sqrt(math.pi)) * exp(-x * x),
)
sinh = _real("sinh", exponential.sinh, "The hyperbolic sine.", vjp=lambda g, x, y: g * cosh(x))
cosh: Elementwise = _real(
    "cosh", exponential.cosh, "The hyperbolic cosine.", vjp=lambda g, x, y: g * sinh(x)
)
tanh = _real(
    "tanh", exponential.tanh, "The hyperbolic tangent.", vjp=lambda g, x, y: g * (1 - y * y)
)
log = _real("log", logarithm.log, "The natural logarithm.", vjp=lambda g, x, y: g / x)
log1p = _real(
    "log1p", logarithm.log1p, "log(1 + x), accurate near zero.", vjp=lambda g, x, y: g / (1 + x)
)
log2 = _real(
    "log2", logarithm.log2, "The logarithm to base 2.", vjp=lambda g, x, y: g / (x * math.log(2))
)
log10 = _real(
    "log10",
    logarithm.log10,
    "The logarithm to base 10.",
    vjp=lambda g, x, y: g / (x * math.log(10)),
)
logaddexp = binary(
    "logaddexp",
    floating,
    logarithm.logaddexp,
    "log(exp(x1) + exp(x2)).",
    vjp=_logaddexp_vjp,
)
asinh = _real("asinh", logarithm.asinh, "The inverse of sinh.", vjp=lambda g, x, y: g / hypot(x, 1))
acosh = _real(
    "acosh",
    logarithm.acosh,
    "The inverse of cosh.",
    vjp=lambda g, x, y: g / (sqrt(x - 1) * sqrt(x + 1)),
)
atanh = _real(
    "atanh", logarithm.atanh, "The inverse of tanh.", vjp=lambda g, x, y: g / ((1 - x) * (1 + x))
)
sin = _real("sin", trigonometry.sin, "The sine of x radians.", vjp=lambda g, x, y: g * cos(x))
cos: Elementwise = _real(
    "cos", trigonometry.cos, "The cosine of x radians.", vjp=lambda g, x, y: -g * sin(x)
)
tan = _real(
    "tan", trigonometry.tan, "The tangent of x radians.", vjp=lambda g, x, y: g * (1 + y * y)
)
asin = _real(
    "asin",
    trigonometry.asin,
    "The inverse of sin.",
    vjp=lambda g, x, y: g / sqrt((1 - x) * (1 + x)),
)
acos = _real(
    "acos",
    trigonometry.acos,
    "The inverse of cos.",
    vjp=lambda g, x, y: -g / sqrt((1 - x) * (1 + x)),
)
atan = _real("atan", trigonometry.atan, "The inverse of tan.", vjp=lambda g, x, y: g / (1 + x * x))
atan2 = binary(
    "atan2", floating, trigonometry.atan2, "The angle of the point (x2, x1).", vjp=_atan2_vjp
)
