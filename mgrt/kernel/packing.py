"""Laying an operand out in the order in which a schedule reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mgrt._core import sizes
from mgrt._core.graph import Constant
from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, substitute
from mgrt.kernel import Dim, scalar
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

    A constant is packed now, once for all the variants that use it, and its denormals become zero.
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
    packed = scalar.load(buffer, row_major(digits, extents))
    reader = merge(nest.rewrite(replace=lambda node: packed if node is operand else node), order)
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


def is_packable_now(operand: Scalar) -> bool:
    """Whether a load reads a constant through strides that no run-time size affects."""
    buffer, position, guards = operand.attribute
    numbers = [substitute(position, dict.fromkeys(operand.axes, 0))]
    numbers += [n for axis in operand.axes for n in (extent_of(axis), coefficient(position, axis))]
    return buffer.constant is not None and not guards and all(type(n) is int for n in numbers)


def _packed_constant(
    operand: Scalar, order: Sequence[Run], blocks: Mapping[Run, int]
) -> Constant | None:
    if not is_packable_now(operand):
        return None
    buffer, position, _ = operand.attribute
    start = substitute(position, dict.fromkeys(operand.axes, 0))
    view = tuple(tuple((extent_of(a), coefficient(position, a)) for a in run) for run in order)
    cuts = tuple((order.index(run), length) for run, length in blocks.items())
    key = ("packed", start, view, cuts)
    derived = buffer.constant.derived
    if key not in derived:
        derived[key] = Constant(_rearrange(buffer.constant.array.reshape(-1)[start:], view, cuts))
    packed: Constant = derived[key]
    return packed


def _rearrange(
    flat: np.ndarray,
    view: tuple[tuple[tuple[int, int], ...], ...],
    cuts: tuple[tuple[int, int], ...],
) -> np.ndarray:
    """`view` has an (extent, stride) for each axis of each run, and `cuts` a (run, length)."""
    shape = [extent for run in view for extent, _ in run]
    strides = [step * flat.itemsize for run in view for _, step in run]
    extents = [int(np.prod([extent for extent, _ in run])) for run in view]
    lengths = [dict(cuts).get(run, 1) for run in range(len(view))]
    counts = [-(-extent // length) for extent, length in zip(extents, lengths, strict=True)]

    whole = np.zeros(np.multiply(counts, lengths), flat.dtype)
    whole[tuple(map(slice, extents))] = as_strided(flat, shape, strides).reshape(extents)
    if whole.dtype.kind == "f" and whole.itemsize >= 4:
        # Each denormal weight would cost a hundred cycles at every use.
        whole[np.abs(whole) < np.finfo(whole.dtype).tiny] = 0
    split = whole.reshape([n for pair in zip(counts, lengths, strict=True) for n in pair])
    inner = [2 * run + 1 for run, _ in cuts]
    return split.transpose([axis for axis in range(split.ndim) if axis not in inner] + inner)
