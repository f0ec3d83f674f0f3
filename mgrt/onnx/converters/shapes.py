"""Operators that read shapes, change them, or make a tensor from one."""

from __future__ import annotations

import math

import numpy as np

from mgrt import ops
from mgrt._core.errors import GraphError, ModelError
from mgrt.kernel.scalar import is_float
from mgrt.onnx.known import Known, as_lengths, as_var, is_small
from mgrt.onnx.registry import Ints, Lengths, Operand, converter
from mgrt.ops.arguments import Array, as_axes, as_axis


@converter("Shape", since=1)
def shape_of(x: Operand, *, start: int = 0, end: int | None = None) -> Known:
    return Known(x.shape[start:end], np.int64)


@converter("Size", since=1)
def size_of(x: Operand) -> Known:
    return Known(math.prod(x.shape), np.int64)


@converter("Reshape", since=5)
def reshape(x: Operand, shape: Lengths, *, allowzero: int = 0) -> Operand:
    if not allowzero:
        if any(size == 0 for size in shape[x.ndim :]):
            raise GraphError(f"a 0 in {shape} copies an axis that {x.shape} does not have")
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if any(size < -1 for size in shape):
        raise GraphError(f"cannot reshape {x.shape} to {shape}")
    return x.reshape(tuple(shape))


@converter("Flatten", since=1)
def flatten(x: Operand, *, axis: int = 1) -> Operand:
    if not -x.ndim <= axis <= x.ndim:
        raise GraphError(f"axis {axis} is out of range for {x.ndim} dimensions")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converter("Squeeze", since=1)
def squeeze(x: Operand, axes: Ints | None = None) -> Operand:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = as_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in axes):
        raise GraphError(f"cannot squeeze the axes {axes} of the shape {x.shape}")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@converter("Unsqueeze", since=1)
def unsqueeze(x: Operand, axes: Ints) -> Operand:
    shape = list(x.shape)
    for axis in sorted(as_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(tuple(shape))


@converter("Transpose", since=1)
def transpose(x: Operand, *, perm: Ints | None = None) -> Operand:
    order = tuple(reversed(range(x.ndim)) if perm is None else perm)
    if isinstance(x, Known):
        return Known(x.elements.transpose(order), x.dtype)
    return ops.permute_dims(x, order)


@converter("Concat", since=4)
def concatenate(*parts: Operand, axis: int) -> Operand:
    axis = as_axis(axis, parts[0].ndim)
    known = [part.elements for part in parts if isinstance(part, Known)]
    if len(known) == len(parts) and is_small([sum(part.size for part in known)]):
        return Known(np.concatenate(known, axis), parts[0].dtype)
    return ops.concat([as_var(part) for part in parts], axis=axis)


@converter("Expand", since=8)
def expand(x: Operand, shape: Lengths) -> Operand:
    """Unlike NumPy's `broadcast_to`, a 1 in the shape keeps the size of the input."""
    rank = max(x.ndim, len(shape))
    old, new = ((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (x.shape, shape))
    target = tuple(kept if size == 1 else size for kept, size in zip(old, new, strict=True))
    if isinstance(x, Known) and is_small(target):
        return Known(np.broadcast_to(x.elements, [int(size) for size in target]), x.dtype)
    return ops.broadcast_to(as_var(x), target)


@converter("Tile", since=6)
def tile(x: Array, repeats: Lengths) -> Array:
    if len(repeats) != x.ndim:
        raise GraphError(f"expected {x.ndim} repeats, got {repeats}")
    return ops.tile(x, tuple(repeats))


@converter("ConstantOfShape", since=9)
def constant_of_shape(shape: Lengths, *, value: np.ndarray | None = None) -> Operand:
    fill = Known(0.0, np.float32) if value is None else Known(value.item(), value.dtype)
    return expand(fill, shape)


@converter("Range", since=11)
def range_(start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1) -> Operand:
    """Floats are worked out in float64, which is as exact as any `stash_type` asks."""
    if is_float(start.dtype):
        return _float_range(start, limit, delta)
    (first,), (last,), (step,) = map(as_lengths, (start, limit, delta))
    if isinstance(first, int) and isinstance(last, int):
        numbers = range(first, last, step)
        if is_small([len(numbers)]):
            return Known(list(numbers), start.dtype)
    return ops.arange(first, last, int(step), dtype=start.dtype)


def _float_range(*bounds: Operand) -> Array:
    numbers = [bound.elements.item() for bound in bounds if isinstance(bound, Known)]
    if len(numbers) < len(bounds):
        raise ModelError("floating-point bounds must be constants")
    return ops.arange(*numbers, dtype=np.float64).astype(bounds[0].dtype)
