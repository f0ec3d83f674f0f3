"""Choosing among `count` items, as their int64 indices."""

from __future__ import annotations

import math

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_size, size_max, size_min
from mgrt.ops import (
    arange,
    argsort,
    astype,
    cumulative_sum,
    finfo,
    maximum,
    reshape,
    searchsorted,
    take,
    top_k,
)
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    ShapeLike,
    as_array,
    at_least,
    device_of,
    fused,
    same_shape,
)
from mgrt.ops.dtypes import as_real, float64, int64
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.primitives.elementwise import where
from mgrt.ops.selection import scatter
from mgrt.random import draws
from mgrt.random.streams import fresh_words, outline_of_draw

# A chain of swaps is about log(count) long; the odds of one beyond 2**7 are far below 2**-64.
_DOUBLINGS = 7


@fused
def permutation(state: Array, count: Length) -> Array:
    return argsort(fresh_words(state, outline_of_draw(state, count))[0])


@fused
def indices(
    state: Array, count: Length, size: ShapeLike | None, p: ArrayLike, replace: bool
) -> Array:
    count, shaped = as_size(count), outline_of_draw(state, size)
    if not at_least(count, size_min(shaped.size, 1) if replace else shaped.size):
        how = "" if replace else " without replacement"
        raise GraphError(f"cannot choose {shaped.size} of {count} items{how}")
    if replace and p is None:
        return draws.integers(state, shaped.shape, 0, size_max(count, 1), int64, False)
    if replace:
        totals = cumulative_sum(_probabilities(p, count))
        # The last is left out, so that not even refused probabilities give an index beyond it.
        shares = draws.random(state, shaped.shape, float64)
        return searchsorted(totals[:-1] / totals[-1], shares, "right")
    if p is None:
        return reshape(_first_of_shuffle(state, count, shaped.size), shaped.shape)
    chances = _probabilities(p, count)
    too_few = (chances > 0).sum() < shaped.size
    chances = refusing(chances, too_few, "too few of the probabilities are above zero")
    # Efraimidis and Spirakis: those whose exponential waits end first.
    waits = draws.exponential(state, count, 1.0, float64)
    keys = where(chances > 0, chances / waits, 0)
    return reshape(top_k(keys, shaped.size).indices, shaped.shape)


def _first_of_shuffle(state: Array, count: Length, length: Length) -> Array:
    """The first steps of Fisher and Yates's shuffle, all at once, at a cost that `count` is not in.

    Step `i` swaps the places `i` and `targets[i]`, and its result is what was at the second.
    """
    steps = arange(length, device=device_of(state))
    targets = draws.integers(state, None, steps, count, int64, False)
    # What step `i` moves away is what the last step that aimed at `i` did, or else `i` itself.
    aimed_at = where((targets < length) & (targets != steps), targets, length)
    moved = scatter(arange(length + 1, device=device_of(state)), aimed_at, steps, 0)
    for _ in range(_DOUBLINGS):
        moved = take(moved, moved)
    # A step finds what the one before it with the same target moved there, or else the target.
    order = argsort(targets)
    aims, earlier = take(targets, order), take(order, maximum(steps - 1, 0))
    found = where((steps > 0) & (take(targets, earlier) == aims), take(moved, earlier), aims)
    return scatter(order, order, found, 0)


def _probabilities(p: ArrayLike, count: Length) -> Array:
    given = as_real(as_array(p))
    if not same_shape(given.shape, (count,)):
        raise GraphError(f"expected {count} probabilities, got the shape {given.shape}")
    chances = astype(given, float64)
    right = (chances >= 0).all() & (abs(chances.sum() - 1) <= math.sqrt(finfo(given).eps))
    checked: Array = refusing(chances, ~right, "probabilities must sum to 1, and none be negative")
    return checked
