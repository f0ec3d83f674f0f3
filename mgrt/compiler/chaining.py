"""Joining neighbouring kernels, for a back end on which a launch costs more than their work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from mgrt.kernel.chains import Chain, are_independent, chain, is_pipeline
from mgrt.kernel.loops import Nest
from mgrt.kernel.scalar import Buffer


@runtime_checkable
class ChainingBackend(Protocol):
    """A back end whose `render` takes some chains as well as plain nests."""

    longest_chain: int

    def can_render(self, chain: Chain) -> bool:
        """Whether it can run the stages as one kernel, and faster than as several."""


def count_uses(steps: Iterable[Iterable[Buffer]]) -> Counter[Buffer]:
    """How many steps name each buffer."""
    return Counter(buffer for buffers in steps for buffer in set(buffers))


def longest_chain(
    nests: Sequence[Nest], backend: ChainingBackend, uses: Counter[Buffer]
) -> Chain | None:
    """The longest start of a sequence of nests that the back end will run as one kernel."""
    for length in range(len(nests), 1, -1):
        stages = nests[:length]
        if is_pipeline(stages) or are_independent(stages):
            inside = count_uses(stage.buffers for stage in stages)
            joined = chain(stages, {buffer for buffer, n in inside.items() if n == uses[buffer]})
            if backend.can_render(joined):
                return joined
    return None
