"""What `Executable.execute` returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mgrt._core import forking
from mgrt._core.node import CompNode, Outcome


class Progress:
    """How a run is going. It does not hold the results, so that an executable may keep it."""

    def __init__(self, node: CompNode) -> None:
        self.outcome = Outcome()
        self.start = self.end = node.record_event(timing=True)
        self.error: BaseException | None = None
        self.reported = False

    def join(self) -> BaseException | None:
        """Wait, and give the error, if there is one."""
        queued = self.outcome.wait()
        self.error = self.error or queued
        return self.error

    def seconds(self) -> float:
        return self.start.elapsed_time(self.end)


class Run:
    """One run of an executable. On `cpu` it has finished by the time that it exists."""

    def __init__(self, nodes: Sequence[CompNode], start: Callable[[], tuple[Any, ...]]) -> None:
        self.progress = progress = Progress(nodes[0])
        self._outputs: tuple[Any, ...] = ()
        with progress.outcome:
            try:
                self._outputs = start()
            except Exception as error:
                progress.error = error
        progress.end = nodes[0].record_event(timing=True)
        for node in nodes:
            progress.outcome.watch(node)

    def done(self) -> bool:
        """Whether it has ended, well or not. It does not wait."""
        return self.progress.outcome.done()

    @property
    def error(self) -> BaseException | None:
        """Wait, and give what went wrong, if anything did."""
        error = self.progress.join()
        self.progress.reported = True
        return error

    def wait(self) -> Run:
        """Wait for this run alone, and raise its error if it has one."""
        if (error := self.error) is not None:
            raise error
        return self

    @property
    def outputs(self) -> tuple[Any, ...]:
        """The results, after waiting for them."""
        return self.wait()._outputs


class Pending:
    """The runs of one executable that have not ended, and the first unreported one that failed."""

    def __init__(self) -> None:
        self._lock = forking.new_lock()
        self._running: deque[Progress] = deque()
        self._failed: Progress | None = None

    def add(self, run: Run) -> None:
        with self._lock:
            self._retire_ended()
            self._running.append(run.progress)

    def wait(self) -> None:
        with self._lock:
            running = list(self._running)
        for progress in running:  # they stay listed, as Ctrl-C may end this
            progress.join()
        with self._lock:
            self._retire_ended()
            failed, self._failed = self._failed, None
        if failed is not None and not failed.reported:
            assert failed.error is not None
            raise failed.error

    def _retire_ended(self) -> None:
        while self._running and self._running[0].outcome.done():
            progress = self._running.popleft()
            if progress.join() is not None and (self._failed is None or self._failed.reported):
                self._failed = progress
