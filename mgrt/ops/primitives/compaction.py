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
from mgrt.kernel.scalar import INT64, UINT64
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
    last = code.variable(scalar.minimum(first + CHUNK, scalar.index(count)) - 1)
    reached, beyond = routines.bisect(
        code, ends.dims[0], lambda at: ends(at) <= first, lambda at: ends(at) <= last
    )
    start = code.variable(first)
    with code.over(reached, beyond) as at:
        # Unsigned, so that one comparison keeps even the end of a bad count within the result.
        unsigned = (scalar.bitcast(each, UINT64) for each in (ends(at), last))
        end = code.variable(scalar.bitcast(scalar.minimum(*unsigned), INT64))
        # Two places whatever the count, so that short runs take no branch; later runs mend them.
        code.write(result, [start], at)
        code.write(result, [(start + end) >> 1], at)
        with code.when(end - start > 2), code.over(start + 1, end) as place:
            code.write(result, [place], at)
        code.let(start, end)
    with code.over(start, last + 1) as place:
        code.write(result, [place], beyond)
    return [code.nest(axes, result, 32 * CHUNK)]


sources = Primitive("sources", Kind.ROUTINE, _infer_sources, _sources)
