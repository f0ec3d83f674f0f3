"""The one at-fork handler. The GIL guards the allocators, so a fork never sees them half-way."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from mgrt._core.turns import TurnLock

# Held while compiling, as compilations share caches and LLVM's global state.
compiler_lock = TurnLock()

# Each forgets what belonged to the parent's other threads.
child_resets: list[Callable[[], None]] = [compiler_lock.forget_other_threads]

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock(kind: Callable[[], Any] = threading.Lock) -> Any:
    """A lock that is free in a child, whichever thread of the parent was holding it."""
    lock = kind()
    _locks.add(lock)
    return lock


def _start_child() -> None:
    compiler_lock.release()
    for lock in _locks:
        lock._at_fork_reinit()
    for reset in child_resets:
        reset()


os.register_at_fork(
    before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=_start_child
)
