"""What kernels take for granted, such as that a slice is in range.

The functions in `ops` see to these before they apply a primitive, so its shape rule does not. A
file names primitives directly, and could otherwise read or write outside a buffer.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError, ModelError
from mgrt._core.graph import Block, Value
from mgrt._core.guards import SizeContext
from mgrt._core.limits import check_shape
from mgrt._core.primitive import Elementwise, Kind, Primitive, cast
from mgrt._core.sizes import maximum, minimum, nonnegative, product
from mgrt._core.stretching import distance
from mgrt.kernel import Dim, Index
from mgrt.ops.custom.operators import KernelCall, KernelOperator, defined
from mgrt.ops.primitives.windows import Window
from mgrt.transforms.files.schema import named_arguments

# Each is a truth, or a size that must be at least 0. One is read only if those before it hold.
Conditions = Iterator[bool | Dim]


def check_preconditions(
    sizes: SizeContext, primitive: Primitive, inputs: tuple[Value, ...], attributes: tuple[Any, ...]
) -> None:
    """A ModelError for what is wrong at any size, and a GraphError for what is at these."""
    error: type[Exception] | None
    for condition in _conditions(sizes, primitive, inputs, attributes):
        if isinstance(condition, bool):
            error = None if condition else ModelError
        else:
            error = None if nonnegative(condition) or sizes.require(condition) else GraphError
        if error is not None:
            types = ", ".join(f"{x.dtype}{list(x.dims)}" for x in inputs)
            plain = tuple(item for item in attributes if type(item) is not Block)
            raise error(f"{primitive.name} cannot take ({types}) with the attributes {plain}")


def _conditions(
    sizes: SizeContext, primitive: Primitive, inputs: tuple[Value, ...], attributes: tuple[Any, ...]
) -> Conditions:
    if isinstance(primitive, Elementwise):
        dtypes = tuple(x.dtype for x in inputs)
        # An int64 may have been a Python int, which a comparison does not narrow.
        readings = itertools.product(*([t, int] if t == "int64" else [t] for t in dtypes))
        yield any(tuple(primitive.promote(*types)[0]) == dtypes for types in readings)
    elif primitive is cast:
        yield len(inputs) == 1
    elif primitive.kind in (Kind.CONTROL, Kind.HOST):
        if primitive.name in _STEPS:
            yield from _STEPS[primitive.name](sizes, inputs, *attributes)
    elif primitive.kind is not Kind.COMPOSITE:
        named = named_arguments(primitive, *inputs, *attributes)
        axes = named.get("axes", [named["axis"]] if "axis" in named else [])
        yield list(axes) == sorted(set(axes))
        yield all(0 <= axis < len(inputs[0].dims) for axis in axes)
        yield from named.get("dims", ())
        if "window" in named:
            yield from _window(inputs[0], named["window"], named.get("extents", ()))
        if primitive.name in _OTHERS:
            yield from _OTHERS[primitive.name](*inputs, *attributes)


def _equal(these: Index, those: Index) -> Conditions:
    yield len(these) == len(those)
    for this, that in zip(these, those, strict=True):
        yield from (this - that, that - this)


def _within(ends: Iterable[Dim], size: Dim, dims: Index) -> Conditions:
    """Unless a view of these dims is empty, the positions are on an axis of this size."""
    for end in ends:
        yield from (maximum(room, -product(dims)) for room in (end, size - 1 - end))


def _slice(x: Value, starts: Index, steps: Index, dims: Index) -> Conditions:
    yield len(x.dims) == len(starts) == len(steps) == len(dims)
    for size, start, step, count in zip(x.dims, starts, steps, dims, strict=True):
        yield from _within((start, start + step * (count - 1)), size, dims)


def _update_slice(x: Value, new: Value, starts: Index, steps: Index) -> Conditions:
    yield all(isinstance(step, int) and step != 0 for step in steps)
    yield from _slice(x, starts, steps, new.dims)


def _strided(flat: Value, offset: int, strides: tuple[int, ...], dims: Index) -> Conditions:
    yield len(flat.dims) == 1 and len(strides) == len(dims)
    spans = [stride * (count - 1) for stride, count in zip(strides, dims, strict=True)]
    ends = (offset + sum(pick(span, 0) for span in spans) for pick in (minimum, maximum))
    yield from _within(ends, flat.dims[0], dims)


def _stretch(x: Value, dims: Index) -> Conditions:
    yield len(x.dims) == len(dims)
    for old, new in zip(x.dims, dims, strict=True):
        yield -minimum(distance(old, 1), distance(old, new))


def _window(x: Value, window: Window, extents: Index) -> Conditions:
    yield len(x.dims) >= 2
    yield from (*window.before, *window.after, *(extent - 1 for extent in extents))
    for numbers in window:
        check_shape(numbers, 1)


def _fold(x: Value, dims: Index, window: Window) -> Conditions:
    yield all(len(field) == len(dims) - 2 == len(x.dims) - len(dims) for field in window)
    yield min(window.strides + window.dilations, default=1) >= 1
    yield from _equal(x.dims[:2], dims[:2])


def _concatenate(*arguments: Any) -> Conditions:
    *parts, axis = arguments
    yield bool(parts) and all(type(part) is Value for part in parts) and type(axis) is int
    yield 0 <= axis < len(parts[0].dims)


def _compact(mask: Value, totals: Value, count: Dim) -> Conditions:
    yield (mask.dtype, len(mask.dims), totals.dtype, len(totals.dims)) == (bool, 1, np.int64, 1)
    yield from (count, totals.dims[0] - 1)


_OTHERS: dict[str, Callable[..., Iterable[bool | Dim]]] = {
    "slice": _slice,
    "update_slice": _update_slice,
    "strided_view": _strided,
    "update_strided": lambda flat, new, *place: _strided(flat, *place, new.dims),  # type: ignore[call-arg]
    "stretch": _stretch,
    "concatenate": _concatenate,
    "pad": lambda x, fill, *sides: [not fill.dims, *(len(s) == len(x.dims) for s in sides)],
    "matmul": lambda a, b: [min(len(a.dims), len(b.dims)) >= 2],
    "fold": _fold,
    "compact": _compact,
    "sources": lambda ends, count: [bool((ends.dtype, len(ends.dims)) == (np.int64, 1)), count],
    "refuse": lambda wrong, message: [bool(wrong.dtype == bool)],
}


def _repeat(sizes: SizeContext, inputs: tuple[Value, ...], body: Block) -> Conditions:
    yield len(inputs) >= len(body.results) > 0
    yield (inputs[0].dtype, inputs[0].dims) == (bool, ())


def _scan(sizes: SizeContext, inputs: tuple[Value, ...], *attributes: Any) -> Conditions:
    body, carries, sequences, length, _ = attributes
    yield 0 <= carries <= len(body.results) and 0 <= sequences <= len(inputs) - carries
    yield length
    for x in inputs[carries : carries + sequences]:
        yield from _equal(x.dims[:1], (length,))


def _host_call(
    sizes: SizeContext, inputs: tuple[Value, ...], call: KernelCall, types: Any
) -> Conditions:
    operator = defined.get(call.name)
    yield isinstance(operator, KernelOperator) and len(inputs) == operator.arity
    assert isinstance(operator, KernelOperator)
    ((dims, dtype),), inferred = types, operator.signature.infer(sizes, inputs)
    yield bool(dtype == inferred[1])
    yield from _equal(dims, inferred[0])


_STEPS: dict[str, Callable[..., Iterable[bool | Dim]]] = {
    "cond": lambda sizes, inputs, *blocks: [bool(inputs)],
    "repeat": _repeat,
    "scan": _scan,
    "host_call": _host_call,
}
