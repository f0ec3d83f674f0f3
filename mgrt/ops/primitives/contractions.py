"""Products and sliding windows: the primitives that read each input element many times."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext, as_dim
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import maximum, minimum, product
from mgrt._core.var import Var
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import ReductionKind, Scalar
from mgrt.ops.primitives.elementwise import isnan, where
from mgrt.ops.primitives.movement import positions, update_slice
from mgrt.ops.primitives.reductions import reduce
from mgrt.ops.primitives.rules import Inferred, common_dtype, zeros
from mgrt.ops.primitives.views import broadcast, reshape, strided_slice, transpose


def _times(a: Scalar, b: Scalar) -> Scalar:
    return a & b if a.dtype == scalar.BOOL else scalar.widen(a) * scalar.widen(b)


def _reshaped(x: Var, *dims: Dim) -> Var:
    result: Var = reshape.apply((x,), (dims,))
    return result


def _swapped(x: Var, one: int, other: int) -> Var:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    result: Var = transpose.apply((x,), (tuple(order),))
    return result


# matmul(a, b): both have two axes or more, and the leading ones broadcast.


def _infer_matmul(sizes: SizeContext, a: Value, b: Value) -> Inferred:
    if not sizes.require_equal(a.dims[-1], b.dims[-2]):
        raise GraphError(f"cannot multiply {a.dims} by {b.dims}: the inner sizes differ")
    return (*sizes.broadcast(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]), common_dtype(a, b)


def _matmul_body(site: Site, a: Operand, b: Operand) -> Scalar:
    *batch, row, column = site.index
    depth = b.dims[-2] if isinstance(b.dims[-2], int) else a.dims[-1]
    (inner,), variables = site.axes("k", [depth])
    left = a.broadcast_at((*batch, row, inner), (*site.dims[:-2], *a.dims[-2:]))
    right = b.broadcast_at((*batch, inner, column), (*site.dims[:-2], *b.dims[-2:]))
    return scalar.cast(scalar.reduce("sum", variables, _times(left, right)), site.dtype)


def _matmul_vjp(grad: Var, a: Var, b: Var, y: Var) -> tuple[Var, Var]:
    of_a = matmul.apply((grad, _swapped(b, -1, -2)))
    if b.ndim == 2 < a.ndim:
        # One long sum over the batch, in place of a product for each of its members.
        a, grad = (_reshaped(x, product(x.dims[:-1]), x.dims[-1]) for x in (a, grad))
    return of_a, matmul.apply((_swapped(a, -1, -2), grad))


matmul: Primitive = Primitive(
    "matmul", Kind.CONTRACTION, _infer_matmul, _matmul_body, vjp=_matmul_vjp, inner_axis=-1
)


class Window(NamedTuple):
    """How a window slides over the spatial axes of a (batch, channel, *spatial) tensor."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Index
    after: Index

    def slide(self, sizes: SizeContext, spatial: Index, extents: Index) -> Index:
        """How many places the window takes on each axis."""
        if any(len(field) != len(spatial) for field in (*self, extents)):
            raise GraphError(f"a window of {extents} does not suit the spatial shape {spatial}")
        if min(self.strides + self.dilations, default=1) < 1:
            raise GraphError(f"strides and dilations must be positive, got {self}")
        counts = []
        for size, extent, stride, dilation, before, after in zip(
            spatial, extents, *self, strict=True
        ):
            slack = before + size + after - dilation * (extent - 1) - 1
            if not sizes.require(slack):
                raise GraphError(
                    f"a window of {extents} does not fit in {spatial} with its padding"
                )
            counts.append(maximum(slack // stride + 1, 1))
        return tuple(counts)

    def locate(self, places: Index, taps: Index, spatial: Index) -> tuple[list[Dim], list[Dim]]:
        """Where a tap falls, and the guards that fail if that is in the padding."""
        index: list[Dim] = []
        guards: list[Dim] = []
        for place, tap, size, stride, dilation, before, after in zip(
            places, taps, spatial, *self, strict=True
        ):
            index.append(place * stride + tap * dilation - before)
            guards += [index[-1]] * (before != 0) + [size - 1 - index[-1]] * (after != 0)
        return index, guards


# convolution(x, weights; window, groups): weights are (output, input / groups, *extents).


def _infer_convolution(
    sizes: SizeContext, x: Value, weights: Value, window: Window, groups: int
) -> Inferred:
    if len(x.dims) < 2 or len(weights.dims) != len(x.dims):
        raise GraphError(f"the input {x.dims} and the weights {weights.dims} need the same rank")
    outputs, inputs, *extents = weights.dims
    if not (
        groups > 0
        and sizes.require_equal(x.dims[1], inputs * groups)
        and sizes.require_equal(outputs % groups, 0)
    ):
        raise GraphError(
            f"weights {weights.dims} in {groups} groups do not suit the input {x.dims}"
        )
    places = window.slide(sizes, x.dims[2:], tuple(extents))
    return (x.dims[0], outputs, *places), common_dtype(x, weights)


def _convolution_body(
    site: Site, x: Operand, weights: Operand, window: Window, groups: int
) -> Scalar:
    image, output, *places = site.index
    outputs, inputs, *extents = weights.dims
    (*taps, channel), variables = site.axes("k", [*extents, inputs])
    spatial, guards = window.locate(tuple(places), tuple(taps), x.dims[2:])
    group = output // (outputs // groups) if groups > 1 and outputs != 0 else 0
    term = _times(
        x.at((image, group * inputs + channel, *spatial), guards),
        weights.at((output, channel, *taps)),
    )
    return scalar.cast(scalar.reduce("sum", variables, term, guards), site.dtype)


def _convolve(x: Var, weights: Var, window: Window, groups: int) -> Var:
    """A convolution whose padding may be negative, which cuts that much off `x`."""
    cuts = [[maximum(-width, 0) for width in side] for side in (window.before, window.after)]
    lengths = (size - a - b for size, a, b in zip(x.dims[2:], *cuts, strict=True))
    x = strided_slice.apply((x,), ((0, 0, *cuts[0]), (1,) * x.ndim, (*x.dims[:2], *lengths)))
    before, after = (tuple(maximum(width, 0) for width in side) for side in window[2:])
    result: Var = convolution.apply((x, weights), (Window(*window[:2], before, after), groups))
    return result


def _channels_swapped(x: Var, groups: int) -> Var:
    """From the shape (groups * a, b, ...) to (groups * b, a, ...)."""
    first, second, *rest = x.dims
    apart = _swapped(_reshaped(x, groups, first // groups, second, *rest), 1, 2)
    return _reshaped(apart, groups * second, first // groups, *rest)


class _Phase(NamedTuple):
    """Along one axis, the input positions that are equal modulo the stride, and their taps."""

    start: Dim
    last_tap: Dim
    tap_step: int
    taps: Dim
    dilation: int
    before: Dim
    after: Dim


def _phases(
    sizes: SizeContext, size: Dim, places: Dim, extent: Dim, stride: int, dilation: int, before: Dim
) -> Iterator[_Phase]:
    common = math.gcd(stride, dilation)
    period, spacing = stride // common, dilation // common
    for tap in range(period):
        taps, offset = (extent - 1 - tap) // period + 1, tap * dilation - before
        reach = (taps - 1) * spacing
        # The full convolution's element q belongs at the position offset + stride * q.
        first = maximum(-(offset // stride), 0)
        end = minimum((size - 1 - offset) // stride + 1, places + reach)
        if sizes.require(taps - 1) and sizes.require(end - first - 1):
            start, last_tap = offset + stride * first, tap + (taps - 1) * period
            yield _Phase(start, last_tap, -period, taps, spacing, reach - first, end - places)


def _input_gradient(grad: Var, x: Var, weights: Var, window: Window, groups: int) -> Var:
    """One convolution of stride 1 for each phase, so that no work is spent on inserted zeros."""
    weights, total, ones = _channels_swapped(weights, groups), zeros(x), (1,) * (x.ndim - 2)
    axes = zip(x.dims[2:], grad.dims[2:], weights.dims[2:], *window[:3], strict=True)
    for phases in itertools.product(*(_phases(x.graph.sizes, *axis) for axis in axes)):
        starts, last_taps, tap_steps, taps, *geometry = list(zip(*phases, strict=True)) or [()] * 7
        chosen = (0, 0, *last_taps), (1, 1, *tap_steps), (*weights.dims[:2], *taps)
        flipped = strided_slice.apply((weights,), chosen)
        part = _convolve(grad, flipped, Window(ones, *geometry), groups)
        if part.dims == x.dims:
            return part
        total = update_slice.apply((total, part), ((0, 0, *starts), (1, 1, *window.strides)))
    return total


def _weights_gradient(grad: Var, x: Var, weights: Var, window: Window, groups: int) -> Var:
    """The gradient slides over the input, with the batch in the place of the channels."""
    after = tuple(
        (extent - 1) * dilation + (places - 1) * stride + 1 - before - size
        for size, places, extent, stride, dilation, before in zip(
            x.dims[2:], grad.dims[2:], weights.dims[2:], *window[:3], strict=True
        )
    )
    images = _swapped(_channels_swapped(_swapped(x, 0, 1), groups), 0, 1)
    sliding = Window(window.dilations, window.strides, window.before, after)
    total = _swapped(_convolve(images, _swapped(grad, 0, 1), sliding, groups), 0, 1)
    return _reshaped(total, *weights.dims)


def _convolution_vjp(
    grad: Var, x: Var, weights: Var, y: Var, window: Window, groups: int
) -> tuple[Var, Var]:
    window = Window(*(tuple(map(as_dim, field)) for field in window))
    arguments = grad, x, weights, window, groups
    return _input_gradient(*arguments), _weights_gradient(*arguments)


convolution: Primitive = Primitive(
    "convolution",
    Kind.CONTRACTION,
    _infer_convolution,
    _convolution_body,
    vjp=_convolution_vjp,
    inner_axis=1,
)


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
    shares = broadcast.apply((_reshaped(grad, *y.dims, *ones),), ((*y.dims, *taps),))
    if kind != "sum":
        # Of equal extremes, the first under the window takes it all.
        seen = unfold.apply((x,), (extents, window))
        is_extreme = (seen == _reshaped(y, *y.dims, *ones)) | isnan(seen)
        if any(as_dim(width) != 0 for width in window.before + window.after):
            is_extreme &= unfold.apply((zeros(x) == 0,), (extents, window))
        numbers = positions.apply((zeros(x, (product(taps),)),), (0,)).astype(scalar.INT32)
        numbers = _reshaped(numbers, *taps)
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
