"""Cutting up nests that one block for each row would run on too little of the device."""

from __future__ import annotations

from mgrt._core import sizes
from mgrt._core.sizes import Expr, ceil_div, nonnegative
from mgrt.backends.cuda.geometry import WARP, digits_of, span
from mgrt.backends.cuda.products import find_product
from mgrt.backends.cuda.rows import SHORT_ROW, long_reductions, plan, row_axes
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of, typical
from mgrt.kernel.loops import Nest
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import stored_apart
from mgrt.kernel.scalar import Scalar

PART = 8192  # terms in each part of a long reduction
LONG = 4 * PART
FEWEST_PARTS = 3  # that repay a launch for each reduction
FEW_OUTPUTS = 1024
VERY_FEW_OUTPUTS = 4  # for these, a length that is not known is taken to be long
BLOCK_POINTS = 1024  # what one block gets through about as fast as a second kernel starts


def split(nest: Nest, processors: int) -> list[Nest]:
    """Nests that together do the same."""
    if not long_reductions(nest):
        return [nest]
    rows = row_axes(nest)
    if rows != nest.axes and not _row_suits_a_block(nest, rows):
        return _store_row_values(nest, rows, processors)
    if rows == nest.axes and len(nest.reductions) == 1 and _is_long(nest, nest.reductions[0]):
        return list(map(normalize, _two_passes(nest, nest.reductions[0], rows, PART)))
    if (parts := _parts_to_fill(nest, processors)) >= FEWEST_PARTS:
        return list(map(normalize, _in_parts(nest, rows, parts)))
    return [nest]


def _row_suits_a_block(nest: Nest, rows: tuple[Expr, ...]) -> bool:
    """Whether a row has hardly more points than its reductions have terms."""
    points = span(axis for axis in nest.axes if axis not in rows)
    terms = (span(node.attribute.axes) for node in nest.reductions)
    return any(n == points or nonnegative(2 * n + BLOCK_POINTS - points) for n in terms)


def _is_long(nest: Nest, node: Scalar) -> bool:
    length, outputs = span(node.attribute.axes), span(nest.axes)
    if isinstance(length, int):
        return length >= LONG and typical(outputs) <= FEW_OUTPUTS
    return isinstance(outputs, int) and outputs <= VERY_FEW_OUTPUTS


def _store_row_values(nest: Nest, rows: tuple[Expr, ...], processors: int) -> list[Nest]:
    """Compute the reductions of each row first, and the points of the rows in a last nest."""
    nests: list[Nest] = []

    def store(node: Scalar) -> Scalar:
        if node.op != "reduce" or not node.axes.issubset(rows):
            return node
        first, load = stored_apart(nest, rows, node)
        nests.extend(split(normalize(first), processors))
        return load

    last = normalize(nest.rewrite(replace=store))
    return [*nests, last]


def _parts_to_fill(nest: Nest, processors: int) -> int:
    """Into how many parts to cut the rows of a nest whose few blocks would each read much."""
    shared = None if nest.sizes or find_product(nest) else plan(nest, processors)
    if shared is None or any(not node.axes.issubset(shared.axes) for node in nest.reductions):
        return 1
    terms = sum(length_of(*node.attribute.axes) for node in nest.reductions)
    blocks = ceil_div(length_of(*shared.axes), shared.abreast)
    # With no more parts than a short row has terms, each point can combine them for itself.
    return min(processors // max(blocks, 1), SHORT_ROW) if terms * shared.abreast >= LONG else 1


def _in_parts(nest: Nest, rows: tuple[Expr, ...], parts: int) -> list[Nest]:
    """A nest for each long reduction, which reduces its parts, and a last one for the points."""
    nests: list[Nest] = []
    while pending := long_reductions(nest):
        length = ceil_div(length_of(*pending[0].attribute.axes), parts * WARP) * WARP
        first, nest = _two_passes(nest, pending[0], rows, length, f"part{len(nests)}")
        nests.append(first)
    return [*nests, nest]


def _two_passes(
    nest: Nest, node: Scalar, rows: tuple[Expr, ...], length: int, name: str = "part"
) -> tuple[Nest, Nest]:
    """Reduce parts of `length` terms, and then the parts."""
    kind, axes, guards = node.attribute
    part, term = sizes.axis(name, ceil_div(span(axes), length)), sizes.axis("term", length)
    position: Dim = part * length + term
    partial = scalar.reduce(kind, axes, node.args[0], [*guards, span(axes) - 1 - position])
    first, load = stored_apart(nest, (part, *rows), partial)
    first = first.rewrite(digits_of(position, axes), dict.fromkeys(axes, ()) | {axes[0]: (term,)})
    return first, nest.replacing(node, scalar.reduce(kind, [part], load))
