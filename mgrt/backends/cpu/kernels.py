"""A scheduled nest as an LLVM function: `void (const int64_t* arguments, first, last)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mgrt._core.sizes import Expr, ceil_div, minimum, product, substitute
from mgrt.backends.cpu.ir import Function, Parked, Value, integer
from mgrt.backends.cpu.keeping import KeepingAccumulator, find_kept
from mgrt.backends.cpu.procedures import write_statements
from mgrt.backends.cpu.reductions import Accumulator
from mgrt.backends.cpu.schedule import Schedule, Segment, Stream
from mgrt.backends.cpu.target import Target
from mgrt.backends.cpu.values import Tile, Values, lane_variable
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import ENTRY, Nest, Rendered
from mgrt.kernel.procedures import statements
from mgrt.kernel.scalar import Scalar

CACHE_LINE = 64
SIGNATURE = f"void @{ENTRY}(ptr %arguments, i64 %first, i64 %last)"
ARGUMENTS = Value("%arguments", "ptr")


def write_kernel(nest: Nest, schedule: Schedule, target: Target) -> Rendered:
    writer = _Writer(nest, schedule, target)
    writer.write()
    return Rendered(writer.function.text(SIGNATURE), product(loop.trips for loop in writer.shared))


def argument(function: Function, number: int, element: str = "i64") -> Value:
    """One of a kernel's arguments, each of which takes a word."""
    return function.compute(
        element, 1, f"load {element}, {function.offset(ARGUMENTS, 'i64', integer(number))}"
    )


class _Writer:
    def __init__(self, nest: Nest, schedule: Schedule, target: Target) -> None:
        self.nest, self.schedule, self.shared = nest, schedule, schedule.task_loops
        self.function = Function()
        self.values = Values(self.function, target, self.reduce)
        self.addressing = self.values.addressing
        self.kept = find_kept(nest)
        reused = [self.kept.again] if self.kept else []
        self.epilogue = scalar.walk((s.value for s in nest.stores), reused, into_reductions=False)
        self.task_trips: list[Value] = []
        self.current: dict[Expr, Dim] = {}  # the trip that each loop is on

    def write(self) -> None:
        function, nest = self.function, self.nest
        for number, buffer in enumerate(nest.buffers):
            element = "i64" if buffer.immediate else "ptr"
            self.addressing.bases[buffer] = argument(function, number, element)
        for number, size in enumerate(nest.sizes, len(nest.buffers)):
            self.addressing.variables[size] = argument(function, number)

        loops = {loop.axis: loop for loop in self.schedule.loops}
        tile = Tile({a: lane_variable(a, loops[a].lanes) for a in self.schedule.vector}, {})
        self.hoist(tile, reductions=False)

        first, last = Value("%first", "i64"), Value("%last", "i64")
        function.when(
            function.binary("icmp slt", first, last), partial(self.write_tasks, tile, first, last)
        )
        function.do("ret void")

    def write_tasks(self, tile: Tile, first: Value, last: Value) -> None:
        """The tasks in runs, in each of which only the last shared loop moves."""
        function = self.function

        def run(carried: list[Value]) -> tuple[Value, list[Value]]:
            number = start = carried[0]
            for loop in reversed(self.shared[1:]):
                trips = self.addressing.dim(loop.trips)
                self.task_trips.insert(0, function.binary("urem", number, trips))
                number = function.binary("udiv", number, trips)
            self.task_trips.insert(0, number)
            before = function.binary("sub", start, self.task_trips[-1])
            trips = self.addressing.dim(self.shared[-1].trips)
            self.run_end = function.intrinsic("smin", function.binary("sub", last, before), trips)
            self.write_loops(0, tile)
            following = function.binary("add", before, trips)
            return function.binary("icmp slt", following, last), [following]

        if len(self.shared) > 1:
            function.repeat(run, [first])
        else:
            self.task_trips, self.run_end = [first], last
            self.write_loops(0, tile)

    def write_loops(self, depth: int, tile: Tile) -> None:
        if depth == len(self.schedule.loops):
            self.write_tile(tile)
            return
        self.hoist(tile, reductions=True)
        loop = self.schedule.loops[depth]
        before: Dim = 0
        for segment in loop.segments():
            trip = partial(self.write_trip, depth, tile, segment, before)
            if depth < len(self.shared) - 1:
                self.write_if_chosen(depth, segment, before, trip)
            elif depth < len(self.shared):
                self.write_run(segment, before, trip)
            else:
                with self.function.scope():
                    self.addressing.loop(segment.count, trip)
            before += segment.count

    def write_if_chosen(
        self, depth: int, segment: Segment, before: Dim, trip: Callable[[Dim], None]
    ) -> None:
        """A shared loop makes the one trip that the task names, in whichever segment has it."""
        function, addressing = self.function, self.addressing
        number = function.binary("sub", self.task_trips[depth], addressing.dim(before))
        write = partial(
            trip, 0 if segment.count == 1 else addressing.counter(number, segment.count)
        )
        if segment.count == self.shared[depth].trips:
            write()
        else:
            function.when(function.binary("icmp ult", number, addressing.dim(segment.count)), write)

    def write_run(self, segment: Segment, before: Dim, trip: Callable[[Dim], None]) -> None:
        """The last shared loop makes those trips of the run that are in a segment."""
        function, addressing = self.function, self.addressing
        start, stop = self.task_trips[-1], self.run_end
        if before != 0:
            start, stop = (
                function.binary("sub", end, addressing.dim(before)) for end in (start, stop)
            )
            start = function.intrinsic("smax", start, integer(0))
        stop = function.intrinsic("smin", stop, addressing.dim(segment.count))
        if segment.count == 1:
            function.when(function.binary("icmp slt", start, stop), partial(trip, 0))
        else:
            function.loop(start, stop, lambda n, _: trip(addressing.counter(n, segment.count)))

    def write_trip(
        self, depth: int, tile: Tile, segment: Segment, before: Dim, number: Dim, *_: object
    ) -> None:
        loop = self.schedule.loops[depth]
        self.current[loop.axis] = before + number
        self.write_loops(depth + 1, tile.enter(loop, segment, number))

    def hoist(self, tile: Tile, reductions: bool) -> None:
        """Compute the values that the remaining loops do not change."""
        if not self.schedule.hoists:
            return
        ready: dict[Scalar, None] = {}
        for node in self.nest.nodes:
            is_ready = reductions if node.op == "reduce" else all(arg in ready for arg in node.args)
            if is_ready and node.axes.issubset(tile.places):
                ready[node] = None
        self.values.compute(list(ready), tile, tile.points)

    def reduce(self, node: Scalar, tile: Tile) -> None:
        plan = self.schedule.reductions[node]
        if self.kept and node is self.kept.reduction:
            KeepingAccumulator(self.values, self.kept, plan).write(tile)
            return
        accumulator = Accumulator(self.values, node, plan)
        if self.schedule.stream is not None:
            accumulator.on_step = partial(self.prefetch, self.schedule.stream, tile)
        accumulator.write(tile)

    def prefetch(self, stream: Stream, outer: Tile, inner: Tile) -> None:
        """One step's part of a row tile's share of the next columns' panels."""
        weights, columns, rows, terms = stream
        buffer, position, _ = weights.attribute
        no_lanes = dict.fromkeys((*outer.vector, *inner.vector), 0)
        here = {a: substitute(at[0], no_lanes) for a, at in (inner.places | outer.places).items()}
        origin = here | {axis: 0 for axis in inner.places if axis not in outer.places}
        start = substitute(position, origin)
        following = origin | {columns.axis: here[columns.axis] + columns.lanes}
        panel = substitute(position, following) - start

        shares = min(rows.trips if isinstance(rows.trips, int) else 2, columns.unroll)
        share = minimum(self.current[rows.axis], shares - 1)
        panels = ceil_div(columns.unroll, shares)
        ahead = start + (columns.unroll + share * panels) * panel
        ahead += panels * (substitute(position, here) - start)
        step = columns.lanes * terms.lanes * len(inner.places[terms.axis])
        for offset in range(0, panels * step, CACHE_LINE // buffer.dtype.itemsize):
            pointer = self.addressing.pointer(buffer, ahead + offset)
            hints = (integer(number, "i32") for number in (0, 2, 1))  # read, into L2, data
            self.function.call("llvm.prefetch.p0", "void", 1, pointer, *hints)

    def write_tile(self, tile: Tile) -> None:
        if (body := statements(self.nest)) is not None:
            write_statements(self.values, tile, body, {})
            return
        axis = self.schedule.epilogue_loop
        if axis is None or len(tile.places[axis]) <= 2:
            self.store(tile)
            return
        # Park the sums, so that a long epilogue is written once and has the registers to itself.
        function, (reduction,) = self.function, self.nest.reductions
        self.values.compute([reduction], tile, tile.points)
        places = tile.places[axis]
        rows = [replace(tile, places=tile.places | {axis: [place]}) for place in places]
        sums = [self.values.get(reduction, row, point) for row in rows for point in row.points]
        parked = Parked(function, sums)

        def finish(number: Dim, _: list[Value]) -> None:
            place = places[0] + number * (places[1] - places[0])
            row = replace(tile, places=tile.places | {axis: [place]})
            for column, point in enumerate(row.points):
                slot = self.addressing.dim(number * len(row.points) + column)
                function.known[row.key(reduction, point)] = parked.get(slot)
            self.store(row)

        self.addressing.loop(len(rows), finish)

    def store(self, tile: Tile) -> None:
        self.values.compute(self.nest.reductions, tile, tile.points)
        alarms = [store for store in self.nest.stores if store.value.op == "ever"]
        stores = [store for store in self.nest.stores if store not in alarms]
        # A few points at a time: enough to overlap their latencies, few enough for the registers.
        for first in range(0, len(tile.points), 4):
            points = tile.points[first : first + 4]
            if self.kept:
                self.values.compute_as(self.kept.again, self.kept.load, tile, points)
            self.values.compute(self.epilogue, tile, points)
            for point in points:
                for store in stores:
                    self.values.store(store, tile, point)
            for alarm in alarms:
                self.values.store_if_ever(alarm, tile, points)
