"""Sequences whose length is known while tracing, and optional values that are plain tensors."""

from __future__ import annotations

import itertools
from typing import Annotated, Any

import numpy as np

from mgrt import ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.limits import MAX_PARTS, check_limit
from mgrt.onnx.converters.slicing import split
from mgrt.onnx.known import Edge, Known, Series, as_ints, as_lengths, as_var, shape_of
from mgrt.onnx.model import Body
from mgrt.onnx.registry import Decisive, Ints, Unread, converter
from mgrt.ops.arguments import Array, as_axis


def _items(edge: Any) -> list[Edge]:
    if not isinstance(edge, Series):
        raise ModelError("expected a sequence, got a tensor")
    return list(edge.items)


Items = Annotated[list[Edge], _items]


def _position(given: Ints, items: Items, beyond: int = 0) -> int:
    (position,) = given
    if not -len(items) <= position < len(items) + beyond:
        raise GraphError(f"position {position} is out of range for a sequence of {len(items)}")
    return position


@converter("SequenceEmpty", since=11)
def empty(*, dtype: np.dtype | None = None) -> Series:
    return Series(())


@converter("SequenceConstruct", since=11)
def construct(*items: Unread) -> Series:
    return Series(items)


@converter("SequenceLength", since=11)
def length(items: Items) -> Known:
    return Known(len(items), np.int64)


@converter("SequenceAt", since=11)
def at(items: Items, position: Ints) -> Edge:
    return items[_position(position, items)]


@converter("SequenceInsert", since=11)
def insert(items: Items, item: Unread, position: Ints | None = None) -> Series:
    items.insert(len(items) if position is None else _position(position, items, beyond=1), item)
    return Series(tuple(items))


@converter("SequenceErase", since=11)
def erase(items: Items, position: Ints = (-1,)) -> Series:
    del items[_position(position, items)]
    return Series(tuple(items))


@converter("SequenceMap", since=17, outputs=None)
def map_(items: Items, *others: Unread, body: Body) -> list[Series]:
    columns = [x.items if isinstance(x, Series) else [x] * len(items) for x in others]
    rows = list(itertools.starmap(body, zip(items, *columns, strict=True)))
    return [Series(tuple(row[i] for row in rows)) for i in range(len(body.graph.outputs))]


@converter("SplitToSequence", since=11)
def split_to_sequence(
    x: Array, lengths: Decisive | None = None, *, axis: int = 0, keepdims: bool = True
) -> Series:
    axis = as_axis(axis, x.ndim)
    if lengths is not None and shape_of(lengths):
        parts = as_lengths(lengths)
    else:
        (step,), size = [1] if lengths is None else as_ints(lengths), int(x.shape[axis])
        starts = range(0, size, step)
        check_limit(len(starts), MAX_PARTS, "items in a sequence")
        parts = [min(step, size - start) for start in starts]
    if lengths is None and not keepdims:
        return Series(ops.unstack(x, axis=axis))
    return Series(tuple(split(x, parts, output_count=len(parts), axis=axis)))


@converter("ConcatFromSequence", since=11)
def concatenate(items: Items, *, axis: int, new_axis: bool = False) -> Array:
    return (ops.stack if new_axis else ops.concat)([as_var(item) for item in items], axis=axis)


@converter("OptionalHasElement", since=15)
def has_element(x: Unread | None = None) -> Known:
    return Known(x is not None, np.bool_)


@converter("OptionalGetElement", since=15)
def get_element(x: Unread) -> Edge:
    return x
