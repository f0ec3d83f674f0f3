"""Functions that rearrange elements. Those that NumPy answers with a view are views here too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.fusing import MAX_JOINED
from mgrt._core.guards import Size, SizeContext, as_dim, as_size, size_max, size_min
from mgrt._core.joining import join
from mgrt._core.stretching import stretched_shapes
from mgrt._core.tensor import Tensor
from mgrt._core.var import graph_of
from mgrt.kernel.scalar import INT64
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Axes,
    Length,
    Shape,
    ShapeLike,
    as_array,
    as_arrays,
    as_axes,
    as_axis,
    as_integers,
    as_list,
    as_shape,
    at_least,
    converted,
    copied,
    device_of,
    fused,
    is_from_data,
    is_sequence,
    layout_only,
    promoted,
    replaced,
    same_shape,
    same_size,
)
from mgrt.ops.primitives import movement, views


@layout_only
def reshape(x: ArrayLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Array:
    """The same elements in row-major order. One size may be -1, which stands for the rest."""
    x, lengths = as_array(x), as_shape(shape)
    unknown = [axis for axis, n in enumerate(lengths) if not at_least(n, 0) and n == -1]
    if unknown:
        known = math.prod(replaced(lengths, unknown[0]))
        if len(unknown) > 1 or not (at_least(known, 1) and same_size(x.size % known, 0)):
            raise GraphError(f"cannot reshape {x.shape} to {lengths}")
        lengths = replaced(lengths, unknown[0], x.size // known)
    result = views.reshape.apply((copied(x) if copy else x,), (lengths,))
    if copy is False and isinstance(result, Tensor) and result._storage is not x._storage:
        raise ValueError(f"copy=False, but these strides cannot be reshaped to {lengths}")
    return result


@layout_only
def permute_dims(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """A view whose axis `i` is axis `axes[i]` of `x`. None reverses them."""
    x = as_array(x)
    order = as_axes(axes, x.ndim)
    return views.transpose.apply((x,), (order[::-1] if axes is None else order,))


@layout_only
def matrix_transpose(x: ArrayLike, /) -> Array:
    """A view with the last two axes swapped."""
    return swapaxes(x, -1, -2)


@layout_only
def swapaxes(x: ArrayLike, axis1: int, axis2: int, /) -> Array:
    """A view with two axes exchanged."""
    x = as_array(x)
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@layout_only
def moveaxis(x: ArrayLike, source: Axes, destination: Axes, /) -> Array:
    """A view with some axes moved to new places, and the others in their old order."""
    x = as_array(x)
    sources, places = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(places):
        raise GraphError(f"cannot move the axes {source} to the places {destination}")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@layout_only
def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """A read-only view that repeats `x` along new axes and those of size 1."""
    return views.broadcast.apply((as_array(x),), (as_shape(shape),))


@layout_only
def broadcast_shapes(*shapes: ShapeLike) -> Shape:
    """The shape to which arrays of these shapes broadcast."""
    given = [as_shape(shape) for shape in shapes]
    contexts = (n.context for shape in given for n in shape if isinstance(n, Size))
    sizes = next(contexts, None) or SizeContext()
    dims = stretched_shapes(sizes, [tuple(map(as_dim, shape)) for shape in given])
    return tuple(map(sizes.wrap, sizes.broadcast((), *dims)))


@layout_only
def broadcast_arrays(*arrays: ArrayLike) -> tuple[Array, ...]:
    """A read-only view of each array with the shape to which they all broadcast."""
    parts = as_arrays(*arrays)
    shape = broadcast_shapes(*(part.shape for part in parts))
    return tuple(broadcast_to(part, shape) for part in parts)


@layout_only
def expand_dims(x: ArrayLike, /, axis: int | Sequence[int] = 0) -> Array:
    """A view with axes of size 1 at the given places of the result."""
    x = as_array(x)
    given = as_list(axis)
    ndim = x.ndim + len(given)
    new, old = as_axes(given, ndim), iter(x.shape)
    return reshape(x, [1 if place in new else next(old) for place in range(ndim)])


@layout_only
def squeeze(x: ArrayLike, /, axis: Axes = None) -> Array:
    """A view without the given axes, which must have size 1, or without all those that have."""
    x = as_array(x)
    axes = as_axes([a for a, n in enumerate(x.shape) if n == 1] if axis is None else axis, x.ndim)
    if not all(same_size(x.shape[a], 1) for a in axes):
        raise GraphError(f"cannot squeeze axis {axis} of the shape {x.shape}: its size is not 1")
    return reshape(x, [n for a, n in enumerate(x.shape) if a not in axes])


def along_or_flat(x: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """`x` and the position of an axis, where None stands for the one of the flattened `x`."""
    if axis is None:
        return reshape(x, -1), 0
    x = as_array(x)
    return x, as_axis(axis, x.ndim)


def narrow(x: Array, axis: int, start: Length, length: Length, step: int = 1) -> Array:
    """A view of `length` elements along an axis. The caller sees to it that they exist."""
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return views.strided_slice.apply((x,), (starts, steps, replaced(x.shape, axis, length)))


@layout_only
def flip(x: ArrayLike, /, axis: Axes = None) -> Array:
    """A view in reverse order along the given axes, or along all."""
    x = as_array(x)
    for a in as_axes(axis, x.ndim):
        x = narrow(x, a, size_max(x.shape[a] - 1, 0), x.shape[a], -1)
    return x


def _parts(arrays: Sequence[ArrayLike]) -> list[Array]:
    if not hasattr(arrays, "__len__"):
        raise TypeError(f"expected a sequence of arrays to join, got {type(arrays).__name__}")
    if not len(arrays):
        raise GraphError("there are no arrays to join")
    return promoted(*arrays)


def _are_many_tensors(parts: list[Array]) -> bool:
    return len(parts) > MAX_JOINED and graph_of(parts) is None


@fused
def concat(arrays: Sequence[ArrayLike], /, axis: int | None = 0) -> Array:
    """The arrays joined along an axis that they have. With `axis=None` they are flattened first."""
    parts = _parts(arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = as_axis(axis, parts[0].ndim)
    if _are_many_tensors(parts):
        return join(parts, axis, stacked=False)
    if len(parts) > MAX_JOINED:  # each element chooses among all the parts, so build a tree
        groups = (parts[i : i + MAX_JOINED] for i in range(0, len(parts), MAX_JOINED))
        return concat([concat(group, axis) for group in groups], axis)
    return movement.concatenate.apply(tuple(parts), (axis,))


@fused
def stack(arrays: Sequence[ArrayLike], /, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis."""
    parts = _parts(arrays)
    axis = as_axis(axis, parts[0].ndim + 1)
    if _are_many_tensors(parts):
        if 0 < axis == parts[0].ndim:  # one tiled transpose, not a pass with gaps for each part
            return moveaxis(join(parts, 0, stacked=True), 0, -1).copy()
        return join(parts, axis, stacked=True)
    for part in parts:
        if not same_shape(part.shape, parts[0].shape):
            raise GraphError(f"cannot stack the shapes {parts[0].shape} and {part.shape}")
    return concat([expand_dims(part, axis) for part in parts], axis)


@fused
def roll(x: ArrayLike, /, shift: ShapeLike, axis: Axes = None) -> Array:
    """`x` moved along axes, or along its flat order. What leaves one end enters the other."""
    x = as_array(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    shifts, axes = as_list(shift), as_list(axis)
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise GraphError(f"cannot pair {len(shifts)} shifts with the axes {axis}")
    result = x
    count = len(axes) if len(shifts) == 1 else len(shifts)
    for step, given in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        result = _rolled(result, step, as_axis(given, x.ndim))
    return copied(x) if result is x else result


def _rolled(x: Array, shift: Any, axis: int) -> Array:
    length = x.shape[axis]
    if is_from_data(shift):
        if shift.dtype.kind not in "iu":
            raise TypeError(f"a shift is an integer, got {shift.dtype}")
        places = movement.positions.apply((broadcast_to(shift, length),), (0,))
        return take(x, places - converted(shift, INT64) % size_max(length, 1), axis)
    moved = as_size(shift) % size_max(length, 1)
    return concat(
        [narrow(x, axis, length - moved, moved), narrow(x, axis, 0, length - moved)], axis
    )


@layout_only
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each position along an axis, without that axis."""
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    return tuple(squeeze(narrow(x, axis, i, 1), axis) for i in range(x.shape[axis]))


@layout_only
def split(x: ArrayLike, indices_or_sections: ShapeLike, /, axis: int = 0) -> list[Array]:
    """Views of so many equal parts, or of the parts between the given indices, as in NumPy."""
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    total = x.shape[axis]
    if is_sequence(indices_or_sections):
        indices = as_shape(indices_or_sections)
        cuts = [size_min(i, total) if at_least(i, 0) else size_max(i + total, 0) for i in indices]
        return [narrow(x, axis, a, size_max(b - a, 0)) for a, b in pairwise([0, *cuts, total])]
    count = int(as_size(indices_or_sections))
    if count < 1 or not same_size(total % count, 0):
        raise GraphError(f"cannot split axis {axis} of {x.shape} into {count} equal parts")
    return [narrow(x, axis, i * (total // count), total // count) for i in range(count)]


def repeated(x: Array, counts: Sequence[Length], *, whole: bool) -> Array:
    """`x` with each axis `counts` times as long, by repeats of the `whole` axis or each element."""
    if not all(at_least(count, 0) for count in counts):
        raise GraphError(f"repeats cannot be negative, got {tuple(counts)}")

    def interleaved(times: Sequence[Length]) -> list[Length]:
        pairs = zip(times, x.shape, strict=True) if whole else zip(x.shape, times, strict=True)
        return [n for pair in pairs for n in pair]

    spread = broadcast_to(reshape(x, interleaved([1] * x.ndim)), interleaved(counts))
    return reshape(spread, [n * c for n, c in zip(x.shape, counts, strict=True)], copy=True)


@fused
def tile(x: ArrayLike, repetitions: ShapeLike, /) -> Array:
    """Copies of the whole of `x`, so many along each of the last axes."""
    x, counts = as_array(x), as_shape(repetitions)
    extra = len(counts) - x.ndim
    return repeated(reshape(x, (1,) * extra + x.shape), (1,) * -extra + counts, whole=True)


@fused
def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Array:
    """The elements at `indices` along an axis, or of the flattened `x`.

    Negative indices count from the end. One that is out of range raises IndexError.
    """
    device = device_of(x, indices)
    x, axis = along_or_flat(as_array(x, device), axis)
    return movement.take.apply((x, as_integers(indices, device)), (axis,))
