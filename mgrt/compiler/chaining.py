"""Joining kernels, for a back end on which a launch costs more than their work.

First, neighbours of which each feeds the next become pipelines. Then each kernel that is left moves
up beside an earlier one that it need not follow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, permutations
from typing import Protocol, runtime_checkable

from mgrt._core.node import CompNode
from mgrt.backends import Backend
from mgrt.compiler.launches import Launch, Step
from mgrt.kernel.chains import Chain, are_independent, chain, is_pipeline
from mgrt.kernel.scalar import Buffer

LONGEST_PIPELINE = 3
MOST_SIDE_BY_SIDE = 8
FURTHEST_MOVE = 8  # in kernels; what one stores is in memory for that much longer


@runtime_checkable
class ChainingBackend(Protocol):
    """A back end whose `render` takes some chains as well as plain nests."""

    def can_render(self, chain: Chain) -> bool:
        """Whether it can run the stages as one kernel, and faster than as several."""


def join_chains(
    calls: list[Launch | Step],
    backends: dict[CompNode, Backend],
    outside: list[Buffer],
    saves_memory: bool,
) -> Iterator[Launch | Step]:
    """Join the launches that their back end will run as one kernel.

    Kernels that are side by side need all their buffers at once, so `saves_memory` has none.
    """
    named = (call.buffers if isinstance(call, Step) else call.nest.buffers for call in calls)
    uses = _count_uses([outside, *named])
    for device, run in groupby(calls, lambda call: isinstance(call, Launch) and call.device):
        if device and isinstance(backend := backends[device], ChainingBackend):
            launches = [call for call in run if isinstance(call, Launch)]
            pipelines = _pipelines(launches, backend, uses)
            yield from pipelines if saves_memory else _side_by_side(pipelines, backend)
        else:
            yield from run


def _count_uses(steps: Iterable[Iterable[Buffer]]) -> Counter[Buffer]:
    """How many steps name each buffer."""
    return Counter(buffer for buffers in steps for buffer in set(buffers))


def _pipelines(
    launches: list[Launch], backend: ChainingBackend, uses: Counter[Buffer]
) -> Iterator[Launch]:
    start = 0
    while start < len(launches):
        for length in range(min(LONGEST_PIPELINE, len(launches) - start), 1, -1):
            if joined := _as_pipeline(launches[start : start + length], backend, uses):
                break
        else:
            joined, length = launches[start], 1
        yield joined
        start += length


def _as_pipeline(
    launches: list[Launch], backend: ChainingBackend, uses: Counter[Buffer]
) -> Launch | None:
    stages = [launch.nest for launch in launches]
    if not is_pipeline(stages) or _guards(launches[:-1], launches[1:]):
        return None
    inside = _count_uses(stage.buffers for stage in stages)
    joined = chain(stages, {buffer for buffer, count in inside.items() if count == uses[buffer]})
    return _joined(launches, joined) if backend.can_render(joined) else None


def _side_by_side(launches: Iterable[Launch], backend: ChainingBackend) -> Iterator[Launch]:
    """Each launch joins the earliest kernel that it can, which lets its readers move up too."""
    kernels: list[list[Launch]] = []
    for launch in launches:
        reached = list(_within_reach(launch, kernels[-FURTHEST_MOVE:]))
        host = next((each for each in reversed(reached) if _fit([*each, launch], backend)), None)
        if host is None:
            kernels.append([launch])
        else:
            host.append(launch)
    for parts in kernels:
        yield _joined(parts, chain([part.nest for part in parts])) if parts[1:] else parts[0]


def _within_reach(launch: Launch, kernels: list[list[Launch]]) -> Iterator[list[Launch]]:
    """From the last one back, the kernels beside which a launch could run."""
    for parts in reversed(kernels):
        if not all(are_independent([part.nest, launch.nest]) for part in parts):
            return
        if any(_guards(*pair) for pair in permutations([parts, [launch]])):
            return
        yield parts
        if len({op.priority for each in (*parts, launch) for op in each.operators}) > 1:
            return


def _fit(launches: list[Launch], backend: ChainingBackend) -> bool:
    stages = [launch.nest for launch in launches]
    return (
        len(stages) <= MOST_SIDE_BY_SIDE
        and not any(isinstance(stage, Chain) for stage in stages)
        and all(stage.predicate is stages[0].predicate for stage in stages)
        and backend.can_render(chain(stages))
    )


def _guards(earlier: Sequence[Launch], later: Sequence[Launch]) -> bool:
    """Whether a failed check in some launches must stop a write in the others."""
    return any(each.can_fail for each in earlier) and any(each.writes_state for each in later)


def _joined(launches: list[Launch], stages: Chain) -> Launch:
    return Launch(
        "+".join(each.name for each in launches),
        stages,
        tuple(dict.fromkeys(op for each in launches for op in each.operators)),
        launches[0].device,
        any(each.can_fail for each in launches),
        any(each.writes_state for each in launches),
    )
