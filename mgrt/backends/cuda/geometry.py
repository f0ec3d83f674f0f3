"""The hardware's sizes, and the questions that every schedule asks about loops and loads."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mgrt._core.sizes import Expr, coefficient, extent_of, product, symbols_of
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import typical
from mgrt.kernel.scalar import Scalar

WARP = 32
VECTOR = 4  # elements in a wide access
SUM_BLOCK = 128  # terms that one thread adds up before it starts a new partial sum
MOST_UNROLLED = 512  # operations
SHARED_BYTES = 48 << 10  # what a block can have without asking the driver
RESIDENT_THREADS = 2048  # on a multiprocessor


def span(axes: Iterable[Expr]) -> Dim:
    """How many points some axes have."""
    return product(map(extent_of, axes))


def digits_of(position: Dim, axes: Sequence[Expr]) -> dict[Expr, Dim]:
    """Where some axes are at a position in row-major order."""
    values: dict[Expr, Dim] = {}
    for axis in reversed(axes[1:]):
        values[axis], position = position % extent_of(axis), position // extent_of(axis)
    return values | {axes[0]: position}


def is_wide(position: Dim, axis: Expr, width: int = VECTOR) -> bool:
    """Whether `width` steps along an axis, from a multiple of that, are one vector of a buffer."""
    return coefficient(position, axis) == 1 and (position - axis) % width == 0


def is_wide_load(node: Scalar, axis: Expr, width: int = VECTOR) -> bool:
    if node.op != "load" or node.args:
        return False
    _, position, guards = node.attribute
    return is_wide(position, axis, width) and not any(axis in symbols_of(g) for g in guards)


def is_wide_reduction(node: Scalar, axis: Expr) -> bool:
    """Whether a reduction is short, and its terms for neighbouring points come in wide loads."""
    if node.op != "reduce" or any(axis in symbols_of(guard) for guard in node.attribute.guards):
        return False
    length, body = span(node.attribute.axes), scalar.walk(node.args, into_reductions=False)
    is_short = isinstance(length, int) and length <= SUM_BLOCK
    return is_short and any(is_wide_load(inner, axis) for inner in body)


def vector_width(axes: Sequence[Expr], roots: Iterable[Scalar], lanes: int) -> int:
    """How many neighbouring points of a loop that several lanes share each should take at once."""
    if not axes or extent_of(axes[-1]) % VECTOR != 0 or typical(span(axes)) < lanes * VECTOR:
        return 1
    nodes = scalar.walk(roots, into_reductions=False)
    return VECTOR if any(is_wide_load(node, axes[-1]) for node in nodes) else 1


def cost(nodes: Sequence[Scalar]) -> int:
    """About how much code a loop's body is. One with a loop of its own is not worth unrolling."""
    return len(nodes) + 2 + sum(MOST_UNROLLED for node in nodes if node.op == "reduce")
