"""Toom-Cook convolution along one axis: `outputs` results of `taps` taps from fewer products.

Inputs and weights are evaluated at a few points, multiplied there, and interpolated back. That is
three nests, of which the middle one is an ordinary product. A longer filter is cut into groups of
as many taps as there are outputs, so that each group meets the next tile of transformed inputs.
The error stays under 1e-5 of the largest output.
"""

from __future__ import annotations

from fractions import Fraction
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgrt._core import sizes
from mgrt._core.graph import Constant
from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, product, substitute
from mgrt.backends.cpu.products import Product, find_product
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import Nest, Store, length_of, row_major, variables_in
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import is_packable_now, strided_view
from mgrt.kernel.scalar import FLOAT32, Buffer, Scalar

# And infinity. More points than these would cost too much accuracy.
POINTS = tuple(map(Fraction, (0, 1, -1, 2, -2, 0.5, -0.5)))
LEAST_TILES = 24  # with fewer, reading the larger weights costs what the arithmetic saves
LEAST_SAVING = 0.2


class Tiling(NamedTuple):
    outputs: int
    taps: int
    groups: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1


def transform(nest: Nest, lanes: int) -> list[Nest]:
    """Three nests that do the work of a stride-1 convolution, if they are clearly cheaper."""
    found = find_product(nest)
    if found is None or found.node.dtype != FLOAT32 or found.node.attribute.guards:
        return [nest]
    if found.weights.dtype != FLOAT32 or not is_packable_now(found.weights):
        return [nest]
    position = found.inputs.attribute.position
    channel = found.terms[-1]
    if coefficient(position, channel) != 1 or len(found.columns) + len(found.rows) < len(nest.axes):
        return [nest]
    windows = {
        tap: row
        for tap in found.terms[:-1]
        for row in found.rows
        if (step := coefficient(position, tap)) is not None and step == coefficient(position, row)
    }
    if len(set(windows.values())) < len(found.terms) - 1 or not windows:
        return [nest]
    tap = max(reversed(windows), key=length_of)
    tiling = _tiling(length_of(tap))
    if tiling is None or not _pays(found, tap, windows[tap], tiling, lanes):
        return [nest]
    return [normalize(part) for part in _nests(nest, found, windows, tap, tiling)]


def _tiling(length: int) -> Tiling | None:
    if length < 3:
        return None
    return Tiling(4, length, 1) if length <= 5 else Tiling(4, 4, ceil_div(length, 4))


def _pays(found: Product, tap: Expr, row: Expr, tiling: Tiling, lanes: int) -> bool:
    """Compare the vector operations for one tile of outputs."""
    rows = length_of(*found.rows)
    length = length_of(row)
    tiles = ceil_div(length, tiling.outputs)
    columns = length_of(*found.columns) / lanes
    terms = length_of(*found.terms) // extent_of(tap)
    channels = length_of(found.terms[-1]) / lanes
    direct = length * extent_of(tap) * terms * columns
    # A transform's steps wait on memory, where a product's do not.
    transforms = 3 * (tiling.points * channels + tiling.outputs * max(columns, 1))
    fast = tiles * tiling.points * (tiling.groups * terms * columns + transforms)
    return bool(rows // length * tiles >= LEAST_TILES and fast < (1 - LEAST_SAVING) * direct)


def _nests(
    nest: Nest, found: Product, windows: dict[Expr, Expr], tap: Expr, tiling: Tiling
) -> list[Nest]:
    row, channel = windows[tap], found.terms[-1]
    tiles = ceil_div(extent_of(row), tiling.outputs)
    point, other = sizes.axis("point", tiling.points), sizes.axis("other", tiling.points)
    evaluation, _, interpolation = _matrices(tiling)

    # The inputs, as an array over the rows; a row axis is longer by its window.
    reach = {r: extent_of(r) + extent_of(t) - 1 for t, r in windows.items()}
    spans = {r: reach.get(r, extent_of(r)) for r in found.rows} | {row: tiles + tiling.groups - 1}
    wide = {r: _axis(f"{r}w", span) for r, span in spans.items()}
    along = wide[row] * tiling.outputs + other
    buffer, position, _ = found.inputs.attribute
    position = substitute(position, dict.fromkeys(windows, 0) | wide | {row: along})
    sample = scalar.load(buffer, position, [reach[row] - 1 - along])
    value = scalar.reduce("sum", [other], _entry(evaluation, point, other) * sample)
    layout = [tiling.points, *spans.values(), extent_of(channel)]
    evaluated = Buffer(FLOAT32, product(layout))
    store = Store(evaluated, row_major([point, *wide.values(), channel], layout), value)
    first = Nest(variables_in((*wide.values(), point, channel)), (store,), nest.predicate)

    tile, group = _axis("tile", tiles), _axis("group", tiling.groups)
    rows = {r: r for r in found.rows} | {row: tile}
    taps = {t: t for t in windows} | {tap: group}
    shifted = rows | {r: rows[r] + taps[t] for t, r in windows.items()}
    sample = scalar.load(evaluated, row_major([point, *shifted.values(), channel], layout))
    weight = _weights(found, tap, tiling, point, group)
    value = scalar.reduce("sum", variables_in((*taps.values(), channel)), sample * weight)
    counts = {r: extent_of(r) for r in found.rows} | {row: tiles}
    layout = [tiling.points, *counts.values(), *map(extent_of, found.columns)]
    multiplied = Buffer(FLOAT32, product(layout))
    store = Store(multiplied, row_major([point, *rows.values(), *found.columns], layout), value)
    second = Nest(variables_in((point, *rows.values(), *found.columns)), (store,), nest.predicate)

    places = rows | {row: row // tiling.outputs}
    sample = scalar.load(multiplied, row_major([point, *places.values(), *found.columns], layout))
    total = scalar.reduce(
        "sum", [point], _entry(interpolation, row % tiling.outputs, point) * sample
    )
    return [first, second, nest.rewrite(replace=lambda node: total if node is found.node else node)]


def _axis(name: str, extent: Dim) -> Dim:
    return 0 if extent == 1 else sizes.axis(name, extent)


def _entry(matrix: Constant, row: Dim, column: Dim) -> Scalar:
    buffer = Buffer(FLOAT32, matrix.array.size, matrix)
    return scalar.load(buffer, row_major([row, column], matrix.array.shape))


def _weights(found: Product, tap: Expr, tiling: Tiling, point: Expr, group: Dim) -> Scalar:
    """A load of the weights as evaluated at a point."""
    others = [axis for axis in (*found.columns, *found.terms) if axis != tap]
    source, view, key = strided_view(found.weights, [*others, tap])
    if (key, tiling) not in source.derived:
        padding = [(0, 0)] * len(others) + [(0, tiling.groups * tiling.taps - extent_of(tap))]
        grouped = np.pad(view, padding).reshape(*view.shape[:-1], tiling.groups, tiling.taps)
        evaluated = np.einsum("pt,...gt->pg...", _matrices(tiling)[1].array, grouped)
        source.derived[key, tiling] = Constant(evaluated.astype(FLOAT32))
    constant = source.derived[key, tiling]
    position = row_major([point, group, *others], constant.array.shape)
    return scalar.load(Buffer(FLOAT32, constant.array.size, constant, is_weight=True), position)


@cache
def _matrices(tiling: Tiling) -> tuple[Constant, Constant, Constant]:
    """B, G and A, for which a tile of outputs is `A @ ((G @ taps) * (B @ inputs))`."""
    finite = POINTS[: tiling.points - 1]

    def with_roots(roots: list[Fraction]) -> list[Fraction]:
        zero, factors = Fraction(0), [Fraction(1)]
        for root in roots:
            factors = [
                a - root * b for a, b in zip([zero, *factors], [*factors, zero], strict=True)
            ]
        return factors + [zero] * (tiling.points - len(factors))

    def powers(count: int) -> list[list[Fraction]]:
        at_infinity = [Fraction(n == count - 1) for n in range(count)]
        return [[x**n for n in range(count)] for x in finite] + [at_infinity]

    # Lagrange's basis, with its denominators moved into G, which is applied in float64.
    inputs = [with_roots([y for y in finite if y != x]) for x in finite] + [with_roots([*finite])]
    scales = [prod(x - y for y in finite if y != x) for x in finite] + [1]
    weights = np.array(powers(tiling.taps), np.float64) / np.array(scales, np.float64)[:, None]
    outputs = np.array(powers(tiling.outputs), FLOAT32).T
    return Constant(np.array(inputs, FLOAT32)), Constant(weights), Constant(outputs)
