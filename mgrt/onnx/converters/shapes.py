"""Operators that read shapes, change them, or make a tensor from one."""

from __future__ import annotations

import math
from typing import Literal, TypeGuard

import numpy as np

from mgrt import ops
from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError
from mgrt._core.var import Var
from mgrt.kernel.scalar import is_float
from mgrt.onnx.folding import as_integers
from mgrt.onnx.known import Known, as_floats, as_operand, as_var, is_small, surely
from mgrt.onnx.registry import ALL, Decisive, Ints, Lengths, Operand, converter
from mgrt.ops.arguments import Array, Length, as_axes, as_axis, same_size
from mgrt.ops.primitives.control import dynamic_size


def _is(size: Length, value: int) -> bool:
    return surely(lambda: size == value)


@converter("Shape", since=1)
def shape_of(x: Operand, *, start: int = 0, end: int | None = None) -> Known:
    return Known(x.shape[start:end], np.int64)


@converter("Size", since=1)
def size_of(x: Operand) -> Known:
    return Known(math.prod(x.shape), np.int64)


@converter("Reshape", since=5)
def reshape(x: Operand, shape: Lengths, *, allowzero: bool = False) -> Operand:
    copied = [axis for axis, size in enumerate(shape) if not allowzero and _is(size, 0)]
    if copied and copied[-1] >= x.ndim:
        raise GraphError(f"a 0 in {shape} copies an axis that {x.shape} does not have")
    shape = [x.shape[axis] if axis in copied else size for axis, size in enumerate(shape)]
    if any(isinstance(size, int) and size < -1 for size in shape):
        raise GraphError(f"cannot reshape {x.shape} to {shape}")
    return x.reshape(tuple(shape))


@converter("Flatten", since=1)
def flatten(x: Operand, *, axis: int = 1) -> Operand:
    if not -x.ndim <= axis <= x.ndim:
        raise GraphError(f"axis {axis} is out of range for {x.ndim} dimensions")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converter("Squeeze", since=13)
def squeeze(x: Operand, axes: Ints | None = None) -> Operand:
    if axes is None:
        axes = [axis for axis, size in enumerate(x.shape) if _is(size, 1)]
    axes = as_axes(axes, x.ndim)
    if not all(same_size(x.shape[axis], 1) for axis in axes):
        raise GraphError(f"cannot squeeze the axes {axes} of the shape {x.shape}")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@converter("Squeeze", since=1, until=12)
def squeeze_by_attribute(x: Operand, axes: Ints | None = None) -> Operand:
    return squeeze(x, axes or None)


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


@converter("Concat", since=4, alike=ALL)
def concatenate(*parts: Operand, axis: int) -> Operand:
    axis = as_axis(axis, parts[0].ndim)
    if any(isinstance(part, Known) for part in parts):
        # Sizes stay known, even beside one that comes from data.
        parts = tuple(Known.split(part) if _may_be_shape(part) else part for part in parts)
    known = [part.elements for part in parts if isinstance(part, Known)]
    if len(known) == len(parts) and is_small([sum(part.size for part in known)]):
        return Known(np.concatenate(known, axis), parts[0].dtype)
    return ops.concat([as_var(part) for part in parts], axis=axis)


def _may_be_shape(x: Operand) -> TypeGuard[Var]:
    return isinstance(x, Var) and x.dtype == np.int64 and x.ndim == 1 and x.dims[0] in (1, 2, 3, 4)


@converter("Expand", since=8)
def expand(x: Operand, shape: Lengths) -> Operand:
    """Unlike NumPy's `broadcast_to`, a 1 in the shape keeps the size of the input."""
    rank = max(x.ndim, len(shape))
    old, new = ((1,) * (rank - len(sizes)) + tuple(sizes) for sizes in (x.shape, shape))
    target = tuple(kept if _is(size, 1) else size for kept, size in zip(old, new, strict=True))
    if isinstance(x, Known) and is_small(target):
        return Known(np.broadcast_to(x.elements, [int(size) for size in target]), x.dtype)
    return ops.broadcast_to(as_var(x), target)


@converter("Tile", since=6)
def tile(x: Array, repeats: Lengths) -> Array:
    if len(repeats) != x.ndim:
        raise GraphError(f"expected {x.ndim} repeats, got {repeats}")
    return ops.tile(x, tuple(repeats))


@converter("ConstantOfShape", since=9)
def constant_of_shape(shape: Lengths, *, value: Constant | None = None) -> Operand:
    fill = Known(0.0, np.float32) if value is None else as_operand(value).reshape(())
    return expand(fill, shape)


@converter("Range", since=11, alike=ALL)
def range_(start: Decisive, limit: Decisive, delta: Decisive, *, stash_type: int = 1) -> Operand:
    """Floats are worked out in float64, which is as exact as any `stash_type` asks."""
    dtype, bounds = start.dtype, (start, limit, delta)
    whole = [as_integers(bound, floats=True) for bound in bounds]
    if all(each is not None for each in whole):
        first, last, step = (each.item() for each in whole if each is not None)
        if isinstance(first, int) and isinstance(last, int) and not is_float(dtype):
            numbers = range(first, last, step)
            if is_small([len(numbers)]):
                return Known(list(numbers), dtype)
        return ops.arange(first, last, int(step), dtype=dtype)
    if all(isinstance(bound, Known) and bound.is_constant for bound in bounds):
        first, last, step = (as_floats(bound)[0] for bound in bounds)
        return ops.arange(first, last, step, dtype=np.float64).astype(dtype)
    wide = np.dtype(np.float64 if is_float(dtype) else np.int64)
    first, last, step = (as_var(bound).reshape(()).astype(wide) for bound in bounds)
    count = ops.ceil((last - first) / step) if is_float(dtype) else -((first - last) // step)
    length = dynamic_size(ops.maximum(count, 0).astype(np.int64))
    return (first + ops.arange(length, dtype=wide) * step).astype(dtype)


@converter("EyeLike", since=9)
def eye_like(x: Operand, *, dtype: np.dtype | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return ops.eye(rows, columns, k=k, dtype=dtype or x.dtype)


@converter("DepthToSpace", since=1)
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        x = ops.moveaxis(x.reshape((batch, blocksize, blocksize, depth, height, width)), 3, 1)
    x = x.reshape((batch, depth, blocksize, blocksize, height, width))
    x = ops.permute_dims(x, (0, 1, 4, 2, 5, 3))
    return x.reshape((batch, depth, height * blocksize, width * blocksize))


@converter("SpaceToDepth", since=1)
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, depth, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = x.reshape((batch, depth, rows, blocksize, columns, blocksize))
    x = ops.permute_dims(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape((batch, depth * blocksize**2, rows, columns))
