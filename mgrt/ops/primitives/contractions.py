"""The matrix product."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.sizes import product
from mgrt._core.var import Var
from mgrt.kernel import scalar
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import Scalar
from mgrt.ops.primitives.rules import Inferred, common_dtype
from mgrt.ops.primitives.views import (
    reshaped,
    swapped,
)


def times(a: Scalar, b: Scalar) -> Scalar:
    return a & b if a.dtype == scalar.BOOL else scalar.widen(a) * scalar.widen(b)


# matmul(a, b): both have two axes or more, and the leading ones broadcast.


def _infer_matmul(sizes: SizeContext, a: Value, b: Value) -> Inferred:
    if not sizes.require_equal(a.dims[-1], b.dims[-2]):
        raise GraphError(f"cannot multiply {a.dims} by {b.dims}: the inner sizes differ")
    return (*sizes.broadcast(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1]), common_dtype(a, b)


def _matmul_body(site: Site, a: Operand, b: Operand) -> Scalar:
    *batch, row, column = site.index
    depth = b.dims[-2] if isinstance(b.dims[-2], int) else a.dims[-1]
    (inner,), variables = site.axes("k", [depth])
    left = a.broadcast_at((*batch, row, inner), (*site.dims[:-2], *a.dims[-2:]))
    right = b.broadcast_at((*batch, inner, column), (*site.dims[:-2], *b.dims[-2:]))
    return scalar.cast(scalar.reduce("sum", variables, times(left, right)), site.dtype)


def _matmul_vjp(grad: Var, a: Var, b: Var, y: Var) -> tuple[Var, Var]:
    of_a = matmul.apply((grad, swapped(b, -1, -2)))
    if b.ndim == 2 < a.ndim:
        # One long sum over the batch, in place of a product for each of its members.
        a, grad = (reshaped(x, product(x.dims[:-1]), x.dims[-1]) for x in (a, grad))
    return of_a, matmul.apply((swapped(a, -1, -2), grad))


matmul: Primitive = Primitive(
    "matmul", Kind.CONTRACTION, _infer_matmul, _matmul_body, vjp=_matmul_vjp, inner_axis=-1
)
