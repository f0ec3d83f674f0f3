"""A group of threads for each row: they share its reductions, and then its remaining points.

A row is a point of the axes on which the reductions depend. If rows lie closer together in memory
than the terms of one do, neighbouring threads take neighbouring rows.
"""

from __future__ import annotations

from math import ceil, inf
from typing import NamedTuple

from mgrt._core.sizes import Expr, ceil_div, minimum
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.expressions import all_of
from mgrt.backends.cuda.finishing import Finish
from mgrt.backends.cuda.geometry import WARP, span, vector_width
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import power_of_two, stride, typical
from mgrt.kernel.loops import Nest
from mgrt.kernel.scalar import Scalar

SMALLEST_BLOCK, LARGEST_BLOCK = 128, 1024
BUSY_THREADS = 512  # on each multiprocessor, enough to hide the latency of memory
FEW_TERMS = 4  # for a lane; dividing a row further costs more in shuffles than it saves
SOME_TERMS = 32  # enough to repay a barrier
MANY_TERMS = 256  # more than this, and the last rows keep the whole device waiting
LONG_ROW, LONG_ROW_LANES = 2048, 256  # from this run-time length on, a block takes each row
SHORT_ROW = 8  # cheaper to repeat at every point than to share
SHORT_WINDOW = 32  # the same, where a warp's loads are contiguous without sharing
SECTOR = 8  # float32 elements in the smallest transfer from memory


class Plan(NamedTuple):
    axes: tuple[Expr, ...]  # of the rows
    lanes: int  # threads that share a row
    abreast: int  # rows whose threads are interleaved
    groups: int = 1  # the least in a block

    @property
    def group(self) -> int:
        return self.lanes * self.abreast

    def widened(self, threads: int) -> Plan:
        """The same sums from up to so many threads a block, all of which its barriers need."""
        return self._replace(groups=max(threads // self.group, 1))


def row_axes(nest: Nest) -> tuple[Expr, ...]:
    """The nest's axes, less those that its longer reductions are computed outside of."""
    reductions = long_reductions(nest) or nest.reductions
    outer = [node.axes for node in reductions if node.axes < set(nest.axes)]
    return tuple(a for a in nest.axes if not outer or any(a in axes for axes in outer))


def long_reductions(nest: Nest, limit: int = SHORT_ROW) -> list[Scalar]:
    """Those that may have more terms than the limit, each after those that it needs."""
    lengths = {node: span(node.attribute.axes) for node in nest.reductions}
    return [node for node, n in lengths.items() if not isinstance(n, int) or n > limit]


def plan(nest: Nest, processors: int) -> Plan | None:
    """How to share the rows, or None if a thread for each point is better."""
    axes = row_axes(nest)
    shared = _shared_reductions(nest, axes)
    if not shared or not long_reductions(nest):
        return None
    longest = max(shared, key=lambda node: typical(span(node.attribute.axes)))
    length, rows = span(longest.attribute.axes), typical(span(axes))
    busy = processors * BUSY_THREADS
    abreast = lanes = 1
    if axes and _step(longest, axes[-1]) <= _step(longest, longest.attribute.axes[-1]):
        if axes == nest.axes and not long_reductions(nest, SHORT_WINDOW):
            return None
        abreast = min(power_of_two(rows), WARP if rows >= processors * WARP // 2 else SECTOR)
    else:
        lanes = min(power_of_two(ceil(typical(length) / FEW_TERMS)), WARP)

    # A length that is not known may be any length, and idle lanes cost little.
    terms = length if isinstance(length, int) else 8 * typical(length)
    while lanes * abreast < LARGEST_BLOCK and (
        terms > lanes * MANY_TERMS or (terms > lanes * FEW_TERMS and rows * lanes < busy)
    ):
        lanes *= 2
    if not isinstance(span(axes), int):  # the rows may be very many, or very few
        known = length if isinstance(length, int) else 0
        lanes = min(lanes, max(power_of_two(known // SOME_TERMS), WARP))
    return Plan(axes, lanes, abreast)


def choices(nest: Nest, plan: Plan) -> list[tuple[Plan, Dim]]:
    """Plans for rows of unknown number and length, each with a Dim that is 1 where it suits."""
    lengths = [span(node.attribute.axes) for node in _shared_reductions(nest, plan.axes)]
    length = max(lengths, key=typical)
    if isinstance(length, int) or plan.group > WARP or plan.abreast > 1:
        return []
    is_long = minimum(length // LONG_ROW, 1)
    whole_block = plan._replace(lanes=LONG_ROW_LANES)
    return [(plan.widened(LONG_ROW_LANES), 1 - is_long), (whole_block, is_long)]


def _shared_reductions(nest: Nest, axes: tuple[Expr, ...]) -> list[Scalar]:
    return [node for node in nest.reductions if node.axes.issubset(axes)]


def _step(reduction: Scalar, axis: Expr) -> float:
    """How far a reduction's widest operand moves with an axis; inf if it does not."""
    loads = [node for node in scalar.walk(reduction.args) if node.op == "load"]
    if not loads:
        return inf
    widest = max(loads, key=lambda load: typical(span(load.axes)))
    return stride(widest.attribute.position, axis) or inf


def render(kernel: Nest, nest: Nest, plan: Plan) -> Code:
    """`kernel` gives the arguments: it is the nest itself, or a chain that does the same."""
    out = KernelWriter(kernel)
    threads = max(plan.group * plan.groups, SMALLEST_BLOCK if plan.group <= WARP else 0)
    rows, per_block = span(plan.axes), threads // plan.lanes
    within = f"threadIdx.x / {plan.group} * {plan.abreast} + threadIdx.x % {plan.abreast}"
    row = out.let("row", f"(Index){BLOCK} * {per_block} + {within}")
    work = Row(out, nest, plan, out.clamped(row, rows, per_block), out.below(row, rows, per_block))
    out.await_inputs()
    work.run()
    return out.finish(ceil_div(rows, per_block), threads)


class Row:
    """A thread's part in one row. Making it loads constants, so do that before the wait.

    Threads past the last row repeat it and store nothing, as shuffles and barriers need them.
    """

    def __init__(self, out: KernelWriter, nest: Nest, plan: Plan, row: str, is_live: str) -> None:
        self.out, self.nest, self.plan, self.row = out, nest, plan, row
        self.lane = out.let("lane", f"threadIdx.x / {plan.abreast} % {plan.lanes}")
        columns = [axis for axis in nest.axes if axis not in plan.axes]
        width = vector_width(columns, (store.value for store in nest.stores), plan.lanes)
        length, step = span(columns), plan.lanes * width

        def move(turn: str) -> str:
            column = out.let("column", f"{turn} * {step} + {self.lane} * {width}")
            out.bind(plan.axes, row)
            out.bind(columns, out.clamped(column, length, step, width))
            return all_of([is_live, out.below(column, length, step)])

        self.finish = Finish(out, nest.stores, columns, width, ceil_div(length, step), move)

    def run(self) -> None:
        out, plan = self.out, self.plan
        with out.block(""):
            self.finish.load_inputs()
            out.bind(plan.axes, self.row)
            totals: dict[Scalar, str] = {}
            for wave in _waves(_shared_reductions(self.nest, plan.axes)):
                totals |= {node: out.identity(node) for node in wave}
                for node in wave:
                    out.accumulate(node, totals[node], self.lane, plan.lanes)
                _combine_lanes(out, {node: totals[node] for node in wave}, plan)
                out.known.update(totals)
            # What else depends on the row alone is computed once as well.
            values = (store.value for store in self.nest.stores)
            for node in scalar.walk(values, out.known, into_reductions=False):
                if node.axes.issubset(plan.axes):
                    totals[node] = out.value(node)
            with self.finish.turns() as turn:
                out.known.update(totals)
                self.finish.store(turn, {})


def _waves(reductions: list[Scalar]) -> list[list[Scalar]]:
    """Runs of reductions that do not need one another, whose loads can be in flight together."""
    waves: list[list[Scalar]] = [[]]
    for node in reductions:
        if not set(waves[-1]).isdisjoint(scalar.walk(node.args)):
            waves.append([])
        waves[-1].append(node)
    return waves


def _combine_lanes(out: KernelWriter, totals: dict[Scalar, str], plan: Plan) -> None:
    """Give every lane of a row the whole of some reductions, which share one barrier."""

    def combine(node: Scalar, term: str) -> None:
        out.combine(node.attribute.kind, totals[node], out.opaque(term, node.dtype))

    def across_warp(lanes: int) -> None:
        for level in range(lanes.bit_length() - 1):
            for node, total in totals.items():
                combine(node, f"shuffle({total}, {plan.abreast << level})")

    lanes_in_warp = min(plan.group, WARP) // plan.abreast
    across_warp(lanes_in_warp)
    warps = plan.group // WARP
    if warps <= 1:
        return
    slots = warps * plan.abreast
    partials = {node: out.shared("partials", node.dtype, plan.groups * slots) for node in totals}
    with out.when(f"threadIdx.x % {WARP} < {plan.abreast}"):
        slot = f"threadIdx.x / {WARP} * {plan.abreast} + threadIdx.x % {WARP}"
        for node, total in totals.items():
            out.line(f"{partials[node]}[{slot}] = {total};")
    out.line("__syncthreads();")
    # Each warp combines the partial results for itself, so no second barrier is needed.
    at_once = min(warps, lanes_in_warp)
    first = f"threadIdx.x % {at_once * plan.abreast}"
    if plan.groups > 1:
        first += f" + threadIdx.x / {plan.group} * {slots}"
    for node, total in totals.items():
        out.line(f"{total} = {partials[node]}[{first}];")
        if warps > at_once:
            with out.unrolled(warps // at_once - 1) as turn:
                combine(node, f"{partials[node]}[({turn} + 1) * {WARP} + {first}]")
    across_warp(at_once)
