"""What the option `log_level` says about each compilation."""

from __future__ import annotations

import logging
import sys

from mgrt._core.graph import Graph
from mgrt._core.program import Program
from mgrt.transforms.options import GraphOptions

_logger = logging.getLogger("mgrt.graph")
_logger.setLevel(logging.DEBUG)  # each graph's own option has already decided


def log_program(program: Program, graph: Graph, options: GraphOptions) -> None:
    """One line at "info". At "debug", the graph and the steps as well."""
    if options.log_level == "off":
        return
    arguments = ", ".join(f"{spec.dtype}{list(spec.dims)}" for spec in program.specs)
    work = f"{len(graph.operators)} operators into {len(program.steps)} steps"
    _log(logging.INFO, f"compiled {work} on {program.node}, for ({arguments})")
    if options.log_level == "debug":
        steps = (f"  {number}: {step.name}" for number, step in enumerate(program.steps))
        _log(logging.DEBUG, "\n".join([str(graph), "steps", *steps]))


def _log(level: int, message: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, message)
    else:  # logging would drop it, although it was asked for
        print(f"mgrt: {message}", file=sys.stderr)
