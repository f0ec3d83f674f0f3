"""Arithmetic on shapes, which is done while importing and so never reaches the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.guards import Size, TraceError, as_dim
from mgrt._core.limits import MAX_SIZE_TERMS, count_terms
from mgrt.kernel.scalar import is_float
from mgrt.onnx.known import Edge, Known, as_operand, dtype_of, is_small, shape_of
from mgrt.ops.arguments import Length

# Whole numbers up to here are exact in float32.
_EXACT = 2**24


def fold(
    rule: Callable[..., Any], edges: Sequence[Edge], dtype: np.dtype | None, floats: bool = False
) -> Known | None:
    """`rule` of each element, if all are known integers. The dtype defaults to the last edge's.

    With `floats`, sizes that were cast to floats count as integers, as do whole floats beside them.
    """
    if not all(isinstance(edge, Known | Constant) and is_small(shape_of(edge)) for edge in edges):
        return None
    operands = [each for edge in edges if (each := as_integers(edge, floats)) is not None]
    if len(operands) < len(edges):
        return None
    grid = np.broadcast(*operands)
    if not is_small(grid.shape):
        return None
    dtype = dtype_of(edges[-1]) if dtype is None else dtype
    try:
        results = [rule(*elements) for elements in grid]
    except TraceError:
        return None  # it compares a size that only a run can know
    if any(
        count_terms(as_dim(each)) > MAX_SIZE_TERMS for each in results if isinstance(each, Size)
    ):
        return None
    sized = any(isinstance(result, Size) for result in results)
    if is_float(dtype):
        # Sizes are taken to be exact in float32 and to fit in int32, as exporters assume.
        if not sized or dtype.itemsize < 4:
            return None
    elif sized and dtype not in (np.bool_, np.int32, np.int64):
        return None
    return Known([_wrap(result, dtype) for result in results], dtype).reshape(grid.shape)


def as_integers(edge: Edge, floats: bool) -> np.ndarray | None:
    """The elements as ints and Sizes, if they are known to be that."""
    known = as_operand(edge)
    if not isinstance(known, Known) or known.has_data:
        return None
    if not is_float(known.dtype):
        return known.elements
    numbers = list(known.elements.flat)
    if not floats or not all(map(_is_whole, numbers)):
        return None
    whole = [number if isinstance(number, Size) else int(number) for number in numbers]
    return np.array(whole, dtype=object).reshape(known.shape)


def _is_whole(number: Size | float) -> bool:
    return isinstance(number, Size) or (abs(number) <= _EXACT and number % 1 == 0)


def _wrap(number: Length, dtype: np.dtype) -> Length | float:
    if dtype == np.bool_:
        return bool(number)
    if isinstance(number, Size):
        return number
    if is_float(dtype):
        return float(number)
    limits = np.iinfo(dtype)
    return (number - limits.min) % (limits.max - limits.min + 1) + limits.min
