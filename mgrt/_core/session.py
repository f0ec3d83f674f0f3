"""The device session and the compile engine. Nobody has to open them: first use does."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from mgrt._core import forking
from mgrt._core.env import env, logger

__all__ = ["Hold", "Session", "device", "engine", "options"]

_COMPILER_PACKAGES = ("mgrt.compiler.", "mgrt.backends.", "mgrt.kernel.")

# This process's place in its group, which is a group of one until it joins another.
rank_settings: dict[str, int] = {"rank": 0, "size": 1}

is_exiting = False


def is_outliving_the_process() -> bool:
    """Whether this is a daemon thread that is still at work. SystemExit ends one in silence."""
    return is_exiting and threading.current_thread().daemon


class Hold:
    """One holder's share in one opening of a session."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def close(self) -> None:
        """Give the share up. Nothing happens if that was done, or the session was forced shut."""
        self._session._release([self])


class Session:
    """Open while anybody holds it. The last holder to leave runs `closers`, in order."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.closers: list[Callable[[], object]] = []
        self.is_open = False  # no property, so that an allocation can ask without a Python frame
        self._holds: list[Hold] = []
        self._first_use = Hold(self)
        self._lock = forking.new_lock()
        # Each thread's holds, stale ones too, so that `close` knows whose turn it is.
        self._own = _OwnHolds()
        self._unpaired: list[Hold] = []  # live holds from `open`, of every thread

    def use(self) -> None:
        """Open it, if it is closed, on behalf of a user who has not asked to."""
        if not self._holds:
            with self._lock:
                self._set_holds(self._holds or [self._first_use])
            logger.debug("first use opened the %s session", self.name)

    def open(self) -> Hold:
        """Take a share. `close()` gives it up, here or on the result."""
        hold = self._take()
        self._own.opened.append(hold)
        self._unpaired.append(hold)
        return hold

    def close(self, force: bool = False) -> None:
        """Give up this thread's latest share, else another's. With `force`, end everybody's."""
        if force:
            self._own.opened.clear()
            self._release(None)
        elif self._own.opened:
            self._own.opened.pop().close()
        else:
            self._release(self._unpaired[-1:] or [self._first_use])

    def __enter__(self) -> Session:
        self._own.entered.append(self._take())
        return self

    def __exit__(self, *exception: object) -> None:
        self._own.entered.pop().close()

    def __repr__(self) -> str:
        return f"<{self.name} session, {'open' if self.is_open else 'closed'}>"

    def _take(self) -> Hold:
        hold = Hold(self)
        with self._lock:
            self._set_holds([*self._holds, hold])
        return hold

    def _set_holds(self, holds: list[Hold]) -> None:
        self._holds, self.is_open = holds, bool(holds)

    def _release(self, leaving: list[Hold] | None) -> None:
        """Drop these holds, or all."""
        with self._lock:
            was_open = self.is_open
            self._set_holds([] if leaving is None else [h for h in self._holds if h not in leaving])
            for hold in set(self._unpaired).difference(self._holds):
                self._unpaired.remove(hold)
            closed = was_open and not self._holds
        for hold in set(self._own.opened).intersection(leaving or ()):
            self._own.opened.remove(hold)
        if closed:
            for closer in self.closers:
                closer()
            logger.debug("closed the %s session", self.name)


class _OwnHolds(threading.local):
    def __init__(self) -> None:
        self.opened: list[Hold] = []
        self.entered: list[Hold] = []


def _clear_compiler_caches() -> None:
    """Compiled programs own their code, so they keep running."""
    with forking.compiler_lock:
        for name, module in list(sys.modules.items()):
            if name.startswith(_COMPILER_PACKAGES):
                for value in list(vars(module).values()):
                    if hasattr(value, "cache_clear") and value.__module__ == name:
                        value.cache_clear()


def options() -> Mapping[str, Any]:
    """The configuration that is in effect now."""
    names = ["memory_reuse", "profiling", "dump_dir"]
    names += ["default_float", "precision_boost", "flush_denormals", "tf32"]
    chosen = {name: getattr(env, name) for name in names}
    return MappingProxyType({"device": env.default_device, **rank_settings, **chosen})


device = Session("device")
engine = Session("engine")
engine.closers.append(_clear_compiler_caches)
