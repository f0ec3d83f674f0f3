"""NumPy 2's type promotion, and the rules by which elementwise operators pick their dtypes.

The type of a weak operand, such as a Python number, is the class `bool`, `int` or `float`.
A rule maps operand types to the dtypes they are cast to and the dtype of the result.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from mgrt._core.dtypes import bfloat16, is_bfloat16
from mgrt.kernel.scalar import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, UINT64, is_float

OperandType = np.dtype | type
Signature = tuple[tuple[np.dtype, ...], np.dtype]
Rule = Callable[..., Signature]


def is_weak(operand: OperandType) -> bool:
    return isinstance(operand, type)


def promote(*types: OperandType) -> np.dtype:
    """NumPy's `result_type`. bfloat16 promotes as float16 does; the two together give float32."""
    # A dtype compares equal to its Python class, so the classes are keyed by a value.
    return _promote(*(t() if isinstance(t, type) else t for t in types))


@lru_cache(maxsize=1024, typed=True)
def _promote(*types: np.dtype | float) -> np.dtype:
    dtypes = {t for t in types if isinstance(t, np.dtype)}
    if not any(map(is_bfloat16, dtypes)):
        return np.result_type(*types)
    result = np.result_type(*(FLOAT16 if is_bfloat16(t) else t for t in types))
    if result != FLOAT16:
        return result
    return FLOAT32 if FLOAT16 in dtypes else bfloat16()


def promote_to_float(*types: OperandType) -> np.dtype:
    """The narrowest float that holds the operands, as NumPy's `exp` and its like choose."""
    common = promote(*types)
    if is_float(common):
        return common
    return promote(*(common if is_weak(t) else t for t in types), FLOAT16)


def _uniform(dtype: np.dtype, types: tuple[OperandType, ...]) -> Signature:
    return (dtype,) * len(types), dtype


def _refuse(dtype: np.dtype, expected: str) -> TypeError:
    return TypeError(f"expected {expected} operands, got {dtype}; convert them with astype")


def common(*types: OperandType) -> Signature:
    return _uniform(promote(*types), types)


def numeric(*types: OperandType) -> Signature:
    if promote(*types) == BOOL:
        raise _refuse(BOOL, "integer or floating-point")
    return common(*types)


def counting(*types: OperandType) -> Signature:
    """Bools count as int8."""
    dtype = promote(*types)
    return _uniform(np.dtype("int8") if dtype == BOOL else dtype, types)


def floating(*types: OperandType) -> Signature:
    return _uniform(promote_to_float(*types), types)


def quotient(*types: OperandType) -> Signature:
    """Integers of any width are divided in float64."""
    dtype = promote(*types)
    return _uniform(dtype if is_float(dtype) else FLOAT64, types)


def bitwise(*types: OperandType) -> Signature:
    if is_float(dtype := promote(*types)):
        raise _refuse(dtype, "integer or bool")
    return common(*types)


def shifting(*types: OperandType) -> Signature:
    return counting(*bitwise(*types)[0])


def logical(*types: OperandType) -> Signature:
    return _uniform(BOOL, types)


def classifying(operand: OperandType) -> Signature:
    return floating(operand)[0], BOOL


def comparing(*types: OperandType) -> Signature:
    """Integers compare exactly, so those that no one dtype holds keep different ones."""
    dtype = promote(*types)
    own = tuple(map(promote, types))
    if dtype == BOOL or any(map(is_float, own)):
        return (dtype, dtype), BOOL
    if any(t is int for t in types):
        return tuple(INT64 if t is int else dtype for t in types), BOOL
    if is_float(dtype):
        return tuple(UINT64 if t == UINT64 else INT64 for t in own), BOOL
    return (dtype, dtype), BOOL


def selecting(condition: OperandType, *arms: OperandType) -> Signature:
    dtypes, result = common(*arms)
    return (BOOL, *dtypes), result
