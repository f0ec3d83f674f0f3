"""Reductions over whole axes. Half types accumulate in float32."""

from __future__ import annotations

import math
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


def _product_of_others(x: Any, axes: tuple[int, ...]) -> Any:
    """Of those before times those after. The whole product may be 0 or infinite when it is not."""
    xp, last = x.__array_namespace__(), range(-len(axes), 0)
    moved = xp.moveaxis(x, axes, last)
    kept = x.ndim - len(axes)
    rows = xp.reshape(moved, (*moved.shape[:kept], math.prod(moved.shape[kept:])))

    def before(factors: Any) -> Any:
        return xp.cumulative_prod(factors, -1, include_initial=True)[..., :-1]

    others = before(rows) * xp.flip(before(xp.flip(rows, -1)), -1)
    return xp.moveaxis(xp.reshape(others, moved.shape), last, axes)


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
    kept = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.dims))
    grad = reshape.apply((grad,), (kept,))
    if kind == "sum":
        return broadcast.apply((grad,), (x.dims,))
    wide = np.promote_types(dtype, scalar.FLOAT32)
    if kind == "prod":
        return grad * _product_of_others(x.astype(wide), axes)
    # Equal extremes share it evenly.
    chosen = x == reshape.apply((y,), (kept,))
    count = reduce.apply((chosen,), ("sum", axes, True, wide))
    return where(chosen, grad / count, 0)


reduce: Primitive = Primitive(
    "reduce", Kind.REDUCTION, _infer_reduce, _reduce_body, vjp=_reduce_vjp
)
