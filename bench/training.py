"""Training steps beside PyTorch and JAX: `python -m bench.training PART`.

`mlp` races small steps. `residual`, `convolutional` and `transformer` set time against memory,
beside `torch.utils.checkpoint`. `planning` times compilation under a budget against depth.
"""

from __future__ import annotations

import argparse
import ctypes
import itertools
import math
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console

import mgrt
from bench.networks import NETWORKS, normal
from mgrt import nn
from mgrt.cli.comparison import OURS, Comparison, compare
from mgrt.cli.tables import comparison_table, format_time, new_table
from mgrt.cli.timing import Contestant, Schedule, race

RATE = 1e-3
SMALL_STEPS = Schedule(turns=2, batches=4, batch_time=0.01, pause=0.05)
LONG_STEPS = Schedule(turns=2, batches=1, batch_time=0.01, pause=0.05)

Step = Callable[..., Any]


def our_step(loss: Step, initial: Sequence[np.ndarray], **options: Any) -> Any:
    weights = [mgrt.asarray(each, copy=True) for each in initial]

    def step(*batch: Any) -> Any:
        value, grads = mgrt.value_and_grad(loss)(weights, *batch)
        for weight, grad in zip(weights, grads, strict=True):
            mgrt.add_update(weight, grad, beta=-RATE)
        return value

    return mgrt.compile(step, **options)


def torch_step(loss: Step, initial: Sequence[np.ndarray]) -> Step:
    weights = [torch.tensor(each, requires_grad=True) for each in initial]

    def step(*batch: Any) -> Any:
        value = loss(weights, *batch)
        grads = torch.autograd.grad(value, weights)
        with torch.no_grad():
            torch._foreach_add_(weights, grads, alpha=-RATE)  # type: ignore[arg-type]
        return value.detach()

    return step


def jax_step(loss: Step, initial: Sequence[np.ndarray]) -> Step:
    import jax

    @partial(jax.jit, donate_argnums=0)
    def update(weights: list[Any], *batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(weights, *batch)
        return value, [weight - RATE * grad for weight, grad in zip(weights, grads, strict=True)]

    weights = [jax.numpy.array(each) for each in initial]

    def step(*batch: Any) -> Any:
        value, weights[:] = update(weights, *batch)
        return value.block_until_ready()

    return step


def mlp_loss(relu: Step, weights: Sequence[Any], x: Any, target: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return ((relu(relu(x @ w1 + b1) @ w2 + b2) @ w3 + b3 - target) ** 2).mean()


def race_mlp(batch: int, width: int) -> Comparison:
    import jax

    rng = np.random.default_rng(0)
    shapes = [(width, width), (width,), (width, width), (width,), (width, 10), (10,)]
    initial = [normal(rng, shape, width**-0.5) for shape in shapes]
    data = normal(rng, (batch, width)), normal(rng, (batch, 10))
    steps = {
        OURS: (our_step(partial(mlp_loss, nn.relu), initial), np.asarray),
        "PyTorch": (torch_step(partial(mlp_loss, torch.relu), initial), torch.tensor),
        "JAX": (jax_step(partial(mlp_loss, jax.nn.relu), initial), jax.numpy.array),
    }
    contestants = {k: Contestant(step, tuple(map(to, data))) for k, (step, to) in steps.items()}
    # What is compared is the loss after an update, so that it depends on the gradients.
    reference = torch_step(partial(mlp_loss, torch.relu), initial)
    for step, given, _ in (
        *contestants.values(),
        contestants["PyTorch"]._replace(function=reference),
    ):
        step(*given)
    expected = reference(*contestants["PyTorch"].arguments)
    return compare(f"batch {batch}, width {width}", contestants, expected, SMALL_STEPS)


def resident_growth(action: Callable[[], object]) -> int:
    """How far the peak of the process's resident memory rises during `action`. Linux only."""

    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # brings the peak down to the present
    before = peak()
    action()
    return peak() - before


def sweep_budgets(name: str, console: Console, plot: Path | None) -> None:
    network = NETWORKS[name]
    x, initial = network.arrays()
    contestants: dict[str, Contestant] = {}
    planned: dict[str, int] = {}
    resident: dict[str, int] = {}

    def enter(label: str, **options: Any) -> None:
        step = our_step(network.our_loss, initial, **options)
        planned[label] = step.executable(x).memory_plan(x.shape).nbytes
        contestants[label] = Contestant(step, (x,))
        resident[label] = resident_growth(partial(step, x))

    enter(OURS)
    for strategy, fraction in itertools.product(("sublinear", "dtr"), network.fractions):
        try:
            budget = planned[OURS] // fraction
            enter(f"{strategy}, 1/{fraction}", memory_budget=budget, memory_strategy=strategy)
        except mgrt.OutOfMemoryError as error:
            console.print(f"1/{fraction}: {error}")
    for segments in (1, 2, math.isqrt(network.depth) + 1):
        label, given = f"PyTorch, {segments} segments", torch.tensor(x)
        step = torch_step(partial(network.torch_loss, segments), initial)
        step(given)
        contestants[label] = Contestant(step, (given,))
        resident[label] = resident_growth(partial(step, given))

    seconds = race(contestants, LONG_STEPS)
    table = new_table(name, "planned MiB", "resident MiB", "step", "against mgrt")
    for label, each in seconds.items():
        memory = (f"{m[label] / 2**20:.1f}" if label in m else "" for m in (planned, resident))
        table.add_row(label, *memory, format_time(each), f"{each / seconds[OURS]:.2f}x")
    console.print(table)
    if plot is not None:
        draw(name, resident | planned, seconds, plot)


def draw(title: str, memory: dict[str, int], seconds: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure()
    axes = figure.subplots()
    for family in ("sublinear", "dtr", "PyTorch"):
        labels = [label for label in seconds if label.startswith(family)]
        labels = labels if family == "PyTorch" else [OURS, *labels]
        axes.plot(
            [memory[k] / 2**20 for k in labels], [seconds[k] for k in labels], "o-", label=family
        )
    axes.set(title=title, xscale="log", xlabel="MiB", ylabel="seconds a step", ylim=0)
    axes.legend()
    figure.savefig(path)


def time_planning(console: Console) -> None:
    table = new_table("layers", "no budget", "sublinear", "dtr")
    for depth in (10, 100, 1000):
        network = NETWORKS["residual"]._replace(depth=depth)
        (x, initial), times = network.arrays(), []
        budget = (8 + 4 * math.isqrt(depth)) * x.nbytes
        for strategy in ("auto", "sublinear", "dtr"):
            limit = None if strategy == "auto" else budget
            step = our_step(
                network.our_loss, initial, memory_budget=limit, memory_strategy=strategy
            )
            start = time.perf_counter()
            step.executable(x)
            times.append(format_time(time.perf_counter() - start))
        table.add_row(str(depth), *times)
    console.print(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training", description=__doc__)
    parser.add_argument("part", choices=["mlp", *NETWORKS, "planning"])
    parser.add_argument("--plot", type=Path, help="a picture to write, of time against memory")
    arguments, console = parser.parse_args(), Console()
    if arguments.part == "mlp":
        sizes = itertools.product((1, 16, 128), (32, 96, 256))
        console.print(comparison_table("training step", [race_mlp(*each) for each in sizes]))
    elif arguments.part == "planning":
        time_planning(console)
    else:
        sweep_budgets(arguments.part, console, arguments.plot)


if __name__ == "__main__":
    main()
