"""Errors that only the elements can reveal."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt.kernel import Dim, routines, scalar
from mgrt.kernel.bodies import ErrorMaker, Operand, Site
from mgrt.kernel.scalar import INT64, Scalar
from mgrt.ops.primitives.rules import Inferred

# refuse(wrong; message): int64 zeros, but the run raises if any of the bools is true.


def _infer_refuse(sizes: SizeContext, wrong: Value, message: str) -> Inferred:
    return wrong.dims, INT64


def _error(message: str, value: int, limit: int) -> Exception:
    return GraphError(message)


@cache
def _error_maker(message: str) -> ErrorMaker:
    return partial(_error, message)


def _refuse_body(site: Site, wrong: Operand, message: str) -> Scalar:
    return site.checked(scalar.cast(wrong.at(site.index), INT64), 1, _error_maker(message))


refuse = Primitive("refuse", Kind.MOVEMENT, _infer_refuse, _refuse_body)


def refusal(wrong: Any, message: str) -> Any:
    """Zeros that raise GraphError where `wrong` is true. Add them to a result, or they are dead."""
    return refuse.apply((wrong,), (message,))


def refusing(x: Any, wrong: Any, message: str) -> Any:
    """The numbers `x`, whose use raises GraphError where `wrong` is true."""
    return x - refusal(wrong, message).astype(x.dtype)  # adding would lose the sign of a zero


# in_range(indices; length): as int64, with negative ones counted from the end, or the run raises.


def _infer_in_range(sizes: SizeContext, indices: Value, length: Dim) -> Inferred:
    if indices.dtype.kind not in "iu":
        raise GraphError(f"indices must be integers, got {indices.dtype}")
    if not sizes.require(length):
        raise GraphError(f"an axis cannot have the size {length}")
    return indices.dims, INT64


def _in_range_body(site: Site, indices: Operand, length: Dim) -> Scalar:
    position = routines.wrapped(indices.at(site.index), length)
    return site.checked(position, length, routines.out_of_range)


in_range = Primitive("in_range", Kind.MOVEMENT, _infer_in_range, _in_range_body)
