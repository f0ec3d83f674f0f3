"""How a nest runs: the order of its loops, and which iterations share a vector or a tile."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from mgrt._core.sizes import Expr, ceil_div, extent_of, lowest
from mgrt.kernel import Dim
from mgrt.kernel.scalar import Scalar

ENOUGH_TASKS = 24  # for a few threads to finish at nearly the same time


class Segment(NamedTuple):
    """`count` equal tiles in a row."""

    start: Dim
    count: Dim  # type: ignore[assignment]
    unroll: int
    ragged: bool  # whether some lanes may fall past the end of the axis


class Loop(NamedTuple):
    """One trip does `unroll` vectors, each with `lanes` consecutive iterations."""

    axis: Expr
    lanes: int = 1
    unroll: int = 1

    def segments(self) -> list[Segment]:
        """Whole tiles, then smaller ones. They never overlap, so a kernel may work in place."""
        extent, lanes = extent_of(self.axis), self.lanes
        found = []
        start: Dim = 0
        if isinstance(extent, int):
            unrolls = [self.unroll]
        else:
            unrolls = [self.unroll >> halvings for halvings in range(self.unroll.bit_length() - 1)]
            unrolls = unrolls or [1] * (extent % lanes != 0)  # so that only the last is masked
        for unroll in unrolls:
            count = (extent - start) // (lanes * unroll)
            found.append(Segment(start, count, unroll, False))
            start += count * lanes * unroll
        vectors = ceil_div(extent - start, lanes)
        if isinstance(vectors, int):
            found.append(Segment(start, min(vectors, 1), vectors, extent % lanes != 0))
        else:
            found.append(Segment(start, vectors, 1, extent % lanes != 0))
        return [segment for segment in found if segment.count != 0]

    @property
    def trips(self) -> Dim:
        return sum(segment.count for segment in self.segments())


class Accumulation(NamedTuple):
    """How a reduction runs. Only its last loop has lanes or is unrolled."""

    loops: tuple[Loop, ...]
    # Accumulators for each result, which the unrolled steps take in turn to hide their latency.
    copies: int = 1
    # If the last loop has lanes: the one outer axis that keeps its own lanes beside them.
    kept: Expr | None = None
    # Finish each point before the next: neighbours under a sliding window then share their loads.
    sliding: bool = False
    # The last loop's lanes are bytes that one instruction multiplies and adds up.
    dots: bool = False


class Stream(NamedTuple):
    """Packed weights whose next tile of columns to fetch while the rows go through this one."""

    weights: Scalar
    columns: Loop
    rows: Loop
    terms: Loop  # the reduction's innermost loop


@dataclass
class Schedule:
    loops: list[Loop]  # outermost first
    vector: tuple[Expr, ...] = ()  # the axes that have lanes; the last varies fastest in a vector
    reductions: dict[Scalar, Accumulation] = field(default_factory=dict)
    shareable: int | None = None  # how many leading loops threads may share; None: all
    hoists: bool = True  # compute each value in the outermost loop where it is known
    epilogue_loop: Expr | None = None  # an unrolled axis over which to roll a long epilogue again
    stream: Stream | None = None

    @property
    def task_loops(self) -> list[Loop]:
        """The leading loops whose trips make the kernel's tasks."""
        tasks, shareable = 1.0, self.loops[: self.shareable]
        for depth, loop in enumerate(shareable):
            if tasks >= ENOUGH_TASKS:
                return shareable[:depth]
            tasks *= max(lowest(extent_of(loop.axis)) / (loop.lanes * loop.unroll), 1)
        return shareable
