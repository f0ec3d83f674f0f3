"""The products that cuBLASLt can take: strided matrices, with a bias and a residual at most.

A large product is cut out of whatever else its nest does. With run-time sizes, that goes by the
hints: the sizes of the call that is being compiled. Each run then chooses between the library and
the generated kernel.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from mgrt._core.cuda import blas
from mgrt._core.sizes import Expr, coefficient, extent_of, substitute
from mgrt.backends.cuda.code import Code
from mgrt.backends.cuda.geometry import span
from mgrt.backends.cuda.products import Axes, Product, find_product
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import Nest, Rendered
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import stored_apart
from mgrt.kernel.scalar import FLOAT32, Buffer, Scalar

# A second kernel, and the product's way through memory, cost more than a smaller one gains.
LEAST_DEPTH_APART, LEAST_TERMS_APART = 256, 4 * blas.LEAST_TERMS


def describe(nest: Nest) -> blas.Matmul | None:
    """The nest as one call of the library, unless its form or its known sizes rule that out."""
    product = _large_product(nest)
    if product is None or len(nest.stores) != 1:
        return None
    (store,) = nest.stores
    terms = _terms(store.value, store.value.dtype)
    addends = [term for term in terms if term is not product.sum]
    if len(terms) != len(addends) + 1 or any(x.dtype != store.value.dtype for x in addends):
        return None
    if store.value.dtype not in (product.left.load.dtype, product.sum.dtype):
        return None
    batch, rows, columns, depth = product.batch, product.rows, product.columns, product.depth
    found = [
        _loaded(nest, product.left.load, (batch, rows, depth)),
        _loaded(nest, product.right.load, (batch, depth, columns)),
        _matrix(nest, store.buffer, store.position, (batch, rows, columns)),
        *(_loaded(nest, addend, (batch, rows, columns)) for addend in addends),
    ]
    matrices = [matrix for matrix in found if matrix is not None]
    if len(matrices) < len(found) or product.sum.attribute.guards:
        return None
    dtypes, extents = (product.left.load.dtype, store.value.dtype), _extents(product)
    matmul = blas.Matmul._make((*dtypes, *extents, *matrices[:3], tuple(matrices[3:])))
    return matmul if nest.sizes or blas.as_gemm(matmul) else None


def takes(nest: Nest, hints: Mapping[Expr, int]) -> bool:
    """Whether the library would run the whole nest in the call that is being compiled."""
    matmul = describe(nest) if hints.keys() >= set(nest.sizes) else None
    return matmul is not None and blas.as_gemm(matmul.at(dict(hints))) is not None


def offer(generated: Code, nest: Nest, matmul: blas.Matmul) -> Rendered:
    """A kernel with the library as its alternative, whose workspace it is given too."""
    kernel = generated._replace(parameters=("u8* workspace", *generated.parameters)).as_kernel()
    return kernel._replace(workspace=matmul.workspace_bytes, library=(matmul, nest.sizes))


def isolate(nest: Nest, hints: Mapping[Expr, int]) -> list[Nest] | None:
    """Nests that together do the same, of which one is for the library; None if that is no gain."""
    product = _large_product(nest) if hints.keys() >= set(nest.sizes) else None
    if product is None:
        return None
    if takes(nest, hints):
        return [nest]
    points, depth = (substitute(span(axes), dict(hints)) for axes in (nest.axes, product.depth))
    if depth < LEAST_DEPTH_APART or points * depth < LEAST_TERMS_APART:
        return None
    before: list[Nest] = []
    dtype = product.left.load.dtype
    if _loaded(nest, product.left.load, (product.batch, product.rows, product.depth)) is None:
        # Only the library's tensor cores are so much faster that they repay copying the windows.
        if not scalar.is_half(dtype):
            return None
        gather, nest, total = _gathered(product)
        before.append(gather)
        if takes(normalize(nest), hints):
            return [gather, normalize(nest)]
    else:
        total = product.sum
    outer, inner = sorted((product.rows, product.columns), key=lambda axes: nest.axes[-1] in axes)
    for value in (scalar.cast(total, dtype), total):
        first, load = stored_apart(nest, (*product.batch, *outer, *inner), value)
        first, rest = normalize(first), nest.replacing(value, load)
        if not rest.reductions and takes(first, hints):
            return [*before, first, normalize(rest)]
    return None


def _large_product(nest: Nest) -> Product | None:
    # Only a kernel of ours can test a predicate.
    product = None if nest.predicate else find_product(nest)
    if product is None or not blas.may_pay(product.left.load.dtype, *_extents(product)):
        return None
    dtype, sides = product.left.load.dtype, (product.left, product.right)
    is_plain = all(x.load.dtype == dtype and x.value is scalar.widen(x.load) for x in sides)
    return product if is_plain else None


def _extents(product: Product) -> list[Dim]:
    return [span(axes) for axes in (product.batch, product.rows, product.columns, product.depth)]


def _terms(value: Scalar, dtype: np.dtype) -> list[Scalar]:
    """What a value is the sum of. Where the result has a half type, it need round only once."""
    if value.op == "add":
        return [term for arg in value.args for term in _terms(arg, dtype)]
    if scalar.is_half(dtype) and value.op not in ("load", "reduce"):
        for inner in scalar.walk(value.args, into_reductions=False):
            if inner.dtype in (dtype, FLOAT32):
                rounded = scalar.cast(inner, dtype)
                if value in (rounded, scalar.widen(rounded)):
                    return _terms(inner, dtype)
    return [value]


def _loaded(nest: Nest, load: Scalar, groups: Sequence[Axes]) -> blas.Matrix | None:
    if load.op != "load" or load.args or load.attribute.guards or load.attribute.buffer.immediate:
        return None
    return _matrix(nest, load.attribute.buffer, load.attribute.position, groups)


def _matrix(
    nest: Nest, buffer: Buffer, position: Dim, groups: Sequence[Axes]
) -> blas.Matrix | None:
    """A position as a start and a step for each group of axes, if it is that."""
    origin, steps = dict.fromkeys(nest.all_axes, 0), []
    for axes in groups:
        factors = [coefficient(position, axis) for axis in axes]
        if any(factor is None or substitute(factor, origin) != factor for factor in factors):
            return None
        for (_, outer), (axis, inner) in pairwise(zip(axes, factors, strict=True)):
            if outer != inner * extent_of(axis):
                return None
        steps.append(factors[-1] if axes else 0)
    return blas.Matrix(1 + nest.buffers.index(buffer), substitute(position, origin), *steps)


def _gathered(product: Product) -> tuple[Nest, Nest, Scalar]:
    """A nest that copies the left factor into a matrix, the nest that reads that, and its sum."""
    axes = (*product.batch, *product.rows, *product.depth)
    gather, load = stored_apart(product.nest, axes, product.left.load)
    total = scalar.reduce("sum", product.depth, scalar.widen(load) * product.right.value)
    return normalize(gather), product.nest.replacing(product.sum, total), total
