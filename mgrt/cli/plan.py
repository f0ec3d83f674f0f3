"""Draw a model's memory plan as one web page, and write it as JSON beside that."""

from __future__ import annotations

import argparse
from pathlib import Path

import mgrt
from mgrt.cli.inputs import add_model_argument, add_shape_argument, assign, load_model, shape_for
from mgrt.cli.outputs import check_writable
from mgrt.cli.tables import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default="plan.html",
        metavar="PAGE",
        help="the page to write (default: plan.html)",
    )
    add_shape_argument(parser, "an input")


def execute(options: argparse.Namespace) -> None:
    check_writable(options.output, options.model)
    check_writable(options.output.with_suffix(".json"), options.model)
    model = load_model(options.model, options.device)
    given = assign(options.shape, model.inputs)
    plan = model.memory_plan(*(shape_for(port, given) for port in model.inputs))
    page, data = mgrt.write_plan(plan, options.output, title=Path(options.model).name)
    say(f"{plan.nbytes:,} bytes, over a lower bound of {plan.lower_bound:,}")
    say(f"saved {page} and {data}")
