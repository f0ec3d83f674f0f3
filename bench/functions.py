"""Race each family of array functions, eager and compiled, against NumPy and PyTorch."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.text import Text

import mgrt
from mgrt import nn
from mgrt.cli.comparison import OURS, TOLERANCE, relative_error
from mgrt.cli.tables import format_time, new_table
from mgrt.cli.timing import THOROUGH, Contestant, Schedule, race

SIZES = (10, 10_000, 10_000_000)
BRIEF = Schedule(turns=1, batches=1, batch_time=0.01, pause=0.0)
SLOW = 0.5  # of NumPy's speed


class Case(NamedTuple):
    """`function(namespace, *arrays)`, and what PyTorch does in its place if that differs."""

    name: str
    inputs: str  # keys of `make_inputs`
    function: Callable[..., Any]
    in_torch: Callable[..., Any] | None = None
    comparable: bool = True  # whether every contestant has the same answer


def make_inputs(size: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    rows = 10 ** (round(math.log10(size)) // 2)
    x, y = rng.standard_normal((2, size), np.float32)
    return {
        "x": x,
        "y": y,
        "double": x.astype(np.float64),
        "matrix": x.reshape(rows, -1),
        "weights": rng.standard_normal((size // rows, 16), np.float32),
        "table": np.sort(y[:1000]),
        "mask": y > 0,
        "indices": rng.permutation(size),
        "columns": rng.integers(size // rows, size=(rows, size // rows)),
        "labels": rng.integers(1000, size=size, dtype=np.int32),
    }


def _written(xp: Any, x: Any, key: Any, value: Any) -> Any:
    x[key] = value
    return x[:1]


def _softmax(xp: Any, x: Any) -> Any:
    if xp is mgrt:
        return nn.softmax(x)
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _draw(name: str, method: str, in_torch: Callable[..., Any], *parameters: Any) -> Case:
    methods = {xp: getattr(xp.random.default_rng(0), method) for xp in (mgrt, np)}
    return Case(name, "x", lambda xp, x: methods[xp](*parameters, x.shape), in_torch, False)


CASES = [
    Case("add", "x y", lambda xp, x, y: x + y),
    Case("times a number", "x", lambda xp, x: x * 0.5),
    Case("exp", "x", lambda xp, x: xp.exp(x)),
    Case("exp, float64", "double", lambda xp, x: xp.exp(x)),
    Case("where", "mask x y", lambda xp, mask, x, y: xp.where(mask, x, y)),
    Case("sum", "x", lambda xp, x: x.sum()),
    Case("sum, float64", "double", lambda xp, x: x.sum()),
    Case("sum, leading axis", "matrix", lambda xp, x: x.sum(0)),
    Case("max", "x", lambda xp, x: x.max()),
    Case("argmax", "x", lambda xp, x: x.argmax()),
    Case("var", "matrix", lambda xp, x: xp.var(x, axis=-1, correction=0)),
    Case("cumulative_sum", "double", lambda xp, x: xp.cumulative_sum(x), lambda x: x.cumsum(0)),
    Case(
        "cumulative_sum, leading axis",
        "matrix",
        lambda xp, x: xp.cumulative_sum(x, axis=0),
        lambda x: x.cumsum(0),
    ),
    Case("sort", "x", lambda xp, x: xp.sort(x), lambda x: x.sort().values),
    Case("argsort, rows", "matrix", lambda xp, x: xp.argsort(x, stable=True)),
    Case("searchsorted", "table x", lambda xp, table, x: xp.searchsorted(table, x)),
    Case(
        "unique_counts",
        "labels",
        lambda xp, x: xp.unique_counts(x),
        lambda x: x.unique(return_counts=True),
    ),
    Case("nonzero", "mask", lambda xp, mask: xp.nonzero(mask), lambda x: x.nonzero()[:, 0]),
    Case("x[mask]", "x mask", lambda xp, x, mask: x[mask]),
    Case("x[indices]", "x indices", lambda xp, x, indices: x[indices]),
    Case(
        "take_along_axis",
        "matrix columns",
        lambda xp, x, i: xp.take_along_axis(x, i, axis=1),
        lambda x, i: x.gather(1, i),
    ),
    Case("x[3] = 1.0", "x", lambda xp, x: _written(xp, x, 3, 1.0)),
    Case("x[mask] = 0.0", "x mask", lambda xp, x, mask: _written(xp, x, mask, 0.0)),
    Case("x[indices] = y", "x indices y", _written),
    Case("x[few] = 0.0", "x indices", lambda xp, x, indices: _written(xp, x, indices[:4], 0.0)),
    Case("transposed copy", "matrix", lambda xp, x: x.T.reshape(-1)),
    Case("concat", "x y", lambda xp, x, y: xp.concat((x, y))),
    Case("roll", "x", lambda xp, x: xp.roll(x, 3)),
    Case("tril", "matrix", lambda xp, x: xp.tril(x)),
    Case("ones_like", "x", lambda xp, x: xp.ones_like(x)),
    Case("matmul", "matrix weights", lambda xp, x, w: x @ w),
    Case("einsum", "matrix matrix", lambda xp, a, b: xp.einsum("ij,ij->i", a, b)),
    Case("softmax", "matrix", _softmax, lambda x: x.softmax(-1)),
    _draw("random.uniform", "uniform", torch.rand_like, 0.0, 1.0),
    _draw("random.normal", "normal", torch.randn_like, 0.0, 1.0),
    _draw("random.integers", "integers", lambda x: torch.randint(100, x.shape), 0, 100),
]


def measure(case: Case, inputs: dict[str, np.ndarray], schedule: Schedule) -> dict[str, float]:
    def contestant(function: Callable[..., Any], convert: Callable[..., Any]) -> Contestant:
        return Contestant(
            function, tuple(convert(inputs[key].copy()) for key in case.inputs.split())
        )

    ours = partial(case.function, mgrt)
    contestants = {
        "eager": contestant(ours, mgrt.asarray),
        "compiled": contestant(mgrt.compile(ours), np.asarray),
        "NumPy": contestant(partial(case.function, np), np.asarray),
        "PyTorch": contestant(case.in_torch or partial(case.function, torch), torch.from_numpy),
    }
    if case.comparable:
        *answers, expected = (
            each.function(*each.arguments) for each in list(contestants.values())[:3]
        )
        if not all(relative_error(answer, expected) < TOLERANCE for answer in answers):
            raise mgrt.Error(f"{case.name}: the answer of {OURS} is not NumPy's")
    return race(contestants, schedule)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.functions", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases with one of these in its name")
    parser.add_argument("--sizes", type=int, nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--thorough", action="store_true", help="take medians of many batches")
    options = parser.parse_args()
    mgrt.env.max_threads = options.threads
    torch.set_num_threads(options.threads)
    cases = [case for case in CASES if any(name in case.name for name in options.names or [""])]
    for size in options.sizes:
        inputs = make_inputs(size)
        columns = ("eager", "compiled", "NumPy", "PyTorch", "NumPy / eager", "NumPy / compiled")
        table = new_table(f"{size:,} elements", *columns)
        for case in cases:
            seconds = measure(case, inputs, THOROUGH if options.thorough else BRIEF)
            ratios = (seconds["NumPy"] / seconds[mode] for mode in ("eager", "compiled"))
            marked = (Text(f"{ratio:.2f}x", "red" if ratio < SLOW else "") for ratio in ratios)
            table.add_row(Text(case.name), *map(format_time, seconds.values()), *marked)
        Console().print(table)


if __name__ == "__main__":
    main()
