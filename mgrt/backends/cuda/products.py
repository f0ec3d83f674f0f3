"""Recognising a nest as a batch of matrix products, and laying out constant weights for it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.sizes import Expr, extent_of, symbols_of
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import stride
from mgrt.kernel.loops import Nest, factors, row_major
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import is_packable_now, pack, strided_view
from mgrt.kernel.scalar import Buffer, Scalar

Axes = tuple[Expr, ...]
HALVES_IN_A_VECTOR = 8


class Factor(NamedTuple):
    """One side of a product. It is zero wherever the reduction leaves a term out."""

    value: Scalar  # the load, in the dtype of the sum
    load: Scalar

    def runs_along(self, axes: Axes, rather_than: Axes) -> bool:
        """Whether its elements lie closer together along some axes than along others."""
        position = self.load.attribute.position
        return not rather_than or stride(position, axes[-1]) <= stride(position, rather_than[-1])


class Product(NamedTuple):
    """`sum[batch, rows, columns]` is `left[batch, rows, depth] * right[batch, columns, depth]`.

    A convolution is one too: its rows are pixels, and its depth is the window and the channels.
    """

    nest: Nest
    sum: Scalar
    left: Factor
    right: Factor  # the constant side, if there is one
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes


def find_product(nest: Nest) -> Product | None:
    """The product of floats that is a nest's only reduction, if it has columns."""
    if len(nest.reductions) != 1:
        return None
    (node,) = nest.reductions
    loads = factors(node)
    if loads is None or not scalar.is_float(node.dtype):
        return None

    def claim_to_be_right(side: Factor) -> tuple[bool, bool, list[bool]]:
        own = [axis in side.load.axes for axis in reversed(nest.axes)]
        return any(own), bool(side.load.attribute.buffer.constant), own

    left, right = sorted(map(Factor, node.args[0].args, loads), key=claim_to_be_right)
    rows = tuple(axis for axis in nest.axes if axis in left.load.axes - right.load.axes)
    columns = tuple(axis for axis in nest.axes if axis in right.load.axes - left.load.axes)
    batch = tuple(axis for axis in nest.axes if axis not in rows + columns)
    guards = node.attribute.guards
    on_left = [guard for guard in guards if symbols_of(guard).isdisjoint(columns)]
    on_right = [guard for guard in guards if symbols_of(guard).isdisjoint(rows)]
    if not columns or {*on_left, *on_right} != set(guards):
        return None
    left, right = _guarded(left, on_left), _guarded(right, on_right)
    return Product(nest, node, left, right, batch, rows, columns, node.attribute.axes)


def _guarded(side: Factor, guards: Sequence[Dim]) -> Factor:
    buffer, position, own = side.load.attribute
    load = scalar.load(buffer, position, [*own, *guards])

    def around(node: Scalar) -> Scalar:
        if node is side.load:
            return load
        return scalar.node(node.op, node.dtype, (around(node.args[0]), *node.args[1:]))

    return Factor(around(side.value), load)


def pack_weights(nest: Nest) -> Nest:
    """Lay a constant factor out so that neighbouring threads read neighbouring elements."""
    loads = factors(nest.reductions[0]) if len(nest.reductions) == 1 else None
    weights = next(filter(is_packable_now, loads or ()), None)
    if weights is None:
        return nest
    depth = nest.reductions[0].attribute.axes
    product = find_product(nest)
    if product is not None:
        order = (*product.batch, *product.rows, *product.columns, *depth)
    elif nest.axes and nest.axes[-1] in weights.axes:  # as in a depthwise convolution
        order = (*depth, *nest.axes)
    else:
        return nest
    axes = [axis for axis in order if axis in weights.axes]
    is_ragged = scalar.is_half(weights.dtype) and extent_of(depth[-1]) % HALVES_IN_A_VECTOR != 0
    if product and is_ragged and weights.axes.issuperset(depth):
        return _pad_depth(nest, weights, axes, len(axes) - len(depth))
    if weights.attribute.position == row_major(axes, [extent_of(axis) for axis in axes]):
        return nest
    (packed,) = pack(nest, weights, [(axis,) for axis in axes])
    return normalize(packed)


def _pad_depth(nest: Nest, weights: Scalar, axes: Sequence[Expr], outer: int) -> Nest:
    """Pack weights with zeros after the depth, which starts at axis `outer`, to whole vectors."""
    source, view, view_key = strided_view(weights, axes)
    length = prod(view.shape[outer:])
    pitch, key = length + -length % HALVES_IN_A_VECTOR, (view_key, "padded depth", outer)
    if key not in source.derived:
        padded = np.zeros((view.size // length, pitch), view.dtype)
        padded[:, :length] = view.reshape(-1, length)
        source.derived[key] = Constant(padded)
    constant = source.derived[key]
    position = row_major(axes[:outer], view.shape[:outer]) * pitch
    position += row_major(axes[outer:], view.shape[outer:])
    packed = scalar.load(
        Buffer(weights.dtype, constant.array.size, constant, padded=True), position
    )
    return normalize(nest.replacing(weights, packed))
