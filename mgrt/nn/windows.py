"""The arguments that convolutions and pools share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from mgrt._core.errors import GraphError
from mgrt._core.guards import as_size
from mgrt.ops.arguments import Array, Length, at_least, is_sequence

Steps: TypeAlias = int | Sequence[int]
Padding: TypeAlias = Length | Sequence[Length | Sequence[Length]]
Widths: TypeAlias = tuple[Any, ...]  # Lengths, which a primitive turns into a Window's Dims


def spatial_rank(x: Array) -> int:
    if x.ndim < 3:
        raise GraphError(f"expected the axes (batch, channel, *spatial), got the shape {x.shape}")
    return x.ndim - 2


def _spread(given: Any, count: int) -> Any:
    return given if is_sequence(given) else [given] * count


def per_axis(given: Steps, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    values = tuple(map(operator.index, _spread(given, rank)))
    if len(values) != rank or min(values) < least:
        raise GraphError(f"{name} must be one or {rank} integers of at least {least}, got {given}")
    return values


def margins(padding: Padding, rank: int) -> tuple[Widths, Widths]:
    """The padding before and after each spatial axis."""
    pairs = [_spread(entry, 2) for entry in _spread(padding, rank)]
    if isinstance(padding, str) or len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise GraphError(f"padding must be an integer, or {rank} integers or pairs; got {padding}")
    before, after = (tuple(as_size(pair[side]) for pair in pairs) for side in (0, 1))
    if not all(at_least(width, 0) for width in before + after):
        raise GraphError(f"padding cannot be negative, got {padding}")
    return before, after


def reach(extent: Length, dilation: int) -> Length:
    """How many elements a dilated window spans."""
    return (extent - 1) * dilation + 1
