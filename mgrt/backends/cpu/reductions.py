"""Reductions: a tile of accumulators in registers, carried through the reduction's loops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product as combinations

from mgrt._core.sizes import (
    ceil_div,
    coefficient,
    extent_of,
    maximum,
    minimum,
    product,
    substitute,
    symbols_of,
)
from mgrt.backends.cpu.addressing import lane_values
from mgrt.backends.cpu.arithmetic import dot, evaluate, literal
from mgrt.backends.cpu.ir import Parked, Value, integer
from mgrt.backends.cpu.schedule import Accumulation, Loop, Segment
from mgrt.backends.cpu.values import Point, Tile, Values, lane_variable
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of, power_of_two
from mgrt.kernel.loops import factors
from mgrt.kernel.scalar import Scalar

# A sum starts afresh after this many terms, and again after this many such blocks, so that its
# rounding error hardly grows with its length.
BLOCK = 256
# A product has longer blocks and one level of them. They are loops, as it has no time to count.
PRODUCT_BLOCK = 2048

Step = Callable[[Dim, list[Value]], list[Value]]


class Accumulator:
    """Writes one reduction for one tile."""

    def __init__(self, values: Values, node: Scalar, plan: Accumulation) -> None:
        self.values, self.function, self.node, self.plan = values, values.function, node, plan
        self.kind, _, self.guards = node.attribute
        self.rounds = self.kind == "sum" and scalar.is_float(node.dtype)
        self.is_product = factors(node) is not None
        (body,) = node.args
        fused = self.kind == "sum" and body.op == "mul"
        self.terms = (plan.dots and factors(node)) or (body.args if fused else (body,))
        self.needed = scalar.walk(self.terms, into_reductions=False)
        total, a, b = (scalar.node("parameter", node.dtype, (), number) for number in range(3))
        self.merge = scalar.combine(self.kind, total, a)
        self.update = scalar.combine(self.kind, total, a * b) if fused else self.merge
        self.on_step: Callable[[Tile], None] | None = None

    def write(self, outer: Tile) -> None:
        """Make the reduction's value known at every point of the tile."""
        node, plan, last = self.node, self.plan, self.plan.loops[-1]
        lanes = {} if node.axes.isdisjoint(outer.lanes) else outer.lanes
        # Lanes that go to the reduction are taken from outer axes, whose places are then unrolled.
        given_up = tuple(v for axis, v in lanes.items() if last.lanes > 1 and axis != plan.kept)
        lanes = {axis: variable for axis, variable in lanes.items() if variable not in given_up}
        if last.lanes > 1:
            lanes[last.axis] = lane_variable(last.axis, last.lanes)

        results = {outer.key(node, point): point for point in outer.points}
        spelled = [dict(zip(given_up, values, strict=True)) for values in lane_values(given_up)]
        self.points = [
            {axis: substitute(at, fixed) for axis, at in point.items()}
            for point in results.values()
            for fixed in spelled
        ]
        tile = replace(outer, lanes=lanes, places={axis: [] for axis in outer.places})
        start = literal(scalar.identity(self.kind, node.dtype))
        summed = last.lanes if plan.dots else 1  # lanes that each step has added up already
        self.start = self.function.splat(start, length_of(*tile.vector) // summed)

        count = len(self.points)
        totals = [self.start] * (count * plan.copies)
        self.ledger = _Ledger.if_needed(self, totals)
        if self.ledger is None:
            totals = self.run_loops(0, tile, totals)
        else:
            totals = self.ledger.close(self.run_loops(0, tile, [*totals, integer(0)]))
        while len(totals) > count:
            half = len(totals) // count // 2 * count
            totals = totals[2 * half :] + self.merged(totals[:half], totals[half : 2 * half])
        for number, key in enumerate(results):
            parts = totals[number * len(spelled) : (number + 1) * len(spelled)]
            self.function.known[key] = self.across_lanes(parts, last.lanes // summed)

    def merged(self, left: list[Value], right: list[Value]) -> list[Value]:
        return [evaluate(self.function, self.merge, pair) for pair in zip(left, right, strict=True)]

    def across_lanes(self, parts: list[Value], lanes: int) -> Value:
        """Combine each run of `lanes` lanes. Two vectors at a time halve into one full one."""
        function = self.function
        while lanes > 1:
            sources = [parts[number : number + 2] for number in range(0, len(parts), 2)]
            width = parts[0].width * len(sources[0])
            if width == lanes:
                picks = range(width // 2), range(width // 2, width)
            else:
                picks = range(0, width, 2), range(1, width, 2)
            halves = [[function.shuffle(half, *pair) for pair in sources] for half in picks]
            parts, lanes = self.merged(*halves), lanes // 2
        return function.join(parts)

    def run_loops(self, depth: int, tile: Tile, totals: list[Value]) -> list[Value]:
        if depth == len(self.plan.loops):
            totals = self.accumulate(tile, totals)
            return totals if self.ledger is None else self.ledger.count_trip(totals)
        loop = self.plan.loops[depth]
        segments = loop.segments()
        if loop.lanes == loop.unroll == 1:
            tile, segments = self.clip(loop, tile)
        for segment in segments:
            step = partial(self.trip, depth, tile, segment)
            totals = self.repeat(segment.count, self.block(depth, segment), step, totals)
        return totals

    def trip(
        self, depth: int, tile: Tile, segment: Segment, number: Dim, totals: list[Value]
    ) -> list[Value]:
        return self.run_loops(
            depth + 1, tile.enter(self.plan.loops[depth], segment, number), totals
        )

    def clip(self, loop: Loop, tile: Tile) -> tuple[Tile, list[Segment]]:
        """Narrow a loop to where its guards hold, if that is the same for the whole tile."""
        axis = loop.axis
        start: Dim = 0
        stop: Dim = extent_of(axis)
        for guard in self.guards:
            step = coefficient(guard, axis)
            rests = {substitute(guard, point | {axis: 0}) for point in self.points}
            rest = rests.pop()
            unknown = {*self.node.attribute.axes, *tile.vector}
            if (
                isinstance(step, int)
                and step
                and not rests
                and unknown.isdisjoint(symbols_of(rest))
            ):
                if step > 0:
                    start = maximum(start, ceil_div(-rest, step))
                else:
                    stop = minimum(stop, rest // -step + 1)
                tile = replace(tile, assumed=tile.assumed | {guard})
        return tile, [Segment(start, stop - start, 1, False)]

    def block(self, depth: int, segment: Segment) -> int | None:
        """The trips of a product's loop after which to start a fresh sum."""
        if not (self.rounds and self.is_product):
            return None
        terms = ceil_div(segment.unroll, self.plan.copies)
        for loop in self.plan.loops[depth + 1 :]:
            extent = extent_of(loop.axis)
            terms *= (
                ceil_div(extent, loop.lanes * self.plan.copies) if isinstance(extent, int) else 64
            )
        loop, length = self.plan.loops[depth], max(PRODUCT_BLOCK // terms, 1)
        extent = extent_of(loop.axis)
        if isinstance(extent, int):
            return length if length < extent // (loop.lanes * segment.unroll) else None
        return length if segment.start == 0 else None

    def repeat(self, count: Dim, block: int | None, step: Step, totals: list[Value]) -> list[Value]:
        addressing = self.values.addressing
        if block is None:
            return addressing.loop(count, step, totals)
        # The totals wait on the stack, and leave the registers to the block's own sums.
        waiting = Parked(self.function, totals)

        def run_block(number: Dim, _: list[Value]) -> None:
            first, fresh = number * block, [self.start] * len(totals)
            length = minimum(block, count - first)
            done = addressing.loop(length, lambda trip, sums: step(first + trip, sums), fresh)
            for slot, value in enumerate(done):
                waiting.put(slot, *self.merged([waiting.get(integer(slot))], [value]))

        addressing.loop(ceil_div(count, block), run_block)
        return _taken(waiting, len(totals))

    def accumulate(self, tile: Tile, totals: list[Value]) -> list[Value]:
        """The innermost body: every unrolled step, at every point."""
        totals = list(totals)
        axes = self.node.attribute.axes
        places = combinations(*(tile.places[axis] for axis in axes))
        steps = list(enumerate(dict(zip(axes, place, strict=True)) for place in places))
        points = list(enumerate(self.points))
        pairs = [(step, point) for step in steps for point in points]
        if self.plan.sliding:
            pairs = [(step, point) for point in points for step in steps]
        if self.on_step is not None:
            self.on_step(tile)
        for (turn, step), (number, point) in pairs:
            slot = turn % self.plan.copies * len(points) + number
            totals[slot] = self.add_term(tile, point | step, totals[slot])
        return totals

    def add_term(self, tile: Tile, point: Point, total: Value) -> Value:
        values = self.values
        guards = scalar.open_guards(tile.guards(self.guards, self.node.attribute.axes, point))
        if guards is None:
            return total
        values.compute(self.needed, tile, [point])
        terms = [values.get(term, tile, point) for term in self.terms]
        if self.plan.dots:
            return dot(self.function, total, terms[0], terms[1], [t.dtype for t in self.terms])
        updated = evaluate(self.function, self.update, [total, *terms])
        if guards and not self.loads_zero_outside(tile):
            return self.function.select(values.addressing.mask(guards, tile.vector), updated, total)
        return updated

    def loads_zero_outside(self, tile: Tile) -> bool:
        """Whether the terms that guards leave out are zero anyway."""
        pair = factors(self.node)
        if pair is None:
            return False
        loaded_under = {guard for load in pair for guard in load.attribute.guards}
        ragged = tile.ragged.intersection(self.node.attribute.axes)
        return loaded_under.issuperset(self.guards) and all(ragged <= load.axes for load in pair)


def _taken(waiting: Parked, count: int) -> list[Value]:
    return [waiting.get(integer(slot)) for slot in range(count)]


class _Ledger:
    """A long sum's finished blocks, on the stack. A count of trips follows the totals around."""

    @staticmethod
    def if_needed(accumulator: Accumulator, zeros: list[Value]) -> _Ledger | None:
        if not accumulator.rounds or accumulator.is_product:
            return None
        plan = accumulator.plan
        period = BLOCK // power_of_two(ceil_div(plan.loops[-1].unroll, plan.copies))
        trips = product(loop.trips for loop in plan.loops)
        periods = [n for n in (period, period * BLOCK) if not isinstance(trips, int) or n < trips]
        return _Ledger(accumulator, zeros, periods) if periods else None

    def __init__(self, accumulator: Accumulator, zeros: list[Value], periods: list[int]) -> None:
        self.accumulator, self.function, self.zeros = accumulator, accumulator.function, zeros
        # A level holds nothing until its first period ends, and so a short row never touches it.
        nothing = [zero._replace(name="undef") for zero in zeros]
        self.levels = [(period, Parked(self.function, nothing)) for period in periods]

    def count_trip(self, carried: list[Value]) -> list[Value]:
        *totals, trips = carried
        trips = self.function.binary("add", trips, integer(1))
        return [*self.carry(0, trips, totals), trips]

    def carry(self, level: int, trips: Value, totals: list[Value]) -> list[Value]:
        """At the end of a level's period, it takes the totals and leaves zeros."""
        if level == len(self.levels):
            return totals
        function, (period, waiting) = self.function, self.levels[level]

        def take() -> list[Value]:
            sums = self.add(waiting, function.binary("icmp ugt", trips, integer(period)), totals)
            for slot, value in enumerate(self.carry(level + 1, trips, sums)):
                waiting.put(slot, value)
            return self.zeros

        within = function.binary("and", trips, integer(period - 1))
        is_due = function.binary("icmp eq", within, integer(0))
        return function.when(is_due, take, totals, seldom=True)

    def close(self, carried: list[Value]) -> list[Value]:
        *totals, trips = carried
        for period, waiting in self.levels:
            totals = self.add(
                waiting, self.function.binary("icmp uge", trips, integer(period)), totals
            )
        return totals

    def add(self, waiting: Parked, is_filled: Value, totals: list[Value]) -> list[Value]:
        def merge() -> list[Value]:
            return self.accumulator.merged(_taken(waiting, len(totals)), totals)

        return self.function.when(is_filled, merge, totals)
