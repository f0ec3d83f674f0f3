"""Reductions over whole axes. Half types accumulate in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import product
from mgrt._core.var import Var
from mgrt.kernel import scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import ReductionKind, Scalar
from mgrt.ops.primitives.elementwise import where
from mgrt.ops.primitives.rules import Inferred
from mgrt.ops.primitives.views import broadcast, reshape

# reduce(x; kind, axes, keepdims, dtype, may_be_empty): x is cast to dtype first. The axes are
# sorted. With `may_be_empty`, the extreme of no elements is some number rather than an error.


def _infer_reduce(
    sizes: SizeContext,
    x: Value,
    kind: ReductionKind,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: np.dtype,
    may_be_empty: bool = False,
) -> Inferred:
    needs_elements = kind in ("max", "min") and dtype != scalar.BOOL and not may_be_empty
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
    may_be_empty: bool = False,
) -> Scalar:
    inner, variables = site.axes("r", [x.dims[axis] for axis in axes])
    outer = [at for axis, at in enumerate(site.index) if not (keepdims and axis in axes)]
    sources = iter(outer), iter(inner)
    term = x.at([next(sources[axis in axes]) for axis in range(len(x.dims))])
    term = scalar.widen(scalar.cast(term, dtype))
    return scalar.cast(scalar.reduce(kind, variables, term), dtype)


def _reduce_vjp(
    grad: Var,
    x: Var,
    y: Var,
    kind: ReductionKind,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: np.dtype,
    may_be_empty: bool = False,
) -> Any:
    def over_axes(kind: ReductionKind, terms: Var, dtype: np.dtype = dtype) -> Any:
        return reduce.apply((terms,), (kind, axes, True, dtype))

    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.dims))
    grad = reshape.apply((grad,), (kept,))
    if kind == "sum":
        return broadcast.apply((grad,), (x.dims,))
    if kind == "prod":
        # The product of the others, without dividing by zero. One zero among them stays a factor,
        # for the sake of the second derivative.
        is_zero = x == 0
        nonzero, zero = where(is_zero, 1, x), where(is_zero, x, 0)
        count = over_axes("sum", is_zero, scalar.INT32) - is_zero
        factor = where(count == 0, 1, where(count == 1, over_axes("sum", zero) - zero, 0))
        return grad * factor * (over_axes("prod", nonzero) / nonzero)
    # Equal extremes share it evenly.
    chosen = x == reshape.apply((y,), (kept,))
    count = over_axes("sum", chosen, np.promote_types(dtype, scalar.FLOAT32))
    return where(chosen, grad / count, 0)


reduce: Primitive = Primitive(
    "reduce", Kind.REDUCTION, _infer_reduce, _reduce_body, vjp=_reduce_vjp
)
