"""Race built-in programs against NumPy, or time an ONNX model."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

import mgrt
from mgrt.cli.comparison import OURS, compare
from mgrt.cli.inputs import add_inputs_argument, assign, make_up, read_inputs
from mgrt.cli.programs import PROGRAMS, ArrayProgram
from mgrt.cli.tables import comparison_table, format_time, new_table
from mgrt.cli.timing import QUICK, Contestant, race

_NAMES = ", ".join(program.name for program in PROGRAMS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", help=f"an .onnx file, or one of {_NAMES}")
    add_inputs_argument(parser)
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]AxBxC",
        help="the shape of a model's input that is to be made up; may be repeated",
    )


def execute(options: argparse.Namespace) -> None:
    programs = [each for each in PROGRAMS if options.target in (None, each.name)]
    if not programs:
        if not Path(options.target).exists():
            raise ValueError(f"{options.target!r} is neither a file nor one of {_NAMES}")
        _time_model(options)
    elif options.inputs or options.shape:
        raise ValueError("inputs and --shape are for a model; the built-in programs have their own")
    else:
        _race_programs(programs, options.device)


def _race_programs(programs: Sequence[ArrayProgram], device: str) -> None:
    console = Console()
    comparisons = []
    for program in programs:
        with console.status(f"timing {program.name}", refresh_per_second=2):
            numpy = program.in_numpy()
            contestants = {OURS: program.in_mgrt(device), "NumPy": numpy}
            expected = numpy.function(*numpy.arguments)
            comparisons.append(compare(program.name, contestants, expected, QUICK))
    console.print(comparison_table("program", comparisons))
    console.print(f"Time a call on {_setting(device)}, in float32.", highlight=False)
    console.print("The ratio is NumPy's time over mgrt's; the error is relative to NumPy's answer.")


def _time_model(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    model = mgrt.load(options.target, device=options.device)
    loading = time.perf_counter() - start

    given = read_inputs(options.inputs, model.inputs)
    shapes = assign(options.shape, [port for port in model.inputs if port.name not in given])
    rng = np.random.default_rng(0)
    inputs = tuple(
        given[port.name] if port.name in given else make_up(port, shapes, rng)
        for port in model.inputs
    )
    start = time.perf_counter()
    model(*inputs)
    first_call = time.perf_counter() - start
    warm_call = race({OURS: Contestant(model, inputs)}, QUICK)[OURS]

    table = new_table("input shapes", "load", "first call", "warm call")
    described = [f"{p.name} {np.shape(x)}" for p, x in zip(model.inputs, inputs, strict=True)]
    table.add_row(Text("\n".join(described)), *map(format_time, (loading, first_call, warm_call)))
    Console().print(table)
    print(f"On {_setting(options.device)}. The first call compiles.")


def _setting(device: str) -> str:
    node = mgrt.CompNode(device)
    return f"{node} (threads: {mgrt.env.max_threads})" if node.host_memory else str(node)
