"""Time an operator or a model, or race the built-in programs against NumPy."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

import mgrt
from mgrt.cli import subjects
from mgrt.cli.comparison import OURS, WrongAnswerError, compare
from mgrt.cli.inputs import UsageError, add_inputs_argument, add_shape_argument
from mgrt.cli.measuring import Measurement, benchmark
from mgrt.cli.outputs import check_writable
from mgrt.cli.programs import PROGRAMS, ArrayProgram
from mgrt.cli.reports import check_plottable, plot, show
from mgrt.cli.tables import comparison_table
from mgrt.cli.timing import QUICK

_NAMES = ", ".join(program.name for program in PROGRAMS)
_NOT_FOR_PROGRAMS = ("inputs", "shape", "dtype", "set", "sweep", "profile", "alone", "json", "plot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", help=f"an operator, a model, or one of {_NAMES}")
    add_inputs_argument(parser)
    add_shape_argument(parser, "an input that is to be made up")
    add = parser.add_argument
    add("--dtype", help="of an operator's inputs; float32 by default")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="an operator's keyword")
    add("--sweep", metavar="A,B,C", help="the sizes that N stands for in the shapes")
    add("--library", action="append", default=[], metavar="FILE", help="load an operator library")
    add("--profile", action="store_true", help="also show the time of each kernel")
    add("--alone", action="store_true", help="compare with no other package")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--plot", type=Path, metavar="FILE", help="also draw them, with matplotlib")


def execute(options: argparse.Namespace) -> None:
    for library in options.library:
        mgrt.load_op_library(library)
    programs = [each for each in PROGRAMS if options.target in (None, each.name)]
    if not programs:
        _measure(options)
    elif any(getattr(options, name) for name in _NOT_FOR_PROGRAMS):
        raise UsageError("inputs and options are for a model or an operator, not built-in programs")
    else:
        _race_programs(programs, options.device)


def _measure(options: argparse.Namespace) -> None:
    if Path(options.target).is_file():
        prepare = subjects.model
    elif subjects.find_operator(options.target) is not None:
        prepare = subjects.operator
    else:
        raise UsageError(
            f"{options.target!r} is not a file, a function of mgrt or mgrt.nn, or one of {_NAMES}"
        )
    inputs = [part for word in options.inputs for part in (word, word.partition("=")[2])]
    for path in filter(None, (options.json, options.plot)):
        check_writable(path, options.target, *inputs, *options.library)
    if options.plot:
        check_plottable(options.plot)
    console, results = Console(), list[Measurement]()
    sweep = _swept(options.shape, options.sweep)
    for number, shapes in enumerate(sweep, 1):
        with console.status(f"timing {number} of {len(sweep)}", refresh_per_second=2):
            results.append(_time(prepare(options, shapes), options))
    try:
        show(console, results, _setting(options.device))
    finally:  # the files are wanted even if the table's reader has gone
        if options.json:
            options.json.write_text(json.dumps([each.as_dict() for each in results], indent=2))
        if options.plot:
            plot(results, f"{options.target} on {_setting(options.device)}", options.plot)


def _time(subject: subjects.Subject, options: argparse.Namespace) -> Measurement:
    try:
        result = benchmark(
            subject.function,
            *subject.arguments,
            device=options.device,
            name=subject.name,
            expected=subject.expected,
            peers=subject.peers,
            profile=options.profile,
        )
    except WrongAnswerError as error:
        if subjects.ONNX_RUNTIME not in subject.peers:
            raise
        raise WrongAnswerError(
            f"{error} against ONNX Runtime's. A model that draws random numbers, or is quantised, "
            "may rightly differ: --alone times it unchecked"
        ) from None
    result.left_out |= subject.left_out
    return result


def _swept(shapes: list[str], sweep: str | None) -> list[list[str]]:
    """The shapes for each size of a sweep."""
    if sweep is None:
        return [shapes]
    parts = [shape.rpartition("=") for shape in shapes]
    if not any("N" in sizes for _, _, sizes in parts):
        raise UsageError("--sweep needs a shape with an N in it, such as --shape Nx384")
    return [
        [name + equals + sizes.replace("N", size) for name, equals, sizes in parts]
        for size in sweep.split(",")
    ]


def _race_programs(programs: Sequence[ArrayProgram], device: str) -> None:
    console = Console()
    comparisons = []
    for program in programs:
        with console.status(f"timing {program.name}", refresh_per_second=2):
            numpy = program.in_numpy()
            contestants = {OURS: program.in_mgrt(device), "NumPy": numpy}
            comparisons.append(compare(program.name, contestants, numpy.answer(), QUICK))
    console.print(comparison_table("program", comparisons))
    console.print(f"Time a call on {_setting(device)}, in float32.", highlight=False)
    console.print("The ratio is NumPy's time over mgrt's; the error is relative to NumPy's answer.")


def _setting(device: str) -> str:
    node = mgrt.CompNode(device)
    return f"{node} (threads: {mgrt.env.max_threads})" if node.host_memory else str(node)
