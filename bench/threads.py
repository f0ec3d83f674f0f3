"""Giving every library the same threads, before any of them loads."""

from __future__ import annotations

import os


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def limit_threads(count: int) -> None:
    """Libraries read these as they load. XLA sizes its pool by the CPU affinity alone."""
    for name in ("MGRT_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(count)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, usable_cpus()[:count])
