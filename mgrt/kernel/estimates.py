"""The numbers that schedules plan with: typical lengths and strides, and counts of operations."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from mgrt._core.sizes import Expr, extent_of, is_axis, substitute, symbols_of
from mgrt.kernel import Dim, scalar
from mgrt.kernel.scalar import Scalar

# What a schedule takes a run-time size to be. Schedules never look at the sizes of one call.
TYPICAL_SIZE = 96
SHORTEST_TYPICAL = 24  # for an axis such as `n // 32`, which is seldom as short as that would say


def operations(roots: Iterable[Scalar]) -> int:
    """How many instructions some values take, but at least one. A reduction counts as one."""
    nodes = scalar.walk(roots, into_reductions=False)
    return sum(node.op not in ("const", "bitcast") for node in nodes) or 1


def main_position(reduction: Scalar) -> Dim:
    """Where the operand that depends on the most loops lies."""
    loads = [n for n in scalar.walk(reduction.args, into_reductions=False) if n.op == "load"]
    position: Dim = max(loads, key=lambda n: len(n.axes)).attribute.position if loads else 0
    return position


def typical(dim: Dim) -> int:
    """A number to plan with, in place of a Dim without axes."""
    if isinstance(dim, int):
        return dim
    # Where there is an `n // 160` or an `n - 400`, `n` must be larger than most sizes.
    for size in (TYPICAL_SIZE, TYPICAL_SIZE << 6, TYPICAL_SIZE << 12):
        if (number := int(substitute(dim, dict.fromkeys(dim.symbols, size)))) > 0:
            return number
    return 1


def power_of_two(least: int) -> int:
    """The smallest that is at least this."""
    return 1 << max(least - 1, 0).bit_length()


def length_of(*axes: Expr) -> int:
    """How many points some axes have: exactly if that is known, else typically."""
    extents = map(extent_of, axes)
    return prod(n if isinstance(n, int) else max(typical(n), SHORTEST_TYPICAL) for n in extents)


def stride(position: Dim, axis: Expr) -> float:
    """How far a position typically moves with a step along an axis, whatever the direction."""
    start = {s: 0 if is_axis(s) else TYPICAL_SIZE for s in symbols_of(position)}
    moves = (
        abs(substitute(position, start | {axis: steps}) - substitute(position, start)) / steps
        for steps in (1, max(length_of(axis) - 1, 1))
    )
    # Under a quotient, the first step may be none, or much shorter than the average.
    return min(filter(None, moves), default=0.0)
