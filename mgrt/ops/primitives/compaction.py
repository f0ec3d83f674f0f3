"""Where the true elements of a mask are. Through `scatter` it would be one task, and far slower."""

from __future__ import annotations

from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Procedure
from mgrt.kernel.scalar import INT64
from mgrt.ops.primitives.rules import Inferred

CHUNK = 512  # elements of the mask in one task

# compact(mask, totals; count): the first `count` true positions of a vector. `totals` has the
# number of true elements before each chunk, and then after the last.


def _infer_compact(sizes: SizeContext, mask: Value, totals: Value, count: Dim) -> Inferred:
    return (count,), INT64


def _compact(result: Array, mask: Array, totals: Array, count: Dim) -> list[Nest]:
    (chunk,), axes = index_over("chunk", [totals.dims[0] - 1])
    code = Procedure()
    position, rank = code.variable(chunk * CHUNK), code.variable(scalar.maximum(totals(chunk), 0))
    end = code.variable(scalar.minimum(totals(chunk + 1), scalar.index(count)))
    # Each position is written, and stays only if it is true, so no branch depends on the mask.
    with code.repeat_while((rank < end) & (position < scalar.index(mask.dims[0]))):
        code.write(result, [rank], position)
        code.let(rank, rank + scalar.cast(mask(position), INT64))
        code.let(position, position + 1)
    return [code.nest(axes, result, 16 * CHUNK)]


compact = Primitive("compact", Kind.ROUTINE, _infer_compact, _compact)
