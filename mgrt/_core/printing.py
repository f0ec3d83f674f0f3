"""The print channel: text and tensors on their way from a queue to a host thread."""

from __future__ import annotations

import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TextIO

import numpy as np

from mgrt._core import forking, session
from mgrt._core.env import env
from mgrt._core.tensor import Tensor
from mgrt._core.transfers import read_back, snapshot

MOST_WAITING = 4096  # messages; a sender that gets further ahead waits

Destination = str | os.PathLike | TextIO | None


class Channel:
    """Messages are written in the order in which they were sent."""

    def __init__(self) -> None:
        self._lock = forking.new_lock()
        self._reset()
        forking.child_resets.append(self._reset)

    def _reset(self) -> None:
        self._messages: queue.Queue[Callable[[], None]] = queue.Queue(MOST_WAITING)
        self._writer: threading.Thread | None = None
        self._error: BaseException | None = None

    def send(
        self, render: Callable[..., str], arrays: Sequence[Any] = (), file: Destination = None
    ) -> None:
        """Have the line `render(*arrays)` written, with the arrays as their queues have them now.

        `render` gets NumPy arrays. `file` is a stream, or a path to append to.
        """
        if session.is_outliving_the_process():
            raise SystemExit
        session.device.use()
        copies = [snapshot(a) if isinstance(a, Tensor) else np.array(a) for a in arrays]
        with self._lock:
            if self._writer is None:
                self._writer = threading.Thread(target=self._serve, name="mgrt-print", daemon=True)
                self._writer.start()
        self._messages.put(partial(_write, render, copies, file or env.print_file or sys.stdout))
        if session.is_exiting:  # nobody else will wait for it
            self.drain()

    def drain(self) -> None:
        """Wait until all so far has been written, and raise the first error in doing so."""
        if session.is_exiting:  # the writer must not be left holding the lock of stdout
            self._messages.join()
        elif self._writer is not None:  # other threads may never let it run empty
            reached = threading.Event()
            self._messages.put(reached.set)
            reached.wait()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _serve(self) -> None:
        while True:
            try:
                self._messages.get()()
            except BaseException as error:
                self._error = self._error or error
            self._messages.task_done()


def _write(render: Callable[..., str], arrays: list[Any], file: Destination) -> None:
    line = render(*[read_back(a) if isinstance(a, Tensor) else a for a in arrays])
    if isinstance(file, str | os.PathLike):
        with open(file, "a", encoding="utf-8") as stream:
            print(line, file=stream)
    else:
        print(line, file=file, flush=True)


channel = Channel()
session.device.closers.insert(0, channel.drain)  # first, as its messages hold memory
