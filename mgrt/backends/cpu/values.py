"""Expressions over a tile of registers. What two points of the tile share is computed once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import product as combinations
from typing import Any

from mgrt._core import sizes
from mgrt._core.sizes import Expr, extent_of, substitute
from mgrt.backends.cpu.addressing import Addressing, Lanes
from mgrt.backends.cpu.arithmetic import operate, rarely
from mgrt.backends.cpu.ir import Function, Value, integer
from mgrt.backends.cpu.schedule import Loop, Segment
from mgrt.backends.cpu.target import Target
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import Store
from mgrt.kernel.scalar import Check, Guards, Scalar

# The value of each axis in one vector, in terms of loop counters and lane variables.
Point = dict[Expr, Dim]


def lane_variable(axis: Expr, lanes: int) -> Expr:
    return sizes.axis(f"lane_{axis}", lanes)


@dataclass(frozen=True)
class Tile:
    """The vectors that one trip through the loops so far handles."""

    lanes: dict[Expr, Expr]  # the variable for each axis that has lanes; the last is the fastest
    places: dict[Expr, list[Dim]]  # where each vector lies along each axis
    ragged: frozenset[Expr] = frozenset()  # the axes past whose end some lanes may fall
    assumed: frozenset[Dim] = frozenset()  # guards that the bounds of a loop have made true

    @cached_property
    def vector(self) -> Lanes:
        return tuple(self.lanes.values())

    @cached_property
    def points(self) -> list[Point]:
        """Vectors along the fastest axis are neighbours in the list."""
        axes = [axis for axis in self.places if axis not in self.lanes]
        axes += [axis for axis in self.lanes if axis in self.places]
        places = combinations(*(self.places[axis] for axis in axes))
        return [dict(zip(axes, values, strict=True)) for values in places]

    def enter(self, loop: Loop, segment: Segment, trip: Dim) -> Tile:
        """The tile inside one trip of another loop."""
        first = segment.start + trip * (loop.lanes * segment.unroll) + self.lanes.get(loop.axis, 0)
        places = [first + number * loop.lanes for number in range(segment.unroll)]
        ragged = self.ragged | {loop.axis} if segment.ragged else self.ragged
        return replace(self, places=self.places | {loop.axis: places}, ragged=ragged)

    def guards(self, own: Iterable[Dim], axes: Iterable[Expr], point: Point) -> Guards:
        """Some guards at a point, and the ones that keep the given axes within their extents."""
        ends = [
            extent_of(axis) - 1 - axis
            for axis in self.places
            if axis in self.ragged and axis in axes
        ]
        return tuple(
            substitute(guard, point) for guard in (*own, *ends) if guard not in self.assumed
        )

    def key(self, node: Scalar, point: Point) -> tuple[Any, ...]:
        vector = () if node.axes.isdisjoint(self.lanes) else self.vector
        return (node, vector, *map(point.__getitem__, node.axes))


class Values:
    def __init__(
        self, function: Function, target: Target, reduce: Callable[[Scalar, Tile], None]
    ) -> None:
        self.function, self.reduce = function, reduce
        self.addressing = Addressing(function, target)

    def get(self, node: Scalar, tile: Tile, point: Point) -> Value:
        return self.function.known[tile.key(node, point)]

    def compute(self, nodes: Sequence[Scalar], tile: Tile, points: Sequence[Point]) -> None:
        """Make nodes, given operands first, available at the points.

        Each node is done for all the points before the next, so that their latencies overlap.
        """
        known = self.function.known
        for node in nodes:
            if node.op == "rarely":
                self._rarely(node, tile, points)
            for point in points:
                key = tile.key(node, point)
                if key in known:
                    continue
                if node.op == "reduce":
                    self.reduce(node, tile)
                else:
                    known[key] = self._one(node, tile, point)

    def compute_as(self, node: Scalar, equal: Scalar, tile: Tile, points: Sequence[Point]) -> None:
        """Make a node available through a load that has the same value."""
        for point in points:
            self.function.known[tile.key(node, point)] = self._one(equal, tile, point)

    def store(self, store: Store, tile: Tile, point: Point) -> None:
        guards = tile.guards((), point, point)
        position, value = substitute(store.position, point), self.get(store.value, tile, point)
        self.addressing.store(store.buffer, position, guards, tile.vector, value)

    def store_if_ever(self, store: Store, tile: Tile, points: Sequence[Point]) -> None:
        """An `ever` sets a bool that all points share if it holds at any, and else leaves it be."""
        function, held = self.function, (self.get(store.value, tile, point) for point in points)
        anywhere = function.across("or", reduce(partial(function.binary, "or"), held))
        set_it = partial(self.addressing.store, store.buffer, 0, (), (), integer(1, "i1"))
        function.when(anywhere, set_it, seldom=True)

    def _rarely(self, node: Scalar, tile: Tile, points: Sequence[Point]) -> None:
        known = self.function.known
        missing = {key: point for point in points if (key := tile.key(node, point)) not in known}
        args = [[self.get(arg, tile, point) for arg in node.args] for point in missing.values()]
        if missing:
            values = rarely(self.function, node, args)
            self.function.known.update(zip(missing, values, strict=True))

    def _one(self, node: Scalar, tile: Tile, point: Point) -> Value:
        addressing, lanes = self.addressing, tile.vector
        args = [self.get(arg, tile, point) for arg in node.args]
        match node.op:
            case "index":
                return addressing.dim(substitute(node.attribute, point), lanes)
            case "inside":
                guards = scalar.open_guards(tile.guards(node.attribute, (), point))
                return integer(0, "i1") if guards is None else addressing.mask(guards, lanes)
            case "load":
                buffer, position, own = node.attribute
                guards = tile.guards(own, () if buffer.padded else node.axes, point)
                offset = args[0] if args else None
                return addressing.load(buffer, substitute(position, point), guards, lanes, offset)
            case "checked":
                guards = tile.guards(node.attribute.guards, node.axes, point)
                return self._checked(args[0], node.attribute, addressing.mask(guards, lanes))
            case "ever":
                return args[0]
            case "select" if args[0].is_literal and args[0].width == 1:
                return args[2] if args[0].name == "0" else args[1]
        return operate(self.function, node, args)

    def _checked(self, value: Value, check: Check, mask: Value) -> Value:
        function, addressing = self.function, self.addressing
        limit = addressing.dim(check.limit)
        outside = function.binary("icmp uge", value, limit)
        failed = function.binary("and", outside, mask)

        def report() -> None:
            culprit = function.across("umax", function.select(failed, value, integer(0)))
            for field, content in enumerate((addressing.dim(check.code), culprit, limit)):
                addressing.store(check.status, field, (), (), content)

        function.when(function.across("or", failed), report, seldom=True)
        return function.select(outside, integer(0), value)
