"""The dtypes, which are NumPy's, and the functions that ask about them or convert between them."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.dtypes import as_dtype, is_bfloat16
from mgrt._core.env import env
from mgrt._core.node import CompNode
from mgrt._core.primitive import cast
from mgrt._core.tensor import Tensor
from mgrt.kernel.scalar import is_float, is_half
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Device,
    DTypeLike,
    as_array,
    converted,
    device_of,
    fused,
    layout_only,
    type_of,
)
from mgrt.ops.primitives.promotion import promote

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))


@fused
def astype(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: Device = None) -> Array:
    """`x` converted as NumPy converts. With `copy=False` it is `x` itself if nothing changes."""
    x = as_array(x, device)
    if isinstance(device, CompNode | str) and isinstance(x, Tensor):
        x = x.to_device(device)
    return cast.apply((x,), (as_dtype(dtype),)) if copy else converted(x, as_dtype(dtype))


def as_reals(*operands: ArrayLike) -> list[Array]:
    """`as_real` in the operands' common dtype. A Python int need not fit that of the others."""
    dtype, device = promote(*map(type_of, operands)), device_of(*operands)
    return [converted(x, dtype if is_float(dtype) else float64, device) for x in operands]


def as_real(x: Array) -> Array:
    """`x` with integers and bools as float64, in which NumPy takes their statistics."""
    return x if is_float(x.dtype) else astype(x, float64)


def widened(x: Array) -> Array:
    """`x` with half types as float32, for work that should round only once, at its end."""
    return astype(x, float32) if is_half(x.dtype) else x


def boosted(dtype: np.dtype) -> np.dtype:
    """The dtype in which to return what would have `dtype`, given `env.precision_boost`."""
    return float32 if is_half(dtype) and env.precision_boost else dtype


@layout_only
def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype to which arrays, dtypes and Python numbers promote."""
    if not arrays_and_dtypes:
        raise TypeError("result_type needs at least one array or dtype")
    named = (np.dtype, type, str)
    return promote(
        *(as_dtype(x) if isinstance(x, named) else type_of(x) for x in arrays_and_dtypes)
    )


@layout_only
def can_cast(from_: Any, to: DTypeLike, /) -> bool:
    """Whether a dtype, or an array's, promotes to another."""
    return result_type(from_, to) == as_dtype(to)


# NumPy's letters for the dtypes of each of the Array API's kinds.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "",
    "numeric": "iuf",
}


@layout_only
def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether `dtype` is of a kind: a dtype, a name such as "integral", or a tuple of those."""
    dtype = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtype == as_dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"the kinds of dtype are {', '.join(map(repr, _KINDS))}; got {kind!r}")
    return ("f" if is_float(dtype) else dtype.kind) in _KINDS[kind]


class FloatInfo(NamedTuple):
    """The limits of a floating-point dtype. They are Python numbers, and so are weak."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: np.dtype


@layout_only
def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of an array's."""
    # NumPy does not know bfloat16, and the package that does is slow to import.
    dtype = result_type(type)
    limits = (import_module("ml_dtypes") if is_bfloat16(dtype) else np).finfo(dtype)
    eps, most, smallest = map(float, (limits.eps, limits.max, limits.smallest_normal))
    return FloatInfo(limits.bits, eps, most, -most, smallest, dtype)


def iinfo(type: Any, /) -> np.iinfo:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(result_type(type))
