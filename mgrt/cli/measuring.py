"""`mgrt.benchmark`: all that there is to say about the speed of one call."""

from __future__ import annotations

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import mgrt
from mgrt._core.dispatch import CompiledFunction
from mgrt._core.program import Plan
from mgrt._core.trees import flatten
from mgrt.cli.comparison import OURS, TOLERANCE, checked_error, relative_error
from mgrt.cli.costs import peaks, work_of
from mgrt.cli.timing import QUICK, Contestant, race, sample

HALF_TOLERANCE = 2e-2
PROFILED_CALLS = 5


@dataclasses.dataclass
class Measurement:
    """Times are seconds a call. What cannot be known of a callable is None."""

    name: str
    device: str
    median: float
    spread: float  # the distance between the quartiles
    p99: float
    first_call: float  # which compiles, unless there has been one before
    planned_bytes: int | None = None
    gflops: float | None = None
    peak_gflops: float | None = None
    gigabytes_per_second: float | None = None
    peak_gigabytes_per_second: float | None = None
    error: float | None = None  # relative to the expected answer
    race: dict[str, float] = dataclasses.field(default_factory=dict)  # by the host's clock
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # peers, and why
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)  # the costliest first

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def benchmark(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    device: Any = None,
    name: str | None = None,
    expected: Any = None,
    peers: Mapping[str, Contestant | Callable[..., Any]] | None = None,
    profile: bool = False,
    duration: float = 0.3,
) -> Measurement:
    """Times warm calls of `function(*arguments)` for about `duration` seconds.

    `device` is where it queues its work; by default, where its Tensors are. It raises if the
    answer is not `expected`. `peers` are raced on the same arguments, if they give the same answer.
    """
    name = name or getattr(function, "__name__", type(function).__name__)
    start = time.perf_counter()
    answer = function(*arguments)
    leaves: list[Any] = []
    flatten((arguments, answer), leaves)
    plan = _plan(function, arguments)
    homes = [plan.program.node] if plan else [x.device for x in leaves if type(x) is mgrt.Tensor]
    node = mgrt.CompNode(device or next(iter(homes), "cpu"))
    node.synchronize()
    first_call = time.perf_counter() - start

    halves = any(str(getattr(leaf, "dtype", "")).endswith("float16") for leaf in leaves)
    tolerance = HALF_TOLERANCE if halves else TOLERANCE
    error = None
    if expected is not None:
        error = checked_error(f"{name}: the answer", answer, expected, tolerance)
    ours = Contestant(function, arguments, None if node.host_memory else node.synchronize)
    rivals, left_out = _qualify(peers or {}, arguments, answer, tolerance)

    low, median, high, p99 = np.percentile(sample(ours, node, duration), [25, 50, 75, 99]).tolist()
    result = Measurement(name, str(node), median, high - low, p99, first_call, error=error)
    result.left_out = left_out
    if rivals:
        result.race = race({OURS: ours, **rivals}, QUICK)
    if plan:
        result.planned_bytes = plan.nbytes
    if plan and (work := work_of(plan.program, arguments)):
        result.gflops, result.gigabytes_per_second = (each / median / 1e9 for each in work)
        best = peaks(node, mgrt.env.max_threads)
        result.peak_gflops, result.peak_gigabytes_per_second = (each / 1e9 for each in best)
    if profile:
        result.kernels = _profile(ours)
    return result


def _plan(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Plan | None:
    if isinstance(function, CompiledFunction):
        function = function.executable(*arguments)
    return function.memory_plan() if isinstance(function, mgrt.Executable) else None


def _qualify(
    peers: Mapping[str, Any], arguments: tuple[Any, ...], answer: Any, tolerance: float
) -> tuple[dict[str, Contestant], dict[str, str]]:
    """The peers that give this answer, and what is wrong with each of the others."""
    rivals, left_out = {}, {}
    for label, peer in peers.items():
        rival = peer if isinstance(peer, Contestant) else Contestant(peer, arguments)
        try:
            error = relative_error(rival.answer(), answer)
        except Exception as failure:  # another package's, so of any class
            left_out[label] = first_line(failure)
            continue
        if error < tolerance:
            rivals[label] = rival
        else:
            left_out[label] = f"its answer differs by {error:.2g}"
    return rivals, left_out


def first_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".splitlines()[0]


def _profile(contestant: Contestant) -> dict[str, float]:
    """The seconds of a call by the name of the kernel. It clears `mgrt.profiler`."""
    totals: dict[str, float] = defaultdict(float)
    before, mgrt.env.profiling = mgrt.env.profiling, True
    try:
        contestant.answer()
        mgrt.profiler.clear()
        for _ in range(PROFILED_CALLS):
            contestant.answer()
    finally:
        mgrt.env.profiling = before
    for record in mgrt.profiler.records():
        totals[record.name] += record.duration / PROFILED_CALLS
    mgrt.profiler.clear()
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
