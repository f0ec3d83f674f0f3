"""A process for each piece of work: they all prepare at once, and are then timed one at a time."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

Prepare = Callable[[], Callable[[], Any]]


def run_apart(work: Mapping[str, Prepare], patience: float | None) -> Iterator[tuple[str, Any]]:
    """Each name, with its result or an exception. Preparing may take `patience` seconds."""
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    started = []
    for name, prepare in work.items():
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(prepare, theirs))
        process.start()
        theirs.close()
        started.append((name, process, ours))
    ready = []
    for name, process, pipe in started:
        left = None if patience is None else max(start + patience - time.monotonic(), 0)
        if not pipe.poll(left):
            process.kill()
            yield name, TimeoutError(f"it was not ready after {patience:g} s")
        elif error := _receive(pipe):
            yield name, error
        else:
            ready.append((name, pipe))
    for name, pipe in ready:
        pipe.send(None)
        yield name, _receive(pipe)


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        return ChildProcessError("its process has ended")


def _serve(prepare: Prepare, pipe: Connection) -> None:
    try:
        measure = prepare()
        pipe.send(None)
        pipe.recv()
        pipe.send(measure())
    except Exception as error:
        pipe.send(RuntimeError(repr(error)))  # not every library's errors can be pickled
