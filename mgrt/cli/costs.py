"""How much work a program is, and how fast this machine can work."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import mgrt
from mgrt._core.actions import Loop
from mgrt._core.graph import Operator
from mgrt._core.primitive import Kind
from mgrt._core.program import Program
from mgrt._core.sizes import product, substitute
from mgrt.cli.timing import Contestant, sample
from mgrt.ops.primitives.contractions import matmul
from mgrt.ops.primitives.pooling import pool

LONG_CALL = 2e-3  # a call of this many seconds is past both overheads and caches


class Work(NamedTuple):
    """Arithmetic operations and bytes, either in all or in a second."""

    flops: float
    nbytes: float


def work_of(program: Program, arguments: tuple[Any, ...]) -> Work | None:
    """The operations of the steps, and the bytes of the inputs, weights and results.

    None if that depends on the data, or if the program was traced for other sizes.
    """
    traced = [tuple(substitute(dim, program.hints) for dim in each.dims) for each in program.specs]
    varies = any(step.predicated or isinstance(step.kernel, Loop) for step in program.steps)
    if varies or program.dynamic_symbols or traced != [getattr(x, "shape", ()) for x in arguments]:
        return None
    operators = {op for step in program.steps for op in step.operators}
    arrays = [(spec.dtype, spec.dims) for spec in program.specs] + list(program.results)
    arrays += [(each.dtype, each.shape) for each in (*program.state, *program.constants)]
    nbytes = sum(dtype.itemsize * product(dims) for dtype, dims in arrays)
    totals: Any = (substitute(n, program.hints) for n in (sum(map(_flops, operators)), nbytes))
    return Work(*totals)


def _flops(op: Operator) -> Any:
    """One for each element of an elementwise operator or a reduction, and two a multiply-add."""
    if op.primitive is pool:
        _, extents, _ = op.attributes
        return product(op.outputs[0].dims) * product(extents)
    if op.primitive.kind is Kind.CONTRACTION:
        x, weights = op.inputs
        terms = x.dims[-1:] if op.primitive is matmul else weights.dims[1:]
        return 2 * product(op.outputs[0].dims) * product(terms)
    if op.primitive.kind is Kind.REDUCTION:
        return product(op.inputs[0].dims)
    return product(op.outputs[0].dims) if op.primitive.kind is Kind.ELEMENTWISE else 0


@cache
def peaks(node: mgrt.CompNode, _threads: int) -> Work:
    """The rates of a large float32 matrix product and of a large addition, as mgrt runs them."""
    side, product_time = _when_long(mgrt.matmul, node, 4096)
    width, sum_time = _when_long(mgrt.add, node, 8192)
    return Work(2 * side**3 / product_time, 12 * width**2 / sum_time)


def _when_long(function: Callable[..., Any], node: mgrt.CompNode, most: int) -> tuple[int, float]:
    """The side of the first square matrices that make a call long, and its best time."""
    side, seconds = 128, 0.0
    while seconds < LONG_CALL and side < most:
        side *= 2
        a, b = (mgrt.ones((side, side), dtype=mgrt.float32, device=node) for _ in range(2))
        seconds = min(sample(Contestant(mgrt.compile(function), (a, b)), node, 0.03))
    return side, seconds
