"""The convolution, whose two gradients are convolutions too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext, as_dim
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import maximum, minimum
from mgrt._core.var import Var
from mgrt.kernel import Dim, scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import Scalar
from mgrt.ops.primitives.contractions import times
from mgrt.ops.primitives.movement import update_slice
from mgrt.ops.primitives.rules import Inferred, common_dtype, zeros
from mgrt.ops.primitives.views import (
    reshaped,
    strided_slice,
    swapped,
)
from mgrt.ops.primitives.windows import Window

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
    term = times(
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
    apart = swapped(reshaped(x, groups, first // groups, second, *rest), 1, 2)
    return reshaped(apart, groups * second, first // groups, *rest)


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
    images = swapped(_channels_swapped(swapped(x, 0, 1), groups), 0, 1)
    sliding = Window(window.dilations, window.strides, window.before, after)
    total = swapped(_convolve(images, swapped(grad, 0, 1), sliding, groups), 0, 1)
    return reshaped(total, *weights.dims)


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
