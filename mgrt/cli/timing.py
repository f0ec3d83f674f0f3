"""Timing calls fairly on a machine that is never quite quiet."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mgrt._core.node import CompNode

# The shortest batches, in seconds, that reading a clock or recording events does not distort.
HOST_RESOLUTION, EVENT_RESOLUTION = 20e-6, 500e-6
FEWEST_SAMPLES = 5


class Contestant(NamedTuple):
    """A call to time. `finish` waits for whatever the calls have only queued."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    finish: Callable[[], object] | None = None

    def answer(self) -> Any:
        return self.function(*self.arguments)


class Schedule(NamedTuple):
    """Each contestant has `turns` turns of `batches` batches, after a pause. Times are seconds."""

    turns: int
    batches: int
    batch_time: float
    pause: float


# A pause outlasts the spinning of the last contestant's idle workers: OpenBLAS's is the longest.
THOROUGH = Schedule(turns=5, batches=5, batch_time=0.03, pause=0.25)
QUICK = Schedule(turns=2, batches=4, batch_time=0.01, pause=0.15)


def race(contestants: Mapping[str, Contestant], schedule: Schedule) -> dict[str, float]:
    """The seconds that a call takes, as the median of batches.

    Contestants take turns, so that a slow spell of the machine falls on all alike.
    """
    batches = {name: _batch_timer(contestant) for name, contestant in contestants.items()}
    counts = {name: _warm_up(batch, schedule.batch_time) for name, batch in batches.items()}
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(schedule.turns):
        for name, batch in batches.items():
            time.sleep(schedule.pause)
            batch(counts[name])  # wakes the workers and refills the caches
            samples[name] += [batch(counts[name]) / counts[name] for _ in range(schedule.batches)]
    return {name: statistics.median(times) for name, times in samples.items()}


def sample(contestant: Contestant, node: CompNode, duration: float) -> list[float]:
    """Many times of a call, each from the smallest batch that the clock can resolve.

    On a node with a queue they are taken by its events.
    """
    batch = _batch_timer(contestant._replace(finish=node.synchronize))
    _warm_up(batch, duration / 10)
    count = _warm_up(batch, HOST_RESOLUTION if node.host_memory else EVENT_RESOLUTION)
    queue = _batch_timer(contestant._replace(finish=None))
    samples: list[float] = []
    deadline = time.perf_counter() + duration
    while len(samples) < FEWEST_SAMPLES or time.perf_counter() < deadline:
        if node.host_memory:
            samples.append(queue(count) / count)
        else:
            start = node.record_event(timing=True)
            queue(count)
            samples.append(start.elapsed_time(node.record_event(timing=True)) / count)
    return samples


def _batch_timer(contestant: Contestant) -> Callable[[int], float]:
    """Times a number of calls. They are spelt out, as a wrapper would outweigh the smallest."""
    names = "".join(f"argument{position}, " for position in range(len(contestant.arguments)))
    timer = timeit.Timer(
        f"function({names})",
        setup=f"function, {names} = call",
        globals={"call": (contestant.function, *contestant.arguments)},
    )

    def batch(count: int) -> float:
        elapsed = timer.timeit(count)
        if contestant.finish is not None:
            elapsed += timeit.timeit(contestant.finish, number=1)
        return elapsed

    return batch


def _warm_up(batch: Callable[[int], float], batch_time: float) -> int:
    """How many warm calls fill a batch."""
    batch(1)
    count = 1
    while (elapsed := batch(count)) < batch_time / 2:
        count *= 2
    return max(round(count * batch_time / elapsed), 1)
