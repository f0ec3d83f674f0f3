"""The search for the cheapest order whose planned bytes fit a budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from mgrt._core.errors import OutOfMemoryError
from mgrt.compiler.memory.eviction import Eviction
from mgrt.compiler.memory.schedule import Move, Order, Schedule
from mgrt.compiler.memory.sublinear import Sublinear
from mgrt.compiler.memory.swapping import Swapping

CORRECTIONS = 6
RUNG = 0.7
REFINEMENTS = 4


class Candidate(NamedTuple):
    cost: int
    nbytes: int
    order: Order


# Runs a strategy under a limit on the bytes that it counts, which the planner's may differ from.
Attempt = Callable[[int], Candidate | None]


def fit(
    schedule: Schedule,
    measure: Callable[[Order], int],
    budget: int | None,
    strategy: str,
    can_swap: bool = False,
) -> Order:
    """The order for a budget, or OutOfMemoryError. With none, the smallest that sublinear finds."""
    known: dict[tuple[int | Move, ...], Candidate] = {}

    def candidate(order: Order) -> Candidate:
        if (key := tuple(order)) not in known:
            known[key] = Candidate(schedule.cost(order), measure(order), order)
        return known[key]

    def attempt(order_for: Callable[[int], Order | None], limit: int) -> Candidate | None:
        order = order_for(limit)
        return None if order is None else candidate(order)

    plain = candidate(list(range(len(schedule.tasks))))
    if budget is not None and plain.nbytes <= budget:
        return plain.order
    attempts = [partial(attempt, each.order) for each in _strategies(schedule, strategy, can_swap)]
    if budget is not None:
        for each in attempts:
            _aim(each, budget)
    if budget is None or all(each.nbytes > budget for each in known.values()):
        # These do not depend on the budget, so the one that the error names will be found again.
        found = [plain, *(c for each in attempts for c in _descend(each, schedule.peak))]
        least = min(found, key=lambda each: (each.nbytes, each.cost))
        if budget is None:
            return least.order
        if least.nbytes > budget:
            error = OutOfMemoryError(
                f"memory_budget is {budget} bytes, but the smallest budget that was found to work "
                f"with memory_strategy={strategy!r} is {least.nbytes} bytes"
            )
            error.smallest_budget = least.nbytes  # type: ignore[attr-defined]
            raise error
    fitting = (each for each in known.values() if each.nbytes <= budget)
    return min(fitting, key=lambda each: (each.cost, each.nbytes)).order


def _strategies(
    schedule: Schedule, name: str, can_swap: bool
) -> Iterator[Sublinear | Eviction | Swapping]:
    if name == "swap" or (name == "auto" and can_swap):
        yield Swapping(schedule)
    if name in ("sublinear", "auto"):
        yield Sublinear(schedule)
    if name in ("dtr", "auto"):
        yield Eviction(schedule, keeps_sources=True)
        yield Eviction(schedule, keeps_sources=False)


def _aim(attempt: Attempt, budget: int) -> None:
    """Moves the limit by as much as each plan misses the budget."""
    limit, fits, fails = budget, 0, None
    for count in range(1, CORRECTIONS + 1):
        found = attempt(limit)
        if found is None or -budget // 50 <= (miss := found.nbytes - budget) <= 0:
            return
        fits, fails = (fits, limit) if miss > 0 else (limit, fails)
        limit -= miss * count
        if fails is not None and not fits < limit < fails:
            limit = (fits + fails) // 2


def _descend(attempt: Attempt, limit: int) -> Iterator[Candidate]:
    """Lowers the limit until plans stop following it, and then looks closer around the best."""
    found = {limit: attempt(limit)}

    def nbytes(limit: int) -> float:
        candidate = found[limit]
        return math.inf if candidate is None else candidate.nbytes

    while limit and nbytes(limit) * RUNG**3 <= limit:
        limit = int(limit * RUNG)
        found[limit] = attempt(limit)
    ratio = RUNG
    for _ in range(REFINEMENTS):
        best, ratio = min(found, key=nbytes), math.sqrt(ratio)
        found |= {limit: attempt(limit) for limit in (int(best * ratio), int(best / ratio))}
    return filter(None, found.values())
