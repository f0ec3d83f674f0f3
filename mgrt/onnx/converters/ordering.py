"""Operators that sort."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mgrt import ops
from mgrt.onnx.converters.indexing import numbered
from mgrt.onnx.registry import Lengths, converter
from mgrt.ops.arguments import Array, as_axis, at_least
from mgrt.transforms.loops import scan, while_loop


@converter("TopK", since=1, outputs=2)
def top_k(
    x: Array, k: Lengths | int, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """The results are always sorted, and equal elements stay in order."""
    (count,) = [k] if isinstance(k, int) else k
    return ops.top_k(x, count, axis, largest=largest)


@converter("Unique", since=11, outputs=4)
def unique(x: Array, *, axis: int | None = None, sorted: bool = True) -> list[Array]:
    x = x.reshape(-1) if axis is None else x
    axis = as_axis(axis or 0, x.ndim)
    keys = x if x.ndim == 1 else _ranks(ops.moveaxis(x, axis, 0))
    _, first, inverse, counts = ops.unique_all(keys)
    if not sorted:
        order = ops.argsort(first)
        first, inverse, counts = first[order], ops.argsort(order)[inverse], counts[order]
    return [ops.take(x, first, axis=axis), first, inverse, counts]


def _ranks(x: Array) -> Array:
    """Numbers that are ordered as the slices `x[i]` are, element by element."""
    count = x.shape[0]

    def place(keys: Array) -> Array:
        return ops.searchsorted(ops.sort(keys), keys)

    def refine(ranks: Array, column: Array) -> tuple[Array, None]:
        return place(ranks * count + place(column)), None

    columns = x.reshape((count, math.prod(x.shape[1:]))).T
    return scan(refine, ops.zeros(count, dtype=np.int64), columns)[0]


@converter("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: bool = False,
) -> Array:
    """Each step of the loop keeps the best remaining box of every image and class."""
    order = ops.argsort(scores, axis=-1, descending=True)
    boxes = boxes[numbered(boxes.shape[0], 0, 3), order]
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = ops.minimum(first, second), ops.maximum(first, second)
    limit = 0 if most is None else most.reshape(())
    overlap = 0.0 if iou_threshold is None else iou_threshold.reshape(())

    def keep_best(state: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, remaining, kept = state
        best = ops.argmax(remaining, axis=-1, keepdims=True)
        chosen = remaining & (best == numbered(scores.shape[2], 2, 3))
        own = [ops.take_along_axis(ends, best[..., None], axis=2) for ends in (low, high)]
        shared = _area(ops.maximum(low, own[0]), ops.minimum(high, own[1]))
        covered = shared / (_area(low, high) + _area(*own) - shared) > overlap
        return steps + 1, remaining & ~chosen & ~covered, kept | chosen

    remaining = ops.ones(scores.shape, dtype=np.bool_)
    if score_threshold is not None:
        remaining = ops.take_along_axis(scores, order, axis=-1) > score_threshold.reshape(())
    kept = ops.zeros_like(remaining)
    if at_least(scores.shape[2], 1):
        start = (ops.zeros((), dtype=np.int64), remaining, kept)
        kept = while_loop(lambda state: (state[0] < limit) & ops.any(state[1]), keep_best, start)[2]
    images, classes, places = ops.nonzero(kept)
    return ops.stack([images, classes, order[images, classes, places]], axis=1)


def _area(low: Array, high: Array) -> Array:
    sides = ops.maximum(high - low, 0)
    return sides[..., 0] * sides[..., 1]
