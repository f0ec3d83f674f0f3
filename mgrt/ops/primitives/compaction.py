"""Where the true elements of a mask are. Through `scatter` it would be one task, and far slower."""

from __future__ import annotations

from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt.kernel import Dim, routines
from mgrt.kernel.scalar import INT64
from mgrt.ops.primitives.rules import Inferred

CHUNK = routines.COMPACT_CHUNK

# compact(mask, totals; count): the first `count` true positions of a vector. `totals` has the
# number of true elements before each chunk, and then after the last.


def _infer_compact(sizes: SizeContext, mask: Value, totals: Value, count: Dim) -> Inferred:
    return (count,), INT64


compact = Primitive("compact", Kind.ROUTINE, _infer_compact, routines.compact)
