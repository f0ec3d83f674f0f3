"""Reductions over whole axes. Half types accumulate in float32."""

from __future__ import annotations

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import product
from mgrt.kernel import scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import ReductionKind, Scalar
from mgrt.ops.primitives.rules import Inferred

# reduce(x; kind, axes, keepdims, dtype): x is cast to dtype first. The axes are sorted.


def _infer_reduce(
    sizes: SizeContext,
    x: Value,
    kind: ReductionKind,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: np.dtype,
) -> Inferred:
    needs_elements = kind in ("max", "min") and dtype != scalar.BOOL
    if needs_elements and not sizes.require(product(x.dims[axis] for axis in axes) - 1):
        raise GraphError(f"the {kind} over axes {axes} of the shape {x.dims} has no elements")
    kept = ((1 if axis in axes else dim, axis) for axis, dim in enumerate(x.dims))
    return tuple(dim for dim, axis in kept if keepdims or axis not in axes), dtype


def _reduce_body(
    site: Site,
    x: Operand,
    kind: ReductionKind,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: np.dtype,
) -> Scalar:
    inner, variables = site.axes("r", [x.dims[axis] for axis in axes])
    outer = [at for axis, at in enumerate(site.index) if not (keepdims and axis in axes)]
    sources = iter(outer), iter(inner)
    term = x.at([next(sources[axis in axes]) for axis in range(len(x.dims))])
    term = scalar.widen(scalar.cast(term, dtype))
    return scalar.cast(scalar.reduce(kind, variables, term), dtype)


reduce = Primitive("reduce", Kind.REDUCTION, _infer_reduce, _reduce_body)
