"""Cuts the forward pass into blocks, and computes each again when the backward pass reaches it.

After Chen et al., "Training Deep Nets with Sublinear Memory Cost" (arXiv 1604.06174). Here blocks
get shorter as the cuts that are kept take more of the limit, and the last is never dropped.
"""

from __future__ import annotations

from itertools import accumulate

from mgrt.compiler.memory.schedule import Order, Schedule


class Sublinear:
    """No task runs more than twice."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, tasks = schedule, schedule.tasks
        gradients = [number for number, task in enumerate(tasks) if task.is_gradient]
        # The backward pass starts with the last gradients before the peak.
        self.turn = min((n for n in gradients if n >= schedule.summit), default=schedule.summit)
        while self.turn and tasks[self.turn - 1].is_gradient:
            self.turn -= 1
        self.last_forward: dict[int, int] = {}
        saved, fixed = [0] * self.turn, [0] * self.turn
        for buffer, uses in schedule.uses.items():
            if uses[0] < self.turn:
                self.last_forward[buffer] = max(use for use in uses if use < self.turn)
                if uses[-1] >= self.turn:
                    totals = saved if buffer in schedule.producers else fixed
                    totals[uses[0]] += schedule.sizes[buffer]
        # A cut at n lies before task n. These are the bytes up to it that the backward pass needs.
        self.saved, self.fixed = ([0, *accumulate(each)] for each in (saved, fixed))
        self.crossing = [0, *schedule.live_bytes({b: n - 1 for b, n in self.last_forward.items()})]
        marks = [number + 1 for number in range(self.turn) if tasks[number].is_marked]
        self.cuts = marks or list(range(1, self.turn + 1))

    def order(self, limit: int) -> Order:
        """The order with the least repeated work that is estimated to fit, or else comes close."""
        schedule, saved, crossing = self.schedule, self.saved, self.crossing
        dropped: set[int] = set()
        start = kept = first_cut = 0
        while first_cut < len(self.cuts):
            if kept + self.fixed[-1] + saved[-1] - saved[start] <= limit:
                break
            best = first_cut
            for index in range(first_cut, len(self.cuts)):
                cut, chosen = self.cuts[index], self.cuts[best]
                held = saved[cut] - saved[start]
                # Past the limit, a block still grows until cutting it saves something.
                pays = saved[chosen] - saved[start] > 2 * crossing[chosen]
                if kept + self.fixed[cut] + held > limit and pays:
                    break
                if kept + crossing[cut] + self.fixed[-1] + saved[-1] - saved[cut] <= limit:
                    best = index
                    break
                if saved[cut] - crossing[cut] >= saved[chosen] - crossing[chosen]:
                    best = index
            end, first_cut = self.cuts[best], best + 1
            for buffer in (b for number in range(start, end) for b in schedule.outputs[number]):
                if buffer in schedule.producers:
                    if self.last_forward[buffer] < end:
                        dropped.add(buffer)
                    else:
                        kept += schedule.sizes[buffer]
            start = end
        return self._recomputing(dropped)

    def _recomputing(self, dropped: set[int]) -> Order:
        schedule = self.schedule
        order: Order = list(range(self.turn))
        for number in range(self.turn, len(schedule.tasks)):
            needed, pending = [number], list(schedule.inputs[number])
            while pending:
                if (buffer := pending.pop()) in dropped:
                    needed.append(producer := schedule.producers[buffer])
                    dropped.difference_update(schedule.outputs[producer])
                    pending += schedule.inputs[producer]
            order += sorted(needed)
        return order
