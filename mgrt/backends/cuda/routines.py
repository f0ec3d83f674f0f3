"""Sorts, scans and scatters in which many threads share a row.

The number of kernels cannot depend on a run-time length, so each has a fixed number of levels. A
level that a length does not need has no points, and the last takes whatever is left.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mgrt._core.sizes import maximum, minimum, nonnegative, product
from mgrt.kernel import Dim, Index, routines, scalar
from mgrt.kernel.loops import Nest, index_over, variables_in
from mgrt.kernel.procedures import Array, Body, Position, Procedure, Result, Rows, fill
from mgrt.kernel.routines import ScatterKind, bisect, sort_key, wrapped
from mgrt.kernel.scalar import BOOL, INT64, ReductionKind, Scalar

MERGED_RUNS = (1, *(32 << 3 * level for level in range(7)))  # their length, as each level starts
SCAN_CHUNK, SCAN_LEVELS = 32, 3
SCATTER_CHUNK = 256  # updates of one element that are combined ahead, if there are so many
SHORT = 32  # one thread gets through this many about as fast as further kernels start
MANY_ROWS = 1 << 15  # a thread for each fills the device


def sort(result: Array, x: Array, axis: int) -> list[Nest]:
    return _merge_sort(x, axis, result, None)


def argsort(result: Array, x: Array, axis: int) -> list[Nest]:
    return _merge_sort(x, axis, None, result)


def _merge_sort(x: Array, axis: int, values: Array | None, places: Array | None) -> list[Nest]:
    """Fills those of `values` and `places` that are given. It is stable."""
    rows = Rows(x.dims, axis)
    runs = [run for run in MERGED_RUNS if run == 1 or not nonnegative(run - rows.length)]
    nests, source = [], [x]
    for run, merged in zip(runs, [*runs[1:], rows.length], strict=True):
        target = [rows.scratch(dtype) for dtype in (x.buffer.dtype, INT64)[: 2 if places else 1]]
        nests.append(_merge(rows, source, target, [values, places], run, merged))
        source = target
    return nests


def _merge(
    rows: Rows,
    source: list[Array],
    target: list[Array],
    final: list[Array | None],
    run: int,
    merged: Dim,
) -> Nest:
    """A thread finds where one element goes, by counting those before it in each sorted run.

    The arrays hold values and then their first places. A level that leaves one run writes `final`.
    """
    is_needed = 1 if run == 1 else minimum(maximum(rows.length - 1, 0) // run, 1)
    (place,), axes = index_over("place", [rows.length * is_needed])
    first = 0 if merged == rows.length else place // merged * merged
    own, end = scalar.index(place // run * run), scalar.index(minimum(first + merged, rows.length))
    code = Procedure()
    key = code.variable(sort_key(source[0](*rows.at(place))))
    rank, start = code.variable(first + place % run), code.variable(first)

    def is_before(offset: Scalar) -> Scalar:
        other = sort_key(source[0](*rows.at(start + offset)))
        return scalar.select(start < own, other <= key, other < key)

    with code.repeat_while(start < end):
        with code.when(scalar.not_equal(start, own)):
            (before,) = bisect(code, scalar.minimum(end - start, run), is_before)
            code.let(rank, rank + before)
        code.let(start, start + run)

    entry = [*(array(*rows.at(place)) for array in source), scalar.index(place)]
    written: list[Array] = []
    for arrays, slack in ((final, merged - rows.length), (target, rows.length - merged - 1)):
        if not nonnegative(-1 - slack):
            with code.when(scalar.inside([slack])):
                for array, value in zip(arrays, entry, strict=False):
                    if array:
                        code.write(array, rows.at(rank), value)
                        written.append(array)
    return code.nest((*rows.axes, *axes), written[0], 400)


def accumulate(result: Array, x: Array, kind: ReductionKind, axis: int) -> list[Nest]:
    rows = Rows(x.dims, axis)
    suits_a_thread = nonnegative(SHORT - rows.length) or nonnegative(
        product(rows.shape) - MANY_ROWS
    )
    if suits_a_thread or _must_be_in_order(kind, x):
        return routines.accumulate(result, x, kind, axis)
    return _scan(result, x, kind, axis, SCAN_LEVELS)


def _must_be_in_order(kind: ScatterKind, x: Array) -> bool:
    """A part of a product of floats may overflow where the running product is already zero."""
    return kind == "prod" and scalar.is_float(x.buffer.dtype)


def _scan(result: Array, x: Array, kind: ReductionKind, axis: int, levels: int) -> list[Nest]:
    """Scan the totals of the chunks; then each element adds up its own part of its chunk."""
    rows = Rows(x.dims, axis)
    is_top = levels == 0 or nonnegative(SCAN_CHUNK - rows.length)
    (within,), loops = index_over("within", [rows.length if is_top else SCAN_CHUNK])

    def reduced(index: Index, first: Dim, *guards: Dim) -> Scalar:
        term = scalar.widen(x(*rows.at(first + within, rows.others_in(index))))
        return scalar.reduce(kind, loops, term, guards)

    def within_chunk(index: Index) -> Scalar:
        first = 0 if is_top else index[axis] // SCAN_CHUNK * SCAN_CHUNK
        return reduced(index, first, index[axis] - first - within)

    dtype = result.buffer.dtype
    if is_top:
        return [fill(result, lambda index: scalar.cast(within_chunk(index), dtype))]
    dims = _with(x.dims, axis, maximum(rows.length - 1, 0) // SCAN_CHUNK)
    sums, totals = (Array.scratch(_widened(x), dims) for _ in range(2))

    def element(index: Index) -> Scalar:
        before, own = index[axis] // SCAN_CHUNK - 1, within_chunk(index)
        carry = scalar.load(totals.buffer, totals.locate(_with(index, axis, before))[0], [before])
        total = scalar.select(scalar.inside([before]), scalar.combine(kind, carry, own), own)
        return scalar.cast(total, dtype)

    return [
        fill(sums, lambda index: reduced(index, index[axis] * SCAN_CHUNK)),
        *_scan(totals, sums, kind, axis, levels - 1),
        fill(result, element),
    ]


def scatter(
    result: Result, x: Array, indices: Array, updates: Array, axis: int, kind: ScatterKind
) -> list[Nest]:
    """Sort the indices, so that one thread has all the updates of an element, in their order."""
    count, length = product(indices.dims), x.dims[axis]
    if nonnegative(SHORT - count):
        return routines.scatter(result, x, indices, updates, axis, kind)
    given = Array.scratch(INT64, indices.dims)
    targets, turns = (Array.scratch(INT64, (count,)) for _ in range(2))
    # The status is in the host's memory, and so is read once. It also has earlier kernels' checks.
    is_valid = Array.scratch(BOOL, ())
    nests = [
        fill(given, lambda index: result.checked(wrapped(indices(*index), length), length)),
        *_merge_sort(Array(given.buffer, (count,), (1,)), 0, targets, turns),
        fill(is_valid, lambda _: scalar.equal(scalar.load(result.check.status, 0), 0)),
        *([] if result.buffer is x.buffer else [fill(result, lambda index: x(*index))]),
    ]

    def update(index: Sequence[Position]) -> Scalar:
        """The update that has a place among the sorted ones."""
        source = _digits(turns(index[axis]), indices.dims)
        return updates(*index[:axis], *source, *index[axis + 1 :])

    def goes_with(slot: Scalar, target: Scalar) -> Scalar:
        last = scalar.index(count - 1)
        other = targets(scalar.minimum(scalar.maximum(slot, 0), last))
        return (slot >= 0) & (slot <= last) & scalar.equal(other, target)

    index, _ = index_over("i", _with(x.dims, axis, count))
    code, rows = Procedure(), Rows(x.dims, axis)
    slot, target = code.variable(index[axis]), code.variable(targets(index[axis]))
    own, element = (rows.at(place, rows.others_in(index)) for place in (slot, target))
    if kind == "set":
        with code.when(is_valid() & ~goes_with(slot + 1, target)):
            code.write(result, element, update(own))
        return [*nests, code.nest(variables_in(index), result, 32)]

    chunks = Array.scratch(_widened(x), _with(x.dims, axis, count // SCATTER_CHUNK))
    has_chunks = chunks.dims[axis] != 0 and not _must_be_in_order(kind, x)
    if has_chunks:
        (within,), loops = index_over("within", [SCATTER_CHUNK])

        def chunk_total(at: Index) -> Scalar:
            term = update(_with(at, axis, at[axis] * SCATTER_CHUNK + within))
            return scalar.reduce(kind, loops, scalar.widen(term))

        nests.append(fill(chunks, chunk_total))
    with code.when(is_valid() & ~goes_with(slot - 1, target)):
        total = code.variable(scalar.widen(result(*element)))
        with code.repeat_while(goes_with(slot, target)):
            term, step = code.variable(scalar.widen(update(own))), code.variable(1)
            if has_chunks:
                starts_chunk = scalar.equal(slot & (SCATTER_CHUNK - 1), 0)
                with code.when(starts_chunk & goes_with(slot + (SCATTER_CHUNK - 1), target)):
                    code.let(term, chunks(*rows.at(slot / SCATTER_CHUNK, rows.others_in(index))))
                    code.let(step, scalar.index(SCATTER_CHUNK))
            code.let(total, scalar.combine(kind, total, term))
            code.let(slot, slot + step)
        code.write(result, element, scalar.cast(total, x.buffer.dtype))
    return [*nests, code.nest(variables_in(index), result, 64)]


def _digits(flat: Scalar, dims: Index) -> list[Scalar]:
    digits = []
    for dim in reversed(dims[1:]):
        digits.append(scalar.rem(flat, scalar.index(dim)))
        flat = flat / scalar.index(dim)
    return [flat, *reversed(digits)]


def _with(index: Index, axis: int, at: Dim) -> Index:
    return (*index[:axis], at, *index[axis + 1 :])


def _widened(x: Array) -> np.dtype:
    return scalar.widen(scalar.const(0, x.buffer.dtype)).dtype


BODIES: dict[Body, Body] = {
    routines.sort: sort,
    routines.argsort: argsort,
    routines.accumulate: accumulate,
    routines.scatter: scatter,
}
