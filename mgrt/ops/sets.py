"""The distinct elements of an array. How many there are depends on the data."""

from __future__ import annotations

import math
from typing import NamedTuple

from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    as_array,
    device_of,
    fused,
)
from mgrt.ops.cumulative import cumulative_sum, diff
from mgrt.ops.dynamic import flat_nonzero
from mgrt.ops.manipulation import narrow, reshape, take
from mgrt.ops.padding import pad
from mgrt.ops.ranges import arange
from mgrt.ops.selection import scatter
from mgrt.ops.sorting import argsort, sort


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _starts_a_run(ordered: Array) -> Array:
    (length,) = ordered.shape
    before = narrow(pad(ordered, (1, 0)), 0, 0, length)
    return (ordered != before) | (arange(length, device=device_of(ordered)) == 0)


def _distinct(ordered: Array) -> tuple[Array, Array]:
    """The first of each run of equal elements, and where it is."""
    starts = flat_nonzero(_starts_a_run(ordered))
    return take(ordered, starts), starts


@fused
def unique_values(x: ArrayLike, /) -> Array:
    """The distinct elements, in ascending order. Every NaN is distinct."""
    return _distinct(sort(reshape(x, -1)))[0]


@fused
def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """`unique_values`, and how often each occurs."""
    flat = reshape(x, -1)
    values, starts = _distinct(sort(flat))
    return UniqueCounts(values, diff(starts, append=flat.shape[0]))


@fused
def unique_all(x: ArrayLike, /) -> UniqueAll:
    """`unique_counts`, the flat index at which each first occurs, and `unique_inverse`."""
    x = as_array(x)
    flat = reshape(x, -1)
    order = argsort(flat)
    ordered = take(flat, order)
    values, starts = _distinct(ordered)
    inverse = scatter(order, order, cumulative_sum(_starts_a_run(ordered)) - 1, 0)
    counts = diff(starts, append=math.prod(x.shape))
    return UniqueAll(values, take(order, starts), reshape(inverse, x.shape), counts)


@fused
def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """`unique_values`, and for each element of `x` its index among them."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)
