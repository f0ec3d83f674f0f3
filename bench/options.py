"""What the benchmarks' command lines share. It loads no library that starts threads."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def add_threads(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=int,
        default=1,
        choices=range(1, len(_usable_cpus()) + 1),
        metavar="N",
        help="for every contestant (default: 1)",
    )


def add_thorough(parser: ArgumentParser) -> None:
    parser.add_argument("--thorough", action="store_true", help="more and longer batches")


def limit_threads(count: int) -> None:
    """Libraries read these as they load. XLA sizes its pool by the CPU affinity alone."""
    for name in ("MGRT_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(count)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, _usable_cpus()[:count])


def _usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def matching(rows: Iterable[T], parts: Sequence[str], label: Callable[[T], str] = str) -> list[T]:
    """The rows with one of `parts` in their label, or all if none is given."""
    chosen = [row for row in rows if any(part in label(row) for part in parts or [""])]
    if not chosen:
        sys.exit(f"no row has {' or '.join(map(repr, parts))} in its name")
    return chosen
