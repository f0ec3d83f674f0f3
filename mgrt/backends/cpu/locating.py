"""`argmax` and `argmin` of contiguous rows, in one pass."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.sizes import ceil_div, minimum
from mgrt.backends.cpu.callees import Callee, Code
from mgrt.backends.cpu.ir import Value, integer
from mgrt.backends.cpu.target import Target
from mgrt.kernel import routines, scalar
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Procedure, Rows
from mgrt.kernel.routines import Extreme
from mgrt.kernel.scalar import BOOL, INT64, Scalar

CHUNK = 1 << 16  # elements in one task
GROUP = 4  # vectors of which only the best is compared with the best so far


class _Search(NamedTuple):
    kind: Extreme
    dtype: np.dtype
    lanes: int


def locate(target: Target, *arguments: Any) -> list[Nest]:
    return partial(routines.locate, along=partial(_locate_along, target))(*arguments)


def _locate_along(target: Target, result: Array, x: Array, kind: Extreme, axis: int) -> list[Nest]:
    """Find the winner of each chunk. Those of later chunks then challenge the first one's."""
    rows, dtype = Rows(x.dims, axis), x.buffer.dtype
    if x.strides[axis] != 1 or routines.is_few(rows.length):
        return routines.locate_along(result, x, kind, axis)
    lanes = target.lanes(4 if scalar.is_half(dtype) else dtype.itemsize)
    chunks = ceil_div(rows.length, CHUNK)
    rivals = Array.scratch(INT64, (*rows.shape, chunks - 1))
    (chunk,), axes = index_over("chunk", [chunks])
    code, first = Procedure(), chunk * CHUNK
    count = minimum(rows.length - first, CHUNK)
    found = code.call(
        Callee(_locate, _Search(kind, dtype, lanes)), x.pointer(rows.at(first)), count
    )
    if chunks != 1:
        with code.when(scalar.inside([chunk - 1])):
            code.write(rivals, (*rows.others, chunk - 1), found + scalar.index(first))
    with code.when(scalar.inside([-chunk])):
        code.write(result, rows.others, found)
    nest = code.nest((*rows.axes, *axes), result, 3 * minimum(rows.length, CHUNK) + 256)
    if chunks == 1:
        return [nest]

    code = Procedure()
    best = code.variable(result(*rows.others))
    with code.over(0, chunks - 1) as number:
        rival = rivals(*rows.others, number)
        wins = routines.beats(kind, x(*rows.at(rival)), x(*rows.at(best)))
        code.let(best, scalar.select(wins, rival, best))
    code.write(result, rows.others, best)
    _, once_if_several = index_over("merge", [minimum(chunks - 1, 1)])
    return [nest, code.nest((*once_if_several, *rows.axes), result, 32 * chunks)]


def _comparable(x: Scalar) -> Scalar:
    return scalar.convert(x, np.dtype("i1")) if x.dtype == BOOL else scalar.widen(x)


def _is_nan(x: Scalar) -> Scalar:
    return scalar.not_equal(x, x)


def _exceeds(kind: Extreme, new: Scalar, old: Scalar) -> Scalar:
    return new > old if kind == "max" else new < old


def _locate(code: Code, search: _Search, start: Value, count: Value) -> Value:
    """With the widest vectors that the row fills."""

    def with_lanes(lanes: int) -> list[Value]:
        return [_Scan(code, search._replace(lanes=lanes), start, count).write()]

    found, most = [integer(0)], CHUNK + 1
    for lanes in sorted({search.lanes, min(search.lanes, 4), 1}, reverse=True):
        fits = code.binary("and", code.less(lanes - 1, count), code.less(count, most))
        found, most = code.when(fits, partial(with_lanes, lanes), found), lanes
    return found[0]


class _Scan:
    """Each lane remembers its best element and the group that had it, which is then read again.

    The last vectors overlap instead of being masked: seeing an element twice changes nothing.
    """

    def __init__(self, code: Code, search: _Search, start: Value, count: Value) -> None:
        self.code, self.search, self.start, self.count = code, search, start, count
        self.dtype = _comparable(scalar.const(0, search.dtype)).dtype
        self.last = code.subtract(count, search.lanes)

    def write(self) -> Value:
        code, lanes = self.code, self.search.lanes
        size = GROUP * lanes
        counter = f"i{8 * max(self.dtype.itemsize, 2)}"

        def include(number: Value, carried: list[Value], *, is_last: bool = False) -> list[Value]:
            best, where, has_nan = carried
            places = (code.add(code.apply("mul", number, size), n) for n in range(0, size, lanes))
            vectors = [self.vector(code.least(at, self.last) if is_last else at) for at in places]
            while len(vectors) > 1:
                pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
                if len(vectors) == GROUP and scalar.is_float(self.dtype):
                    unordered = (code.binary("fcmp uno", *pair) for pair in pairs)
                    has_nan = reduce(partial(code.binary, "or"), unordered, has_nan)
                vectors = [self.better(*pair) for pair in pairs]
            wins = self.exceeds(vectors[0], best)
            where = code.select(wins, code.convert("trunc", number, counter), where)
            return [self.better(vectors[0], best), where, has_nan]

        whole = code.apply("udiv", code.subtract(self.count, 1), size)
        zeros = (code.splat(integer(0, element), lanes) for element in (counter, "i1"))
        carried = code.loop(integer(0), whole, include, [self.vector(integer(0)), *zeros])
        best, where, has_nan = include(whole, carried, is_last=True)

        peak = best
        while peak.width > 1:
            halves = range(peak.width // 2), range(peak.width // 2, peak.width)
            peak = self.better(*(code.shuffle(half, peak) for half in halves))
        has_nan = code.across("or", has_nan)

        def start_of_best_group() -> list[Value]:
            never = integer(CHUNK // size - 1, counter)
            groups = code.select(self.exceeds(peak, best), never, where)
            group = code.convert("zext", code.across("umin", groups), "i64")
            return [code.select(has_nan, integer(0), code.apply("mul", group, size))]

        # A branch, so that a short row's second look need not wait for its first.
        (first,) = code.when(code.less(0, whole), start_of_best_group, [integer(0)])
        return self.first_match(first, peak, has_nan)

    def first_match(self, first: Value, peak: Value, has_nan: Value) -> Value:
        """From `first` on, where the peak is, or a NaN if there is one."""
        code = self.code

        def look(carried: list[Value]) -> tuple[Value, list[Value]]:
            at = code.least(carried[0], self.last)
            vector = self.vector(at)
            is_nan = code.express(_is_nan, self.dtype, vector)
            is_peak = code.express(scalar.equal, self.dtype, vector, peak)
            matches = code.bits(code.select(has_nan, is_nan, is_peak))
            # The last lane always matches, in case another thread has changed the elements.
            ended = code.convert("zext", code.apply("icmp eq", at, self.last), "i64")
            matches = code.apply("or", matches, code.apply("shl", ended, self.search.lanes - 1))
            lane = code.lowest_bit(matches)
            return code.apply("icmp eq", matches, 0), [
                code.add(at, vector.width),
                code.add(at, lane),
            ]

        return code.repeat(look, [first, first])[1]

    def vector(self, at: Value) -> Value:
        _, dtype, lanes = self.search
        return self.code.express(_comparable, dtype, self.code.read(self.start, at, dtype, lanes))

    def exceeds(self, new: Value, old: Value) -> Value:
        return self.code.express(partial(_exceeds, self.search.kind), self.dtype, new, old)

    def better(self, new: Value, old: Value) -> Value:
        return self.code.select(self.exceeds(new, old), new, old)
