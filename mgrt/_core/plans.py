"""A plan as people read it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mgrt._core.graph import Operator
    from mgrt._core.node import CompNode


class PlannedBuffer(NamedTuple):
    """An intermediate. The steps from `first` to `last`, both included, need it."""

    offset: int
    nbytes: int
    first: int
    last: int
    operator: Operator | None  # the one whose result it holds


class ArenaPlan(NamedTuple):
    """The intermediates on one node. No placement of them takes less than `lower_bound`."""

    node: CompNode
    nbytes: int
    lower_bound: int
    buffers: tuple[PlannedBuffer, ...]
