"""Positions that counts select: of a mask's true elements, and of the sources of a repetition.

Through `scatter` each would be one task, and far slower.
"""

from __future__ import annotations

from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import ceil_div
from mgrt.kernel import Dim, routines, scalar
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Procedure
from mgrt.kernel.scalar import INT64
from mgrt.ops.primitives.rules import Inferred

CHUNK = routines.COMPACT_CHUNK

# compact(mask, totals; count): the first `count` true positions of a vector. `totals` has the
# number of true elements before each chunk, and then after the last.


def _infer_compact(sizes: SizeContext, mask: Value, totals: Value, count: Dim) -> Inferred:
    return (count,), INT64


compact = Primitive("compact", Kind.ROUTINE, _infer_compact, routines.compact)


# sources(ends; count): for each of `count` places, how many of the ascending `ends` it has reached.


def _infer_sources(sizes: SizeContext, ends: Value, count: Dim) -> Inferred:
    return (count,), INT64


def _sources(result: Array, ends: Array, count: Dim) -> list[Nest]:
    (chunk,), axes = index_over("chunk", [ceil_div(count, CHUNK)])
    code = Procedure()
    first = code.variable(chunk * CHUNK)
    last = code.variable(scalar.minimum(first + CHUNK, scalar.index(count)))
    # Each end marks its place, and the marks then run on, so no branch depends on the counts.
    with code.over(first, last) as place:
        code.write(result, [place], scalar.const(0, INT64))
    reached, beyond = routines.bisect(
        code, ends.dims[0], lambda at: ends(at) <= first, lambda at: ends(at) < last
    )
    with code.over(reached, beyond) as at:
        code.write(result, [scalar.minimum(scalar.maximum(ends(at), first), last - 1)], at + 1)
    with code.over(first, last) as place:
        code.let(reached, scalar.maximum(reached, result(place)))
        code.write(result, [place], reached)
    return [code.nest(axes, result, 32 * CHUNK)]


sources = Primitive("sources", Kind.ROUTINE, _infer_sources, _sources)
