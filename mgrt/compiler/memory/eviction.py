"""Simulates a run, evicting what is cheapest to do without whenever memory passes a limit.

After Kirisame et al., "Dynamic Tensor Rematerialization" (arXiv 2006.09616). The whole program is
known, so the steps until a buffer's next use take the place of the time since its last.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import Counter

from mgrt.compiler.memory.schedule import Order, Schedule

MAX_RUNS = 12  # for each task, on average; a limit that takes more counts as out of reach
SLACK = 1.1  # how far from the lowest score a victim's may be, which saves scoring again


class _Region:
    """Evicted buffers that adjoin, with the cost of computing them all. A union-find set."""

    __slots__ = ("cost", "parent")

    def __init__(self, cost: int) -> None:
        self.cost = cost
        self.parent: _Region | None = None

    def root(self) -> _Region:
        region = self
        while region.parent is not None:
            region.parent = region.parent.parent or region.parent
            region = region.parent
        return region


class Eviction:
    """With `keeps_sources`, a buffer competes for memory while others may be rebuilt from it.

    That is what a chain needs whose links are not themselves read by the backward pass. Otherwise
    it is dropped after its last reader, which leaves more room for the others.
    """

    def __init__(self, schedule: Schedule, keeps_sources: bool) -> None:
        self.schedule = schedule
        self.endings: list[list[int]] = [[] for _ in schedule.tasks]
        self.ends: dict[int, int] = {}
        self.neighbours: dict[int, list[int]] = {buffer: [] for buffer in schedule.producers}
        for buffer, uses in schedule.uses.items():
            waits = keeps_sources or buffer not in schedule.producers
            self.ends[buffer] = schedule.horizons[buffer] if waits else uses[-1]
            self.endings[self.ends[buffer]].append(buffer)
        for buffer, producer in schedule.producers.items():
            for source in schedule.inputs[producer]:
                if source in schedule.producers:
                    self.neighbours[buffer].append(source)
                    self.neighbours[source].append(buffer)

    def order(self, limit: int) -> Order | None:
        """None if too much work would be repeated. Where nothing can go, it passes the limit."""
        return _Simulation(self, limit).run()


class _Simulation:
    def __init__(self, strategy: Eviction, limit: int) -> None:
        self.strategy, self.schedule, self.limit = strategy, strategy.schedule, limit
        self.order: Order = []
        self.now = self.used = 0
        self.resident: set[int] = set()
        self.locks: Counter[int] = Counter()
        self.evicted: dict[int, _Region] = {}
        # Scores mostly rise, so each is brought up to date only when it reaches the top.
        self.heap: list[tuple[float, int]] = []
        self.scores: dict[int, float] = {}  # the entries of the heap that count

    def run(self) -> Order | None:
        for number, endings in enumerate(self.strategy.endings):
            self.now = number
            if not self.run_with_inputs(number):
                return None
            for buffer in endings:
                if buffer in self.resident:
                    self.evict(buffer)
        return self.order

    def run_with_inputs(self, number: int) -> bool:
        """Runs a task after those that rebuild its inputs, each once and in their first order."""
        schedule = self.schedule
        needed, pending = {number}, list(schedule.inputs[number])
        while pending:
            buffer = pending.pop()
            if buffer in self.evicted and (producer := schedule.producers[buffer]) not in needed:
                needed.add(producer)
                pending += schedule.inputs[producer]
        self.locks.update(buffer for each in needed for buffer in schedule.inputs[each])
        for each in sorted(needed):
            self.execute(each)
        return len(self.order) <= MAX_RUNS * len(schedule.tasks)

    def execute(self, number: int) -> None:
        schedule = self.schedule
        inputs, outputs = schedule.inputs[number], schedule.outputs[number]
        self.locks.update(outputs)
        for buffer in outputs:
            if buffer not in self.resident:
                self.resident.add(buffer)
                self.used += schedule.sizes[buffer]
                if buffer in self.evicted:
                    self.evicted.pop(buffer).root().cost -= schedule.tasks[number].cost
        self.make_room()
        self.order.append(number)
        for buffer in inputs + outputs:
            self.locks[buffer] -= 1
            if not self.locks[buffer] and buffer in schedule.producers:
                if self.strategy.ends[buffer] < self.now:
                    self.evict(buffer)
                else:
                    self.offer(buffer, self.score(buffer, self.now + (number == self.now)))

    def make_room(self) -> None:
        while self.used > self.limit and self.heap:
            stale, buffer = heapq.heappop(self.heap)
            if self.scores.get(buffer) != stale:
                continue
            del self.scores[buffer]
            if self.locks[buffer]:
                continue  # it is offered again when it is unlocked
            score = self.score(buffer, self.now)
            if self.heap and score > SLACK * self.heap[0][0]:
                self.offer(buffer, score)
            else:
                self.evict(buffer)

    def offer(self, buffer: int, score: float) -> None:
        self.scores[buffer] = score
        heapq.heappush(self.heap, (score, buffer))

    def score(self, buffer: int, start: int) -> float:
        """The cost of doing without a buffer, for each byte and each step that this gains."""
        uses = self.schedule.uses[buffer]
        place = bisect_left(uses, start)
        next_use = uses[place] if place < len(uses) else self.strategy.ends[buffer]
        cost = self.own_cost(buffer) + sum(region.cost for region in self.adjoining(buffer))
        return cost / (max(self.schedule.sizes[buffer], 1) * max(next_use - self.now, 0.5))

    def own_cost(self, buffer: int) -> int:
        return self.schedule.tasks[self.schedule.producers[buffer]].cost

    def adjoining(self, buffer: int) -> set[_Region]:
        evicted = self.evicted
        return {evicted[b].root() for b in self.strategy.neighbours[buffer] if b in evicted}

    def evict(self, buffer: int) -> None:
        self.resident.remove(buffer)
        self.used -= self.schedule.sizes[buffer]
        self.scores.pop(buffer, None)
        if buffer in self.schedule.producers:
            region = _Region(self.own_cost(buffer))
            for other in self.adjoining(buffer):
                region.cost, other.parent = region.cost + other.cost, region
            self.evicted[buffer] = region
