"""Operators that select elements, or add some at the borders."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Literal

from mgrt import ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import size_max
from mgrt._core.limits import MAX_PARTS, too_many
from mgrt.onnx.known import Known, as_var, is_small, surely
from mgrt.onnx.registry import Ints, Lengths, Operand, converter
from mgrt.ops.arguments import Array, Length, as_axes, as_axis, at_least, same_size

# Exporters spell "to the end" as the largest int64. This is as far, with room for arithmetic.
_FAR = 2**62


def _along(axis: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, part)


@converter("Slice", since=1)
def slice_(
    x: Operand, starts: Lengths, ends: Lengths, axes: Ints | None = None, steps: Ints | None = None
) -> Operand:
    axes = as_axes(range(len(starts)) if axes is None else axes, x.ndim)
    steps = [1] * len(starts) if steps is None else steps
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ModelError("its starts, ends, axes and steps differ in length")
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = _python_slice(x.shape[axis], start, end, step)
    return x[tuple(index)]


def _python_slice(size: Length, start: Length, end: Length, step: int) -> slice:
    start, end = (min(max(n, -_FAR), _FAR) if isinstance(n, int) else n for n in (start, end))
    if step < 0 and surely(lambda: start < 0):
        # Going backwards from before the first element, ONNX starts at it; Python takes nothing.
        start = size_max(start + size, 0)
    return slice(start, end, step)


@converter("Split", since=2, outputs=None)
def split(
    x: Operand,
    split: Lengths | None = None,
    *,
    output_count: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Operand]:
    axis = as_axis(axis, x.ndim)
    size = x.shape[axis]
    if split is None:
        if num_outputs not in (None, output_count):
            raise ModelError(f"num_outputs is {num_outputs}, but it has {output_count} outputs")
        # Only `num_outputs` allows a shorter last part.
        part = -(-size // output_count)
        split = [part] * (output_count - 1) + [
            size - part * (output_count - 1) if num_outputs else part
        ]
    if (
        len(split) != output_count
        or not same_size(sum(split), size)
        or not all(at_least(part, 0) for part in split)
    ):
        raise GraphError(f"cannot split a size of {size} into {output_count} parts of {split}")
    bounds = itertools.pairwise([0, *itertools.accumulate(split)])
    return [x[_along(axis, slice(start, stop))] for start, stop in bounds]


@converter("Gather", since=1)
def gather(x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    axis = as_axis(axis, x.ndim)
    if not (isinstance(indices, Known) and indices.is_constant):
        return ops.take(as_var(x), as_var(indices), axis=axis)
    size, positions = x.shape[axis], indices.elements.ravel().tolist()
    for position in positions:
        if not at_least(size, max(position + 1, -position)):
            raise GraphError(f"index {position} is out of range for an axis of size {size}")
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if len(positions) == 1:
        return x[_along(axis, slice(positions[0], positions[0] + 1 or None))].reshape(shape)
    if isinstance(x, Known) and is_small(shape):
        return Known(x.elements.take(positions, axis), x.dtype).reshape(shape)
    return ops.take(as_var(x), as_var(indices), axis=axis)


@converter("Pad", since=2)
def pad(
    x: Array,
    pads: Lengths,
    value: Array | float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    """Negative pads crop. Only a constant border is added first, and so may itself be cut."""
    axes = as_axes(axes, x.ndim)
    if len(pads) != 2 * len(axes):
        raise ModelError(f"expected {2 * len(axes)} pads, got {len(pads)}")
    by_axis = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    pairs = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths, cuts = ([[size_max(sign * n, 0) for n in pair] for pair in pairs] for sign in (1, -1))
    if mode != "constant":
        x = _crop(x, cuts)
        for size, pair in zip(x.shape, widths, strict=True) if mode != "edge" else ():
            if surely(partial(_repeats_often, size, size_max(*pair))):
                raise too_many(MAX_PARTS, "repeats of an axis in its padding")
        return ops.pad(x, widths, mode)
    fill = (value or 0) if isinstance(value, float | None) else value.reshape(())
    return _crop(ops.pad(x, widths, constant_values=fill), cuts)


def _repeats_often(size: Length, width: Length) -> bool:
    return width > MAX_PARTS * size_max(size, 1)


def _crop(x: Array, cuts: list[list[Length]]) -> Array:
    for axis, (before, after) in enumerate(cuts):
        if not at_least(x.shape[axis], before + after):
            raise GraphError(f"cannot cut {before + after} from axis {axis} of {x.shape}")
        x = x[_along(axis, slice(before, x.shape[axis] - after))]
    return x


@converter("Trilu", since=14)
def triangle(x: Array, k: Array | None = None, *, upper: bool = True) -> Array:
    return (ops.triu if upper else ops.tril)(x, k=0 if k is None else k.reshape(()))
