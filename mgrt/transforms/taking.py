"""Stops a trace from taking an item out of a queue, before the item is lost.

Tracing twice, as for an iterator, could wait for ever, and the code alone does not tell a queue's
`get` from a dict's. So the calls are watched, if there is a queue in reach.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from mgrt._core.guards import TraceError

_TAKING = ("get", "get_nowait")
_REFUSAL = (
    "the function takes an item from a queue, which only its first call would do; "
    "use the queue outside it, and pass the item as an argument"
)


@contextmanager
def refusing_takes(objects: Iterable[Any]) -> Iterator[None]:
    """A scope in which this thread cannot take from the queues among `objects`."""
    queues = {id(item) for item in objects if hasattr(type(item), "get_nowait")}
    if not queues or sys.getprofile() is not None:  # a native profiler could not be put back
        yield
        return
    is_refused = False

    def watch(frame: FrameType, event: str, callee: Any) -> None:
        nonlocal is_refused
        if event == "call" and frame.f_code.co_name in _TAKING:
            is_refused = id(frame.f_locals.get("self")) in queues
        elif event == "c_call" and callee.__name__ in _TAKING:
            is_refused = id(callee.__self__) in queues
        if is_refused:
            raise TraceError(_REFUSAL)  # which also ends the watch

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)
    if is_refused:  # the function has caught it
        raise TraceError(_REFUSAL)
