"""The elementwise operators. Each is a promotion rule and a scalar body, and is public as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from mgrt._core.primitive import Elementwise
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

Body = Callable[..., Scalar]


def _define(arity: int, name: str, rule: Rule, body: Body, doc: str) -> Elementwise:
    primitive = Elementwise(name, arity, rule, body)
    primitive.__doc__ = doc
    return primitive


unary, binary, ternary = (partial(_define, arity) for arity in (1, 2, 3))


def _real(name: str, body: Body, doc: str) -> Elementwise:
    return unary(name, floating, body, doc)


def _rounding(name: str, body: Body, doc: str) -> Elementwise:
    return unary(name, common, lambda x: body(x) if scalar.is_float(x.dtype) else x, doc)


def _comparison(name: str, body: Body, doc: str) -> Elementwise:
    return binary(name, comparing, partial(arithmetic.compare, body), doc)


def _or_for_bools(for_numbers: Body, for_bools: Body) -> Body:
    return lambda *xs: (for_bools if xs[0].dtype == BOOL else for_numbers)(*xs)


def _same(x: Scalar) -> Scalar:
    return x


# Arithmetic

add = binary("add", common, _or_for_bools(operator.add, operator.or_), "x1 + x2.")
subtract = binary("subtract", numeric, operator.sub, "x1 - x2.")
multiply = binary("multiply", common, _or_for_bools(operator.mul, operator.and_), "x1 * x2.")
divide = binary("divide", quotient, operator.truediv, "x1 / x2. Integers give float64.")
floor_divide = binary(
    "floor_divide", counting, arithmetic.floor_divide, "x1 // x2. An integer over zero gives 0."
)
remainder = binary(
    "remainder", counting, arithmetic.remainder, "x1 % x2, with the sign of x2. Integer x % 0 is 0."
)
fmod = binary("fmod", counting, arithmetic.fmod, "C's remainder, which has the sign of x1.")
pow = binary(
    "pow", counting, arithmetic.power, "x1 ** x2. A negative power of an integer is truncated."
)
multiply_add = ternary("multiply_add", numeric, arithmetic.multiply_add, "a * b + c, rounded once.")
negative = unary("negative", numeric, operator.neg, "-x.")
positive = unary("positive", numeric, _same, "A copy of x.")
abs = unary("abs", common, _or_for_bools(operator.abs, _same), "The magnitude of x.")
sign = unary("sign", numeric, arithmetic.sign, "-1, 0, 1 or NaN.")
square = unary("square", counting, lambda x: x * x, "x * x.")
reciprocal = unary("reciprocal", counting, arithmetic.reciprocal, "1 / x, truncated for integers.")
sqrt = _real("sqrt", scalar.sqrt, "The square root.")
hypot = binary("hypot", floating, arithmetic.hypot, "sqrt(x1**2 + x2**2), without overflow.")

# Choosing

maximum = binary(
    "maximum", common, _or_for_bools(scalar.maximum, operator.or_), "The larger; NaN if either is."
)
minimum = binary(
    "minimum", common, _or_for_bools(scalar.minimum, operator.and_), "The less; NaN if either is."
)
clamp = ternary(
    "clamp",
    common,
    lambda x, low, high: minimum.body(maximum.body(x, low), high),
    "minimum(maximum(x, low), high).",
)
where = ternary("where", selecting, scalar.select, "x1 where the condition is true, else x2.")

# Rounding, and the parts of floats

floor = _rounding("floor", scalar.floor, "x rounded down.")
ceil = _rounding("ceil", scalar.ceil, "x rounded up.")
trunc = _rounding("trunc", scalar.trunc, "x rounded towards zero.")
round = _rounding("round", scalar.rint, "x rounded to the nearest integer, ties to even.")
isnan = unary("isnan", classifying, parts.is_nan, "Whether x is NaN.")
isinf = unary("isinf", classifying, parts.is_infinite, "Whether x is infinite.")
isfinite = unary("isfinite", classifying, parts.is_finite, "Whether x is neither infinite nor NaN.")
signbit = unary("signbit", classifying, parts.sign_bit, "Whether the sign bit is set, as in -0.0.")
copysign = binary("copysign", floating, parts.copy_sign, "The magnitude of x1 with the sign of x2.")

# A body sees half types as float32, so each dtype needs its own to know the length of a step.
next_after = {
    dtype: binary(
        f"nextafter_{dtype}", floating, partial(parts.next_after, dtype), "One step towards x2."
    )
    for dtype in (*scalar.HALVES, scalar.FLOAT32, scalar.FLOAT64)
}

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

exp = _real("exp", exponential.exp, "e ** x.")
expm1 = _real("expm1", exponential.expm1, "exp(x) - 1, accurate near zero.")
sigmoid = _real("sigmoid", exponential.sigmoid, "1 / (1 + exp(-x)).")
erf = _real("erf", exponential.erf, "The error function.")
sinh = _real("sinh", exponential.sinh, "The hyperbolic sine.")
cosh = _real("cosh", exponential.cosh, "The hyperbolic cosine.")
tanh = _real("tanh", exponential.tanh, "The hyperbolic tangent.")
log = _real("log", logarithm.log, "The natural logarithm.")
log1p = _real("log1p", logarithm.log1p, "log(1 + x), accurate near zero.")
log2 = _real("log2", logarithm.log2, "The logarithm to base 2.")
log10 = _real("log10", logarithm.log10, "The logarithm to base 10.")
logaddexp = binary("logaddexp", floating, logarithm.logaddexp, "log(exp(x1) + exp(x2)).")
asinh = _real("asinh", logarithm.asinh, "The inverse of sinh.")
acosh = _real("acosh", logarithm.acosh, "The inverse of cosh.")
atanh = _real("atanh", logarithm.atanh, "The inverse of tanh.")
sin = _real("sin", trigonometry.sin, "The sine of x radians.")
cos = _real("cos", trigonometry.cos, "The cosine of x radians.")
tan = _real("tan", trigonometry.tan, "The tangent of x radians.")
asin = _real("asin", trigonometry.asin, "The inverse of sin.")
acos = _real("acos", trigonometry.acos, "The inverse of cos.")
atan = _real("atan", trigonometry.atan, "The inverse of tan.")
atan2 = binary("atan2", floating, trigonometry.atan2, "The angle of the point (x2, x1).")
