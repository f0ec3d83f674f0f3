"""Scans, scatters, sorts and searches, as nests and procedures over arrays in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import numpy as np

from mgrt._core.sizes import ceil_div, minimum, product
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.loops import Nest, Store, index_over, variables_in
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.procedures import Array, Position, Procedure, Result
from mgrt.kernel.scalar import INT64, ReductionKind, Scalar

ScatterKind = Literal["set"] | ReductionKind

SCAN_CHUNK = 1024  # elements of a scan in one task
SCATTER_RUN = 16  # neighbours that one task moves for each index, which share a cache line
SHORT_SORT = 48  # up to here, insertion beats counting
RADIX = 256


def _rows(dims: Index, axis: int) -> tuple[Callable[[Position], list[Position]], tuple[Dim, ...]]:
    """A function from a place on an axis to a whole index, and the index over the other axes."""
    others, _ = index_over("row", dims[:axis] + dims[axis + 1 :])
    return (lambda at: [*others[:axis], at, *others[axis:]]), others


def _fill(array: Array, index: Index, value: Scalar) -> Nest:
    store = Store(array.buffer, array.locate(index)[0], value)
    return normalize(Nest(variables_in(index), (store,)))


def accumulate(result: Array, x: Array, kind: ReductionKind, axis: int) -> list[Nest]:
    """Reduce each chunk, scan those totals, and then scan each chunk from its total."""
    at, others = _rows(x.dims, axis)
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
        (full,), _ = index_over("full", [counts[axis]])
        (within,), loops = index_over("within", [step])
        term = scalar.widen(x(*at(full * step + within)))
        place = (*others[:axis], full, *others[axis:])
        nests.append(_fill(sums, place, scalar.reduce(kind, loops, term)))
        carries = Procedure()
        carry = carries.variable(scalar.identity(kind, dtype))
        with carries.over(0, counts[axis]) as i:
            carries.let(carry, scalar.combine(kind, carry, sums(*at(i))))
            carries.write(totals, at(i), carry)
        nests.append(carries.nest(variables_in(others), totals, 8 * counts[axis]))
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


def scatter(
    result: Result,
    x: Array,
    indices: Array,
    updates: Array,
    axis: int,
    kind: ScatterKind,
) -> list[Nest]:
    """Copy, then apply the updates in order. Tasks differ on the other axes, and never clash."""
    everything, _ = index_over("i", x.dims)
    has_runs = axis < len(x.dims) - 1
    dims = (*x.dims[:-1], ceil_div(x.dims[-1], SCATTER_RUN)) if has_runs else x.dims
    _, others = _rows(dims, axis)
    code = Procedure()

    def apply(outside: list[Position], source: list[Position], position: Scalar) -> None:
        target = [*outside[:axis], position, *outside[axis:]]
        new = updates(*outside[:axis], *source, *outside[axis:])
        if kind != "set":
            combined = scalar.combine(kind, scalar.widen(result(*target)), scalar.widen(new))
            new = scalar.cast(combined, new.dtype)
        code.write(result, target, new)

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
    copy = [] if result.buffer is x.buffer else [_fill(result, everything, x(*everything))]
    return [*copy, code.nest(variables_in(others), result, work)]


IN_PLACE = {scatter}  # the routines whose result may take their first operand's buffer


def _sort_key(x: Scalar) -> Scalar:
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
    at, others = _rows(x.dims, axis)
    length, dtype = x.dims[axis], x.buffer.dtype
    rows = x.dims[:axis] + x.dims[axis + 1 :]
    code = Procedure()

    def row_scratch(dtype: np.dtype) -> Array:
        array = Array.scratch(dtype, (*rows, length))
        *steps, _ = array.strides
        return Array(array.buffer, x.dims, (*steps[:axis], 1, *steps[axis:]))

    # Values, and perhaps their positions; the last pass must end in `final`.
    final = [row_scratch(dtype), result] if positions else [result]
    spare = [row_scratch(array.buffer.dtype) for array in final]

    def entry(source: list[Array] | None, i: Scalar) -> list[Scalar]:
        found = [x(*at(i)), i] if source is None else [array(*at(i)) for array in source]
        return [code.variable(value) for value in found[: len(final)]]

    def put(target: list[Array], i: Scalar, values: list[Scalar]) -> None:
        for array, value in zip(target, values, strict=True):
            code.write(array, at(i), value)

    with code.when(scalar.inside([SHORT_SORT - length])), code.over(0, length) as i:
        new, place = entry(None, i), code.variable(i)
        key = code.variable(_sort_key(new[0]))
        previous = final[0](*at(scalar.maximum(place - 1, 0)))
        with code.repeat_while((place > 0) & (_sort_key(previous) > key)):
            put(final, place, entry(final, place - 1))
            code.let(place, place - 1)
        put(final, place, new)

    passes = dtype.itemsize
    # Short rows take no counters, and so need not make room for all of them.
    counts = Array.scratch(INT64, (*rows, passes, minimum(RADIX, 6 * length)))

    def count_of(key: Scalar, number: int) -> list[Position]:
        return [*others, number, scalar.convert((key >> 8 * number) & (RADIX - 1), INT64)]

    with code.when(scalar.inside([length - SHORT_SORT - 1])):
        with code.over(0, RADIX) as digit:
            for number in range(passes):
                code.write(counts, [*others, number, digit], scalar.const(0, INT64))
        with code.over(0, length) as i:
            key = code.variable(_sort_key(x(*at(i))))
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
                counter = count_of(code.variable(_sort_key(values[0])), number)
                place = code.variable(counts(*counter))
                code.write(counts, counter, place + 1)
                put(target, place, values)
            source = target
    return [code.nest(variables_in(others), result, 64 * passes * length)]


def search(result: Array, ordered: Array, values: Array, side: str) -> list[Nest]:
    """Bisection, with no branch on the comparison."""
    index, axes = index_over("i", values.dims)
    code = Procedure()
    key = code.variable(_sort_key(values(*index)))
    low, remaining = code.variable(0), code.variable(ordered.dims[0])
    with code.repeat_while(remaining > 0):
        half = code.variable(remaining >> 1)
        middle = _sort_key(ordered(low + half))
        goes_after = middle < key if side == "left" else middle <= key
        code.let(low, scalar.select(goes_after, low + remaining - half, low))
        code.let(remaining, half)
    code.write(result, index, low)
    return [code.nest(axes, result, 400)]
