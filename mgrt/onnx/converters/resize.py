"""Resizing, one axis at a time.

Every coordinate is a fraction of two integers, so that ties round the same way on every device
and an output's length stays a symbolic size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import size_max, size_min
from mgrt._core.limits import MAX_PARTS, check_limit
from mgrt.kernel.scalar import is_float
from mgrt.nn import resizing
from mgrt.onnx.converters.elementwise import saturated
from mgrt.onnx.known import surely
from mgrt.onnx.registry import Floats, Ints, Lengths, converter
from mgrt.ops.arguments import Array, Length, as_axes, at_least
from mgrt.ops.dtypes import widened

Policy = Literal["stretch", "not_larger", "not_smaller"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]

_ROUNDINGS: dict[Rounding, Callable[[Array, Length], Any]] = {
    "floor": lambda a, b: a // b,
    "ceil": lambda a, b: -(-a // b),
    "round_prefer_ceil": lambda a, b: (2 * a + b) // (2 * b),
    "round_prefer_floor": lambda a, b: -((b - 2 * a) // (2 * b)),
}

# The settings under which a whole factor merely repeats each element.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (transformation, rounding)
    for transformation in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


class _Stretch(NamedTuple):
    """An axis that goes from `old` to `new` elements, at a scale of `up / down`."""

    old: Length
    new: Length
    up: Length
    down: Length

    @classmethod
    def by_scale(cls, old: Length, scale: float) -> _Stretch:
        if not 0 < scale < math.inf:
            raise ModelError(f"a scale must be positive, got {scale}")
        # A float32 such as 0.7 stands for the simple fraction beside it: 10 elements become 7.
        simple = Fraction(scale).limit_denominator(1000)
        up, down = (simple if np.float32(simple) == scale else scale).as_integer_ratio()
        return cls(old, old * up // down, up, down)

    def sources(self, transformation: Transformation) -> tuple[Array, Length]:
        """Where each new element lies among the old, as numerators and their denominator."""
        old, new, up, down = self
        index = ops.arange(new, dtype=np.int64)
        if transformation == "align_corners":
            return resizing.corners_aligned(index, old, new)
        if transformation == "asymmetric":
            return index * down, up
        numerators, denominator = resizing.centres_aligned(index, up, down)
        if transformation == "tf_half_pixel_for_nn":
            numerators = numerators + up
        elif transformation == "half_pixel_symmetric":
            numerators = numerators + (old * up - new * down)
        elif transformation == "pytorch_half_pixel":  # a single element is the first
            numerators = numerators * size_min(new - 1, 1)
        return numerators, denominator


@converter("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Floats | None = None,
    sizes: Lengths | None = None,
    *,
    mode: resizing.Mode = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    axes: Ints | None = None,
    antialias: bool = False,
    keep_aspect_ratio_policy: Policy = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
) -> Array:
    axes = as_axes(axes, x.ndim)
    stretches = _stretches(x, axes, scales, sizes, keep_aspect_ratio_policy)
    factors = [resizing.whole_factor(stretch.up, stretch.down) for stretch in stretches]
    repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING
    if repeats and all(factors) and x.ndim > 2 and factors[:2] == [1, 1]:
        return nn.upsample_nearest(x, tuple(factors[2:]))
    dtype, outside = x.dtype, []
    if mode != "nearest" and not is_float(dtype):
        if dtype.kind == "b" or dtype.itemsize > 4:
            raise ModelError(f"{mode} interpolation of {dtype} is not supported")
        x = x.astype(np.float64 if dtype.itemsize == 4 else np.float32)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and (roi is None or roi.shape != (2 * len(axes),)):
        raise ModelError(f"expected a roi of {2 * len(axes)} numbers")
    denominator: Length
    for position, axis in enumerate(axes):
        stretch = stretches[axis]
        if crops and roi is not None:
            numerators, denominator = _cropped(stretch, *ops.unstack(roi[position :: len(axes)])), 1
            beyond = (numerators < 0) | (numerators > stretch.old - 1)
            outside.append(resizing.along(beyond, axis, x.ndim))
        elif factors[axis] != 1:
            numerators, denominator = stretch.sources(coordinate_transformation_mode)
        else:
            continue
        if mode == "nearest":
            x = resizing.take_clamped(x, axis, _ROUNDINGS[nearest_mode](numerators, denominator))
        else:
            pieces = resizing.LINEAR if mode == "linear" else resizing.cubic(cubic_coeff_a)
            shrinks = antialias and 0 < stretch.up < stretch.down
            scale = int(stretch.up) / int(stretch.down) if shrinks else 1
            check_limit(math.ceil(2 * len(pieces) / scale), MAX_PARTS, "taps in its filter")
            x = resizing.interpolate(
                widened(x), axis, numerators, denominator, pieces, scale, exclude_outside
            )
    if x.dtype != dtype:
        x = x.astype(dtype) if is_float(dtype) else saturated(x, None, dtype)
    if outside:
        x = ops.where(
            reduce(ops.logical_or, outside), ops.asarray(extrapolation_value).astype(dtype), x
        )
    return x


def _stretches(
    x: Array, axes: Ints, scales: Floats | None, sizes: Lengths | None, policy: Policy
) -> list[_Stretch]:
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(axes):
        raise ModelError(f"expected either {len(axes)} scales or as many sizes")
    stretches = [_Stretch(size, size, 1, 1) for size in x.shape]
    for axis, scale in zip(axes, scales or (), strict=False):
        stretches[axis] = _Stretch.by_scale(x.shape[axis], scale)
    for axis, size in zip(axes, sizes or (), strict=False):
        if not at_least(size, 0) or surely(partial(_from_nothing, x.shape[axis], size)):
            raise GraphError(f"cannot resize {x.shape} to {sizes}")
        stretches[axis] = _Stretch(x.shape[axis], size, size, x.shape[axis])
    if sizes and policy != "stretch":
        choose = min if policy == "not_larger" else max
        ratio = choose(Fraction(int(stretches[a].new), int(stretches[a].old)) for a in axes)
        for axis in axes:
            old, (up, down) = x.shape[axis], ratio.as_integer_ratio()
            stretches[axis] = _Stretch(old, (2 * old * up + down) // (2 * down), up, down)
    return stretches


def _from_nothing(old: Length, new: Length) -> bool:
    return old == 0 and new != 0


def _cropped(stretch: _Stretch, start: Array, end: Array) -> Array:
    """Where each new element lies among the old, between two fractions of the axis."""
    start, end = start.astype(np.float64), end.astype(np.float64)
    index = ops.arange(stretch.new, dtype=np.float64)
    # A single element lies in the middle. There is no branch, as only a run may know the size.
    share = (2 * index + size_max(2 - stretch.new, 0)) / (2 * size_max(stretch.new - 1, 1))
    return (start + share * (end - start)) * (stretch.old - 1)


@converter("Resize", since=10, until=10)
@converter("Upsample", since=7, until=9)
def resize_by_scales(
    x: Array, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Array:
    """The nearest element is the one below on an axis that grows, and else the one above."""
    steps: list[tuple[Rounding, list[float]]] = [
        ("ceil", [min(scale, 1.0) for scale in scales]),
        ("floor", [max(scale, 1.0) for scale in scales]),
    ]
    for rounding, part in steps:
        x = resize(
            x,
            scales=part,
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode=rounding,
        )
    return x
