"""Products and sliding windows: the primitives that read each input element many times."""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import maximum
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import ReductionKind, Scalar
from mgrt.ops.primitives.rules import Inferred, common_dtype


def _times(a: Scalar, b: Scalar) -> Scalar:
    return a & b if a.dtype == scalar.BOOL else scalar.widen(a) * scalar.widen(b)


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


matmul = Primitive("matmul", Kind.CONTRACTION, _infer_matmul, _matmul_body, inner_axis=-1)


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


convolution = Primitive(
    "convolution", Kind.CONTRACTION, _infer_convolution, _convolution_body, inner_axis=1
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


pool = Primitive("pool", Kind.CONTRACTION, _infer_pool, _pool_body)
