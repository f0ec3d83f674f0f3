"""Runs each write to a result or to live state as soon as all that it needs is there.

A training step is written as a backward pass and then the updates, and fusion makes each weight's
gradient one kernel with its update. Left in that order, every activation would live to the end.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from mgrt.compiler.memory.schedule import Task


def hoist_writes(tasks: Sequence[Task], intermediates: Container[int]) -> list[int]:
    """An order in which each such write, with the tasks that serve it alone, has moved up."""
    before, readers = _dependencies(tasks)
    served: list[int | None] = [None] * len(tasks)
    clusters: dict[int, list[int]] = {}
    for number in reversed(range(len(tasks))):
        task, ends = tasks[number], {served[reader] for reader in readers[number]}
        if any(buffer not in intermediates for buffer in task.writes):
            ends = {number}
        end = ends.pop() if len(ends) == 1 else None
        if end is not None and task.is_pure and task.stage == tasks[end].stage:
            served[number] = end
            clusters.setdefault(end, []).append(number)

    stage_starts: list[int] = []
    for number, task in enumerate(tasks):
        continues = number and tasks[number - 1].stage == task.stage
        stage_starts.append(stage_starts[-1] if continues else number)
    places = list(range(len(tasks)))
    for end, members in sorted(clusters.items()):
        others = (places[n] for member in members for n in before[member] if served[n] != end)
        anchor = max(stage_starts[end], max(others, default=0))
        for member in members:
            places[member] = min(member, anchor)
    return sorted(range(len(tasks)), key=places.__getitem__)


def _dependencies(tasks: Sequence[Task]) -> tuple[list[set[int]], list[list[int]]]:
    """For each task, those that it must follow, and those that read what it writes."""
    before: list[set[int]] = []
    readers: list[list[int]] = [[] for _ in tasks]
    writer: dict[int, int] = {}
    since_written: dict[int, list[int]] = {}
    for number, task in enumerate(tasks):
        # A write may be of a part, so it too needs the one before.
        sources = {writer[buffer] for buffer in task.reads + task.writes if buffer in writer}
        for source in sources:
            readers[source].append(number)
        before.append(sources.union(*(since_written.pop(buffer, ()) for buffer in task.writes)))
        for buffer in task.reads:
            since_written.setdefault(buffer, []).append(number)
        writer.update(dict.fromkeys(task.writes, number))
    return before, readers
