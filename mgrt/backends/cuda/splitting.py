"""Cutting up nests that one block for each row would run on too little of the device."""

from __future__ import annotations

from mgrt._core import sizes
from mgrt._core.sizes import Expr, ceil_div, extent_of, nonnegative
from mgrt.backends.cuda.rows import is_short, row_axes
from mgrt.backends.cuda.writer import span
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import Nest, typical
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import stored_apart
from mgrt.kernel.scalar import Scalar

PART = 8192  # terms in each part of a long reduction
LONG = 4 * PART
FEW_OUTPUTS = 1024
VERY_FEW_OUTPUTS = 4  # for these, a length that is not known is taken to be long
BLOCK_POINTS = 1024  # what one block gets through about as fast as a second kernel starts


def split(nest: Nest) -> list[Nest]:
    """Nests that together do the same."""
    if not nest.reductions or is_short(nest):
        return [nest]
    rows = row_axes(nest)
    if rows != nest.axes:
        return [nest] if _row_suits_a_block(nest, rows) else _store_row_values(nest, rows)
    if len(nest.reductions) == 1 and _is_long(nest, nest.reductions[0]):
        return _in_two_passes(nest, nest.reductions[0])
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


def _store_row_values(nest: Nest, rows: tuple[Expr, ...]) -> list[Nest]:
    """Compute the reductions of each row first, and the points of the rows in a last nest."""
    nests: list[Nest] = []

    def store(node: Scalar) -> Scalar:
        if node.op != "reduce" or not node.axes.issubset(rows):
            return node
        first, load = stored_apart(nest, rows, node)
        nests.extend(split(normalize(first)))
        return load

    last = normalize(nest.rewrite(replace=store))
    return [*nests, last]


def _in_two_passes(nest: Nest, node: Scalar) -> list[Nest]:
    """Reduce parts of the terms, and then the parts."""
    kind, axes, guards = node.attribute
    part, term = sizes.axis("part", ceil_div(span(axes), PART)), sizes.axis("term", PART)
    position: Dim = part * PART + term
    within = span(axes) - 1 - position
    values: dict[Expr, Dim] = {}
    for axis in reversed(axes[1:]):
        values[axis], position = position % extent_of(axis), position // extent_of(axis)
    values[axes[0]] = position

    partial = scalar.reduce(kind, axes, node.args[0], [*guards, within])
    first, load = stored_apart(nest, (part, *nest.axes), partial)
    first = first.rewrite(values, dict.fromkeys(axes, ()) | {axes[0]: (term,)})
    total = scalar.reduce(kind, [part], load)
    return [normalize(first), normalize(nest.replacing(node, total))]
