"""`x[key]` and `x[key] = value`, with NumPy's meaning."""

from __future__ import annotations

import math
import operator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.guards import SizeContext, as_dim
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.provenance import located
from mgrt._core.sizes import ceil_div, maximum, minimum, symbols_of
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Index,
    as_array,
    at_least,
    converted,
    destination,
    device_of,
    fused,
    holds_arrays,
    is_always,
    is_from_data,
    replaced,
    same_size,
    type_of,
)
from mgrt.ops.dtypes import int64
from mgrt.ops.dynamic import flat_nonzero
from mgrt.ops.manipulation import broadcast_shapes, broadcast_to, moveaxis, reshape, take
from mgrt.ops.primitives.control import dynamic_size
from mgrt.ops.primitives.elementwise import clamp, where
from mgrt.ops.primitives.promotion import promote
from mgrt.ops.primitives.views import strided_slice
from mgrt.ops.selection import flat_index, scatter

_EVERYTHING = slice(None)


class _Selection(NamedTuple):
    """A view, in which arrays of indices and masks select along adjacent axes from `first` on."""

    view: Array
    first: int
    arrays: list[Array]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(map(_width, self.arrays))

    def indices(self) -> list[Array]:
        """Integers for each array. Those for a mask number all the elements that it covers."""
        found = [flat_nonzero(each) if _is_mask(each) else each for each in self.arrays]
        if len(found) == 1:
            return found
        shapes = [each.shape for each in found]
        try:
            broadcast_shapes(*shapes)
        except GraphError:
            raise IndexError(located(f"indices of the shapes {shapes} do not broadcast")) from None
        return found


@fused
def getitem(x: Array, key: Index) -> Array:
    """A view for ints, slices, None and Ellipsis; a copy if there is a mask or array of indices.

    A Tensor makes its own views, as a program can only give a copy.
    """
    items = _items(key)
    selection = _select(_joined(x, *items), items)
    if not selection.arrays:
        return selection.view
    return _gather(selection.view, selection.first, selection.widths, *selection.indices())


@fused
def setitem(x: Array, key: Index, value: ArrayLike) -> None:
    """Writes `value`, converted and broadcast, to `x[key]`. Where indices repeat, the last wins."""
    items = _items(key)
    if x.weak:
        raise TypeError("a Python number does not support item assignment")
    view, first, arrays = selection = _select(_joined(x, value, *items), items)
    value = converted(value, view.dtype, device_of(view))
    if not arrays:
        view._assign(_trimmed(value, view.ndim))
        return
    widths = selection.widths
    after = view.ndim - first - sum(widths)
    # A value that is the same for all that a mask selects needs no count of them.
    uniform = value.ndim <= after or value.dims[-after - 1] == 1
    if uniform and len(arrays) == 1 and _is_mask(arrays[0]) and 0 not in arrays[0].dims:
        _write_masked(view, first, arrays[0], value)
    else:
        _write_scattered(view, first, widths, "set", value, *selection.indices())


def add_at(x: ArrayLike, key: Index, value: ArrayLike, /) -> None:
    """`x[key] += value`, where an index that repeats adds each time: NumPy's `add.at`."""
    _add_at(destination("add_at", x, value, *_items(key)), key, value)


@fused
def _add_at(x: Array, key: Index, value: ArrayLike) -> None:
    items = _items(key)
    view, first, arrays = selection = _select(_joined(x, value, *items), items)
    if not np.can_cast(promote(view.dtype, type_of(value)), view.dtype, "same_kind"):
        raise TypeError(f"cannot add {promote(type_of(value))} to an array of {view.dtype}")
    value = converted(value, view.dtype, device_of(view))
    if arrays:
        _write_scattered(view, first, selection.widths, "sum", value, *selection.indices())
    else:
        view += value


def _flat(view: Array, first: int, widths: tuple[int, ...], *indices: Array) -> Array:
    if len(indices) == 1:  # whatever reads it checks it
        return indices[0]
    ends = pairwise(accumulate(widths, initial=first))
    return flat_index(indices, [math.prod(view.shape[start:end]) for start, end in ends])


def _merged(view: Array, first: int, count: int) -> Array:
    shape, end = view.shape, first + count
    return reshape(view, (*shape[:first], math.prod(shape[first:end]), *shape[end:]))


# These are fused as well, for the keys and values that first have to be made into Tensors.


@fused
def _gather(view: Array, first: int, widths: tuple[int, ...], *indices: Array) -> Array:
    flat = _flat(view, first, widths, *indices)
    return take(_merged(view, first, sum(widths)), flat, axis=first)


@fused
def _write_scattered(
    view: Array, first: int, widths: tuple[int, ...], kind: str, value: Array, *indices: Array
) -> None:
    """One program, so that a bad index stops it before anything is written, also on a queue."""
    flat, merged = _flat(view, first, widths, *indices), _merged(view, first, sum(widths))
    if is_always(merged.shape[first], 0) and not at_least(0, flat.size):  # no kernel would check
        raise IndexError(located("every index is out of range for an axis of size 0"))
    value = _trimmed(value, merged.ndim - 1 + flat.ndim)
    view._assign(reshape(scatter(merged, flat, value, first, kind), view.shape))


@fused
def _write_masked(view: Array, first: int, mask: Array, value: Array) -> None:
    before, after = view.shape[:first], view.shape[first + mask.ndim :]
    shape = (*before, 1, *after)
    value = broadcast_to(_trimmed(value, len(shape)), shape)
    value = reshape(value, replaced(shape, first, *[1] * mask.ndim))
    view._assign(where(reshape(mask, mask.shape + (1,) * len(after)), value, view))


def _trimmed(value: Array, ndim: int) -> Array:
    """`value` without leading axes of size 1 that its target lacks."""
    extra = value.ndim - ndim
    fits = extra > 0 and all(same_size(n, 1) for n in value.shape[:extra])
    return reshape(value, value.shape[extra:]) if fits else value


def _select(x: Array, items: list[Any]) -> _Selection:
    if len(items) == 1 and _is_array(key := items[0]) and 0 < _width(key) <= x.ndim:
        if _is_mask(key):
            _check_mask(key.shape, x.shape[: key.ndim])
        return _Selection(x, 0, [as_array(key, device_of(x))])
    view, gathers = _basic_view(x, items)
    if not gathers:
        return _Selection(view, 0, [])
    axes = [axis + i for axis, array in gathers.items() for i in range(_width(array))]
    # NumPy counts ints as arrays here: the new axes stay in place only if all these are adjacent.
    places = [i for i, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    first = axes[0] if places[-1] - places[0] == len(places) - 1 else 0
    if axes != list(range(first, first + len(axes))):
        view = moveaxis(view, axes, range(first, first + len(axes)))
    return _Selection(view, first, [as_array(each, device_of(view)) for each in gathers.values()])


def _joined(x: Array, *others: Any) -> Array:
    """`x`, as a Var if it takes part in a traced operation with the others."""
    bounds = [end for item in others if isinstance(item, slice) for end in (item.start, item.stop)]
    graph = graph_of((x, *others, *bounds))
    return x if graph is None else as_var(x, graph)


def _items(key: Any) -> list[Any]:
    return [_checked(item) for item in (key if isinstance(key, tuple) else (key,))]


def _checked(item: Any) -> Any:
    check_unmasked(item)
    if isinstance(item, list | tuple) and holds_arrays(item):
        item = as_array(item)
    if isinstance(item, list | tuple | range):
        item = np.asarray(item) if len(item) else np.zeros(0, np.int64)
    if isinstance(item, bool | np.bool_):
        return np.asarray(item)
    if item is None or item is Ellipsis or isinstance(item, slice) or _is_integer(item):
        return item
    if _is_array(item) and item.dtype.kind in "biu":
        return item
    given = f"a {item.dtype} array" if _is_array(item) else type(item).__name__
    raise IndexError(
        f"an index is an int, a slice, None, ... or an array of integers or bools, got {given}"
    )


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) or is_from_data(item)


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype.kind == "b"


def _width(item: Any) -> int:
    """How many of an array's axes an item stands for."""
    return item.ndim if _is_mask(item) else int(item is not None and item is not Ellipsis)


def _is_integer(item: Any) -> bool:
    return not _is_array(item) and hasattr(item, "__index__")


def _basic_view(x: Array, items: list[Any]) -> tuple[Array, dict[int, Any]]:
    """The view in which arrays of indices select everything, and each array by its first axis."""
    sizes = x.graph.sizes if isinstance(x, Var) else SizeContext()
    slices: list[tuple[Dim, int, Dim]] = []
    dims: list[Dim] = []
    gathers: dict[int, Any] = {}
    for item in _expanded(items, x.ndim):
        if _width(item) == 0:
            if item is not None:  # a 0-d mask selects along a new axis
                gathers[len(dims)] = item.reshape(1)
            dims.append(1)
            continue
        if _is_mask(item):
            covered = x.dims[len(slices) : len(slices) + item.ndim]
            _check_mask(item.shape, tuple(map(sizes.wrap, covered)))
            gathers[len(dims)] = item
            slices += [(0, 1, length) for length in covered]
            dims += covered
            continue
        length = x.dims[len(slices)]
        if _is_integer(item):
            slices.append((_position(sizes, as_dim(item), length), 1, 1))
            continue
        if _is_array(item):
            gathers[len(dims)], item = item, _EVERYTHING
        slices.append(_range(sizes, item, length))
        dims.append(slices[-1][2])
    if slices != [(0, 1, length) for length in x.dims]:
        x = strided_slice.apply((x,), tuple(zip(*slices, strict=True)))
    if tuple(dims) != x.dims:
        x = reshape(x, [sizes.wrap(dim) for dim in dims])
    return x, gathers


def _check_mask(shape: tuple[Any, ...], covered: tuple[Any, ...]) -> None:
    if not all(is_always(a, 0) or same_size(a, b) for a, b in zip(shape, covered, strict=True)):
        raise IndexError(located(f"a mask of the shape {shape} does not suit axes of {covered}"))


def _expanded(items: list[Any], ndim: int) -> list[Any]:
    """The items with one for every axis, and without the Ellipsis."""
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    used = sum(map(_width, items))
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if used > ndim:
        raise IndexError(located(f"{used} indices are too many for an array with {ndim} axes"))
    gap = ellipses[0] if ellipses else len(items)
    return [*items[:gap], *[_EVERYTHING] * (ndim - used), *items[gap + 1 :]]


def _from_start(sizes: SizeContext, index: Dim, length: Dim) -> Dim:
    return index if sizes.require(index) else index + length


def _position(sizes: SizeContext, index: Dim, length: Dim) -> Dim:
    position = _from_start(sizes, index, length)
    if not (sizes.require(position) and sizes.require(length - 1 - position)):
        index, length = sizes.specialize(index), sizes.specialize(length)
        raise IndexError(located(f"index {index} is out of range for an axis of size {length}"))
    return position


def _clamped(sizes: SizeContext, dim: Dim, low: Dim, high: Dim | None = None) -> Dim:
    """Under hints a guard picks the side, which keeps `x[:n]` equal in size to other `n`s."""
    if not symbols_of(dim) | symbols_of(low) | symbols_of(high) <= sizes.hints.keys():
        return maximum(dim, low) if high is None else minimum(maximum(dim, low), high)
    if not sizes.holds(dim - low):
        return low
    return dim if high is None or sizes.holds(high - dim) else high


def _bound_from_data(given: Var, length: Dim, low: int) -> Dim:
    """A bound of a slice that only the run knows, held to the places from `low` on."""
    if given.ndim or given.dtype.kind not in "iu":
        raise TypeError(f"a slice's bound is one integer, got {given.dtype} of shape {given.shape}")
    size, index = given.graph.sizes.wrap(length), converted(given, int64)
    place = clamp(where(index < 0, index + size, index) - low, 0, size)
    return minimum(as_dim(dynamic_size(place)), length) + low


def _range(sizes: SizeContext, item: slice, length: Dim) -> tuple[Dim, int, Dim]:
    """The start, step and count of a slice."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("the step of a slice cannot be zero")
    low = 0 if step > 0 else -1
    high = length + low

    def bound(given: Any, default: Dim) -> Dim:
        if given is None:
            return default
        if is_from_data(given):
            return _bound_from_data(given, length, low)
        return _clamped(sizes, _from_start(sizes, as_dim(given), length), low, high)

    start, stop = (low, high) if step > 0 else (high, low)
    start, stop = bound(item.start, start), bound(item.stop, stop)
    count = ceil_div(_clamped(sizes, stop - start if step > 0 else start - stop, 0), abs(step))
    return (0, 1, 0) if count == 0 else (start, step if count != 1 else 1, count)
