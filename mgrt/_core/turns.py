"""The lock under which threads take turns at compiling."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

TURN_SECONDS = 0.05
HANDOVER_SECONDS = 1e-4


class _Depth(threading.local):
    count = 0


class TurnLock:
    """A reentrant lock that its holder lets go of, at points where another compilation may run."""

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.RLock())
        self._depth = _Depth()
        self._turn_end = 0.0
        self._reserved: dict[int, int] = {}  # the thread, by the id of what it is working on

    def acquire(self) -> None:
        self._condition.acquire()
        self._depth.count += 1
        if self._depth.count == 1:
            self._turn_end = time.monotonic() + TURN_SECONDS

    def release(self, *exception: object) -> None:
        if self._depth.count:  # it has none if Ctrl-C ended the wait to get it back
            self._depth.count -= 1
            self._condition.release()

    __enter__, __exit__ = acquire, release

    @contextmanager
    def reserving(self, subject: object) -> Iterator[None]:
        """Holds the lock, and keeps other threads off `subject` even while it is let go of."""
        key, thread = id(subject), threading.get_ident()
        with self:
            self._condition.wait_for(lambda: self._reserved.get(key, thread) == thread)
            outermost = key not in self._reserved
            try:
                self._reserved[key] = thread
                yield
            finally:
                if outermost:
                    with self._condition:
                        del self._reserved[key]
                        self._condition.notify_all()

    @contextmanager
    def released(self) -> Iterator[None]:
        """A scope in which this thread does not hold the lock."""
        depth = self._depth.count
        for _ in range(depth):
            self.release()
        try:
            yield
        finally:
            for _ in range(depth):
                self.acquire()

    def give_way(self) -> None:
        """Lets in the threads that are waiting, if this one has had its turn."""
        if time.monotonic() > self._turn_end:
            with self.released():
                time.sleep(HANDOVER_SECONDS)

    def forget_other_threads(self) -> None:
        thread = threading.get_ident()
        self._reserved = {key: owner for key, owner in self._reserved.items() if owner == thread}
