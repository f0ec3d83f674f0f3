"""Stable sorts over an unstable quicksort, of integers that are equal only for equal bits."""

from __future__ import annotations

from functools import partial
from itertools import product as combinations
from typing import NamedTuple

import numpy as np

from mgrt._core.sizes import product
from mgrt.backends.cpu.callees import Callee, Code
from mgrt.backends.cpu.ir import Value, integer
from mgrt.backends.cpu.quicksort import Keys, divide, quicksort
from mgrt.backends.cpu.target import Target
from mgrt.kernel import Index, routines, scalar
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Procedure, Rows, fill
from mgrt.kernel.routines import bisect, sort_key
from mgrt.kernel.scalar import FLOAT64, INT32, INT64, UINT64, Scalar

LEVELS = 3  # a long row is cut in two this often, and threads then share its parts
LONG_ROW = 1 << 14
PACKED_BITS = 63  # of a key and a position, so that the two are a positive int64


def sort(target: Target, result: Array, x: Array, axis: int) -> list[Nest]:
    dtype, rows = x.buffer.dtype, Rows(x.dims, axis)
    if dtype.itemsize == 1:
        return routines.sort(result, x, axis)
    key_dtype = INT64 if dtype.itemsize == 8 else INT32
    is_roomy = dtype.itemsize == key_dtype.itemsize and result.strides[axis] == 1
    keys = result if is_roomy else rows.scratch(key_dtype)

    def encoded(index: Index) -> Scalar:
        return scalar.bitcast(scalar.convert(_encode(x(*index)), key_dtype), keys.buffer.dtype)

    def decoded(index: Index) -> Scalar:
        return _decode(scalar.bitcast(keys(*index), key_dtype), dtype)

    nests = [fill(keys, encoded), *_sort_rows(target, keys, rows)]
    if keys is not result or dtype != key_dtype:
        nests.append(fill(result, decoded))
    if scalar.is_float(dtype):
        nests.append(_restore_order_of_equals(result, x, rows))
    return nests


def _signed(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _flip_negatives(bits: Scalar) -> Scalar:
    return bits ^ ((bits >> 8 * bits.dtype.itemsize - 1) & np.iinfo(bits.dtype).max)


def _negative_nans(dtype: np.dtype) -> int:
    infinity = scalar.bitcast(scalar.const(np.inf, dtype), _signed(dtype))
    return int(np.iinfo(infinity.dtype).max - infinity.number)


def _encode(x: Scalar) -> Scalar:
    """A signed integer in the same order. Negative NaNs wrap around, to follow the others."""
    bits = scalar.bitcast(x, _signed(x.dtype))
    if scalar.is_float(x.dtype):
        return _flip_negatives(bits) - _negative_nans(x.dtype)
    return bits ^ np.iinfo(bits.dtype).min if x.dtype.kind == "u" else bits


def _decode(key: Scalar, dtype: np.dtype) -> Scalar:
    bits = scalar.convert(key, _signed(dtype))
    if scalar.is_float(dtype):
        return scalar.bitcast(_flip_negatives(bits + _negative_nans(dtype)), dtype)
    return scalar.bitcast(_encode(scalar.bitcast(bits, dtype)), dtype)


def _keys(target: Target, itemsize: int) -> Keys:
    return Keys(8 * itemsize, target.lanes(itemsize), target.registers // 2)


def _sort_rows(target: Target, keys: Array, rows: Rows) -> list[Nest]:
    """Sort contiguous rows in place, as signed integers."""
    settings, length = _keys(target, keys.buffer.dtype.itemsize), rows.length
    is_short = isinstance(length, int) and length < LONG_ROW
    levels = 0 if is_short or product(rows.shape) != 1 else LEVELS
    nests, earlier = [], None
    for level in range(levels + 1):
        (part,), axes = index_over("part", [1 << level])
        code = Procedure()
        first, count = (
            earlier(part, n) if earlier else scalar.index((0, length)[n]) for n in (0, 1)
        )
        arguments = keys.pointer(rows.at(first), writable=True), count, 0
        if level < levels:
            cut = code.call(Callee(divide, settings), *arguments)
            is_sorted = scalar.equal(cut, 0) & (count > settings.few)
            halves = (first, cut), (first + cut, scalar.select(is_sorted, 0, count - cut))
            earlier = Array.scratch(INT64, (2 << level, 2))  # each part's first key and count
            for side, number in combinations((0, 1), (0, 1)):
                code.write(earlier, (2 * part + side, number), halves[side][number])
        else:
            code.call(Callee(quicksort, settings), *arguments)
        work = (8 if level < levels else 64) * (length // (1 << level) + 4)
        nests.append(code.nest((*rows.axes, *axes), keys, work))
    return nests


def _restore_order_of_equals(result: Array, x: Array, rows: Rows) -> Nest:
    """Zeros, and NaNs, are equal even if their bits differ. If they do, copy them again."""
    code, dtype, length = Procedure(), x.buffer.dtype, rows.length

    def bits_at(place: Scalar) -> Scalar:
        return scalar.bitcast(result(*rows.at(place)), _signed(dtype))

    def key_at(place: Scalar) -> Scalar:
        return sort_key(result(*rows.at(place)))

    def restore(key: Scalar) -> None:
        (place,) = bisect(code, length, lambda at: key_at(at) < key)
        with code.when(scalar.equal(key_at(scalar.minimum(place, last)), key)):
            (stop,) = bisect(code, length, lambda at: key_at(at) <= key)
            with code.when(scalar.not_equal(bits_at(place), bits_at(stop - 1))):
                # Each element is written, and stays only if it belongs, so no branch depends on it.
                source = code.variable(0)
                with code.repeat_while((place < stop) & (source <= last)):
                    value = code.variable(x(*rows.at(source)))
                    code.write(result, rows.at(place), value)
                    code.let(place, place + scalar.cast(scalar.equal(sort_key(value), key), INT64))
                    code.let(source, source + 1)

    last = scalar.index(length - 1)
    zero, nan = (sort_key(scalar.const(value, dtype)) for value in (0, np.nan))
    with code.when(scalar.inside([length - 2])):
        restore(zero)
        with code.when(scalar.equal(key_at(last), nan)):
            restore(nan)
    return code.nest(rows.axes, result, 256)


def argsort(target: Target, result: Array, x: Array, axis: int) -> list[Nest]:
    """Sort each key's leading bits with its position below them, and then break any ties."""
    dtype, rows = x.buffer.dtype, Rows(x.dims, axis)
    if dtype.itemsize <= 2:
        return routines.argsort(result, x, axis)
    packed = result if result.strides[axis] == 1 else rows.scratch(INT64)
    position_bits = _bit_length(scalar.index(rows.length))
    nests, extremes = [], []
    if dtype.itemsize == 8:  # Such keys seldom span all their bits.
        for kind in ("min", "max"):
            extremes.append(Array.scratch(UINT64, rows.shape))
            nests.append(
                fill(extremes[-1], partial(rows.reduce, kind, lambda at: sort_key(x(*at))))
            )

    def scale(row: Index) -> tuple[Scalar, Scalar]:
        """What is subtracted from each key of a row, and how many of its bits then find no room."""
        low, high = [each(*row) for each in extremes] or (
            scalar.const(bound, UINT64) for bound in (0, (1 << 32) - 1)
        )
        return low, scalar.maximum(_bit_length(high - low) + position_bits - PACKED_BITS, 0)

    def pack(index: Index) -> Scalar:
        low, dropped = scale(rows.others_in(index))
        key = (scalar.convert(sort_key(x(*index)), UINT64) - low) >> scalar.bitcast(dropped, UINT64)
        return (scalar.bitcast(key, INT64) << position_bits) | scalar.index(index[axis])

    code, (low, dropped) = Procedure(), scale(rows.others)
    with code.when(dropped > 0):
        order, values = packed.pointer(rows.at(0), writable=True), x.pointer(rows.at(0))
        callee = Callee(_break_ties, _Ties(dtype, _keys(target, 8)))
        code.call(callee, order, rows.length, values, x.strides[axis], low, position_bits, dropped)
    position_mask = (scalar.const(1, INT64) << position_bits) - 1
    return [
        *nests,
        fill(packed, pack),
        *_sort_rows(target, packed, rows),
        code.nest(rows.axes, packed, 16 * rows.length),
        fill(result, lambda index: packed(*index) & position_mask),
    ]


def _bit_length(number: Scalar) -> Scalar:
    """That of `number | 1`, or one more if rounding it to a float64 reaches a power of two."""
    return (scalar.bitcast(scalar.convert(number | 1, FLOAT64), INT64) >> 52) - 1022


class _Ties(NamedTuple):
    dtype: np.dtype
    keys: Keys


def _break_ties(
    code: Code,
    ties: _Ties,
    order: Value,
    count: Value,
    values: Value,
    stride: Value,
    low: Value,
    position_bits: Value,
    dropped: Value,
) -> None:
    """Sort each run of equal leading bits by the next ones, of the `dropped` that remain."""
    room = code.subtract(PACKED_BITS, position_bits)
    remaining = code.subtract(dropped, code.least(dropped, room))
    position_mask = code.subtract(code.apply("shl", 1, position_bits), 1)

    def repack(at: Value, _: list[Value]) -> None:
        position = code.apply("and", code.load(order, at, "i64"), position_mask)
        value = code.read(values, code.apply("mul", position, stride), ties.dtype)
        key = code.convert("zext", code.express(sort_key, ties.dtype, value), "i64")
        key = code.apply(
            "shl", code.apply("lshr", code.subtract(key, low), remaining), position_bits
        )
        code.store(
            order, at, code.apply("and", code.apply("or", key, position), (1 << PACKED_BITS) - 1)
        )

    def sort_run(first: Value, stop: Value) -> None:
        run = code.advance(order, "i64", first), code.subtract(stop, first)

        def go_deeper() -> None:
            code.callee.call(code, *run, values, stride, low, position_bits, remaining)

        code.loop(first, stop, repack)
        Callee(quicksort, ties.keys).call(code, *run, 0)
        code.when(code.less(0, remaining), go_deeper)

    def next_run(first: Value) -> list[Value]:
        leader = code.load(order, first, "i64")

        def is_tied(at: Value) -> Value:
            other = code.load(order, code.least(at, code.subtract(count, 1)), "i64")
            is_same = code.apply("icmp ule", code.apply("xor", other, leader), position_mask)
            return code.binary("and", is_same, code.less(at, count))

        def finish_run() -> list[Value]:
            (stop,) = code.repeat_while(is_tied, lambda at: [code.add(at, 1)], second)
            sort_run(first, stop)
            return [stop]

        second = code.add(first, 1)
        return code.when(is_tied(second), finish_run, [second], seldom=True)

    code.repeat_while(lambda first: code.less(first, count), next_run, integer(0))
