"""Control flow. `mgrt.transforms.control` traces the blocks."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt.ops.primitives.rules import Inferred

# cond(predicate, *outer values that the blocks read; if_true, if_false): only one block runs.


def _infer_cond(sizes: SizeContext, *arguments: Value | Block) -> list[Inferred]:
    if_true, if_false = (block for block in arguments if isinstance(block, Block))
    for a, b in zip(if_true.results, if_false.results, strict=True):
        alike = a.dtype == b.dtype and len(a.dims) == len(b.dims)
        if not (alike and all(map(sizes.require_equal, a.dims, b.dims))):
            raise GraphError(
                f"one branch gives {a.dtype} {a.dims} where the other gives {b.dtype} {b.dims}"
            )
    return [(value.dims, value.dtype) for value in if_true.results]


cond = Primitive("cond", Kind.CONTROL, _infer_cond)
