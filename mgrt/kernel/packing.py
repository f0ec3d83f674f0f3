"""Laying an operand out in the order in which a schedule reads it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mgrt._core import sizes
from mgrt._core.constant import Constant
from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, substitute
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of
from mgrt.kernel.loops import Nest, Store, row_major
from mgrt.kernel.normal_form import Run, merge, merged_axis, normalize
from mgrt.kernel.scalar import Buffer, Scalar


def pack(
    nest: Nest, operand: Scalar, order: Sequence[Run], blocks: Mapping[Run, int] | None = None
) -> list[Nest]:
    """Nests that do what `nest` does, with the load `operand` reading a copy in another layout.

    `order` lists all the operand's axes, outermost first, in runs that the rest of the nest can
    loop over as one (`normal_form.contiguous_runs`); in the last nest they are merged. A run with
    an entry in `blocks` is cut into blocks of that length, padded with zeros, and the positions
    inside the blocks come last, in the order of `blocks`. So with `order = [(n,), (k,)]` and
    `blocks = {(n,): 16}` the layout is `[n // 16][k][n % 16]`.

    A constant is packed now, once for all its variants, and weights lose their denormals.
    Anything else is packed by a first nest.
    """
    blocks = blocks or {}
    lengths = [blocks.get(run, 1) for run in order]
    axes = [merged_axis(run) for run in order]
    extents = [ceil_div(extent_of(axis), n) for axis, n in zip(axes, lengths, strict=True)]
    extents += blocks.values()
    digits = [axis // length for axis, length in zip(axes, lengths, strict=True)]
    digits += [merged_axis(run) % length for run, length in blocks.items()]

    constant = _packed_constant(operand, order, blocks)
    buffer = Buffer(operand.dtype, sizes.product(extents), constant, padded=bool(blocks))
    buffer.is_weight = operand.attribute.buffer.is_weight
    packed = scalar.load(buffer, row_major(digits, extents))
    reader = merge(nest.replacing(operand, packed), order)
    if constant is not None:
        return [reader]

    loops = [sizes.axis(f"p{number}", extent) for number, extent in enumerate(extents)]
    counters: list[Dim] = [0 if extent_of(loop) == 1 else loop for loop in loops]
    within = dict(zip(blocks, counters[len(order) :], strict=True))
    values: dict[Expr, Dim] = {}
    guards = []
    for run, axis, length, counter in zip(order, axes, lengths, counters, strict=False):
        position = counter * length + within.get(run, 0)
        guards.append(extent_of(axis) - 1 - position)
        for part in reversed(run[1:]):
            values[part], position = position % extent_of(part), position // extent_of(part)
        values[run[0]] = position
    source, position, own_guards = operand.attribute
    guards += [substitute(guard, values) for guard in own_guards]
    value = scalar.load(source, substitute(position, values), guards)
    store = Store(buffer, row_major(counters, extents), value)
    used = tuple(loop for loop in loops if extent_of(loop) != 1)
    return [normalize(Nest(used, (store,), nest.predicate)), reader]


def stored_apart(nest: Nest, axes: tuple[Expr, ...], value: Scalar) -> tuple[Nest, Scalar]:
    """A nest that puts one of a nest's values in a temporary, and the load that takes it out."""
    extents = [extent_of(axis) for axis in axes]
    buffer, position = Buffer(value.dtype, sizes.product(extents)), row_major(axes, extents)
    first = Nest(axes, (Store(buffer, position, value),), nest.predicate)
    return first, scalar.load(buffer, position)


def is_packable_now(operand: Scalar) -> bool:
    """Whether a load reads a constant through strides that no run-time size affects."""
    buffer, position, guards = operand.attribute
    numbers = [substitute(position, dict.fromkeys(operand.axes, 0))]
    numbers += [n for axis in operand.axes for n in (extent_of(axis), coefficient(position, axis))]
    return buffer.constant is not None and not guards and all(type(n) is int for n in numbers)


def strided_view(operand: Scalar, axes: Sequence[Expr]) -> tuple[Constant, np.ndarray, Hashable]:
    """The constant that a packable load reads, what it reads as an array, and a key for that."""
    buffer, position, _ = operand.attribute
    start = substitute(position, dict.fromkeys(axes, 0))
    shape = tuple(map(length_of, axes))
    strides = tuple(coefficient(position, axis) * operand.dtype.itemsize for axis in axes)
    view = as_strided(buffer.constant.array.reshape(-1)[start:], shape, strides)
    return buffer.constant, view, (start, shape, strides)


def _packed_constant(
    operand: Scalar, order: Sequence[Run], blocks: Mapping[Run, int]
) -> Constant | None:
    if not is_packable_now(operand):
        return None
    source, view, view_key = strided_view(operand, [axis for run in order for axis in run])
    extents = tuple(length_of(*run) for run in order)
    cuts = tuple((order.index(run), length) for run, length in blocks.items())
    is_weight = operand.attribute.buffer.is_weight
    key = (view_key, extents, cuts, is_weight)
    if key not in source.derived:
        source.derived[key] = Constant(_in_blocks(view.reshape(extents), dict(cuts)))
        if is_weight:
            _zero_denormals(source.derived[key].tensor.numpy())
    packed: Constant = source.derived[key]
    return packed


def _in_blocks(array: np.ndarray, blocks: dict[int, int]) -> np.ndarray:
    """The array with some axes cut into blocks, and the positions within those moved last."""
    lengths = [blocks.get(axis, 1) for axis in range(array.ndim)]
    padding = [(0, -extent % n) for extent, n in zip(array.shape, lengths, strict=True)]
    if any(after for _, after in padding):
        array = np.pad(array, padding)
    pairs = ((extent // n, n) for extent, n in zip(array.shape, lengths, strict=True))
    split = array.reshape([n for pair in pairs for n in pair])
    inner = [2 * axis + 1 for axis in blocks]
    return split.transpose([axis for axis in range(split.ndim) if axis not in inner] + inner)


def _zero_denormals(weights: np.ndarray) -> None:
    """Each would cost some processors a hundred cycles at every use."""
    if weights.dtype in (scalar.FLOAT32, scalar.FLOAT64):
        weights[np.abs(weights) < np.finfo(weights.dtype).tiny] = 0
