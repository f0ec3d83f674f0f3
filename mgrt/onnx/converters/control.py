"""Control flow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mgrt import ops
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.guards import TraceError, size_max
from mgrt._core.limits import LimitError
from mgrt.onnx.known import Edge, Known, as_known, as_lengths, as_operand, as_var, shape_of
from mgrt.onnx.model import Body
from mgrt.onnx.registry import Ints, Operand, Unread, converter
from mgrt.ops.arguments import Array, Length, as_axis
from mgrt.ops.primitives.control import dynamic_size
from mgrt.transforms.control import cond
from mgrt.transforms.loops import scan, while_loop

# A loop of a few steps is written out. So is a longer one that cannot be compiled as a loop.
_FEW_STEPS, _MOST_STEPS = 4, 1024
_TRUE = Known(True, np.bool_)


def _single(x: Edge, name: str) -> Any:
    if math.prod(shape_of(x)) != 1:
        raise GraphError(f"the {name} must have one element, got the shape {shape_of(x)}")
    return as_operand(x).reshape(())


@converter("If", since=1, outputs=None)
def if_(condition: Operand, *, then_branch: Body, else_branch: Body) -> Sequence[Edge]:
    condition = _single(condition, "condition")
    if isinstance(condition, Known):
        return then_branch() if condition.elements.item() else else_branch()
    return list(cond(condition, partial(_trace, then_branch), partial(_trace, else_branch)))


def _trace(body: Body, *arguments: Any) -> list[Array]:
    return [as_var(edge) for edge in body(*arguments)]


@converter("Loop", since=1, outputs=None)
def loop(
    limit: Operand | None = None, condition: Operand | None = None, *initial: Unread, body: Body
) -> Sequence[Edge]:
    limit = None if limit is None else _single(limit, "trip count")
    condition = _TRUE if condition is None else _single(condition, "condition")
    unrolled = _unroll(limit, condition, initial, body, _FEW_STEPS)
    if unrolled is not None:
        return unrolled
    try:
        return _repeat(limit, condition, [as_var(edge) for edge in initial], body)
    except LimitError:
        raise
    except (GraphError, ModelError):
        # Its values change shape, or it needs the number of the step to know a shape.
        limit = None if limit is None else as_known(limit)
        unrolled = _unroll(limit, as_known(condition), initial, body, _MOST_STEPS)
        if unrolled is None:
            raise
        return unrolled


def _unroll(
    limit: Any, condition: Any, carried: Sequence[Edge], body: Body, most: int
) -> list[Edge] | None:
    """The results, if the loop is known to end after one to `most` steps."""
    if limit is None:
        count = _MOST_STEPS + 1
    elif (
        isinstance(limit, Known) and not limit.has_data and (limit.is_constant or most > _FEW_STEPS)
    ):
        count = int(limit.elements.item())
    else:
        return None
    if count > most and (most == _FEW_STEPS or _draws(body)):
        return None
    rows: list[Sequence[Edge]] = []
    while len(rows) < count:
        if not isinstance(condition, Known) or len(rows) == most:
            return None
        if not condition.elements.item():
            break
        condition, *results = body(Known(len(rows), np.int64), _TRUE, *carried)
        condition = as_known(_single(condition, "condition"))
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    stacked: list[Any] = [ops.stack(list(map(as_var, part))) for part in zip(*rows, strict=True)]
    return [*carried, *stacked] if rows else None


def _draws(body: Body) -> bool:
    nodes = (node for graph in body.graph.nested() for node in graph.nodes)
    return any("generator" in node.attributes for node in nodes)


def _repeat(limit: Any, condition: Any, initial: list[Any], body: Body) -> list[Any]:
    endless = []  # whether the body leaves the end of the loop to its limit

    def advance(index: Any, carried: Sequence[Any]) -> tuple[Array, list[Array], list[Array]]:
        going, *results = body(index, _TRUE, *carried)
        going = _single(going, "condition")
        endless.append(isinstance(going, Known) and bool(going.elements.item()))
        values: list[Array] = [as_var(edge) for edge in results]
        return as_var(going), values[: len(initial)], values[len(initial) :]

    def goes_on(state: tuple[Any, ...]) -> Array:
        index, going, _ = state
        return going if limit is None else going & (index < as_var(limit))

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        index, _, carried = state
        return index + 1, *advance(index, carried)[:2]

    def collect(state: tuple[Any, ...], _: None) -> tuple[Any, ...]:
        _going, carried, row = advance(*state)
        return (state[0] + 1, carried), row

    zero = ops.zeros((), dtype=np.int64)
    steps, _, final = while_loop(goes_on, step, (zero, as_var(condition), initial))
    if len(body.graph.outputs) == 1 + len(initial):
        return list(final)
    # Scan outputs need the number of steps first. Unless that is the limit, the loop runs twice.
    length: Length
    if all(endless) and isinstance(limit, Known) and isinstance(condition, Known):
        length = size_max(as_lengths(limit)[0], 0) if condition.elements.item() else 0
    elif all(endless) and limit is not None:
        length = dynamic_size(ops.where(as_var(condition), ops.maximum(as_var(limit), 0), 0))
    elif _draws(body):
        raise ModelError("a loop that draws random numbers and may end early has no scan outputs")
    else:
        length = dynamic_size(steps)
    (_, final), stacked = scan(collect, (zero, initial), None, length)
    return [*final, *stacked]


@converter("Scan", since=9, outputs=None)
def scan_(
    *inputs: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> list[Array]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    carries = len(inputs) - num_scan_inputs

    def step(carried: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
        results = _trace(body, *carried, *slices)
        return results[:carries], results[carries:]

    sequences = [
        _directed(ops.moveaxis(x, axis, 0), backwards)
        for x, axis, backwards in _each(inputs[carries:], scan_input_axes, scan_input_directions)
    ]
    final = list(inputs[:carries])
    try:
        final, stacked = scan(step, final, sequences)
    except TraceError:
        # Its steps work out their shapes from data, as one that pads each item of a batch does.
        if not 0 < (count := int(sequences[0].shape[0])) <= _MOST_STEPS:
            raise
        rows = []
        for index in range(count):
            final, row = step(final, [x[index] for x in sequences])
            rows.append(row)
        stacked = [ops.stack(part) for part in zip(*rows, strict=True)]
    return [*final] + [
        ops.moveaxis(_directed(y, backwards), 0, as_axis(axis, y.ndim))
        for y, axis, backwards in _each(stacked, scan_output_axes, scan_output_directions)
    ]


def _each(arrays: Sequence[Array], *settings: Ints | None) -> list[tuple[Any, ...]]:
    return list(zip(arrays, *(given or [0] * len(arrays) for given in settings), strict=True))


def _directed(x: Array, backwards: int) -> Array:
    return ops.flip(x, axis=0) if backwards else x
