"""`x[key]`, `x[key] = value` and `add_update`, with NumPy's meaning."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from mgrt._core.array import store
from mgrt._core.errors import GraphError
from mgrt._core.graph import located
from mgrt._core.guards import SizeContext, as_dim
from mgrt._core.sizes import ceil_div, maximum, minimum
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.arguments import Array, ArrayLike, as_array, converted, device_of
from mgrt.ops.creation import arange
from mgrt.ops.manipulation import moveaxis, reshape, take
from mgrt.ops.primitives.views import strided_slice

_EVERYTHING = slice(None)


def getitem(x: Array, key: Any) -> Array:
    """A view for ints, slices, None and Ellipsis; a copy if there is an array of indices."""
    items = _items(key)
    x = _joined(x, *items)
    view, gathers = _basic_view(x, items)
    if not gathers:
        return view
    axes = list(gathers)
    # NumPy counts ints as arrays here: the new axes stay in place only if all these are adjacent.
    places = [i for i, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    first = axes[0] if places[-1] - places[0] == len(places) - 1 else 0
    if axes != list(range(first, first + len(axes))):
        view = moveaxis(view, axes, range(first, first + len(axes)))
    if len(axes) == 1:
        return take(view, gathers[axes[0]], axis=first)
    lengths = view.shape[first : first + len(axes)]
    flat: Any = 0
    for length, indices in zip(lengths, gathers.values(), strict=True):
        # Each axis wraps and checks its own indices.
        flat = flat * length + take(arange(length, device=device_of(view)), indices, axis=0)
    merged = (*view.shape[:first], math.prod(lengths), *view.shape[first + len(axes) :])
    return take(reshape(view, merged), flat, axis=first)


def setitem(x: Array, key: Any, value: ArrayLike) -> None:
    """Writes `value`, converted and broadcast, to the view `x[key]`."""
    items = _items(key)
    if any(map(_is_array, items)):
        raise GraphError(located("item assignment takes ints and slices, not arrays of indices"))
    if x.weak:
        raise TypeError("a Python number does not support item assignment")
    view = _joined(x, value, *items)[key]
    value = converted(value, view.dtype, device_of(view))
    extra = value.ndim - view.ndim
    if extra > 0 and value.dims[:extra] == (1,) * extra:
        value = reshape(value, value.shape[extra:])
    view._assign(value)


def add_update(
    dst: ArrayLike, delta: ArrayLike, alpha: ArrayLike = 1, beta: ArrayLike = 1, bias: ArrayLike = 0
) -> Array:
    """Writes `dst * alpha + delta * beta + bias` into `dst`, and returns `dst`."""
    if not isinstance(dst, Tensor | Var | np.ndarray) or getattr(dst, "weak", False):
        raise TypeError(f"add_update writes to an array, got {type(dst).__name__}")
    target = _joined(as_array(dst), delta, alpha, beta, bias)
    total = target if _is_exactly(alpha, 1) else target * alpha
    total = total + (delta if _is_exactly(beta, 1) else delta * beta)
    store(target, total if _is_exactly(bias, 0) else total + bias)
    return dst if isinstance(dst, Tensor | Var) else target


def _is_exactly(factor: ArrayLike, number: int) -> bool:
    return type(factor) in (int, float) and factor == number


def _joined(x: Array, *others: Any) -> Array:
    """`x`, as a Var if it takes part in a traced operation with the others."""
    bounds = [end for item in others if isinstance(item, slice) for end in (item.start, item.stop)]
    graph = graph_of((x, *others, *bounds))
    return x if graph is None else as_var(x, graph)


def _items(key: Any) -> list[Any]:
    return [_checked(item) for item in (key if isinstance(key, tuple) else (key,))]


def _checked(item: Any) -> Any:
    if isinstance(item, list | tuple | range):
        item = np.asarray(item) if len(item) else np.zeros(0, np.int64)
    if item is None or item is Ellipsis or isinstance(item, slice) or _is_integer(item):
        return item
    if _is_array(item) and item.dtype.kind in "iu":
        return item
    given = f"a {item.dtype} array" if _is_array(item) else type(item).__name__
    raise IndexError(
        f"an index is an int, a slice, None, ... or an array of integers, got {given}; "
        "to select by a mask, use mgrt.where"
    )


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) or (isinstance(item, Var) and item._size is None)


def _is_integer(item: Any) -> bool:
    return not _is_array(item) and not isinstance(item, bool) and hasattr(item, "__index__")


def _basic_view(x: Array, items: list[Any]) -> tuple[Array, dict[int, Any]]:
    """The view in which arrays of indices select everything, and the array for each such axis."""
    sizes = x.graph.sizes if isinstance(x, Var) else SizeContext()
    slices: list[tuple[Dim, int, Dim]] = []
    dims: list[Dim] = []
    gathers: dict[int, Any] = {}
    for item in _expanded(items, x.ndim):
        if item is None:
            dims.append(1)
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


def _expanded(items: list[Any], ndim: int) -> list[Any]:
    """The items with one for every axis, and without the Ellipsis."""
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    used = sum(item is not None for item in items) - len(ellipses)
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
    if not sizes.hints:
        return maximum(dim, low) if high is None else minimum(maximum(dim, low), high)
    if not sizes.holds(dim - low):
        return low
    return dim if high is None or sizes.holds(high - dim) else high


def _range(sizes: SizeContext, item: slice, length: Dim) -> tuple[Dim, int, Dim]:
    """The start, step and count of a slice."""
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise ValueError("the step of a slice cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def bound(given: Any, default: Dim) -> Dim:
        if given is None:
            return default
        return _clamped(sizes, _from_start(sizes, as_dim(given), length), low, high)

    start, stop = (low, high) if step > 0 else (high, low)
    start, stop = bound(item.start, start), bound(item.stop, stop)
    count = ceil_div(_clamped(sizes, stop - start if step > 0 else start - stop, 0), abs(step))
    return (0, 1, 0) if count == 0 else (start, step if count != 1 else 1, count)
