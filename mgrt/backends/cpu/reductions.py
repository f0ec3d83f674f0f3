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
    substitute,
    symbols_of,
)
from mgrt.backends.cpu.addressing import lane_values
from mgrt.backends.cpu.arithmetic import dot, evaluate, literal
from mgrt.backends.cpu.ir import Parked, Value, integer
from mgrt.backends.cpu.schedule import Accumulation, Loop, Segment
from mgrt.backends.cpu.values import Point, Tile, Values, lane_variable
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import factors, length_of
from mgrt.kernel.scalar import Scalar

# A sum starts afresh after this many terms, and again after this many such blocks, so that its
# rounding error hardly grows with its length. The accumulators of a product fill the registers,
# so it has longer blocks and one level of them.
BLOCKS = (256 * 256, 256)
PRODUCT_BLOCKS = (2048,)

Step = Callable[[Dim, list[Value]], list[Value]]


class Accumulator:
    """Writes one reduction for one tile."""

    def __init__(self, values: Values, node: Scalar, plan: Accumulation) -> None:
        self.values, self.function, self.node, self.plan = values, values.function, node, plan
        self.kind, _, self.guards = node.attribute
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
        totals = self.run_loops(0, tile, [self.start] * (count * plan.copies))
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
            return self.accumulate(tile, totals)
        loop = self.plan.loops[depth]
        segments = loop.segments()
        if loop.lanes == loop.unroll == 1:
            tile, segments = self.clip(loop, tile)
        for segment in segments:
            step = partial(self.trip, depth, tile, segment)
            totals = self.repeat(0, segment.count, self.blocks(depth, segment), step, totals)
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

    def blocks(self, depth: int, segment: Segment) -> list[int]:
        """The trips of a loop after which to start a fresh sum, longest first."""
        if self.kind != "sum" or not scalar.is_float(self.node.dtype):
            return []
        terms = ceil_div(segment.unroll, self.plan.copies)
        for loop in self.plan.loops[depth + 1 :]:
            extent = extent_of(loop.axis)
            terms *= (
                ceil_div(extent, loop.lanes * self.plan.copies) if isinstance(extent, int) else 64
            )
        loop = self.plan.loops[depth]
        extent = extent_of(loop.axis)
        if segment.start != 0 and not isinstance(extent, int):
            return []
        lengths = {max(b // terms, 1) for b in (PRODUCT_BLOCKS if self.is_product else BLOCKS)}
        if isinstance(extent, int):
            lengths = {n for n in lengths if n < extent // (loop.lanes * segment.unroll)}
        return sorted(lengths, reverse=True)

    def repeat(
        self, first: Dim, count: Dim, blocks: list[int], step: Step, totals: list[Value]
    ) -> list[Value]:
        addressing = self.values.addressing
        if not blocks:
            return addressing.loop(count, lambda number, sums: step(first + number, sums), totals)
        # The totals wait on the stack, and leave the registers to the block's own sums.
        waiting = Parked(self.function, totals)

        def block(number: Dim, _: list[Value]) -> None:
            length = minimum(blocks[0], count - number * blocks[0])
            fresh = [self.start] * len(totals)
            done = self.repeat(first + number * blocks[0], length, blocks[1:], step, fresh)
            for slot, value in enumerate(done):
                (total,) = self.merged([waiting.get(integer(slot))], [value])
                waiting.put(slot, total)

        addressing.loop(ceil_div(count, blocks[0]), block)
        return [waiting.get(integer(slot)) for slot in range(len(totals))]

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
