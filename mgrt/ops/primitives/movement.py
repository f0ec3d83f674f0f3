"""Primitives that place elements, or make them from positions, without arithmetic."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value, primitives
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.var import Var
from mgrt.kernel import Dim, Index, routines, scalar
from mgrt.kernel.bodies import ErrorMaker, Operand, Site
from mgrt.kernel.scalar import INT64, Scalar
from mgrt.ops.primitives.rules import Inferred, common_dtype, flat, zeros


def _part(x: Var, starts: Index, like: Var, steps: Index | None = None) -> Var:
    """The slice of `x` that has the shape of `like`. Slices are defined over this module."""
    result: Var = primitives["slice"].apply((x,), (starts, steps or (1,) * x.ndim, like.dims))
    return result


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


def _concatenate_vjp(grad: Var, *arguments: Any) -> tuple[Var, ...]:
    *parts, _, axis = arguments
    offsets = accumulate((part.dims[axis] for part in parts), initial=0)
    return tuple(
        _part(grad, tuple(offset if a == axis else 0 for a in range(grad.ndim)), part)
        for part, offset in zip(parts, offsets, strict=False)
    )


concatenate = Primitive(
    "concatenate", Kind.MOVEMENT, _infer_concatenate, _concatenate_body, vjp=_concatenate_vjp
)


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


def _pad_vjp(grad: Var, x: Var, fill: Var, y: Var, before: Index, after: Index) -> tuple[Var, Var]:
    border, inside = _update_vjp(grad, y, x, y, before, (1,) * x.ndim)
    return inside, border


pad = Primitive("pad", Kind.MOVEMENT, _infer_pad, _pad_body, vjp=_pad_vjp)


# update_slice(x, new; starts, steps): x with a strided slice replaced.


def _infer_update(
    sizes: SizeContext, x: Value, new: Value, starts: Index, steps: Index
) -> Inferred:
    return x.dims, common_dtype(x, new)


def _update_body(site: Site, x: Operand, new: Operand, starts: Index, steps: Index) -> Scalar:
    return _overlay(site, new, starts, steps, x.at(site.index))


def _update_vjp(
    grad: Var, x: Var, new: Var, y: Var, starts: Index, steps: Index
) -> tuple[Var, Var]:
    return update_slice.apply((grad, zeros(new)), (starts, steps)), _part(grad, starts, new, steps)


update_slice: Primitive = Primitive(
    "update_slice", Kind.MOVEMENT, _infer_update, _update_body, vjp=_update_vjp
)


# take(x, indices; axis): the axis is replaced by those of the indices. Negative ones wrap once.


def _infer_take(sizes: SizeContext, x: Value, indices: Value, axis: int) -> Inferred:
    if indices.dtype.kind not in "iu":
        raise GraphError(f"indices must be integers, got {indices.dtype}")
    return (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]), x.dtype


def _take_body(site: Site, x: Operand, indices: Operand, axis: int) -> Scalar:
    end = axis + len(indices.dims)
    position = routines.wrapped(indices.at(site.index[axis:end]), x.dims[axis])
    position = site.checked(position, x.dims[axis], routines.out_of_range)
    return x.gather(site.index[:axis], position, site.index[end:])


def _take_vjp(grad: Var, x: Var, indices: Var, y: Var, axis: int) -> Var:
    result: Var = primitives["scatter"].apply((zeros(x), indices, grad), (axis, "sum"))
    return result


take = Primitive("take", Kind.MOVEMENT, _infer_take, _take_body, vjp=_take_vjp)


# stop_gradient(x) and alias(x; tag) have the elements of x. An alias is a value apart from every
# other, so that a gradient can be taken with respect to one use of an array.


def _infer_same(sizes: SizeContext, x: Value, *tag: int) -> Inferred:
    return x.dims, x.dtype


def _same_body(site: Site, x: Operand, *tag: int) -> Scalar:
    return x.at(site.index)


stop_gradient = Primitive(
    "stop_gradient", Kind.VIEW, _infer_same, _same_body, vjp=flat, keeps_elements=True
)
alias = Primitive(
    "alias",
    Kind.VIEW,
    _infer_same,
    _same_body,
    vjp=lambda grad, x, y, tag: grad,
    keeps_elements=True,
)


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
