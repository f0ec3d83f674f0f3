"""Matmuls and dense convolutions: rows of broadcast inputs times vectors of packed weights.

A vector holds a few columns. When there are too few columns to fill it, it also holds several
consecutive terms of each sum (the *split*), which are added across lanes at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, product, substitute
from mgrt.backends.cpu.schedule import Accumulation, Loop, Schedule, Stream
from mgrt.backends.cpu.target import Target
from mgrt.kernel import scalar
from mgrt.kernel.estimates import TYPICAL_SIZE, length_of, operations, power_of_two, stride, typical
from mgrt.kernel.loops import Nest, factors
from mgrt.kernel.normal_form import Run, contiguous_runs
from mgrt.kernel.packing import is_packable_now, pack, stored_apart
from mgrt.kernel.scalar import Scalar

LATENCY_SLOTS = 8  # accumulators that keep two multiply-add units with a latency of four busy
CACHED_BYTES = 192 << 10  # weights that stay in the second-level cache while the rows go by
NEAR_BYTES = 32 << 10  # and those that stay in the first
LONG_EPILOGUE = 14  # operations; a longer one is rolled into a loop
FEW_COLUMNS = 8
MANY_ROWS = 16  # with this many, packing a run-time operand pays


class Product(NamedTuple):
    """`sum(inputs * weights)`. Only the weights depend on `columns`, only the inputs on `rows`."""

    node: Scalar
    inputs: Scalar
    weights: Scalar
    columns: list[Expr]
    rows: list[Expr]

    @property
    def terms(self) -> tuple[Expr, ...]:
        axes: tuple[Expr, ...] = self.node.attribute.axes
        return axes

    @property
    def column(self) -> Expr:
        return self.columns[-1]


def find_product(nest: Nest) -> Product | None:
    if len(nest.reductions) != 1 or (pair := factors(node := nest.reductions[0])) is None:
        return None
    inputs, weights = pair
    if not node.axes.issuperset(nest.axes) or not weights.axes.issuperset(node.attribute.axes):
        return None
    columns = [axis for axis in nest.axes if axis not in inputs.axes]
    rows = [axis for axis in nest.axes if axis not in weights.axes]
    # The last is the one for the vectors.
    if weights.attribute.buffer.padded:
        columns.sort(key=lambda axis: -typical(_first_step(weights, axis)))
    else:
        as_it_lies = not is_packable_now(weights)
        columns.sort(key=lambda a: (as_it_lies and _is_consecutive(weights, a), length_of(a) >= 8))
    found = Product(node, inputs, weights, columns, rows)
    return found if columns and not _is_planar(nest, found) else None


def _is_planar(nest: Nest, found: Product) -> bool:
    """Whether a few filters run over rows that lie in memory as their results do.

    Vectors along those rows are full, and need no scattering.
    """
    row = nest.axes[-1]
    is_long = row in found.rows and length_of(row) >= MANY_ROWS
    return (
        is_long and length_of(*found.columns) < FEW_COLUMNS and _is_consecutive(found.inputs, row)
    )


def _is_consecutive(load: Scalar, axis: Expr) -> bool:
    return bool(coefficient(load.attribute.position, axis) == 1)


def _first_step(load: Scalar, axis: Expr) -> Any:
    position, origin = load.attribute.position, dict.fromkeys(load.axes, 0)
    return substitute(position, origin | {axis: 1}) - substitute(position, origin)


def _epilogue_length(nest: Nest) -> int:
    return operations(store.value for store in nest.stores) - 1  # all but the sum itself


def prepare(nest: Nest, target: Target) -> list[Nest] | None:
    """Pack the weights into panels, `[columns / vector][terms][vector]`, unless they will do."""
    found = find_product(nest)
    if found is None:
        return None
    if parts := transposed_after(nest, found):
        sums, finish = parts
        return [*(prepare(sums, target) or [sums]), finish]
    if _reads_across_rows(found):
        others = [(axis,) for axis in nest.axes if axis in found.inputs.axes]
        *copies, nest = pack(nest, found.inputs, [*others, found.terms])
        return copies + (prepare(nest, target) or [nest])
    weights, column, lanes = found.weights, found.column, target.lanes(found.node.dtype.itemsize)
    dot = _bytes_at_once(found, target)
    if not is_packable_now(weights):
        few_rows = length_of(*found.rows) < MANY_ROWS
        # Of unknown matrices, those that come in a batch are taken to be small.
        batched = len(found.rows) + len(found.columns) < len(nest.axes)
        narrow = length_of(column) <= 8 * lanes if isinstance(extent_of(column), int) else batched
        if _is_consecutive(weights, column) and (few_rows or (narrow and dot == 1)):
            return [nest]
        if few_rows and _is_consecutive(weights, found.terms[-1]):
            return [nest]

    terms = contiguous_runs(nest, found.terms, ignoring=weights)
    columns = contiguous_runs(nest, found.columns, ignoring=weights)
    split = _choose_split(nest, found, columns[-1], terms, lanes) if dot == 1 else 1
    others = [(a,) for a in nest.axes if a in weights.axes and a not in found.columns]
    blocks = {columns[-1]: lanes // split} | ({terms[-1]: split * dot} if split * dot > 1 else {})
    return pack(nest, weights, [*others, *columns, *terms], blocks)


def _bytes_at_once(found: Product, target: Target) -> int:
    """How many terms one instruction can add to each sum."""
    dtypes = found.inputs.dtype, found.weights.dtype
    if found.node.dtype != scalar.INT32 or any(dtype.itemsize > 1 for dtype in dtypes):
        return 1
    usable = (n for n in target.byte_dots if n == 2 or dtypes == ("u1", "i1"))
    return next(usable, 1) if _is_consecutive(found.inputs, found.terms[-1]) else 1


def transposed_after(nest: Nest, found: Product) -> tuple[Nest, Nest] | None:
    """The sums with their columns last, and the rest, if the nest would have to scatter them."""
    is_large = length_of(found.column) > 4 and length_of(*found.rows) >= MANY_ROWS
    if not is_large or nest.axes[-1] not in found.rows:
        return None
    axes = (*(axis for axis in nest.axes if axis != found.column), found.column)
    sums, total = stored_apart(nest, axes, found.node)
    return sums, nest.replacing(found.node, total)


def _reads_across_rows(found: Product) -> bool:
    """Whether each term of the inputs is in another page, and is read often enough to copy."""
    return (
        len(found.terms) == 1
        and stride(found.inputs.attribute.position, found.terms[0]) >= TYPICAL_SIZE
        and length_of(*found.columns) >= TYPICAL_SIZE
    )


def _choose_split(nest: Nest, found: Product, columns: Run, terms: list[Run], lanes: int) -> int:
    """It depends on the weights' shape alone, so that every variant can share one packing."""
    width, inner = product(map(extent_of, columns)), product(map(extent_of, terms[-1]))
    if not (isinstance(width, int) and isinstance(inner, int)):
        return 1
    if not _is_consecutive(found.inputs, found.terms[-1]):
        return 1
    outer = typical(product(extent_of(axis) for run in terms[:-1] for axis in run))
    epilogue = _epilogue_length(nest)

    def cost(split: int) -> float:
        vectors = ceil_div(width, lanes // split)
        steps = outer * (ceil_div(inner, split) + (inner % split != 0))
        # Adding across lanes; and stores that are narrower than a vector, unless rows adjoin.
        finish = 3 * (split - 1) / split + epilogue / split + (vectors > 1)
        return float(vectors * (steps * (1.04 if split > 1 else 1) + finish))

    return min((1 << n for n in range(lanes.bit_length() - 1)), key=cost)


def schedule(nest: Nest, target: Target) -> Schedule | None:
    found = find_product(nest)
    if found is None:
        return None
    weights, column = found.weights, found.column
    buffer = weights.attribute.buffer
    depth = dot = 1  # the terms in a vector, and how many of them share a lane
    if buffer.padded:
        depth = _first_step(weights, column)
        dot = min(_bytes_at_once(found, target), depth)
    elif not _is_consecutive(weights, column):
        return None

    row = max(reversed(found.rows), key=lambda axis: min(length_of(axis), 16), default=None)
    weight_count = product(map(extent_of, (*found.columns, *found.terms)))
    weight_bytes = weights.dtype.itemsize * typical(weight_count)
    column_loop, row_loop = min(
        _tiles(found, column, row, depth // dot, target),
        key=lambda tile: _cycles(tile[0], tile[1], weight_bytes),
    )
    slots = column_loop.unroll * (row_loop.lanes * row_loop.unroll if row_loop else 1)
    copies = min(ceil_div(LATENCY_SLOTS, slots), ceil_div(length_of(found.terms[-1]), 8 * depth))
    last = Loop(found.terms[-1], depth, _steps_unrolled(found, depth, slots, copies))
    plan = Accumulation((*map(Loop, found.terms[:-1]), last), copies, column, dots=dot > 1)

    inner = [loop for loop in (row_loop,) if loop]
    batch = [Loop(a) for a in nest.axes if a not in found.rows and a not in found.columns]
    rows = [Loop(axis) for axis in found.rows if axis != row] + inner
    columns = [*map(Loop, found.columns[:-1]), column_loop]
    if found.inputs.dtype.itemsize * length_of(*found.rows, *found.terms) <= CACHED_BYTES:
        # These rows stay in the cache, while the weights of the whole batch pass as one stream.
        weight_bytes *= length_of(*(loop.axis for loop in batch))
    streams = weight_bytes > CACHED_BYTES or not isinstance(weight_count, int)
    prefetches = streams and buffer.padded and buffer.constant is not None
    return Schedule(
        batch + (columns + rows if streams else rows + columns),
        tuple(loop.axis for loop in (*inner, column_loop) if loop.lanes > 1),
        {found.node: plan},
        hoists=False,
        epilogue_loop=row if _epilogue_length(nest) > LONG_EPILOGUE else None,
        stream=Stream(weights, column_loop, row_loop, last) if prefetches and row_loop else None,
    )


def _tiles(
    found: Product, column: Expr, row: Expr | None, split: int, target: Target
) -> Iterator[tuple[Loop, Loop | None]]:
    """The tiles whose accumulators, weights and one input fit in the registers."""
    lanes = target.lanes(found.node.dtype.itemsize) // split
    if not found.weights.attribute.buffer.padded and isinstance(extent_of(column), int):
        lanes = min(lanes, power_of_two(length_of(column)))
    most = ceil_div(length_of(column), lanes)
    if not isinstance(extent_of(column), int):
        most = target.registers // 2 if row is None else target.registers // 8
    if row is None:
        if found.weights.attribute.buffer.padded:
            # One row waits on the weights, which come fastest as a single stream.
            most = min(most, 1 if length_of(found.terms[-1]) >= 128 else 4)
        for vectors in range(1, min(most, target.registers // 2) + 1):
            yield Loop(column, lanes, vectors), None
        return
    height = extent_of(row)
    row_lanes = min(split, power_of_two(height)) if isinstance(height, int) else split
    # Rows that are a run-time distance apart each take an integer register.
    tallest = 14 if isinstance(coefficient(found.inputs.attribute.position, row), int) else 8
    for vectors in range(1, min(most, 6) + 1):
        fitting = min((target.registers - 1 - vectors) // vectors, max(tallest, row_lanes))
        for unroll in range(1, max(min(fitting // row_lanes, length_of(row)), vectors == 1) + 1):
            yield Loop(column, lanes, vectors), Loop(row, row_lanes, unroll)


def _cycles(columns: Loop, rows: Loop | None, weight_bytes: int) -> float:
    """For one term of every sum, with two multiply-adds and two loads a cycle."""

    def tiles(loop: Loop) -> list[tuple[float, int]]:
        extent = extent_of(loop.axis)
        if isinstance(extent, int):
            return [(typical(segment.count), segment.unroll) for segment in loop.segments()]
        return [(length_of(loop.axis) / loop.lanes / loop.unroll, loop.unroll)]

    heights = [(n, rows.lanes * unroll) for n, unroll in tiles(rows)] if rows else [(1.0, 1)]
    total = 0.0
    for across, vectors in tiles(columns):
        for down, height in heights:
            # A vector of weights comes from further away than an input does.
            loads = (1.5 if weight_bytes <= NEAR_BYTES else 2.5) * vectors + height
            total += across * down * (max(vectors * height, loads, LATENCY_SLOTS) + 0.25 * loads)
    return total / 2


def _steps_unrolled(found: Product, split: int, slots: int, copies: int) -> int:
    steps = ceil_div(extent_of(found.terms[-1]), split)
    if isinstance(steps, int) and steps * slots <= 100:
        return steps
    return copies if copies > 1 or slots > 16 else 2
