"""Python's operators on traced Python numbers, where they differ from those on arrays.

A bool counts as an int, an int never wraps, and a negative power of one is a float.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from mgrt._core.graph import primitives
from mgrt._core.guards import Size, as_dim, as_size
from mgrt._core.sizes import substitute

_KEEP_BOOLS = ("bitwise_and", "bitwise_or", "bitwise_xor")
_MAY_OUTGROW: dict[str, Callable[[Any, Any], Any]] = {
    "multiply": operator.mul,
    "pow": operator.pow,
    "bitwise_left_shift": operator.lshift,
}
_BITS = 62  # leaves a guard room to be evaluated in 64


def operate(function: Any, operands: tuple[Any, ...]) -> Any:
    """What the operator for the primitive `function` gives, where an operand is a weak Var."""
    if not all(type(x) in (bool, int, float, Size) or getattr(x, "weak", False) for x in operands):
        return function.apply(operands)
    if function.name not in _KEEP_BOOLS:
        operands = tuple(map(_without_bool, operands))
    if not all(type(x) in (int, Size) or getattr(x, "_size", None) is not None for x in operands):
        return function.apply(operands)
    sizes = [as_size(each) for each in operands]
    if function.name in _MAY_OUTGROW and not _fits(function.name, *sizes):
        return _MAY_OUTGROW[function.name](*map(int, sizes))
    result = function.apply(operands)
    if function.name == "abs":
        result._size = abs(sizes[0])
    elif function.name == "pow" and type(sizes[1]) is int:
        result._size = sizes[0] ** sizes[1]
    elif function.name == "bitwise_left_shift" and type(sizes[1]) is int:
        result._size = sizes[0] * 2 ** sizes[1]
    return result


def _without_bool(number: Any) -> Any:
    if type(number) is bool:
        return int(number)
    is_bool = hasattr(number, "dtype") and number.dtype.kind == "b"
    return primitives["add"].apply((number, 0)) if is_bool else number


def _fits(name: str, left: int | Size, right: int | Size) -> bool:
    """Whether the result is an int64, in every call that this trace will serve."""
    if name == "multiply":
        # A small factor is not worth a guard, which would make every new value a new plan.
        small = any(type(each) is int and abs(each) < 2**16 for each in (left, right))
        return small or _within(left * right, -(2**_BITS), 2**_BITS)
    if type(right) is int:
        if not 0 <= right < _BITS:
            return False
        return _within(left**right if name == "pow" else left * 2**right, -(2**_BITS), 2**_BITS)
    if type(left) is not int:
        return False
    bits = max((abs(left) - 1).bit_length(), 1)
    return _within(right, 0, _BITS // bits if name == "pow" else _BITS - bits)


def _within(size: Any, low: int, high: int) -> bool:
    """Only a yes is guarded: after a no the operands are pinned, and the size may be huge."""
    if type(size) is int:
        return low <= size <= high
    now, require = substitute(as_dim(size), size.context.hints), size.context.require
    if type(now) is int and not low <= now <= high:
        return False
    return bool(require(as_dim(size - low)) and require(as_dim(high - size)))
