"""Draw a model's memory plan as one web page, and write it as JSON beside that."""

from __future__ import annotations

import argparse
from pathlib import Path

import mgrt
from mgrt.cli.inputs import assign, load_model, shape_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file, or one from Executable.save")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("plan.html"), metavar="PAGE", help="plan.html"
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]AxBxC",
        help="the shape of an input; sizes that are left open are 1",
    )


def execute(options: argparse.Namespace) -> None:
    model = load_model(options.model, options.device)
    given = assign(options.shape, model.inputs)
    plan = model.memory_plan(*(shape_for(port, given) for port in model.inputs))
    page, data = mgrt.write_plan(plan, options.output, title=Path(options.model).name)
    print(f"{plan.nbytes:,} bytes, over a lower bound of {plan.lower_bound:,}")
    print(f"saved {page} and {data}")
