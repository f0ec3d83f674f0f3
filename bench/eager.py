"""Race eager operators on small tensors against NumPy, one statement at a time.

The statements are timed as written, since a function around them would outweigh the smallest.
"""

from __future__ import annotations

import argparse
import statistics
import timeit
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

import mgrt
from bench.options import matching
from mgrt.cli.tables import format_time, new_table

UNROLLED = 20  # copies of a statement in the timed loop, which hide the loop's own cost
TARGET = 1.5

# The names are those of `make_names`.
STATEMENTS = [
    *("x + y", "x * y", "x / y", "d - e", "i + j", "i & j", "k * k", "x + d", "m + m"),
    *("-x", "abs(d)", "xp.sqrt(x)", "xp.exp(x)", "xp.tanh(d)", "xp.maximum(x, y)", "x ** 2"),
    *("x * 0.5", "2.0 - d", "1 / x", "i + 1", "3 * k", "i // 3"),
    *("m + row", "m * column", "m / total", "transposed + m", "every_other * 2.0"),
    *("x < y", "d > 0.5", "i == j", "mask & mask", "xp.where(mask, x, y)", "xp.where(mask, d, 0)"),
    *("x.sum()", "d.mean()", "i.max()", "x.argmax()", "mask.any()", "xp.sum(d)"),
    *("m.sum(0)", "m.sum(axis=1)", "m.max(-1, keepdims=True)", "m.mean(axis=0)"),
    *("m @ m", "m @ row", "x @ y", "square @ square"),
    *("x[3]", "m[1, 2]", "float(d[3])", "m[1]", "x[2:10]", "x[::2]", "m[:, 1]", "m[..., None]"),
    *("x[3] = 1.0", "i[3] = 7", "m[1, 2] = 0.5", "x[2:6] = 1.0", "m[1] = row"),
    *("x += zero", "d *= 1.0", "i -= 0", "m *= ones"),
    *("m.T", "xp.permute_dims(m, (1, 0))", "x.reshape(4, 4)", "m.reshape(-1)", "xp.reshape(m, -1)"),
    *("x.astype(float64)", "i.astype(float32)", "x.copy()"),
    *("xp.concat((x, y))", "xp.concat((m, m), axis=1)", "xp.stack((d, e))"),
]


def make_names(xp: Any) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x, y, m = rng.uniform(0.5, 1.5, (3, 16)).astype(np.float32)
    d, e, square = rng.uniform(0.0, 1.0, (3, 16))
    i, j, k = rng.integers(1, 100, (3, 16))
    m = m.reshape(4, 4)
    arrays = {
        **{"x": x, "y": y, "m": m, "d": d, "e": e, "i": i, "j": j, "k": k.astype(np.int32)},
        **{"row": y[:4], "column": y[:4, None], "total": m.sum(), "mask": x > 1},
        **{"square": square.reshape(4, 4), "zero": 0 * x, "ones": np.ones_like(m[0])},
    }
    names = {name: xp.asarray(np.array(array)) for name, array in arrays.items()}
    views = {"transposed": names["m"].T, "every_other": names["x"][::2]}
    return {**names, **views, "xp": xp, "float32": xp.float32, "float64": xp.float64}


def answer(statement: str, xp: Any) -> np.ndarray:
    """The value of an expression, or the array that a statement has changed."""
    names = make_names(xp)
    try:
        return np.asarray(eval(statement, names))
    except SyntaxError:
        exec(statement, names)
        return np.asarray(names[statement[0]])


def measure(statement: str, turns: int) -> list[float]:
    """The median seconds that mgrt and NumPy take, in turns."""
    np.testing.assert_allclose(answer(statement, mgrt), answer(statement, np), 1e-5, strict=True)
    timers = []
    for xp in (mgrt, np):
        names = make_names(xp)
        setup = f"{', '.join(names)} = names.values()"
        timers.append(timeit.Timer(f"{statement}\n" * UNROLLED, setup, globals={"names": names}))
    samples = [[timer.timeit(100) / (100 * UNROLLED) for timer in timers] for _ in range(turns)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.eager", description=__doc__)
    parser.add_argument("parts", nargs="*", help="run only the statements with one of these in it")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    table = new_table("16 elements", "mgrt", "NumPy", "NumPy / mgrt")
    ratios = {}
    for statement in matching(STATEMENTS, options.parts):
        ours, theirs = measure(statement, options.turns)
        ratios[statement] = ratio = theirs / ours
        marked = Text(f"{ratio:.2f}x", "red" if ratio < TARGET else "")
        table.add_row(Text(statement), format_time(ours), format_time(theirs), marked)
    Console().print(table)
    worst = min(ratios, key=ratios.__getitem__)
    print(f"Geometric mean: {statistics.geometric_mean(ratios.values()):.2f}x.", end=" ")
    print(f"Worst: {ratios[worst]:.2f}x, for {worst}")


if __name__ == "__main__":
    main()
