"""`mgrt.profiler`: the time of each kernel that runs under `env.profiling`."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mgrt._core import forking, probing

MOST_RECORDS = 1_000_000  # the oldest make way
MOST_PENDING = 1024


class Record(NamedTuple):
    """One kernel call. Times are seconds, and `start` is on the clock of `time.perf_counter`."""

    name: str
    node: str
    start: float
    duration: float


class Profiler:
    """Brackets kernels with events, and reads those only when it has to, so queues keep running."""

    def __init__(self) -> None:
        self._records: deque[Record] = deque(maxlen=MOST_RECORDS)
        self._lock = forking.new_lock()
        self._forget_pending()
        forking.child_resets.append(self._forget_pending)

    @contextmanager
    def measure(self, name: str, node: Any) -> Iterator[None]:
        """Record the work that is queued on `node` inside the block, under `name`."""
        if node not in self._origins:
            self._origins[node] = (node.record_event(timing=True), time.perf_counter())
            node.on_finalize(self._forget_nodes)
        nvtx = None if node.addressable else probing.library("libnvtx3interop.so.1")
        if nvtx is not None:
            nvtx.nvtxRangePushA(name.encode())
        try:
            start = node.record_event(timing=True)
            yield
            self._pending.append((name, start, node.record_event(timing=True)))
        finally:
            if nvtx is not None:
                nvtx.nvtxRangePop()
        if len(self._pending) > MOST_PENDING:
            self._resolve(keep=MOST_PENDING // 2)

    def records(self) -> list[Record]:
        """Every kernel call so far, after waiting for them."""
        self._resolve()
        return list(self._records)

    def clear(self) -> None:
        """Forget what has been recorded."""
        self._resolve()
        self._records.clear()

    def table(self) -> str:
        """The calls and the time of each operator on each node, the costliest first."""
        groups: dict[tuple[str, str], list[float]] = {}
        for record in self.records():
            groups.setdefault((record.name, record.node), []).append(record.duration * 1e6)
        total = sum(map(sum, groups.values())) or 1.0
        rows = [("operator", "node", "calls", "total µs", "mean µs", "share")]
        for (name, node), times in sorted(groups.items(), key=lambda item: -sum(item[1])):
            spent, calls = sum(times), len(times)
            figures = f"{spent:.1f}", f"{spent / calls:.1f}", f"{spent / total:.1%}"
            rows.append((name, node, str(calls), *figures))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        forms = [f"{{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True)]
        return "\n".join("  ".join(forms).format(*row) for row in rows)

    def save_trace(self, path: str | Path) -> None:
        """Write a file for Perfetto or chrome://tracing, with a track for each node."""
        import json  # slow to import, and seldom needed

        records, process = self.records(), os.getpid()
        tracks = {node: n for n, node in enumerate(dict.fromkeys(r.node for r in records), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": node}}
            for node, track in tracks.items()
        ]
        for name, node, start, duration in records:
            times = {"ts": start * 1e6, "dur": duration * 1e6}
            events.append({"ph": "X", "name": name, "pid": process, "tid": tracks[node], **times})
        Path(path).write_text(json.dumps({"traceEvents": events}))

    def _resolve(self, keep: int = 0) -> None:
        with self._lock:
            while len(self._pending) > keep:
                name, start, end = self._pending.popleft()
                origin, origin_time = self._origins[start.node]
                began = origin_time + origin.elapsed_time(start)
                # A GPU gives intervals as float32, so long ones are too coarse to order kernels.
                self._origins[start.node] = start, began
                self._records.append(Record(name, str(start.node), began, start.elapsed_time(end)))

    def _forget_nodes(self) -> None:
        self._resolve()
        self._origins.clear()

    def _forget_pending(self) -> None:
        self._pending: deque[tuple[str, Any, Any]] = deque()
        self._origins: dict[Any, tuple[Any, float]] = {}  # an event of each node, and its time


profiler = Profiler()
