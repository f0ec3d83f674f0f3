"""Race each family of array functions, eager and compiled, against NumPy and PyTorch."""

from __future__ import annotations

import argparse
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bench.options import add_thorough, add_threads, limit_threads, matching

if TYPE_CHECKING:  # NumPy must not load before `limit_threads`
    from bench.function_cases import Case, Function
    from mgrt.cli.timing import Schedule

SIZES = (10, 10_000, 10_000_000)
SLOW = 0.5  # of NumPy's speed
MODES = ("eager", "compiled")


def measure(case: Case, inputs: dict[str, Any], torch: Any, schedule: Schedule) -> dict[str, float]:
    import numpy as np

    import mgrt
    from mgrt.cli.comparison import checked_error
    from mgrt.cli.timing import Contestant, race

    def contestant(function: Function, convert: Function) -> Contestant:
        arrays = [inputs[key].copy() for key in case.inputs.split()]
        kept = case.ndarrays
        return Contestant(function, (*arrays[:kept], *map(convert, arrays[kept:])))

    ours = partial(case.function, mgrt)
    contestants = {
        "NumPy": contestant(partial(case.in_numpy or case.function, np), np.asarray),
        "eager": contestant(ours, mgrt.asarray),
    }
    if case.compiles:
        contestants["compiled"] = contestant(mgrt.compile(ours), np.asarray)
    if case.comparable:
        expected = contestants["NumPy"].answer()
        for mode in contestants.keys() & MODES:
            checked_error(f"{case.name}: the {mode} answer", contestants[mode].answer(), expected)
    if torch is not None:
        in_torch = partial(case.in_torch or case.function, torch)
        contestants["PyTorch"] = contestant(in_torch, torch.from_numpy)
    return race(contestants, schedule)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.functions", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the cases with one of these in its name")
    parser.add_argument("--sizes", type=int, nargs="+", choices=SIZES, default=SIZES)
    add_threads(parser)
    parser.add_argument("--pytorch", action="store_true", help="time PyTorch too")
    add_thorough(parser)
    options = parser.parse_args()
    limit_threads(options.threads)

    from rich.console import Console
    from rich.text import Text

    from bench.function_cases import CASES, make_inputs
    from mgrt.cli.tables import format_time, new_table
    from mgrt.cli.timing import THOROUGH, Schedule

    brief = Schedule(turns=1, batches=3, batch_time=0.002, pause=0.0)
    torch = import_module("torch") if options.pytorch else None
    if torch is not None:
        torch.set_num_threads(options.threads)
    cases = matching(CASES, options.names, lambda case: case.name)
    timed = (*MODES, "NumPy", *["PyTorch"] * options.pytorch)
    for size in options.sizes:
        inputs = make_inputs(size)
        table = new_table(f"{size:,} elements", *timed, *(f"NumPy / {mode}" for mode in MODES))
        for case in cases:
            seconds = measure(case, inputs, torch, THOROUGH if options.thorough else brief)
            times = (format_time(seconds[name]) if name in seconds else "" for name in timed)
            ratios = (seconds["NumPy"] / seconds[mode] for mode in MODES if mode in seconds)
            marked = (Text(f"{ratio:.2f}x", "red" if ratio < SLOW else "") for ratio in ratios)
            table.add_row(Text(case.name), *times, *marked)
        Console(width=120).print(table)


if __name__ == "__main__":
    main()
