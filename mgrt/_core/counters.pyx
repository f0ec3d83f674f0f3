"""Counts of the runtime's costly events, for tests and for finding out why something is slow."""


def snapshot() -> dict[str, int]:
    """How often each event has happened in this process."""
    return counts


def count(name: str, times: int = 1) -> None:
    """Record an event from Python."""
    global counts
    cdef dict totals = counts
    totals[name] += times
    counts = totals
