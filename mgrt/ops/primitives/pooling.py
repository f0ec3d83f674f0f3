"""Reductions under a sliding window, and the two primitives that their gradients need."""

from __future__ import annotations

from typing import Any

from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext, as_dim
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import product
from mgrt._core.var import Var
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import ReductionKind, Scalar
from mgrt.ops.primitives.elementwise import isnan, where
from mgrt.ops.primitives.movement import positions
from mgrt.ops.primitives.reductions import reduce
from mgrt.ops.primitives.rules import Inferred, zeros
from mgrt.ops.primitives.views import (
    broadcast,
    reshaped,
)
from mgrt.ops.primitives.windows import Window

# pool(x; kind, extents, window): the padding is left out of the sum or maximum.


def _infer_pool(
    sizes: SizeContext, x: Value, kind: ReductionKind, extents: Index, window: Window
) -> Inferred:
    return (*x.dims[:2], *window.slide(sizes, x.dims[2:], extents)), x.dtype


def _pool_body(
    site: Site, x: Operand, kind: ReductionKind, extents: Index, window: Window
) -> Scalar:
    taps, variables = site.axes("k", extents)
    spatial, guards = window.locate(site.index[2:], taps, x.dims[2:])
    term = scalar.widen(x.at((*site.index[:2], *spatial), guards))
    return scalar.cast(scalar.reduce(kind, variables, term, guards), site.dtype)


def _pool_vjp(
    grad: Var, x: Var, y: Var, kind: ReductionKind, extents: Index, window: Window
) -> Any:
    taps, ones = tuple(map(as_dim, extents)), (1,) * len(extents)
    shares = broadcast.apply((reshaped(grad, *y.dims, *ones),), ((*y.dims, *taps),))
    if kind != "sum":
        # Of equal extremes, the first under the window takes it all.
        seen = unfold.apply((x,), (extents, window))
        is_extreme = (seen == reshaped(y, *y.dims, *ones)) | isnan(seen)
        if any(as_dim(width) != 0 for width in window.before + window.after):
            is_extreme &= unfold.apply((zeros(x) == 0,), (extents, window))
        numbers = positions.apply((zeros(x, (product(taps),)),), (0,)).astype(scalar.INT32)
        numbers = reshaped(numbers, *taps)
        candidates = where(is_extreme, numbers, scalar.INT32.type(2**31 - 1))
        axes = tuple(range(y.ndim, shares.ndim))
        first = reduce.apply((candidates,), ("min", axes, True, scalar.INT32))
        shares = where(numbers == first, shares, 0)
    return fold.apply((shares,), (x.dims, window))


pool = Primitive("pool", Kind.CONTRACTION, _infer_pool, _pool_body, vjp=_pool_vjp)


# unfold(x; extents, window): (batch, channel, *places, *taps), with zeros for the padding.


def _infer_unfold(sizes: SizeContext, x: Value, extents: Index, window: Window) -> Inferred:
    return (*x.dims[:2], *window.slide(sizes, x.dims[2:], extents), *extents), x.dtype


def _unfold_body(site: Site, x: Operand, extents: Index, window: Window) -> Scalar:
    rank = len(x.dims)
    spatial, guards = window.locate(site.index[2:rank], site.index[rank:], x.dims[2:])
    element = x.at((*site.index[:2], *spatial), guards)
    return scalar.select(scalar.inside(guards), element, scalar.const(0, site.dtype))


unfold: Primitive = Primitive(
    "unfold",
    Kind.MOVEMENT,
    _infer_unfold,
    _unfold_body,
    vjp=lambda grad, x, y, extents, window: fold.apply((grad,), (x.dims, window)),
)


# fold(x; dims, window): the adjoint of unfold, which sums all that was taken from each position.


def _infer_fold(sizes: SizeContext, x: Value, dims: Index, window: Window) -> Inferred:
    return dims, x.dtype


def _fold_body(site: Site, x: Operand, dims: Index, window: Window) -> Scalar:
    counts, extents = x.dims[2 : len(dims)], x.dims[len(dims) :]
    # Without dilation, every stride-th tap falls on a position. With it, each must be tried.
    steps = [s if d == 1 else 1 for s, d in zip(window.strides, window.dilations, strict=True)]
    turns, variables = site.axes(
        "k", [-(-n // step) for n, step in zip(extents, steps, strict=True)]
    )
    places: list[Dim] = []
    taps: list[Dim] = []
    guards: list[Dim] = []
    for at, turn, count, extent, stride, dilation, before in zip(
        site.index[2:], turns, counts, extents, *window[:3], strict=True
    ):
        if dilation == 1:
            place, tap = (at + before) // stride - turn, (at + before) % stride + turn * stride
            guards += [place, count - 1 - place, extent - 1 - tap]
        else:
            distance = at + before - turn * dilation
            place, tap = distance // stride, turn
            guards += [distance, count - 1 - place, -(distance % stride)]
        places.append(place)
        taps.append(tap)
    term = scalar.widen(x.at((*site.index[:2], *places, *taps), guards))
    return scalar.cast(scalar.reduce("sum", variables, term, guards), site.dtype)


fold: Primitive = Primitive(
    "fold",
    Kind.CONTRACTION,
    _infer_fold,
    _fold_body,
    vjp=lambda grad, x, y, dims, window: unfold.apply((grad,), (x.dims[y.ndim :], window)),
)
