"""Pooling and upsampling, on arrays with the axes (batch, channel, *spatial)."""

from __future__ import annotations

import math

from mgrt._core.guards import size_max, size_min
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.nn.windows import Padding, Steps, Widths, margins, per_axis, reach, spatial_rank
from mgrt.ops.arguments import Array, ArrayLike, as_array, converted, device_of, fused, is_always
from mgrt.ops.manipulation import broadcast_to, repeated
from mgrt.ops.primitives.pooling import pool
from mgrt.ops.primitives.windows import Window


def _geometry(
    x: Array, window: Steps, stride: Steps | None, padding: Padding, dilation: Steps
) -> tuple[tuple[int, ...], Window]:
    rank = spatial_rank(x)
    extents = per_axis(window, rank, "window")
    strides = extents if stride is None else per_axis(stride, rank, "stride")
    return extents, Window(strides, per_axis(dilation, rank, "dilation"), *margins(padding, rank))


def _rounded_up(x: Array, extents: tuple[int, ...], window: Window) -> Window:
    """The window, padded further so that a last place that only partly fits is taken too."""
    widths: Widths = ()
    for size, extent, stride, dilation, before, after in zip(
        x.shape[2:], extents, *window, strict=True
    ):
        span = reach(extent, dilation)
        # But no place starts beyond the input.
        last = size_min(-((span - before - size - after) // stride), (before + size - 1) // stride)
        widths += (size_max(last * stride + span - before - size, after),)
    return window._replace(after=widths)


@fused
def max_pool(
    x: ArrayLike,
    window: Steps,
    *,
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
) -> Array:
    """The largest element under each place of the window. The stride defaults to the window."""
    x = as_array(x)
    extents, given = _geometry(x, window, stride, padding, dilation)
    return pool.apply(
        (x,), ("max", extents, _rounded_up(x, extents, given) if ceil_mode else given)
    )


@fused
def avg_pool(
    x: ArrayLike,
    window: Steps,
    *,
    stride: Steps | None = None,
    padding: Padding = 0,
    dilation: Steps = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean under each place of the window. The stride defaults to the window.

    The padding counts as zeros if `count_include_pad`. What `ceil_mode` adds never counts.
    """
    x = as_array(x)
    extents, given = _geometry(x, window, stride, padding, dilation)
    used = _rounded_up(x, extents, given) if ceil_mode else given
    totals = pool.apply((to_working_float(x),), ("sum", extents, used))

    spatial, uncounted = x.shape[2:], used
    if count_include_pad:
        spatial = tuple(map(sum, zip(given.before, spatial, given.after, strict=True)))
        overhang = tuple(a - b for a, b in zip(used.after, given.after, strict=True))
        uncounted = used._replace(before=(0,) * len(extents), after=overhang)
    if all(is_always(width, 0) for width in uncounted.before + uncounted.after):
        return narrowed(totals / math.prod(extents), x)
    ones = broadcast_to(converted(1, totals.dtype, device_of(x)), (1, 1, *spatial))
    return narrowed(totals / pool.apply((ones,), ("sum", extents, uncounted)), x)


@fused
def upsample_nearest(x: ArrayLike, scales: Steps) -> Array:
    """Each element repeated so many times along each spatial axis."""
    x = as_array(x)
    return repeated(x, (1, 1, *per_axis(scales, spatial_rank(x), "scales")), whole=False)
