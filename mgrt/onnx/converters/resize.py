"""Resizing, one axis at a time.

Every coordinate is a fraction of two integers, so that ties round the same way on every device
and an output's length stays a symbolic size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from mgrt import nn, ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import size_max
from mgrt.kernel.scalar import is_float
from mgrt.onnx.registry import Floats, Ints, Lengths, Unread, converter
from mgrt.ops.arguments import Array, Length, as_axes

Mode = Literal["nearest", "linear"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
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

    @property
    def whole_factor(self) -> int:
        """The scale, if it is the same whole number at every run-time size; else 0."""
        factor = self.up // size_max(self.down, 1)
        if not isinstance(factor, int):
            return 0
        rest = self.up - factor * self.down
        return factor if isinstance(rest, int) and rest == 0 else 0

    def sources(self, transformation: Transformation) -> tuple[Array, Length]:
        """Where each new element lies among the old, as numerators and their denominator."""
        old, new, up, down = self
        index = ops.arange(new, dtype=np.int64)
        if transformation == "align_corners":
            return index * (old - 1), size_max(new - 1, 1)
        if transformation == "asymmetric" or (transformation == "pytorch_half_pixel" and new == 1):
            return index * down, up
        shift = 0 if transformation == "tf_half_pixel_for_nn" else -up
        if transformation == "half_pixel_symmetric":
            shift += old * up - new * down
        return (2 * index + 1) * down + shift, 2 * up


@converter("Resize", since=11)
def resize(
    x: Array,
    roi: Unread | None = None,
    scales: Floats | None = None,
    sizes: Lengths | None = None,
    *,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Transformation = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    axes: Ints | None = None,
    antialias: Literal[0] = 0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> Array:
    """`roi` and the last three attributes make no difference in the supported modes."""
    axes = as_axes(axes, x.ndim)
    if bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(axes):
        raise ModelError(f"expected either {len(axes)} scales or as many sizes")
    stretches = [_Stretch(size, size, 1, 1) for size in x.shape]
    for axis, scale in zip(axes, scales or (), strict=False):
        stretches[axis] = _Stretch.by_scale(x.shape[axis], scale)
    for axis, size in zip(axes, sizes or (), strict=False):
        if size < 0 or (size != 0 and x.shape[axis] == 0):
            raise GraphError(f"cannot resize {x.shape} to {sizes}")
        stretches[axis] = _Stretch(x.shape[axis], size, size, x.shape[axis])

    factors = [stretch.whole_factor for stretch in stretches]
    repeats = mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING
    if repeats and all(factors) and x.ndim > 2 and factors[:2] == [1, 1]:
        return nn.upsample_nearest(x, tuple(factors[2:]))
    for axis, stretch in enumerate(stretches):
        if factors[axis] != 1:
            numerators, denominator = stretch.sources(coordinate_transformation_mode)
            if mode == "linear":
                x = _interpolate(x, axis, numerators, denominator)
            else:
                x = _take_clamped(x, axis, _ROUNDINGS[nearest_mode](numerators, denominator))
    return x


def _take_clamped(x: Array, axis: int, indices: Array) -> Array:
    return ops.take(x, ops.minimum(ops.maximum(indices, 0), x.shape[axis] - 1), axis=axis)


def _interpolate(x: Array, axis: int, numerators: Array, denominator: Length) -> Array:
    if not is_float(x.dtype):
        raise ModelError(f"linear interpolation of {x.dtype} is not supported")
    below = numerators // denominator
    weights = ((numerators % denominator).astype(np.float64) / denominator).astype(x.dtype)
    weights = weights.reshape((*weights.shape, *[1] * (x.ndim - axis - 1)))
    low, high = _take_clamped(x, axis, below), _take_clamped(x, axis, below + 1)
    return (1 - weights) * low + weights * high


@converter("Resize", since=10, until=10)
@converter("Upsample", since=7, until=9)
def resize_by_scales(x: Array, scales: Floats, *, mode: Mode = "nearest") -> Array:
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
