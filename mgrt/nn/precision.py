"""Functions of several steps work in float32 or float64, and round to a half type only once."""

from __future__ import annotations

from mgrt.ops.arguments import Array, type_of
from mgrt.ops.dtypes import astype, boosted, widened
from mgrt.ops.primitives.promotion import promote_to_float


def to_working_float(x: Array) -> Array:
    return widened(narrowed(x, x))


def narrowed(result: Array, *operands: Array) -> Array:
    """`result` in the float dtype to which the operands promote."""
    return astype(result, boosted(promote_to_float(*map(type_of, operands))), copy=False)
