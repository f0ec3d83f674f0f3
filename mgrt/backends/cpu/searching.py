"""Searching a sorted vector for many values, whose neighbours are often near each other."""

from __future__ import annotations

from functools import partial

from mgrt._core.sizes import ceil_div, minimum
from mgrt.kernel import routines, scalar
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Position, Procedure
from mgrt.kernel.routines import bisect, precedes, sort_key
from mgrt.kernel.scalar import Scalar

RUN = 128  # neighbours in one task
IN_STEP = 4  # searches whose latencies overlap; the variables of more would not fit in registers


def search(result: Array, ordered: Array, values: Array, side: str) -> list[Nest]:
    """If a run of values lies between its first and its last, so do its places."""
    if not values.dims or values.dims[-1] == 1:
        return routines.search(result, ordered, values, side)
    *others, length = values.dims
    (*row, run), axes = index_over("i", (*others, ceil_div(length, RUN)))
    first, last = run * RUN, minimum(run * RUN + RUN, length) - 1
    code, end = Procedure(), scalar.index(last)

    def key_at(place: Position) -> Scalar:
        return sort_key(values(*row, place))

    def places_of(keys: list[Scalar], start: Position, count: Position) -> list[Scalar]:
        tests = (partial(precedes, ordered, side, key) for key in keys)
        return bisect(code, count, *tests, start=start)

    least, most = (
        code.variable(extreme(key_at(first), key_at(last)))
        for extreme in (scalar.minimum, scalar.maximum)
    )
    start, count, reached = map(code.variable, (0, ordered.dims[0], first))
    with code.repeat_while((reached < end) & (key_at(reached) - least <= most - least)):
        code.let(reached, reached + 1)
    with code.when((reached >= end) & (end - scalar.index(first) >= 2 * IN_STEP)):
        low, high = places_of([least, most], start, count)
        code.let(start, low)
        code.let(count, high - low)
    with code.over(0, ceil_div(last + 1 - first, IN_STEP)) as batch:
        base = batch * IN_STEP + scalar.index(first)
        places = [scalar.minimum(base + number, end) for number in range(IN_STEP)]
        keys = [code.variable(key_at(place)) for place in places]
        for place, found in zip(places, places_of(keys, start, count), strict=True):
            code.write(result, (*row, place), found)
    return [code.nest(axes, result, 400 * minimum(length, RUN))]
