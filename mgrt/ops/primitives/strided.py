"""Views given by strides alone, which is all that is known of a Tensor that was captured."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.var import Var
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import Scalar
from mgrt.ops.primitives.rules import Inferred, common_dtype, zeros

Numbers = tuple[int, ...]

# strided_view(flat; offset, strides, dims): element i is flat[offset + strides . i].


def _infer_view(
    sizes: SizeContext, flat: Value, offset: int, strides: Numbers, dims: Numbers
) -> Inferred:
    return dims, flat.dtype


def _view_body(site: Site, flat: Operand, offset: int, strides: Numbers, dims: Numbers) -> Scalar:
    return flat.at([offset + sum(a * b for a, b in zip(strides, site.index, strict=True))])


def _write_view(flat: Var, new: Var, offset: int, strides: Numbers, dims: Numbers) -> Var:
    return update_strided.apply((flat, new), (offset, strides))


strided_view = Primitive(
    "strided_view",
    Kind.VIEW,
    _infer_view,
    _view_body,
    vjp=lambda grad, flat, y, *place: _write_view(zeros(flat), grad, *place),
    write_back=_write_view,
)


# update_strided(flat, new; offset, strides): flat with the elements of that view replaced.


def _outermost_first(strides: Numbers, dims: Index) -> list[int]:
    axes = [axis for axis, dim in enumerate(dims) if dim != 1]
    return sorted(axes, key=lambda axis: -abs(strides[axis]))


def _infer_update(
    sizes: SizeContext, flat: Value, new: Value, offset: int, strides: Numbers
) -> Inferred:
    reach: Dim = 0
    for axis in reversed(_outermost_first(strides, new.dims)):
        if not sizes.holds(abs(strides[axis]) - reach - 1):
            raise GraphError(f"cannot write to a view whose strides {strides} interleave")
        reach += abs(strides[axis]) * (new.dims[axis] - 1)
    return flat.dims, common_dtype(flat, new)


def _update_body(site: Site, flat: Operand, new: Operand, offset: int, strides: Numbers) -> Scalar:
    first = offset + sum(min(s, 0) * (dim - 1) for s, dim in zip(strides, new.dims, strict=True))
    distance = site.index[0] - first
    index: list[Dim] = [0] * len(strides)
    guards = [distance]
    for axis in _outermost_first(strides, new.dims):
        count, distance = distance // abs(strides[axis]), distance % abs(strides[axis])
        remaining = new.dims[axis] - 1 - count
        index[axis] = count if strides[axis] > 0 else remaining
        guards.append(remaining)
    guards.append(-distance)
    return scalar.select(scalar.inside(guards), new.at(index, guards), flat.at(site.index))


def _update_vjp(
    grad: Var, flat: Var, new: Var, y: Var, offset: int, strides: Numbers
) -> tuple[Var, Var]:
    rest = update_strided.apply((grad, zeros(new)), (offset, strides))
    return rest, strided_view.apply((grad,), (offset, strides, new.dims))


update_strided: Primitive = Primitive(
    "update_strided", Kind.MOVEMENT, _infer_update, _update_body, vjp=_update_vjp
)
