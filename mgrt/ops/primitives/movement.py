"""Primitives that place elements, or make them from positions, without arithmetic."""

from __future__ import annotations

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import ErrorMaker, Operand, Site
from mgrt.kernel.scalar import INT64, Scalar
from mgrt.ops.primitives.rules import Inferred, common_dtype

# concatenate(*parts; axis)


def _infer_concatenate(sizes: SizeContext, *arguments: Value | int) -> Inferred:
    parts = [part for part in arguments if isinstance(part, Value)]
    axis, first = arguments[-1], parts[0].dims
    assert isinstance(axis, int)
    for part in parts:
        others = (i for i in range(len(first)) if i != axis)
        if len(part.dims) != len(first) or not all(
            sizes.require_equal(part.dims[i], first[i]) for i in others
        ):
            raise GraphError(f"cannot join the shapes {first} and {part.dims} along axis {axis}")
    total = sum(part.dims[axis] for part in parts)
    return (*first[:axis], total, *first[axis + 1 :]), common_dtype(*parts)


def _concatenate_body(site: Site, *arguments: Operand | int) -> Scalar:
    parts = [part for part in arguments if not isinstance(part, int)]
    axis = arguments[-1]
    assert isinstance(axis, int)
    index = list(site.index)
    result = None
    for part in parts:
        guards = (index[axis], part.dims[axis] - 1 - index[axis])
        value = part.at(index, guards)
        result = (
            value if result is None else scalar.select(scalar.inside(guards[:1]), value, result)
        )
        index[axis] -= part.dims[axis]
    assert result is not None
    return result


concatenate = Primitive("concatenate", Kind.MOVEMENT, _infer_concatenate, _concatenate_body)


# pad(x, fill; before, after): surround x with the 0-d fill.


def _infer_pad(sizes: SizeContext, x: Value, fill: Value, before: Index, after: Index) -> Inferred:
    if not all(map(sizes.require, before + after)):
        raise GraphError(f"padding cannot be negative, got {before} and {after}")
    return tuple(map(sum, zip(before, x.dims, after, strict=True))), common_dtype(x, fill)


def _pad_body(site: Site, x: Operand, fill: Operand, before: Index, after: Index) -> Scalar:
    return _overlay(site, x, before, (1,) * len(before), fill.at(()))


def _overlay(site: Site, x: Operand, starts: Index, steps: Index, background: Scalar) -> Scalar:
    """`x` laid on a background, with its element i at `starts + steps * i`."""
    index: list[Dim] = []
    guards: list[Dim] = []
    for at, start, step, dim in zip(site.index, starts, steps, x.dims, strict=True):
        assert isinstance(step, int)
        distance = at - start if step > 0 else start - at
        index.append(distance // abs(step))
        guards += [distance, (dim - 1) * abs(step) - distance, -(distance % abs(step))]
    return scalar.select(scalar.inside(guards), x.at(index, guards), background)


pad = Primitive("pad", Kind.MOVEMENT, _infer_pad, _pad_body)


# update_slice(x, new; starts, steps): x with a strided slice replaced.


def _infer_update(
    sizes: SizeContext, x: Value, new: Value, starts: Index, steps: Index
) -> Inferred:
    return x.dims, common_dtype(x, new)


def _update_body(site: Site, x: Operand, new: Operand, starts: Index, steps: Index) -> Scalar:
    return _overlay(site, new, starts, steps, x.at(site.index))


update_slice = Primitive("update_slice", Kind.MOVEMENT, _infer_update, _update_body)


# take(x, indices; axis): the axis is replaced by those of the indices. Negative ones wrap once.


def _infer_take(sizes: SizeContext, x: Value, indices: Value, axis: int) -> Inferred:
    if indices.dtype.kind not in "iu":
        raise GraphError(f"indices must be integers, got {indices.dtype}")
    return (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]), x.dtype


def _out_of_range(wrapped: int, size: int) -> Exception:
    index = wrapped - size if wrapped < 0 else wrapped
    return IndexError(f"index {index} is out of range for an axis of size {size}")


def _take_body(site: Site, x: Operand, indices: Operand, axis: int) -> Scalar:
    end = axis + len(indices.dims)
    given = indices.at(site.index[axis:end])
    if given.dtype == scalar.UINT64:
        given = scalar.minimum(given, np.iinfo(INT64).max)
    position = scalar.cast(given, INT64)
    position = scalar.select(position < 0, position + scalar.index(x.dims[axis]), position)
    position = site.checked(position, x.dims[axis], _out_of_range)
    return x.gather(site.index[:axis], position, site.index[end:])


take = Primitive("take", Kind.MOVEMENT, _infer_take, _take_body)


# positions(like; axis): each element's int64 index along the axis. Only the shape of `like` counts.


def _infer_positions(sizes: SizeContext, like: Value, axis: int) -> Inferred:
    return like.dims, INT64


def _positions_body(site: Site, like: Operand, axis: int) -> Scalar:
    return scalar.index(site.index[axis])


positions = Primitive("positions", Kind.VIEW, _infer_positions, _positions_body)


# size_value(; size): a run-time size as a 0-d int64.


def _infer_size(sizes: SizeContext, size: Dim) -> Inferred:
    return (), INT64


def _size_body(site: Site, size: Dim) -> Scalar:
    return scalar.index(size)


size_value = Primitive("size_value", Kind.VIEW, _infer_size, _size_body)


# fail(; dims, dtype, error): stands for a result of a branch that cannot run on these shapes.


def _infer_fail(sizes: SizeContext, dims: Index, dtype: np.dtype, error: ErrorMaker) -> Inferred:
    return dims, dtype


def _fail_body(site: Site, dims: Index, dtype: np.dtype, error: ErrorMaker) -> Scalar:
    return scalar.cast(site.checked(scalar.const(0, INT64), 0, error), dtype)


fail = Primitive("fail", Kind.MOVEMENT, _infer_fail, _fail_body)
