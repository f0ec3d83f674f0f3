"""Run a model once, and summarise or save its outputs."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from mgrt.cli.inputs import (
    UsageError,
    add_inputs_argument,
    add_model_argument,
    describe,
    load_model,
    read_inputs,
)
from mgrt.cli.tables import new_table, printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_inputs_argument(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="save each output there as NAME.npy"
    )


def execute(options: argparse.Namespace) -> None:
    model = load_model(options.model, options.device)
    inputs = read_inputs(options.inputs, model.inputs)
    if missing := [port for port in model.inputs if port.name not in inputs]:
        raise UsageError(f"missing inputs: {describe(missing)}")
    if options.output is not None:
        if options.output.is_file():
            raise UsageError(f"{options.output} is a file, but -o takes a folder for the outputs")
        options.output.mkdir(parents=True, exist_ok=True)
    results = list(map(np.asarray, model(*(inputs[port.name] for port in model.inputs))))
    names = [port.name for port in model.outputs or ()]
    names = names or [f"output{position}" for position in range(len(results))]
    # Saved first, since printing ends the command if its reader has gone.
    paths = [] if options.output is None else _save(results, names, options.output)

    table = new_table("output", "dtype", "shape", "min", "mean", "max")
    for name, result in zip(names, results, strict=True):
        table.add_row(
            Text(printable(name)), str(result.dtype), str(result.shape), *_statistics(result)
        )
    Console().print(table)
    for path in paths:
        say(f"saved {path}")


def _save(results: Sequence[np.ndarray], names: Sequence[str], folder: Path) -> list[Path]:
    paths = [folder / name for name in _file_names(names)]
    for path, result in zip(paths, results, strict=True):
        # The .npy format has no bfloat16; float32 holds it exactly.
        np.save(path, result.astype(np.float32) if result.dtype.kind == "V" else result)
    return paths


def _statistics(result: np.ndarray) -> list[str]:
    if result.size == 0:
        return []
    wide = result.astype(np.float64)
    with np.errstate(all="ignore"):
        return [f"{value:.6g}" for value in (wide.min(), wide.mean(), wide.max())]


def _file_names(names: Sequence[str]) -> list[str]:
    """A model's names may hold anything, but these stay in one folder and differ."""
    stems = [re.sub(r"[^\w-]", "_", name)[:100] for name in names]
    if len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{position}_{stem}" for position, stem in enumerate(stems)]
    return [f"{stem}.npy" for stem in stems]
