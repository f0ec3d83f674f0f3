"""Sends idle buffers to the host, and fetches them ahead of their readers.

The buffer whose next use is furthest goes first. Its copy out starts right after its last use and
is waited for only when the room is needed; its copy back starts as soon as there is room again.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from typing import NamedTuple

from mgrt.compiler.memory.schedule import Move, Order, Schedule

# In the units of a task's cost: a byte across the bus, and a call to the host between kernels.
BYTE_COST = 500
MOVE_COST = 200_000
MAX_LEAD = 64  # tasks by which a fetch may precede its reader


class _Absence(NamedTuple):
    """The tasks at which a buffer is last used, no longer there, and used again."""

    needed: int
    gone: int
    used: int
    buffer: int


class Swapping:
    """No task runs twice."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def order(self, limit: int) -> Order:
        """Where nothing can go, it passes the limit."""
        schedule = self.schedule
        absences, resident = self._absences(limit)
        before: list[list[tuple[int, Move]]] = [[] for _ in schedule.tasks]
        for needed, gone, used, buffer in sorted(absences):
            start, nbytes = needed, schedule.sizes[buffer]
            while start > max(gone, needed - MAX_LEAD) and resident[start - 1] + nbytes <= limit:
                start -= 1
                resident[start] += nbytes
            places = {"send": used + 1, "sent": gone, "fetch": start, "fetched": needed}
            for rank, (kind, place) in enumerate(places.items()):
                before[place].append((rank, Move(kind, buffer, MOVE_COST)))

        order: Order = []
        now = bus_free = 0
        arrivals: dict[int, int] = {}
        for number, moves in enumerate(before):
            for _, move in sorted(moves, key=lambda ranked: ranked[0]):
                stall = 0
                if move.kind in ("send", "fetch"):
                    bus_free = max(bus_free, now) + BYTE_COST * schedule.sizes[move.buffer]
                    arrivals[move.buffer] = bus_free
                else:
                    stall = max(arrivals[move.buffer] - now, 0)
                order.append(move._replace(cost=move.cost + stall))
                now += move.cost + stall
            order.append(number)
            now += schedule.tasks[number].cost
        return order

    def _absences(self, limit: int) -> tuple[list[_Absence], list[int]]:
        """What has to go, and the bytes that are then left at each task."""
        schedule = self.schedule
        absences, resident = [], []
        idle: list[tuple[int, int, int]] = []  # minus the next use, the last one, and the buffer
        present: set[int] = set()
        total = 0
        for number in range(len(schedule.tasks)):
            buffers = {*schedule.inputs[number], *schedule.outputs[number]}
            total += sum(schedule.sizes[buffer] for buffer in buffers - present)
            present |= buffers
            while total > limit and idle and -idle[0][0] > number:
                later, used, buffer = heapq.heappop(idle)
                absences.append(_Absence(-later, number, used, buffer))
                present.remove(buffer)
                total -= schedule.sizes[buffer]
            resident.append(total)
            for buffer in buffers:
                uses = schedule.uses[buffer]
                if uses[-1] == number:
                    total -= schedule.sizes[buffer]
                elif schedule.sizes[buffer]:
                    heapq.heappush(idle, (-uses[bisect_right(uses, number)], number, buffer))
        return absences, resident
