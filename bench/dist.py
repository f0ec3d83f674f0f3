"""Time a compiled all-reduce beside torch.distributed with gloo, on one machine.

Run it as: mpiexec -n 2 python -m bench.dist
"""

from __future__ import annotations

import os
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.distributed
from mpi4py import MPI
from rich.console import Console

import mgrt
from mgrt import dist
from mgrt.cli.comparison import OURS, Comparison, relative_error
from mgrt.cli.tables import comparison_table

# Bytes, and calls a batch. The count is fixed, as every rank must make the same calls.
SIZES = {"1 KiB": (1 << 10, 200), "256 KiB": (1 << 18, 50), "16 MiB": (1 << 24, 4)}
TURNS = 9


def _race(calls: dict[str, Callable[[], object]], count: int) -> dict[str, float]:
    """The median of the slowest rank's batches, after one to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + TURNS):
        for name, call in calls.items():
            dist.barrier()
            seconds = timeit.timeit(call, number=count) / count
            samples[name].append(float(dist.all_reduce(np.float64(seconds), "max")))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _compare(name: str, nbytes: int, count: int) -> Comparison:
    x = np.random.default_rng(dist.rank()).standard_normal(nbytes // 4, np.float32)
    ours, theirs = partial(mgrt.compile(dist.all_reduce), mgrt.asarray(x)), torch.tensor(x)
    torch.distributed.all_reduce(theirs)
    error = relative_error(ours(), theirs)
    theirs.zero_()  # it is summed in place, and would overflow
    calls = {OURS: ours, "gloo": partial(torch.distributed.all_reduce, theirs)}
    return Comparison(name, _race(calls, count), error)


def main() -> None:
    if dist.size() == 1:
        raise SystemExit(__doc__)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{MPI.COMM_WORLD.bcast(folder)}/store"
        torch.distributed.init_process_group(
            "gloo", store, rank=dist.rank(), world_size=dist.size()
        )
        results = [_compare(name, *size) for name, size in SIZES.items()]
        torch.distributed.destroy_process_group()
        dist.barrier()
    if dist.rank() == 0:
        Console().print(comparison_table(f"all-reduce, {dist.size()} ranks", results))


if __name__ == "__main__":
    main()
