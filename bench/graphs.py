"""How the cost of a graph grows with its operators: `python -m bench.graphs [COUNT ...]`."""

from __future__ import annotations

import argparse
import gc
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from rich.console import Console

import mgrt
from mgrt.cli.tables import format_time, new_table

WIDTH = 16
OPERATORS_PER_LAYER = 5
PHASES = ("build", "compile", "run", "free")


def build_layers(graph: mgrt.Graph, operators: int) -> mgrt.Var:
    """A residual network that has about this many operators."""
    rng = np.random.default_rng(0)
    weights = graph.lift(rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32))
    bias = graph.lift(rng.normal(0, 0.1, WIDTH).astype(np.float32))
    x = graph.input("x", ("batch", WIDTH), mgrt.float32)
    for _ in range(operators // OPERATORS_PER_LAYER):
        x = x * 0.5 + mgrt.tanh(x @ weights + bias)
    return x


def measure(operators: int) -> dict[str, float]:
    """The seconds of this process's time that each phase takes."""
    seconds: dict[str, float] = {}

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[name] = time.process_time() - start

    batch = np.ones((4, WIDTH), np.float32)
    gc.collect()
    with phase("build"):
        graph = mgrt.Graph()
        output = build_layers(graph, operators)
    with phase("compile"):
        executable = graph.compile([output])
        executable.prepare(batch)
    executable(batch)
    with phase("run"):
        executable(batch)
    alive = weakref.ref(graph)
    with phase("free"):
        del graph, output, executable
        gc.collect()
    if alive() is not None:
        raise RuntimeError("the graph outlived its last user")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.graphs", description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[1_000, 10_000, 100_000])
    counts = parser.parse_args().counts
    measure(100)  # imports the compiler, and fills the kernel cache
    table = new_table("operators", *(name + unit for name in PHASES for unit in ("", "/op")))
    for count in counts:
        seconds = measure(count)
        cells = (format_time(seconds[name] / share) for name in PHASES for share in (1, count))
        table.add_row(f"{count:,}", *cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
