"""Toom-Cook convolution along one axis or two: tiles of results from fewer products.

Inputs and weights are evaluated at a few points, multiplied there, and interpolated back. The
multiplying is an ordinary product, with a batch for each point. The error stays under 1e-5 of the
largest output, and `repairs` sees to the results that are not finite.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import permutations
from math import prod
from typing import NamedTuple

import numpy as np

from mgrt._core import sizes
from mgrt._core.constant import Constant
from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, product, substitute
from mgrt.backends.cpu.products import Product, find_product, transposed_after
from mgrt.backends.cpu.repairs import can_be_corrected, repaired
from mgrt.backends.cpu.tilings import Tiling, matrices, tilings
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of
from mgrt.kernel.loops import Nest, Store, row_major, variables_in
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import is_packable_now, stored_apart, strided_view
from mgrt.kernel.scalar import FLOAT32, Buffer, Scalar

MAX_STEP = 8  # the longest stride or dilation that is looked for
MAX_NESTED_POINTS = 6  # on each of two axes; their rounding errors multiply
# In multiply-adds: writing a vector and reading it back, and fetching a vector of cold weights.
MOVE, FETCH = 15, 10
LEAST_SAVING = 0.15
GAP = 16  # floats between the points' arrays, which keeps them out of each other's sets


class Window(NamedTuple):
    """One axis of the input, which is read at `row * stride + tap * dilation`."""

    row: Expr
    tap: Expr
    stride: int
    dilation: int

    @property
    def reach(self) -> Dim:
        last_row, last_tap = extent_of(self.row) - 1, extent_of(self.tap) - 1
        return last_row * self.stride + last_tap * self.dilation + 1


# The windows to transform. The last is interpolated by the nest that has the epilogue.
Plan = dict[Window, Tiling]


def transform(nest: Nest, lanes: int) -> list[Nest]:
    """Nests that do the work of a convolution, if they are clearly cheaper."""
    found = find_product(nest)
    if found is None or not is_packable_now(found.weights):
        return [nest]
    if {found.node.dtype, found.inputs.dtype, found.weights.dtype} != {FLOAT32}:
        return [nest]
    _, position, guards = found.inputs.attribute
    is_batched = len(found.columns) + len(found.rows) < len(nest.axes)
    if is_batched or coefficient(position, found.terms[-1]) != 1:
        return [nest]
    windows = _windows(found)
    if not windows or not set(guards).issuperset(found.node.attribute.guards):
        return [nest]
    plan = min(_plans(windows), key=lambda plan: _cost(found, windows, plan, lanes), default={})
    if _cost(found, windows, plan, lanes) > (1 - LEAST_SAVING) * _cost(found, windows, {}, lanes):
        return [nest]
    if not np.isfinite(found.weights.attribute.buffer.constant.array).all():
        return [nest]  # all the results of such a filter would need repair
    sums, *finish = transposed_after(nest, found) or [nest]
    if not can_be_corrected(sums):
        sums, total = stored_apart(nest, nest.axes, found.node)
        finish = [nest.replacing(found.node, total)]
    return [*_Transform(found, windows, plan).nests(sums), *finish]


def _windows(found: Product) -> list[Window]:
    """A row axis for each axis of taps; none unless there is one for all."""
    steps = [(1, n) for n in range(1, MAX_STEP + 1)] + [(n, 1) for n in range(2, MAX_STEP + 1)]

    def fits(row: Expr, tap: Expr, stride: int, dilation: int) -> bool:
        pairs = [(coefficient(dim, row), coefficient(dim, tap)) for dim in found.inputs.dims]
        return all(None not in (a, b) and a * dilation == b * stride for a, b in pairs)

    windows: list[Window] = []
    for tap in found.terms[:-1]:
        free = [row for row in found.rows if all(row != window.row for window in windows)]
        options = (Window(row, tap, *step) for step in steps for row in free)
        if (window := next((option for option in options if fits(*option)), None)) is None:
            return []
        windows.append(window)
    return windows


def _plans(windows: list[Window]) -> Iterator[Plan]:
    dense = [window for window in windows if window.stride == window.dilation == 1]
    options = [(window, tiling) for window in dense for tiling in tilings(length_of(window.tap))]
    yield from ({window: tiling} for window, tiling in reversed(options))
    for (first, a), (second, b) in permutations(options, 2):
        if first != second and max(a.points, b.points) <= MAX_NESTED_POINTS:
            yield {first: a, second: b}


def _tiles(window: Window, tiling: Tiling) -> Dim:
    return ceil_div(extent_of(window.row), tiling.outputs)


def _cost(found: Product, windows: list[Window], plan: Plan, lanes: int) -> float:
    """Roughly, in multiply-adds of vectors."""
    rows, terms = length_of(*found.rows), length_of(*found.terms)
    columns, points = length_of(*found.columns) / lanes, prod(t.points for t in plan.values())
    for window, tiling in plan.items():
        rows = rows // length_of(window.row) * ceil_div(length_of(window.row), tiling.outputs)
        terms = terms // length_of(window.tap) * tiling.groups
    cost = points * terms * columns * (rows + FETCH)
    if plan:
        spread = prod(window.stride for window in windows)
        evaluated = spread * ceil_div(length_of(found.terms[-1]), lanes)
        halfway = sum(tiling.outputs / tiling.points for tiling in [*plan.values()][:-1])
        cost += MOVE * points * rows * (evaluated + max(columns, 1) * (1 + halfway))
    return float(cost)


class _Stage:
    """A temporary with an array for each point, or for each of a tile's outputs."""

    def __init__(self, planes: Sequence[int], dims: Sequence[Dim]) -> None:
        self.planes, self.dims, self.pitch = planes, dims, product(dims) + GAP
        self.buffer = Buffer(FLOAT32, prod(planes) * self.pitch)

    def position(self, plane: Sequence[Dim], index: Sequence[Dim]) -> Dim:
        return row_major(plane, self.planes) * self.pitch + row_major(index, self.dims)

    def load(self, plane: Sequence[Dim], index: Sequence[Dim]) -> Scalar:
        return scalar.load(self.buffer, self.position(plane, index))

    def store(self, plane: Sequence[Dim], index: Sequence[Dim], value: Scalar) -> Store:
        return Store(self.buffer, self.position(plane, index), value)


class _Transform:
    def __init__(self, found: Product, windows: list[Window], plan: Plan) -> None:
        self.found, self.windows, self.plan = found, windows, plan
        self.points = [tiling.points for tiling in plan.values()]
        self.channel = found.terms[-1]
        # The axes over which the product runs: tiles in place of the transformed rows.
        self.counts = {row: extent_of(row) for row in found.rows}
        self.counts |= {window.row: _tiles(window, tiling) for window, tiling in plan.items()}
        self.tiles = {row: _axis(f"{row}t", count) for row, count in self.counts.items()}

    def nests(self, nest: Nest) -> list[Nest]:
        first, evaluated = self.evaluate()
        second, stage = self.multiply(evaluated)
        parts = [first, second]
        if len(self.plan) > 1:
            third, stage = self.interpolate_first(stage)
            parts.append(third)
        parts = [normalize(Nest(part.axes, part.stores, nest.predicate)) for part in parts]
        return parts + repaired(nest, self.found, self.interpolate_last(stage))

    def evaluate(self) -> tuple[Nest, _Stage]:
        """Over the input's own rows, or its tiles, with a store for each point."""
        spans = self.counts | {window.row: window.reach for window in self.windows}
        spans |= {w.row: self.counts[w.row] + tiling.groups - 1 for w, tiling in self.plan.items()}
        wide = {row: _axis(f"{row}w", span) for row, span in spans.items()}
        buffer, position, guards = self.found.inputs.attribute

        samples = np.empty(self.points, object)
        for offsets in np.ndindex(*self.points):
            places, ends = dict(wide), []
            for (window, tiling), offset in zip(self.plan.items(), offsets, strict=True):
                places[window.row] = wide[window.row] * tiling.outputs + offset
                ends.append(window.reach - 1 - places[window.row])
            for row, tap, stride, _ in self.windows:
                places[row], places[tap] = (places[row], 0) if stride == 1 else (0, places[row])
            inside = [substitute(guard, places) for guard in guards] + ends
            samples[offsets] = scalar.load(buffer, substitute(position, places), inside)
        for axis, tiling in enumerate(self.plan.values()):
            samples = _combine(matrices(tiling).evaluation, samples, axis)

        stage = _Stage(self.points, [*spans.values(), extent_of(self.channel)])
        index = [*wide.values(), self.channel]
        stores = (stage.store(point, index, value) for point, value in np.ndenumerate(samples))
        return Nest(variables_in(index), tuple(stores)), stage

    def multiply(self, evaluated: _Stage) -> tuple[Nest, _Stage]:
        points = [sizes.axis(f"point{n}", count) for n, count in enumerate(self.points)]
        taps: dict[Window, Dim] = {window: window.tap for window in self.windows}
        taps |= {window: _axis(f"{window.tap}g", t.groups) for window, t in self.plan.items()}
        shifted = self.tiles | {
            window.row: self.tiles[window.row] * window.stride + tap * window.dilation
            for window, tap in taps.items()
        }
        sample = evaluated.load(points, [*shifted.values(), self.channel])
        weight = self.weights(points, [taps[window] for window in self.plan])
        value = scalar.reduce("sum", variables_in((*taps.values(), self.channel)), sample * weight)
        stage = _Stage(self.points, [*self.counts.values(), *map(extent_of, self.found.columns)])
        index = [*self.tiles.values(), *self.found.columns]
        return Nest(variables_in((*points, *index)), (stage.store(points, index, value),)), stage

    def weights(self, points: Sequence[Expr], groups: Sequence[Dim]) -> Scalar:
        """A load of the weights as evaluated at a point."""
        taps = [window.tap for window in self.plan]
        others = [axis for axis in (*self.found.columns, *self.found.terms) if axis not in taps]
        source, view, view_key = strided_view(self.found.weights, [*taps, *others])
        key = (view_key, *self.plan.values())
        if key not in source.derived:
            for number, tiling in enumerate(self.plan.values()):
                view = _evaluated(view, 2 * number, tiling)
            source.derived[key] = Constant(view.astype(FLOAT32))
        constant = source.derived[key]
        index = [at for pair in zip(points, groups, strict=True) for at in pair] + others
        buffer = Buffer(FLOAT32, constant.array.size, constant, is_weight=True)
        return scalar.load(buffer, row_major(index, constant.array.shape))

    def interpolate_first(self, multiplied: _Stage) -> tuple[Nest, _Stage]:
        tiling, last = self.plan.values()
        other = sizes.axis("point", last.points)
        index = [*self.tiles.values(), *self.found.columns]
        samples = np.array([multiplied.load([n, other], index) for n in range(tiling.points)])
        values = _combine(matrices(tiling).interpolation, samples, 0)
        stage = _Stage([tiling.outputs, last.points], multiplied.dims)
        stores = (stage.store([n, other], index, value) for n, value in enumerate(values))
        return Nest(variables_in((other, *index)), tuple(stores)), stage

    def interpolate_last(self, stage: _Stage) -> Scalar:
        places: dict[Expr, Dim] = {row: row for row in self.found.rows}
        places |= {window.row: window.row // t.outputs for window, t in self.plan.items()}
        *plane, output = (window.row % tiling.outputs for window, tiling in self.plan.items())
        matrix = _interpolation([*self.plan.values()][-1])
        point = sizes.axis("point", self.points[-1])
        buffer = Buffer(FLOAT32, matrix.array.size, matrix)
        factor = scalar.load(buffer, row_major([output, point], matrix.array.shape))
        sample = stage.load([*plane, point], [*places.values(), *self.found.columns])
        return scalar.reduce("sum", [point], factor * sample)


def _axis(name: str, extent: Dim) -> Dim:
    return 0 if extent == 1 else sizes.axis(name, extent)


def _combine(matrix: np.ndarray, values: np.ndarray, axis: int) -> np.ndarray:
    """`matrix @ values` along an axis of an array of Scalars, without the zeros and ones."""

    def dot(factors: np.ndarray, line: np.ndarray) -> Scalar:
        terms = [(x, float(factor)) for x, factor in zip(line, factors, strict=True) if factor]
        (x, factor), *rest = sorted(terms, key=lambda term: term[1] != 1)
        first: Scalar = x if factor == 1 else x * factor
        return reduce(lambda total, term: scalar.fma(term[0], term[1], total), rest, first)

    return np.apply_along_axis(lambda line: [dot(row, line) for row in matrix], axis, values)


def _evaluated(weights: np.ndarray, axis: int, tiling: Tiling) -> np.ndarray:
    """With axes of points and of groups in place of an axis of taps."""
    taps = np.moveaxis(weights, axis, -1)
    missing = tiling.groups * tiling.taps - taps.shape[-1]
    padded = np.pad(taps, [(0, 0)] * (taps.ndim - 1) + [(0, missing)])
    points = np.einsum("nt,pt->np", padded.reshape(-1, tiling.taps), matrices(tiling).weights)
    grouped = points.reshape(*taps.shape[:-1], tiling.groups, tiling.points)
    return np.moveaxis(grouped, (-1, -2), (axis, axis + 1))


@cache
def _interpolation(tiling: Tiling) -> Constant:
    return Constant(matrices(tiling).interpolation.astype(FLOAT32))
