"""Schedules that follow memory: elementwise work, reductions, pools and depthwise convolutions."""

from __future__ import annotations

from mgrt._core import sizes
from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, product
from mgrt.backends.cpu.addressing import SHORTEST_RUN
from mgrt.backends.cpu.products import LATENCY_SLOTS, LONG_EPILOGUE
from mgrt.backends.cpu.schedule import Accumulation, Loop, Schedule
from mgrt.backends.cpu.target import Target
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of, main_position, operations, power_of_two, stride
from mgrt.kernel.loops import Nest, Store, factors, rewritten, row_major
from mgrt.kernel.normal_form import contiguous_runs
from mgrt.kernel.packing import is_packable_now, pack
from mgrt.kernel.pieces import cut_at_guards
from mgrt.kernel.procedures import statements
from mgrt.kernel.scalar import Buffer, Scalar

UNROLLED_OPERATIONS = 2400  # in one trip; past this, unrolling only costs time to compile
CHUNK = 1 << 15  # terms of a long reduction in one task
FEW_RESULTS = 16
BAND = 128
LARGE_ARRAY = 1 << 20  # elements
LONG_ROW = 1024  # masking each part of a join out of a row this long costs more than a kernel
SHORT_ROW_VECTORS = 8
MAX_PIECES = 8
MAX_WINDOW = 11  # a window this wide is unrolled, so that neighbouring points share loads


def prepare(nest: Nest) -> list[Nest]:
    """Lay a constant factor out along the axis that its partner's vectors will follow.

    Without one, a long reduction is cut up for threads, and a long row where its parts join.
    """
    if nest.axes and not nest.reductions and statements(nest) is None:
        length = extent_of(nest.axes[-1])
        is_long = not isinstance(length, int) or length >= LONG_ROW
        return cut_at_guards(nest, nest.axes[-1], MAX_PIECES) if is_long else [nest]
    if len(nest.reductions) != 1 or (pair := factors(nest.reductions[0])) is None:
        return _in_chunks(nest)
    inputs, weights = pair
    terms = nest.reductions[0].attribute.axes
    if not is_packable_now(weights) or not weights.axes.issuperset(terms):
        return _in_chunks(nest)
    own = [(axis,) for axis in nest.axes if axis in weights.axes]
    runs = contiguous_runs(nest, terms, ignoring=weights)
    vector = [run for run in own if _is_unit(inputs.attribute.position, run[0])][-1:]
    return pack(nest, weights, [run for run in own if run not in vector] + runs + vector)


def _in_chunks(nest: Nest) -> list[Nest]:
    """A long reduction as one over chunks, which threads can share, and a rest."""
    results = product(map(extent_of, nest.axes))
    if len(nest.reductions) != 1 or not isinstance(results, int):
        return [nest]
    (node,) = nest.reductions
    kind, (long, *inner), guards = node.attribute
    if guards or not node.axes.issuperset(nest.axes):
        return [nest]
    length = max(CHUNK // length_of(*inner), 1) if results <= FEW_RESULTS else _band(node, results)
    count = extent_of(long) // length
    if length == 1 or (isinstance(count, int) and count < 4):
        return [nest]

    def over(part: Expr, start: Dim) -> Scalar:
        return rewritten(node, {long: start + part}, {long: (part,)})

    chunk = sizes.axis("chunk", count)
    partials = Buffer(node.dtype, count * results)
    position = row_major((chunk, *nest.axes), (count, *map(extent_of, nest.axes)))
    store = Store(partials, position, over(sizes.axis("within", length), chunk * length))
    total = scalar.reduce(kind, [chunk], scalar.load(partials, position))
    if extent_of(long) % length != 0:
        rest = over(sizes.axis("rest", extent_of(long) % length), count * length)
        total = scalar.combine(kind, total, rest)
    final = nest.replacing(node, total)
    return [Nest((chunk, *nest.axes), (store,), nest.predicate), final]


def _band(reduction: Scalar, results: int) -> int:
    """The rows in a chunk of a large sum of rows, or 1 for any other reduction.

    A strip of columns then ends while what was prefetched beside it is still in the cache.
    """
    long, *inner = reduction.attribute.axes
    rows, step = extent_of(long), coefficient(main_position(reduction), long)
    is_large = isinstance(rows, int) and rows >= 4 * BAND and rows * results >= LARGE_ARRAY
    if inner or not is_large or step != results or factors(reduction):
        return 1
    return length_of(long) // (length_of(long) // max(BAND, CHUNK // results))


def _is_unit(position: Dim, axis: Expr) -> bool:
    return coefficient(position, axis) in (1, -1)


def _few(axis: Expr) -> int | None:
    """The extent of an axis that is known to be short."""
    return length_of(axis) if isinstance(extent_of(axis), int) and length_of(axis) < 8 else None


def _lanes_for(axis: Expr, lanes: int) -> int:
    extent = extent_of(axis)
    return min(lanes, power_of_two(extent)) if isinstance(extent, int) else lanes


def _unroll_for(axis: Expr, lanes: int, most: int) -> int:
    """The largest unrolling that leaves no small tile at the end, if there is a good one."""
    vectors = ceil_div(extent_of(axis), lanes)
    if not isinstance(vectors, int):
        return max(most, 1)
    return max(ceil_div(vectors, ceil_div(vectors, max(most, 1))), 1)


def schedule(nest: Nest, target: Target) -> Schedule:
    if statements(nest) is not None:
        plans = {node: Accumulation((*map(Loop, node.attribute.axes),)) for node in nest.reductions}
        return Schedule([*map(Loop, nest.axes)], (), plans, hoists=False)
    sized = [n for n in nest.nodes if n.op not in ("const", "index", "checked") and n.axes]
    floats = [n for n in sized if scalar.is_float(n.dtype)]
    lanes = target.lanes(max((n.dtype.itemsize for n in floats or sized), default=4))
    lanes = min(lanes, 32)
    if not nest.reductions:
        return _transposing(nest, lanes) or Schedule(*_along([], list(nest.axes), nest, lanes))

    rows = [axis for axis in nest.axes if any(axis in node.axes for node in nest.reductions)]
    others = [axis for axis in nest.axes if axis not in rows]
    first = nest.reductions[0]
    position = main_position(first)
    along_terms = [axis for axis in first.attribute.axes if _is_unit(position, axis)]
    along_rows = [axis for axis in rows if _is_unit(position, axis)]
    long_terms = any(length_of(axis) >= min(lanes // 2, 8) for axis in along_terms)
    is_window = bool(first.attribute.guards) and bool(rows)
    long_rows = any(length_of(axis) >= lanes for axis in along_rows)
    if not rows or (long_terms and not is_window and not long_rows):
        return _across_terms(nest, rows, others, lanes, target)
    vector = max(along_rows, key=lambda axis: min(length_of(axis), lanes), default=rows[-1])
    return _across_rows(nest, rows, others, vector, lanes, target)


def _transposing(nest: Nest, lanes: int) -> Schedule | None:
    """Vectors over two axes, if a load runs along another axis than the stores do."""
    if len(nest.axes) < 2:
        return None
    *others, last = nest.axes
    positions = (node.attribute.position for node in nest.nodes if node.op == "load")
    across = (p for p in positions if coefficient(p, last) not in (0, 1, -1, None))
    axis = next((a for p in across for a in others if coefficient(p, a) == 1), None)
    if axis is None:
        return None

    if not (_few(axis) or _few(last)):
        # The loads are as many as the square of the lanes, and the time to compile grows with them.
        lanes = min(lanes, 16)
    # Each stored vector is picked out of a few loaded ones; unrolling uses their cache lines up.
    stored = _few(last) or _lanes_for(last, lanes)
    loaded = _few(axis) or (_lanes_for(axis, lanes) if _few(last) else SHORTEST_RUN)
    light = operations([store.value for store in nest.stores]) < LONG_EPILOGUE
    unroll = _unroll_for(axis, loaded, lanes // loaded if light else 1)
    loops = [Loop(a) for a in others if a != axis] + [
        Loop(axis, loaded, unroll),
        Loop(last, stored),
    ]
    return Schedule(loops, (axis, last))


def _along(
    outer: list[Expr], candidates: list[Expr], nest: Nest, lanes: int
) -> tuple[list[Loop], tuple[Expr, ...]]:
    """Loops with vectors along the last of the candidates, and the one before if that is short."""
    loops = {axis: Loop(axis) for axis in outer + candidates}
    most = min(max(UNROLLED_OPERATIONS // operations([s.value for s in nest.stores]), 1), 4)
    most = 1 if len(nest.stores) > 4 else most  # their values fill the registers already
    if len(candidates) > 1 and (few := _few(candidates[-1])) and few.bit_count() > 1:
        # A whole number of vectors holds a whole number of these short rows.
        *_, before, last = candidates
        # AVX2 masks bytes one by one, and the time to compile that grows faster than their number.
        lanes = lanes if few == 3 else min(lanes, 16)
        loops |= {before: Loop(before, _lanes_for(before, lanes)), last: Loop(last, few)}
        return list(loops.values()), (before, last)
    for axis in reversed(candidates[-2:]):
        taken = _lanes_for(axis, lanes)
        # Guards on an axis that is unrolled in full are decided now.
        short = isinstance(extent_of(axis), int) and length_of(axis) <= 2 * most * taken
        unroll = _unroll_for(axis, taken, 2 * most if short else most)
        loops[axis] = Loop(axis, taken, unroll)
        lanes, most = lanes // taken, most // unroll
        if lanes == 1:
            break
    return list(loops.values()), tuple(axis for axis, loop in loops.items() if loop.lanes > 1)


def _across_terms(
    nest: Nest, rows: list[Expr], others: list[Expr], lanes: int, target: Target
) -> Schedule:
    """Each vector holds consecutive terms of one result."""
    loops, vector = _along(rows, others, nest, lanes)
    together = 1
    if rows and not others and len(nest.reductions) == 1:
        # Several results at once share the adding across lanes, and fill the epilogue's vectors.
        most = min(max(256 // operations(nest.reductions[0].args), 1), target.registers // 4)
        terms = product(map(extent_of, nest.reductions[0].attribute.axes))
        if not isinstance(terms, int) or terms > 32 * lanes:
            # Each long row is a stream from memory, and gains only what the rows share.
            shares = any(n.op == "load" and rows[-1] not in n.axes for n in nest.nodes)
            most = min(most, 4 if shares else 2)
        together = _lanes_for(rows[-1], min(power_of_two(most + 1) // 2, lanes))
        loops[-1] = Loop(rows[-1], together)
        vector = (rows[-1],) * (together > 1)
    counts = [product(map(extent_of, node.attribute.axes)) for node in nest.reductions]
    is_short = all(
        isinstance(count, int) and count <= SHORT_ROW_VECTORS * lanes for count in counts
    )
    overlapped = bool(rows and others) and is_short
    if overlapped:
        # Each pass over a short row waits for the one before, so several rows go side by side.
        loops[len(rows) - 1] = Loop(rows[-1], 1, _unroll_for(rows[-1], 1, 4))
    plans = {}
    for node in nest.reductions:
        position = main_position(node)
        *outer, last = sorted(
            node.attribute.axes, key=lambda a: (_is_unit(position, a), length_of(a) >= lanes)
        )
        taken = _lanes_for(last, lanes)
        copies = 1 if overlapped else _unroll_for(last, taken, min(4, LATENCY_SLOTS // together))
        plans[node] = Accumulation((*map(Loop, outer), Loop(last, taken, copies)), copies)
    return Schedule(loops, vector, plans, shareable=len(rows))


def _across_rows(
    nest: Nest, rows: list[Expr], others: list[Expr], vector: Expr, lanes: int, target: Target
) -> Schedule:
    """Each vector holds one term of consecutive results."""
    first = nest.reductions[0]
    position, window = main_position(first), first.attribute.axes[-1]
    slides = (
        a
        for a in rows
        if a != vector and _is_multiple(coefficient(position, a), coefficient(position, window))
    )
    neighbour = min(slides, key=lambda axis: stride(position, axis), default=None)
    sliding = isinstance(extent_of(window), int) and length_of(window) <= MAX_WINDOW and not others
    room = target.registers // 2 if len(nest.reductions) == 1 and not others else 2
    room = max(min(room, UNROLLED_OPERATIONS // 8 // operations(first.args)), 1)

    loops = {axis: Loop(axis) for axis in (*(a for a in rows if a != vector), vector, *others)}
    taken = _lanes_for(vector, lanes)
    if neighbour is None and taken < lanes:
        adjoining = (
            a for a in rows if a != vector and coefficient(position, a) == length_of(vector)
        )
        neighbour = next(adjoining, None)
    if neighbour is not None and (sliding or taken < lanes):
        beside = _lanes_for(neighbour, lanes // taken)
        most = min(room, target.registers - 4 - min(length_of(window), 7), 12)
        loops[neighbour] = Loop(neighbour, beside, _unroll_for(neighbour, beside, most))
        loops[vector] = Loop(vector, taken)
    else:
        loops[vector] = Loop(vector, taken, _unroll_for(vector, taken, room))
    slots = product(loop.unroll for loop in loops.values())

    plans = {}
    for node in nest.reductions:
        *outer, last = node.attribute.axes
        copies = max(min(LATENCY_SLOTS // slots, length_of(last) // 8, 4), 1)
        whole = isinstance(extent_of(last), int) and length_of(last) <= MAX_WINDOW
        unroll = length_of(last) if whole else copies
        plans[node] = Accumulation(
            (*map(Loop, outer), Loop(last, 1, unroll)), copies, sliding=whole
        )
    long_epilogue = operations([store.value for store in nest.stores]) > LONG_EPILOGUE + 1
    rolled = max(loops.values(), key=lambda loop: loop.unroll).axis
    return Schedule(
        list(loops.values()),
        tuple(axis for axis, loop in loops.items() if loop.lanes > 1),
        plans,
        shareable=len(rows),
        hoists=bool(others) or len(nest.reductions) > 1,
        epilogue_loop=rolled
        if long_epilogue and not others and len(nest.reductions) == 1
        else None,
    )


def _is_multiple(step: Dim | None, unit: Dim | None) -> bool:
    """Whether a step is a few units, as from one place of a window to the next."""
    return step is not None and unit is not None and any(step == n * unit for n in range(1, 5))
