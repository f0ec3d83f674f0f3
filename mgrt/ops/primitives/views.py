"""Views: other ways to index the same elements. None costs a kernel."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value, primitives
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import minimum, product
from mgrt._core.stretching import distance
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var
from mgrt.kernel import Dim, Index
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import Scalar
from mgrt.ops.primitives.movement import pad, update_slice
from mgrt.ops.primitives.rules import Inferred, zeros

# transpose(x; order): axis i of the result is axis order[i] of x.


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _infer_transpose(sizes: SizeContext, x: Value, order: tuple[int, ...]) -> Inferred:
    if sorted(order) != list(range(len(x.dims))):
        raise GraphError(f"{order} is not an order of the axes of the shape {x.dims}")
    return tuple(x.dims[axis] for axis in order), x.dtype


def _transpose_body(site: Site, x: Operand, order: tuple[int, ...]) -> Scalar:
    return x.at([site.index[axis] for axis in _inverse(order)])


def _write_transposed(parent: Var, new: Var, order: tuple[int, ...]) -> Var:
    return transpose.apply((new,), (_inverse(order),))


transpose: Primitive = Primitive(
    "transpose",
    Kind.VIEW,
    _infer_transpose,
    _transpose_body,
    vjp=lambda grad, x, y, order: _write_transposed(x, grad, order),
    on_tensor=Tensor._transposed,
    write_back=_write_transposed,
    keeps_elements=True,
)


# reshape(x; dims): the same elements in row-major order.


def _infer_reshape(sizes: SizeContext, x: Value, dims: Index) -> Inferred:
    if not all(map(sizes.require, dims)) or not sizes.require_equal(product(x.dims), product(dims)):
        raise GraphError(f"cannot reshape {x.dims} to {dims}")
    return dims, x.dtype


def _reshape_body(site: Site, x: Operand, dims: Index) -> Scalar:
    # Work on the shortest runs of axes that hold the same elements, to keep the quotients few.
    index: list[Dim] = [0] * len(x.dims)
    sources = [axis for axis, dim in enumerate(x.dims) if dim != 1]
    position: Dim = 0
    count: Dim = 1
    for axis, (at, dim) in enumerate(zip(site.index, dims, strict=True)):
        position, count = position * dim + at, count * dim
        lengths = range(1, len(sources) + 1)
        whole = [n for n in lengths if product(x.dims[a] for a in sources[:n]) == count]
        length = len(sources) if axis == len(dims) - 1 else next(iter(whole), 0)
        if length:
            for source in reversed(sources[1:length]):
                index[source], position = position % x.dims[source], position // x.dims[source]
            index[sources[0]] = position
            sources, position, count = sources[length:], 0, 1
    return x.at(index)


def _write_reshaped(parent: Var, new: Var, dims: Index) -> Var:
    return reshape.apply((new,), (parent.dims,))


reshape: Primitive = Primitive(
    "reshape",
    Kind.VIEW,
    _infer_reshape,
    _reshape_body,
    vjp=lambda grad, x, y, dims: _write_reshaped(x, grad, dims),
    on_tensor=Tensor._reshaped,
    write_back=_write_reshaped,
    keeps_elements=True,
)


# strided_slice(x; starts, steps, dims): element i is x[starts + steps * i], and is in range.


def _infer_slice(
    sizes: SizeContext, x: Value, starts: Index, steps: Index, dims: Index
) -> Inferred:
    return dims, x.dtype


def _slice_body(site: Site, x: Operand, starts: Index, steps: Index, dims: Index) -> Scalar:
    return x.at([a + step * i for a, step, i in zip(starts, steps, site.index, strict=True)])


def _write_sliced(parent: Var, new: Var, starts: Index, steps: Index, dims: Index) -> Var:
    return update_slice.apply((parent, new), (starts, steps))


strided_slice = Primitive(
    "slice",
    Kind.VIEW,
    _infer_slice,
    _slice_body,
    vjp=lambda grad, x, y, *place: _write_sliced(zeros(x), grad, *place),
    on_tensor=Tensor._sliced,
    write_back=_write_sliced,
)


# broadcast(x; dims): NumPy's rule. It cannot be written through.


def _infer_broadcast(sizes: SizeContext, x: Value, dims: Index) -> Inferred:
    pairs = zip(reversed(x.dims), reversed(dims), strict=False)
    if len(x.dims) > len(dims) or not all(sizes.stretches(old, new) for old, new in pairs):
        raise GraphError(f"cannot broadcast {x.dims} to {dims}")
    if not all(map(sizes.require, dims)):
        raise GraphError(f"the shape {dims} has a negative size")
    return dims, x.dtype


def _broadcast_body(site: Site, x: Operand, dims: Index) -> Scalar:
    return x.broadcast_at(site.index, dims)


broadcast = Primitive(
    "broadcast",
    Kind.VIEW,
    _infer_broadcast,
    _broadcast_body,
    vjp=lambda grad, x, y, dims: grad,
    on_tensor=Tensor._broadcast,
)


# stretch(x; dims): a broadcast along sizes that may or may not be 1. Its reader checks the sizes.


def _infer_stretch(sizes: SizeContext, x: Value, dims: Index) -> Inferred:
    return dims, x.dtype


def _stretch_body(site: Site, x: Operand, dims: Index) -> Scalar:
    axes = zip(site.index, x.dims, dims, strict=True)
    return x.at([at if old == new else at * minimum(distance(old, 1), 1) for at, old, new in axes])


def _stretch_vjp(grad: Var, x: Var, y: Var, dims: Index) -> Var:
    lift, zero, ones = x.graph.lift, (0,) * x.ndim, (1,) * x.ndim
    for axis in (axis for axis, dim in enumerate(y.dims) if dim != x.dims[axis]):
        total = primitives["reduce"].apply((grad,), ("sum", (axis,), True, grad.dtype))
        # One longer, because a size of 1 also stretches to 0.
        after = (*zero[:axis], 1, *zero[axis + 1 :])
        longer = pad.apply((grad, lift(grad.dtype.type(0))), (zero, after))
        own = strided_slice.apply((longer,), (zero, ones, x.dims[: axis + 1] + y.dims[axis + 1 :]))
        grad = primitives["where"](lift(x.shape[axis]) == 1, total, own)
    return grad


stretch = Primitive(
    "stretch",
    Kind.VIEW,
    _infer_stretch,
    _stretch_body,
    vjp=_stretch_vjp,
    on_tensor=Tensor._broadcast,
)


# Shorthands for gradients.


def reshaped(x: Var, *dims: Dim) -> Var:
    result: Var = reshape.apply((x,), (dims,))
    return result


def swapped(x: Var, one: int, other: int) -> Var:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    result: Var = transpose.apply((x,), (tuple(order),))
    return result
