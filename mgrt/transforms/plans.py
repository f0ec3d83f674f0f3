"""A memory plan as JSON, and as one web page that draws that JSON."""

from __future__ import annotations

import json
import os
from importlib import resources
from pathlib import Path
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Operator
from mgrt._core.program import Plan

_PLACEHOLDER = "PLAN_AS_JSON"


def write_plan(
    plan: Plan, path: str | os.PathLike[str], *, title: str = "Memory plan"
) -> tuple[Path, Path]:
    """Draws what `Executable.memory_plan` gave at `path`, with the JSON beside it. Gives both."""
    if not isinstance(plan, Plan):
        raise TypeError(f"expected what memory_plan() returns, got {type(plan).__name__}")
    page, data = Path(path), Path(path).with_suffix(".json")
    if page == data:
        raise GraphError(f"{page} is where the JSON goes; give the page a name such as plan.html")
    text = json.dumps(_describe(plan, title))
    template = resources.files(__package__).joinpath("plan.html").read_text("utf-8")
    # Without a "<", no name can end the element that holds the JSON. The page sets only text.
    page.write_text(template.replace(_PLACEHOLDER, text.replace("<", "\\u003c")), "utf-8")
    data.write_text(text + "\n", "utf-8")
    return page, data


def _describe(plan: Plan, title: str) -> dict[str, Any]:
    return {
        "title": title,
        "nbytes": plan.nbytes,
        "lower_bound": plan.lower_bound,
        "steps": [step.name for step in plan.steps],
        "arenas": [
            {
                "node": str(arena.node),
                "nbytes": arena.nbytes,
                "lower_bound": arena.lower_bound,
                "buffers": [
                    buffer._asdict() | {"operator": _operator(buffer.operator)}
                    for buffer in arena.buffers
                    if buffer.nbytes
                ],
            }
            for arena in plan.arenas
        ],
    }


def _operator(op: Operator | None) -> dict[str, Any] | None:
    if op is None:
        return None
    return {
        "name": op.outputs[0].name if len(op.outputs) == 1 else op.name,
        "primitive": op.primitive.name,
        "type": ", ".join(f"{value.dtype}{list(value.dims)}" for value in op.outputs),
        "trackers": [str(tag) for tag in op.trackers],
        "location": op.location,
    }
