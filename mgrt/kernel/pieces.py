"""Cutting a nest along an axis where its guards change, so that each piece has none to test."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

from mgrt._core import sizes
from mgrt._core.sizes import Expr, coefficient, extent_of, is_axis, nonnegative, symbols_of
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import typical
from mgrt.kernel.loops import Nest
from mgrt.kernel.normal_form import normalize


def piece(nest: Nest, axis: Expr, start: Dim, stop: Dim) -> Nest:
    """The part of a nest in which an axis runs from `start` to `stop`."""
    if stop - start == 1:
        return nest.rewrite({axis: start}, {axis: ()})
    part = sizes.axis(f"{axis}p", stop - start)
    return nest.rewrite({axis: start + part}, {axis: (part,)})


def _bounds(guards: Iterable[Dim], axis: Expr) -> tuple[list[Dim], list[Dim]]:
    """The starts and the stops that guards on this axis alone put to it."""
    starts, stops = [], []
    for guard in guards:
        if [symbol for symbol in symbols_of(guard) if is_axis(symbol)] == [axis]:
            if coefficient(guard, axis) == 1:
                starts.append(axis - guard)
            elif coefficient(guard, axis) == -1:
                stops.append(guard + axis + 1)
    return starts, stops


def cut_at_guards(nest: Nest, axis: Expr, most: int) -> list[Nest]:
    """A nest for each stretch between the guards' edges, if those are few and in a known order."""
    guards = [g for node in nest.nodes if node.op == "inside" for g in node.attribute]
    starts, stops = _bounds(guards, axis)
    edges = list(dict.fromkeys((0, *starts, *stops, extent_of(axis))))
    edges.sort(key=typical)
    is_ordered = all(nonnegative(stop - start) for start, stop in pairwise(edges))
    if not (
        is_ordered and 2 < len(edges) <= most + 1 and (edges[0], edges[-1]) == (0, extent_of(axis))
    ):
        return [nest]
    return [normalize(piece(nest, axis, *stretch)) for stretch in pairwise(edges)]


def without_idle_points(nest: Nest) -> Nest:
    """A nest that updates part of a buffer in place, without the points that change nothing."""
    (buffer, position, value), *others = nest.stores
    if others or value.op != "select" or value.args[0].op != "inside":
        return nest
    if value.args[2] is not scalar.load(buffer, position):
        return nest
    for axis in nest.axes:
        starts, stops = _bounds(value.args[0].attribute, axis)
        if starts or stops:
            start = sizes.maximum(next(iter(starts), 0), 0)
            stop = sizes.minimum(next(iter(stops), extent_of(axis)), extent_of(axis))
            nest = piece(nest, axis, start, sizes.maximum(stop, start))
    return nest
