"""A thread for each point, or for several where that keeps more loads in flight."""

from __future__ import annotations

from mgrt._core.sizes import ceil_div, extent_of
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.geometry import RESIDENT_THREADS, VECTOR, is_wide, is_wide_load, span
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel.loops import Nest

THREADS = 128
MANY_WINDOWS = 1024  # on a multiprocessor; with more, a thread takes four
MOST_REPEATED = 128  # operations; a longer body is not waiting for memory


def render(nest: Nest, processors: int) -> Code:
    points = span(nest.axes)
    least = processors * (MANY_WINDOWS if nest.reductions else RESIDENT_THREADS)
    if len(nest.nodes) > MOST_REPEATED or (isinstance(points, int) and points < least):
        return _spread(nest, 1)
    if nest.reductions:
        is_worth_it = isinstance(points, int) and _is_all_wide(nest)
        return _wide(nest) if is_worth_it else _spread(nest, 1)
    return _wide(nest) if _is_all_wide(nest) else _spread(nest, VECTOR)


def _is_all_wide(nest: Nest) -> bool:
    axis = nest.axes[-1]
    loads = (node for node in nest.nodes if node.op == "load" and axis in node.axes)
    return (
        extent_of(axis) % VECTOR == 0
        and all(is_wide(store.position, axis) for store in nest.stores)
        and all(is_wide_load(load, axis) for load in loads)
    )


def _spread(nest: Nest, repeats: int) -> Code:
    """A thread's points lie a block apart, so that a warp's accesses are contiguous."""
    out, points, per_block = KernelWriter(nest), span(nest.axes), THREADS * repeats
    out.await_inputs()
    first = out.let("first", f"(Index){BLOCK} * {per_block} + threadIdx.x")
    with out.when(out.below(first, points, THREADS)):
        if repeats == 1:
            out.bind(nest.axes, first)
            out.store_point(nest.stores)
        else:
            _repeat(out, first, repeats)
    return out.finish(ceil_div(points, per_block), THREADS)


def _repeat(out: KernelWriter, first: str, repeats: int) -> None:
    """Compute all the points before storing any, as a load cannot be moved above a store."""
    nest, points = out.nest, span(out.nest.axes)
    results = [out.array("result", store.value.dtype, repeats) for store in nest.stores]
    with out.unrolled(repeats) as turn:
        point = f"{first} + {turn} * {THREADS}"
        # Past the end it repeats its own first point, which no other thread can have updated.
        out.bind(nest.axes, f"{out.below(point, points, THREADS * repeats)} ? {point} : {first}")
        for store, result in zip(nest.stores, results, strict=True):
            out.line(f"{result}[{turn}] = {out.value(store.value)};")
    with out.unrolled(repeats) as turn:
        point = f"{first} + {turn} * {THREADS}"
        with out.when(out.below(point, points, THREADS * repeats)):
            out.bind(nest.axes, point)
            for store, result in zip(nest.stores, results, strict=True):
                out.store(store, f"{result}[{turn}]")


def _wide(nest: Nest) -> Code:
    """A thread's points are neighbours, and it moves them in single accesses."""
    out, points, per_block = KernelWriter(nest), span(nest.axes), THREADS * VECTOR
    out.await_inputs()
    first = out.let("first", f"(Index){BLOCK} * {per_block} + threadIdx.x * {VECTOR}")
    with out.when(out.below(first, points, per_block)):
        out.bind(nest.axes, first)
        out.store_points(nest.stores, nest.axes, VECTOR, {})
    return out.finish(ceil_div(points, per_block), THREADS)
