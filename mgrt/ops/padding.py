"""`pad`, with NumPy's signature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_size
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    Length,
    as_array,
    at_least,
    converted,
    copied,
    device_of,
    fused,
    is_always,
    is_sequence,
    replaced,
)
from mgrt.ops.manipulation import broadcast_to, concat, flip, narrow
from mgrt.ops.primitives import movement


@fused
def pad(
    x: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    """`x` with a border: "constant", "edge", "reflect" (about the edge) or "wrap".

    `pad_width` and `constant_values` are each one value, one (before, after) pair, or a pair for
    each axis.
    """
    x = as_array(x)
    widths = [(as_size(a), as_size(b)) for a, b in _pairs(pad_width, x.ndim, "pad_width")]
    if not all(at_least(width, 0) for pair in widths for width in pair):
        raise GraphError(f"padding cannot be negative, got {pad_width}")
    if mode == "constant":
        return _pad_with_constants(x, widths, constant_values)
    if mode not in _BORDERS:
        raise GraphError(f"the mode must be constant, {', '.join(_BORDERS)}; got {mode!r}")
    result = x
    for axis, (before, after) in enumerate(widths):
        if is_always(before, 0) and is_always(after, 0):
            continue
        if not at_least(x.shape[axis], 1):
            raise GraphError(f"only a constant can pad the empty axis {axis} of {x.shape}")
        border = _BORDERS[mode] if at_least(x.shape[axis], 2) else _edge
        head = [flip(part, axis=axis) for part in border(flip(result, axis=axis), axis, before)]
        result = concat([*reversed(head), result, *border(result, axis, after)], axis=axis)
    return copied(x) if result is x else result


def _pairs(given: Any, ndim: int, name: str) -> list[tuple[Any, Any]]:
    """A (before, after) pair for each axis, by broadcasting."""
    rows = list(given) if is_sequence(given) else [given]
    if not all(map(is_sequence, rows)):
        rows = [rows]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise GraphError(f"{name} must be a value, a pair, or {ndim} pairs; got {given}")
    return [(row[0], row[-1]) for row in (rows * ndim)[:ndim]]


def _pad_with_constants(x: Array, widths: list[tuple[Length, Length]], values: Any) -> Array:
    def surround(
        inner: Array, value: Any, before: Sequence[Length], after: Sequence[Length]
    ) -> Array:
        fill = converted(value, x.dtype, device_of(x))
        return movement.pad.apply((inner, fill), (tuple(before), tuple(after)))

    if not is_sequence(values) or x.ndim == 0:
        return surround(x, values, [w[0] for w in widths], [w[1] for w in widths])
    nothing = (0,) * x.ndim
    for axis, (first, last) in enumerate(_pairs(values, x.ndim, "constant_values")):
        x = surround(x, first, replaced(nothing, axis, widths[axis][0]), nothing)
        x = surround(x, last, nothing, replaced(nothing, axis, widths[axis][1]))
    return x


# Each border function gives the views that follow `x`. Those of the flipped `x` precede it.


def _edge(x: Array, axis: int, width: Length) -> list[Array]:
    return [broadcast_to(narrow(x, axis, x.shape[axis] - 1, 1), replaced(x.shape, axis, width))]


def _wrap(x: Array, axis: int, width: Length) -> list[Array]:
    return _cycle([x], axis, width)


def _reflect(x: Array, axis: int, width: Length) -> list[Array]:
    length = x.shape[axis] - 1
    return _cycle(
        [narrow(x, axis, length - 1, length, -1), narrow(x, axis, 1, length)], axis, width
    )


def _cycle(period: list[Array], axis: int, width: Length) -> list[Array]:
    """The first `width` elements of equally long arrays, repeated in turn without end."""
    parts: list[Array] = []
    while not at_least(period[0].shape[axis], width):
        parts.append(period[len(parts) % len(period)])
        width -= period[0].shape[axis]
    return [*parts, narrow(period[len(parts) % len(period)], axis, 0, width)]


_BORDERS: dict[str, Callable[[Array, int, Length], list[Array]]] = {
    "edge": _edge,
    "reflect": _reflect,
    "wrap": _wrap,
}
