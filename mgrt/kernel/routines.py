"""Scans, scatters, sorts and searches, as nests and procedures over arrays in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Literal

import numpy as np

from mgrt._core.sizes import ceil_div, minimum, product
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.estimates import typical
from mgrt.kernel.loops import Nest, index_over, variables_in
from mgrt.kernel.procedures import Array, Body, Position, Procedure, Result, Rows, fill
from mgrt.kernel.scalar import BOOL, INT32, INT64, ReductionKind, Scalar

Extreme = Literal["max", "min"]
ScatterKind = Literal["set"] | ReductionKind

SCAN_CHUNK = 1024  # elements of a scan in one task
SCATTER_RUN = 16  # neighbours that one task moves for each index, which share a cache line
COMPACT_CHUNK = 512  # elements of a mask in one task
SHORT_SORT = 48  # up to here, insertion beats counting
RADIX = 256
FEW_PLACES = 8  # an extreme among this many is found without a loop


def accumulate(result: Array, x: Array, kind: ReductionKind, axis: int) -> list[Nest]:
    """Reduce each chunk, scan those totals, and then scan each chunk from its total."""
    rows = Rows(x.dims, axis)
    at, others = rows.at, rows.others
    length, dtype = x.dims[axis], scalar.widen(scalar.const(0, x.buffer.dtype)).dtype
    # A product of floats may overflow in a chunk that the running product has already zeroed.
    whole = (kind == "prod" and scalar.is_float(dtype)) or minimum(length, SCAN_CHUNK) == length
    step = length if whole else SCAN_CHUNK
    (chunk,), _ = index_over("chunk", [1 if whole else ceil_div(length, step)])
    code, nests = Procedure(), []
    first = chunk * step
    total = code.variable(scalar.widen(x(*at(first))))
    if not whole:
        counts = (*x.dims[:axis], (length - 1) // step, *x.dims[axis + 1 :])
        sums, totals = Array.scratch(dtype, counts), Array.scratch(dtype, counts)
        (within,), loops = index_over("within", [step])

        def total_of(index: Index) -> Scalar:
            place = at(index[axis] * step + within, rows.others_in(index))
            return scalar.reduce(kind, loops, scalar.widen(x(*place)))

        nests.append(fill(sums, total_of))
        carries = Procedure()
        carry = carries.variable(scalar.identity(kind, dtype))
        with carries.over(0, counts[axis]) as i:
            carries.let(carry, scalar.combine(kind, carry, sums(*at(i))))
            carries.write(totals, at(i), carry)
        nests.append(carries.nest(rows.axes, totals, 8 * counts[axis]))
        with code.when(scalar.inside([chunk - 1])):
            code.let(total, scalar.combine(kind, totals(*at(chunk - 1)), total))
    code.write(result, at(first), scalar.cast(total, x.buffer.dtype))
    with code.over(first + 1, minimum(first + step, length)) as i:
        code.let(total, scalar.combine(kind, total, scalar.widen(x(*at(i)))))
        code.write(result, at(i), scalar.cast(total, x.buffer.dtype))
    loops = variables_in((*others[:axis], chunk, *others[axis:]))
    return [*nests, code.nest(loops, result, 32 * minimum(step, length))]


def out_of_range(wrapped: int, size: int) -> Exception:
    """The error for a failed check of a `wrapped` index."""
    index = wrapped - size if wrapped < 0 else wrapped
    return IndexError(f"index {index} is out of range for an axis of size {size}")


def wrapped(given: Scalar, length: Dim) -> Scalar:
    """An index of any integer dtype as an int64, with a negative one counted from the end."""
    if given.dtype == scalar.UINT64:
        given = scalar.minimum(given, np.iinfo(INT64).max)
    position = scalar.cast(given, INT64)
    return scalar.select(position < 0, position + scalar.index(length), position)


def updated(kind: ScatterKind, old: Scalar, new: Scalar) -> Scalar:
    if kind == "set":
        return new
    return scalar.cast(scalar.combine(kind, scalar.widen(old), scalar.widen(new)), new.dtype)


def scatter(
    result: Result,
    x: Array,
    indices: Array,
    updates: Array,
    axis: int,
    kind: ScatterKind,
) -> list[Nest]:
    """Copy, then apply the updates in order. Tasks differ on the other axes, and never clash."""
    has_runs = axis < len(x.dims) - 1
    dims = (*x.dims[:-1], ceil_div(x.dims[-1], SCATTER_RUN)) if has_runs else x.dims
    others = Rows(dims, axis).others
    code = Procedure()

    def apply(outside: list[Position], source: list[Position], position: Scalar) -> None:
        target = [*outside[:axis], position, *outside[axis:]]
        new = updates(*outside[:axis], *source, *outside[axis:])
        code.write(result, target, updated(kind, result(*target), new))

    @contextmanager
    def each_index() -> Iterator[tuple[list[Position], Scalar]]:
        with ExitStack() as loops:
            source: list[Position] = [loops.enter_context(code.over(0, n)) for n in indices.dims]
            yield source, code.variable(wrapped(indices(*source), x.dims[axis]))

    # All the indices are checked first, so that a bad one leaves a buffer in place as it was.
    # A GPU goes on after a kernel's failed check, which may have replaced an index by zero.
    no_failure = scalar.equal(scalar.load(result.check.status, 0), 0)
    valid = code.variable(no_failure & scalar.inside([x.dims[axis] - 1]))
    with each_index() as (_, position):
        code.let(valid, valid & scalar.equal(result.checked(position, x.dims[axis]), position))
    with code.when(valid), each_index() as (source, position):
        if has_runs:
            first = others[-1] * SCATTER_RUN
            with code.over(first, minimum(first + SCATTER_RUN, x.dims[-1])) as last:
                apply([*others[:-1], last], source, position)
        else:
            apply(list(others), source, position)
    work = 32 * product(indices.dims) * (SCATTER_RUN if has_runs else 1)
    copy = [] if result.buffer is x.buffer else [fill(result, lambda index: x(*index))]
    return [*copy, code.nest(variables_in(others), result, work)]


IN_PLACE = {scatter}  # the routines whose result may take their first operand's buffer


def ranks_of_chunk(totals: Array, chunk: Dim, count: Dim) -> tuple[Scalar, Scalar]:
    """The part of a compaction's result that a chunk fills. Wild totals cannot lead outside."""
    return scalar.maximum(totals(chunk), 0), scalar.minimum(totals(chunk + 1), scalar.index(count))


def compact(result: Array, mask: Array, totals: Array, count: Dim) -> list[Nest]:
    (chunk,), axes = index_over("chunk", [totals.dims[0] - 1])
    code = Procedure()
    position = code.variable(chunk * COMPACT_CHUNK)
    rank, end = map(code.variable, ranks_of_chunk(totals, chunk, count))
    # Each position is written, and stays only if it is true, so no branch depends on the mask.
    with code.repeat_while((rank < end) & (position < scalar.index(mask.dims[0]))):
        code.write(result, [rank], position)
        code.let(rank, rank + scalar.cast(mask(position), INT64))
        code.let(position, position + 1)
    return [code.nest(axes, result, 16 * COMPACT_CHUNK)]


def sort_key(x: Scalar) -> Scalar:
    """An unsigned integer in the same order. Zeros are equal, and NaNs last and equal."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    sign = 1 << (8 * x.dtype.itemsize - 1)
    if x.dtype.kind in "bu":
        return scalar.convert(x, unsigned)
    bits = scalar.bitcast(x, unsigned)
    if x.dtype.kind == "i":
        return bits ^ sign
    magnitude = bits & (sign - 1)
    infinity = scalar.bitcast(scalar.const(np.inf, x.dtype), unsigned)
    ordered = scalar.select(bits < sign, sign + magnitude, sign - magnitude)
    return scalar.select(magnitude > infinity, 2 * sign - 1, ordered)


def argsort(result: Array, x: Array, axis: int) -> list[Nest]:
    return sort(result, x, axis, positions=True)


def sort(result: Array, x: Array, axis: int, positions: bool = False) -> list[Nest]:
    """A stable sort of each row: by insertion if it is short, else by its keys' bytes in turn."""
    rows, code = Rows(x.dims, axis), Procedure()
    at, others, length, dtype = rows.at, rows.others, rows.length, x.buffer.dtype

    # Values, and perhaps their positions; the last pass must end in `final`.
    final = [rows.scratch(dtype), result] if positions else [result]
    spare = [rows.scratch(array.buffer.dtype) for array in final]

    def entry(source: list[Array] | None, i: Scalar) -> list[Scalar]:
        found = [x(*at(i)), i] if source is None else [array(*at(i)) for array in source]
        return [code.variable(value) for value in found[: len(final)]]

    def put(target: list[Array], i: Scalar, values: list[Scalar]) -> None:
        for array, value in zip(target, values, strict=True):
            code.write(array, at(i), value)

    with code.when(scalar.inside([SHORT_SORT - length])), code.over(0, length) as i:
        new, place = entry(None, i), code.variable(i)
        key = code.variable(sort_key(new[0]))
        previous = final[0](*at(scalar.maximum(place - 1, 0)))
        with code.repeat_while((place > 0) & (sort_key(previous) > key)):
            put(final, place, entry(final, place - 1))
            code.let(place, place - 1)
        put(final, place, new)

    passes = dtype.itemsize
    # Short rows take no counters, and so need not make room for all of them.
    counts = Array.scratch(INT64, (*rows.shape, passes, minimum(RADIX, 6 * length)))

    def count_of(key: Scalar, number: int) -> list[Position]:
        return [*others, number, scalar.convert((key >> 8 * number) & (RADIX - 1), INT64)]

    with code.when(scalar.inside([length - SHORT_SORT - 1])):
        with code.over(0, RADIX) as digit:
            for number in range(passes):
                code.write(counts, [*others, number, digit], scalar.const(0, INT64))
        with code.over(0, length) as i:
            key = code.variable(sort_key(x(*at(i))))
            for number in range(passes):
                code.write(counts, count_of(key, number), counts(*count_of(key, number)) + 1)
        source = None
        for number in range(passes):
            start = code.variable(0)
            with code.over(0, RADIX) as digit:
                seen = code.variable(counts(*others, number, digit))
                code.write(counts, [*others, number, digit], start)
                code.let(start, start + seen)
            target = final if (passes - number) % 2 else spare
            with code.over(0, length) as i:
                values = entry(source, i)
                counter = count_of(code.variable(sort_key(values[0])), number)
                place = code.variable(counts(*counter))
                code.write(counts, counter, place + 1)
                put(target, place, values)
            source = target
    return [code.nest(rows.axes, result, 64 * passes * length)]


def bisect(
    code: Procedure, length: Position, *tests: Callable[[Scalar], Scalar], start: Position = 0
) -> list[Scalar]:
    """For each test, a variable with the first place that fails it. No branch depends on them."""
    lows, remaining = [code.variable(start) for _ in tests], code.variable(length)
    with code.repeat_while(remaining > 0):
        half = code.variable(remaining >> 1)
        for low, is_before in zip(lows, tests, strict=True):
            code.let(low, scalar.select(is_before(low + half), low + (remaining - half), low))
        code.let(remaining, half)
    return lows


def search(result: Array, ordered: Array, values: Array, side: str) -> list[Nest]:
    index, axes = index_over("i", values.dims)
    code = Procedure()
    key = code.variable(sort_key(values(*index)))
    (found,) = bisect(code, ordered.dims[0], partial(precedes, ordered, side, key))
    code.write(result, index, found)
    return [code.nest(axes, result, 400)]


def precedes(ordered: Array, side: str, key: Scalar, place: Scalar) -> Scalar:
    """Whether a value with this `sort_key` goes after a place."""
    other = sort_key(ordered(place))
    return other < key if side == "left" else other <= key


def locate(
    result: Array,
    x: Array,
    kind: Extreme,
    axes: tuple[int, ...],
    keepdims: bool,
    along: Body | None = None,
) -> list[Nest]:
    """Make one axis of the given ones, for `along` or `locate_along` to search."""
    along = along or locate_along
    if len(axes) == 1:
        kept = [axis for axis in range(len(result.dims)) if not (keepdims and axis in axes)]
        dims, strides = (tuple(each[a] for a in kept) for each in (result.dims, result.strides))
        return along(Array(result.buffer, dims, strides), x, kind, *axes)
    dense = x if x.is_dense else Array.scratch(x.buffer.dtype, x.dims)
    copy = [] if x.is_dense else [fill(dense, lambda index: x(*index))]
    flat = Array(dense.buffer, (product(x.dims),), (1,))
    return [*copy, *along(Array(result.buffer, (), ()), flat, kind, 0)]


def is_few(length: Dim) -> bool:
    return isinstance(length, int) and length <= FEW_PLACES


def beats(kind: Extreme, new: Scalar, old: Scalar) -> Scalar:
    """Whether a later element takes the place of the extreme so far."""
    new, old = (
        scalar.convert(v, INT32) if v.dtype == BOOL else scalar.widen(v) for v in (new, old)
    )
    return ~(new <= old if kind == "max" else new >= old) & scalar.equal(old, old)


def _locate_among_few(x: Array, rows: Rows, kind: Extreme, others: Index) -> Scalar:
    best, place = x(*rows.at(0, others)), scalar.const(0, INT32)
    for at in range(1, typical(rows.length)):
        wins = beats(kind, value := x(*rows.at(at, others)), best)
        best, place = scalar.select(wins, value, best), scalar.select(wins, at, place)
    return scalar.convert(place, INT64)


def locate_along(result: Array, x: Array, kind: Extreme, axis: int) -> list[Nest]:
    """Find each row's extreme, and then the first place that has it, or a NaN."""
    rows = Rows(x.dims, axis)
    if is_few(rows.length):
        return [fill(result, partial(_locate_among_few, x, rows, kind))]
    peaks = Array.scratch(scalar.widen(scalar.const(0, x.buffer.dtype)).dtype, rows.shape)

    def place_if_peak(index: Index) -> Scalar:
        value = scalar.widen(x(*index))
        wins = scalar.equal(value, peaks(*rows.others_in(index))) | scalar.not_equal(value, value)
        return scalar.select(wins, scalar.index(index[axis]), scalar.index(rows.length - 1))

    return [
        fill(peaks, partial(rows.reduce, kind, lambda index: scalar.widen(x(*index)))),
        fill(result, partial(rows.reduce, "min", place_if_peak)),
    ]
