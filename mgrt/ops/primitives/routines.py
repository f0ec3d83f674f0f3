"""Primitives that run as sequential code: their body is `body(result, *operands, *attributes)`."""

from __future__ import annotations

from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.var import Var
from mgrt.kernel import routines
from mgrt.kernel.routines import Extreme, ScatterKind
from mgrt.kernel.scalar import INT64, ReductionKind
from mgrt.ops.primitives.movement import take
from mgrt.ops.primitives.reductions import reduce
from mgrt.ops.primitives.rules import Inferred, common_dtype

# scatter(x, indices, updates; axis, kind): x, with `take(x, indices, axis)` combined with the
# updates, one index after another.


def _infer_scatter(
    sizes: SizeContext, x: Value, indices: Value, updates: Value, axis: int, kind: ScatterKind
) -> Inferred:
    dims, _ = take.infer(sizes, x, indices, axis)
    if len(dims) != len(updates.dims) or not all(map(sizes.require_equal, dims, updates.dims)):
        raise GraphError(f"the updates need the shape {dims}, not {updates.dims}")
    return x.dims, common_dtype(x, updates)


def _scatter_vjp(
    grad: Var, x: Var, indices: Var, updates: Var, y: Var, axis: int, kind: ScatterKind
) -> tuple[Var | None, ...]:
    xp = grad.__array_namespace__()

    def taken(values: Var) -> Any:
        return take.apply((values, indices), (axis,))

    def scattered(base: Var, values: Var, kind: ScatterKind) -> Any:
        return scatter.apply((base, indices, values), (axis, kind))

    if kind == "sum":
        return grad, None, taken(grad)
    if kind == "set":
        turns = xp.reshape(xp.arange(updates.size), updates.shape)
        last = scattered(xp.full_like(x, -1, dtype=INT64), turns, "set")
        return xp.where(last < 0, grad, 0), None, xp.where(taken(last) == turns, taken(grad), 0)
    if kind == "prod":
        # Each factor's derivative is the product of the others, of which one zero is the most.
        zero, one = xp.astype(updates == 0, INT64), xp.where(updates == 0, 1, updates)
        zeros = scattered(xp.zeros_like(x, dtype=INT64), zero, "sum")
        rest = grad * scattered(xp.ones_like(x), one, "prod")
        others = xp.where(taken(zeros) == zero, taken(rest * x) / one, 0)
        return xp.where(zeros == 0, rest, 0), None, others
    kept, won = (xp.astype(equal, grad.dtype) for equal in (x == y, updates == taken(y)))
    share = grad / scattered(kept, won, "sum")
    return share * kept, None, taken(share) * won


scatter: Primitive = Primitive(
    "scatter", Kind.ROUTINE, _infer_scatter, routines.scatter, vjp=_scatter_vjp
)


# accumulate(x; kind, axis): the inclusive scan.


def _infer_accumulate(sizes: SizeContext, x: Value, kind: ReductionKind, axis: int) -> Inferred:
    return x.dims, x.dtype


def _accumulate_vjp(grad: Var, x: Var, y: Var, kind: ReductionKind, axis: int) -> Var:
    xp = grad.__array_namespace__()

    def scanned(values: Var, kind: ReductionKind) -> Any:
        return accumulate.apply((values,), (kind, axis))

    def sum_from_here(values: Var) -> Any:
        return xp.flip(scanned(xp.flip(values, axis=axis), "sum"), axis=axis)

    if kind not in ("sum", "prod"):
        raise GraphError(f"a running {kind} has no gradient")
    result: Var = sum_from_here(grad)
    if kind == "prod":
        # Past the first zero nothing matters; at it, the products count as if it were one.
        zeros = scanned(xp.astype(x == 0, INT64), "sum")
        first = (x == 0) & (zeros == 1)
        at_zero = xp.where(first, sum_from_here(grad * scanned(xp.where(first, 1, x), "prod")), 0)
        result = xp.where(zeros == 0, sum_from_here(grad * y) / xp.where(x == 0, 1, x), at_zero)
    return result


accumulate: Primitive = Primitive(
    "accumulate", Kind.ROUTINE, _infer_accumulate, routines.accumulate, vjp=_accumulate_vjp
)


# sort(x; axis) and argsort(x; axis): ascending and stable, with NaNs last.


def _infer_sort(sizes: SizeContext, x: Value, axis: int) -> Inferred:
    return x.dims, x.dtype


def _infer_argsort(sizes: SizeContext, x: Value, axis: int) -> Inferred:
    return x.dims, INT64


def _sort_vjp(grad: Var, x: Var, y: Var, axis: int) -> Any:
    ranks = argsort.apply((argsort.apply((x,), (axis,)),), (axis,))
    return grad.__array_namespace__().take_along_axis(grad, ranks, axis=axis)


sort = Primitive("sort", Kind.ROUTINE, _infer_sort, routines.sort, vjp=_sort_vjp)
argsort = Primitive("argsort", Kind.ROUTINE, _infer_argsort, routines.argsort)


# search(ordered, values; side): where each value would go in a sorted vector.


def _infer_search(sizes: SizeContext, ordered: Value, values: Value, side: str) -> Inferred:
    common_dtype(ordered, values)
    if len(ordered.dims) != 1 or side not in ("left", "right"):
        raise GraphError(f"cannot search the shape {ordered.dims} from the side {side!r}")
    return values.dims, INT64


search = Primitive("search", Kind.ROUTINE, _infer_search, routines.search)


# locate(x; kind, axes, keepdims): the first place that has a NaN, or else the extreme. It counts
# through one axis, or through all of them in row-major order.


def _infer_locate(
    sizes: SizeContext, x: Value, kind: Extreme, axes: tuple[int, ...], keepdims: bool
) -> Inferred:
    every = tuple(range(len(x.dims)))
    if axes != every and not (len(axes) == 1 and axes[0] in every):
        raise GraphError(f"cannot count through the axes {axes} of the shape {x.dims}")
    return reduce.infer(sizes, x, kind, axes, keepdims, INT64)


locate = Primitive("locate", Kind.ROUTINE, _infer_locate, routines.locate)
