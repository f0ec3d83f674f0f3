"""When and where a program needs each of its slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mgrt._core.actions import Action, Loop, Next

if TYPE_CHECKING:
    from mgrt._core.node import CompNode
    from mgrt._core.program import StepSpec


@dataclass
class Life:
    """The steps from `first` to `last`, both included, need the slot."""

    first: int
    last: int
    node: CompNode  # that of the kernels that use it


def lifetimes(steps: Sequence[StepSpec], home: CompNode, reuse: bool) -> dict[int, Life]:
    """For each slot that a step names. Without `reuse`, all last to the end."""
    lives: dict[int, Life] = {}
    loops: list[tuple[int, set[int]]] = []  # the start of each open one, and what it has used
    for place, step in enumerate(steps):
        used = set(step.slots)
        if isinstance(step.kernel, Loop):
            loops.append((place, set()))
        elif isinstance(step.kernel, Next):
            # What is live when a loop starts is needed by its every round.
            start, inside = loops.pop()
            used.update(slot for slot in inside if lives[slot].first <= start)
        for slot in used:
            life = lives.get(slot) or lives.setdefault(slot, Life(place, place, home))
            life.last = place if reuse else len(steps) - 1
            if not isinstance(step.kernel, Action):
                life.node = step.node or home
        for _, inside in loops:
            inside.update(used)
    return lives
