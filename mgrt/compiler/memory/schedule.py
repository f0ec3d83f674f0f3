"""What the strategies know of a program: what each step reads and writes, and what it costs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple


class Move(NamedTuple):
    """The start of a buffer's copy to or from the host, or the wait for its end."""

    kind: str  # "send", "sent", "fetch" or "fetched"
    buffer: int
    cost: int


Order = list[int | Move]  # tasks are given by number


class Task(NamedTuple):
    """One step, or several that stay together. Buffers are numbers."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cost: int
    is_pure: bool = True  # it does nothing but fill what it writes
    is_gradient: bool = False
    is_marked: bool = False  # the user permits a cut after it
    stage: int = 0  # it stays among the tasks that have the same one


class Schedule:
    """Tasks in the order in which they first run. `sizes` has the bytes of each intermediate."""

    def __init__(self, tasks: Sequence[Task], sizes: Mapping[int, int]) -> None:
        self.tasks, self.sizes = tasks, sizes
        self.inputs = [[b for b in task.reads if b in sizes] for task in tasks]
        self.outputs = [[b for b in task.writes if b in sizes] for task in tasks]
        self.uses: dict[int, list[int]] = {}
        self.writers: dict[int, list[int]] = {}
        for number, task in enumerate(tasks):
            for buffer in dict.fromkeys(self.inputs[number] + self.outputs[number]):
                self.uses.setdefault(buffer, []).append(number)
            for buffer in task.writes:
                self.writers.setdefault(buffer, []).append(number)
        live = self.live_bytes({buffer: uses[-1] for buffer, uses in self.uses.items()})
        self.peak = max(live, default=0)
        self.summit = live.index(self.peak) if live else 0
        # When each buffer is last of use, if only to compute something else again.
        self.horizons = {buffer: uses[-1] for buffer, uses in self.uses.items()}
        self.producers: dict[int, int] = {}  # of the buffers that can be computed again
        for number in reversed(range(len(tasks))):
            self._consider(number)

    def live_bytes(self, ends: Mapping[int, int]) -> list[int]:
        """At each task, if these buffers live from their first use to these ends."""
        changes = [0] * (len(self.tasks) + 1)
        for buffer, end in ends.items():
            if end >= self.uses[buffer][0]:
                changes[self.uses[buffer][0]] += self.sizes[buffer]
                changes[end + 1] -= self.sizes[buffer]
        return list(accumulate(changes[:-1]))

    def _consider(self, number: int) -> None:
        """Notes a task as repeatable, if it would give the same for as long as that matters."""
        task, outputs = self.tasks[number], self.outputs[number]
        if not task.is_pure or not outputs or (task.is_gradient and number > self.summit):
            return
        if any(b not in self.sizes or len(self.writers[b]) > 1 for b in task.writes):
            return
        horizon = max(self.horizons[buffer] for buffer in outputs)
        for buffer in task.reads:
            writers = self.writers.get(buffer, ())
            later = bisect_right(writers, number)
            if later < len(writers) and writers[later] < horizon:
                return
        self.producers.update(dict.fromkeys(outputs, number))
        for buffer in self.inputs[number]:
            self.horizons[buffer] = max(self.horizons[buffer], horizon)

    def cost(self, order: Order) -> int:
        return sum((each if isinstance(each, Move) else self.tasks[each]).cost for each in order)

    def instances(self, order: Order) -> Iterator[dict[int, int]]:
        """For each place in an order, which instance of each of its intermediates the task uses."""
        latest: dict[int, int] = {}
        count = 0
        for each in order:
            if isinstance(each, Move):
                buffers, is_fetch = [each.buffer], each.kind == "fetch"
            else:
                buffers, is_fetch = self.inputs[each] + self.outputs[each], False
            for buffer in dict.fromkeys(buffers):
                if is_fetch or buffer not in latest or self.producers.get(buffer) == each:
                    latest[buffer], count = count, count + 1
            yield {buffer: latest[buffer] for buffer in buffers}
