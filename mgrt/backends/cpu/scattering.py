"""Scatters that check all their indices with vectors, and then move whole runs of elements."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from mgrt._core.sizes import ceil_div, minimum, product
from mgrt.backends.cpu.callees import Callee, Code
from mgrt.backends.cpu.ir import Value, integer
from mgrt.backends.cpu.target import Target
from mgrt.kernel import Index, routines, scalar
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Procedure, Result, fill
from mgrt.kernel.routines import ScatterKind, updated, wrapped
from mgrt.kernel.scalar import BOOL, INT64, Scalar

RUN = 1024  # neighbours that one task moves for each index
FEW = 4  # this many are moved one by one, without a call


class _Update(NamedTuple):
    kind: ScatterKind
    dtype: np.dtype
    lanes: int


def scatter(
    target: Target,
    result: Result,
    x: Array,
    indices: Array,
    updates: Array,
    axis: int,
    kind: ScatterKind,
) -> list[Nest]:
    targets, sources = (
        _with_one_run(result, axis + 1),
        _with_one_run(updates, axis + len(indices.dims)),
    )
    if targets is None or sources is None:
        return routines.scatter(result, x, indices, updates, axis, kind)
    length, width, dtype = x.dims[axis], targets.dims[-1], x.buffer.dtype

    def highest_position(_: Index) -> Scalar:
        index, axes = index_over("each", indices.dims)
        return scalar.reduce("max", axes, result.checked(wrapped(indices(*index), length), length))

    # A run stops after the kernel whose check fails, and so leaves a buffer in place as it was.
    highest = Array.scratch(INT64, ())
    (*outer, part), axes = index_over("row", (*x.dims[:axis], ceil_div(width, RUN)))
    code = Procedure()
    with code.when(highest() < scalar.index(length)), ExitStack() as loops:
        index = [loops.enter_context(code.over(0, count)) for count in indices.dims]
        to = (*outer, code.variable(wrapped(indices(*index), length)))
        if isinstance(width, int) and width <= FEW:
            for at in range(width):
                new = updated(kind, targets(*to, at), sources(*outer, *index, at))
                code.write(targets, (*to, at), new)
        else:
            code.call(
                Callee(_update_run, _Update(kind, dtype, target.lanes(max(dtype.itemsize, 2)))),
                targets.pointer((*to, part * RUN), writable=True),
                sources.pointer((*outer, *index, part * RUN)),
                minimum(width - part * RUN, RUN),
            )
    work = product(indices.dims) * (32 + 4 * minimum(width, RUN))
    copy = [] if result.buffer is x.buffer else [fill(result, lambda index: x(*index))]
    return [fill(highest, highest_position), *copy, code.nest(axes, result, work)]


def _with_one_run(array: Array, first: int) -> Array | None:
    """The array with its axes from `first` on as one, if they are contiguous."""
    rest = Array(array.buffer, array.dims[first:], array.strides[first:])
    if not rest.is_dense:
        return None
    return Array(
        array.buffer, (*array.dims[:first], product(rest.dims)), (*array.strides[:first], 1)
    )


def _update_run(code: Code, update: _Update, target: Value, source: Value, count: Value) -> None:
    """With ever narrower vectors."""
    kind, dtype, widest = update

    def fits(lanes: int, at: Value) -> Value:
        return code.less(code.add(at, lanes - 1), count)

    def move(lanes: int, at: Value) -> list[Value]:
        old, new = (code.read(pointer, at, dtype, lanes) for pointer in (target, source))
        value = code.express(partial(updated, kind), dtype, old, new)
        code.store(target, at, code.convert("zext", value, "i8") if dtype == BOOL else value)
        return [code.add(at, lanes)]

    at = integer(0)
    for lanes in sorted({widest, min(widest, 4), 1}, reverse=True):
        (at,) = code.repeat_while(partial(fits, lanes), partial(move, lanes), at)
