"""Race large arrays, eager and compiled, against the fastest of NumPy, PyTorch and JAX."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bench.options import add_thorough, add_threads, limit_threads, matching

Shape = tuple[int, ...]
MODES = ("eager", "compiled")
PEERS = ("numpy", "torch", "jax")

VECTOR, SMALLER = (5_000_003,), (200_003,)  # beyond the caches, and within the second level
MATRIX, SQUARE, TALL, WIDE = (1500, 2100), (2048, 2048), (600_000, 5), (7, 500_001)
CUBE, IMAGES = (90, 170, 210), (12, 56, 57, 96)


class Case(NamedTuple):
    """`function(namespace, *arrays)`, on random arrays of these shapes."""

    name: str
    function: Callable[..., Any]
    shapes: tuple[Shape, ...]
    dtype: str = "float32"

    @property
    def label(self) -> str:
        shapes = " ".join("x".join(map(str, shape)) for shape in dict.fromkeys(self.shapes))
        return f"{self.name} {shapes} {self.dtype}"


def _reduction(name: str, axis: int | Shape | None, shape: Shape, dtype: str = "float32") -> Case:
    def reduce(xp: Any, x: Any) -> Any:
        if name == "var":
            return xp.var(x, axis=axis, correction=0)
        # PyTorch's `max` along an axis would find the indices too.
        return getattr(xp, "amax" if (name, xp.__name__) == ("max", "torch") else name)(
            x, axis=axis
        )

    return Case(name if axis is None else f"{name} axis={axis}", reduce, (shape,), dtype)


def _transpose(order: Shape, shape: Shape, dtype: str = "float32") -> Case:
    def transpose(xp: Any, x: Any) -> Any:
        return (xp.permute if xp.__name__ == "torch" else xp.permute_dims)(x, order).reshape(-1)

    return Case(f"transpose {order}", transpose, (shape,), dtype)


def _add(xp: Any, x: Any, y: Any) -> Any:
    return x + y


def _matmul(xp: Any, x: Any, y: Any) -> Any:
    return x @ y


CASES = [
    Case("add", _add, (VECTOR, VECTOR)),
    Case("add", _add, (SMALLER, SMALLER)),
    Case("add", _add, (VECTOR, VECTOR), "float64"),
    Case("add", _add, (VECTOR, VECTOR), "int8"),
    Case("add", _add, (MATRIX, MATRIX[1:])),
    Case("add", _add, (MATRIX, (MATRIX[0], 1))),
    Case("add", _add, (TALL, TALL[1:])),
    Case("add transposed", lambda xp, x, y: x + y.T, (MATRIX, MATRIX[::-1])),
    Case("divide", lambda xp, x, y: x / y, (SMALLER, SMALLER)),
    Case("less", lambda xp, x, y: x < y, (VECTOR, VECTOR)),
    Case("maximum", lambda xp, x, y: xp.maximum(x, y), (SMALLER, SMALLER)),
    Case("exp", lambda xp, x: xp.exp(x), (VECTOR,)),
    Case("exp", lambda xp, x: xp.exp(x), (VECTOR,), "float64"),
    Case("log", lambda xp, x: xp.log(x), (VECTOR,)),
    Case("log", lambda xp, x: xp.log(x), (SMALLER,), "float64"),
    Case("tanh", lambda xp, x: xp.tanh(x), (VECTOR,)),
    Case("sin", lambda xp, x: xp.sin(x), (SMALLER,)),
    Case("sin", lambda xp, x: xp.sin(x), (SMALLER,), "float64"),
    Case("pow", lambda xp, x, y: x**y, (SMALLER, SMALLER)),
    _reduction("sum", None, VECTOR),
    _reduction("sum", None, SMALLER),
    _reduction("sum", None, VECTOR, "float64"),
    _reduction("sum", None, VECTOR, "int8"),
    _reduction("max", None, VECTOR),
    _reduction("max", None, SMALLER),
    _reduction("argmax", None, VECTOR),
    *(_reduction("sum", axis, shape) for shape in (MATRIX, TALL, WIDE) for axis in (0, 1)),
    _reduction("sum", 0, SQUARE),
    _reduction("sum", 0, MATRIX, "float64"),
    _reduction("sum", 1, CUBE),
    _reduction("sum", (0, 2), CUBE),
    _reduction("mean", (0, 1, 2), IMAGES),
    *(_reduction(name, axis, MATRIX) for name in ("max", "argmax", "var") for axis in (0, 1)),
    _reduction("argmax", 1, TALL),
    *(_transpose((1, 0), shape) for shape in (MATRIX, SQUARE, TALL, WIDE)),
    _transpose((1, 0), MATRIX, "float64"),
    _transpose((1, 0), MATRIX, "int8"),
    _transpose((1, 0, 2), CUBE),
    _transpose((2, 1, 0), CUBE),
    _transpose((0, 3, 1, 2), IMAGES),
    Case("matmul", _matmul, ((700, 900), (900, 500))),
    Case("matmul", _matmul, ((500, 600), (600, 700)), "float64"),
    Case("matmul", _matmul, ((24, 130, 64), (24, 64, 130))),
    Case("matmul", _matmul, (MATRIX, MATRIX[1:])),
]


def _contestant(name: str, case: Case, arrays: list[Any]) -> Any:
    """Each has its own kind of array. Libraries load here, once the threads are limited."""
    import numpy as np

    import mgrt
    from mgrt.cli.timing import Contestant

    if name == "torch":
        import torch

        return Contestant(partial(case.function, torch), tuple(map(torch.from_numpy, arrays)))
    if name == "jax":
        from bench.peers import jax_on_cpu

        jax = jax_on_cpu()
        jax.config.update("jax_enable_x64", True)
        jitted = jax.jit(partial(case.function, jax.numpy))
        given = tuple(map(jax.numpy.asarray, arrays))
        return Contestant(lambda *xs: jitted(*xs).block_until_ready(), given)
    function = partial(case.function, np if name == "numpy" else mgrt)
    if name == "eager":
        return Contestant(function, tuple(map(mgrt.asarray, arrays)))
    return Contestant(mgrt.compile(function) if name == "compiled" else function, tuple(arrays))


def measure(case: Case, peers: list[str], schedule: Any) -> dict[str, float]:
    import numpy as np

    from mgrt.cli.comparison import OURS, compare

    rng = np.random.default_rng(0)
    scale = 2 if case.dtype.startswith("float") else 60
    arrays = [(rng.random(shape) * scale + 0.1).astype(case.dtype) for shape in case.shapes]
    labels = {"eager": "eager", OURS: "compiled"} | {peer: peer for peer in peers}
    # With shared arrays, each would find the caches as warm as the one before had left them.
    contestants = {
        label: _contestant(name, case, [x.copy() for x in arrays]) for label, name in labels.items()
    }
    comparison = compare(case.label, contestants, case.function(np, *arrays), schedule)
    return {labels[label]: seconds for label, seconds in comparison.seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.arrays", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the rows with one of these in its name")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    add_threads(parser)
    add_thorough(parser)
    options = parser.parse_args()
    limit_threads(options.threads)

    from rich.console import Console

    from mgrt.cli.tables import format_time, new_table
    from mgrt.cli.timing import THOROUGH, Schedule

    brief = Schedule(turns=2, batches=4, batch_time=0.003, pause=0.15 * (options.threads > 1))
    table = new_table("", *MODES, *options.peers, *(f"ratio, {mode}" for mode in MODES))
    rows = []
    for case in matching(CASES, options.names, lambda case: case.label):
        seconds = measure(case, options.peers, THOROUGH if options.thorough else brief)
        rows.append([min(map(seconds.get, options.peers)) / seconds[mode] for mode in MODES])
        ratios = (f"{ratio:.2f}x" for ratio in rows[-1])
        table.add_row(case.label, *map(format_time, seconds.values()), *ratios)
    for label, summary in (("geometric mean", statistics.geometric_mean), ("worst", min)):
        figures = (f"{summary(column):.2f}x" for column in zip(*rows, strict=True))
        table.add_row(label, *[""] * (len(MODES) + len(options.peers)), *figures, style="bold")
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
