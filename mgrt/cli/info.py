"""Show what mgrt has on this machine: its build, the GPUs, the settings and the sessions."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import distributions

from rich.console import Console
from rich.text import Text

from mgrt import cuda
from mgrt._core import session
from mgrt._core.env import env
from mgrt._core.node import CompNode
from mgrt._core.settings import SETTINGS, usable_cpus
from mgrt.cli.tables import new_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes only `--device`, the node whose memory is shown."""


def execute(options: argparse.Namespace) -> None:
    console = Console()
    for heading, facts in describe(CompNode(options.device)).items():
        table = new_table(heading)
        table.add_column(overflow="fold")
        for name, value in facts.items():
            table.add_row(name, Text("none" if value is None else str(value)))
        console.print(table)


def version() -> str:
    return next((each.version for each in distributions(name="mgrt")), "(not installed)")


def describe(node: CompNode) -> dict[str, Mapping[str, object]]:
    """The facts, by heading."""
    gpus = zip(cuda.device_names(), env.capabilities, strict=True)
    sessions = (session.device, session.engine)
    return {
        "mgrt": {
            "version": version(),
            "debug_build": env.debug_build,
            "guard_pages": env.guard_pages,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "usable CPUs": usable_cpus(),
            "cpu_only": env.cpu_only,
        },
        "CUDA": {
            "built": cuda.is_built(),
            "driver version": _joined(".", cuda.version()),
            "blas_version": _joined(".", env.blas_version),
            "devices": cuda.device_count(),
            **{
                f"gpu{index}": f"{name}, compute capability {_joined('.', capability)}"
                for index, (name, capability) in enumerate(gpus)
            },
            "this thread has a context": cuda.has_context(),
            "gencode": _joined("\n", cuda.gencode()),
            "library paths": _joined("\n", cuda.library_paths()),
            "include paths": _joined("\n", cuda.include_paths()),
        },
        "settings": {name: getattr(env, name) for name in SETTINGS},
        "memory": {
            **{
                f"{where} {label}": ask(where)
                for where in ("host", "device", node)
                for label, ask in (("used", env.memory_used), ("limit", env.memory_limit))
            },
            **{f"{node} {name}": figure for name, figure in node.memory_stats().items()},
        },
        "sessions": {
            **{f"{each.name} session": "open" if each.is_open else "closed" for each in sessions},
            **session.options(),
        },
    }


def _joined(separator: str, parts: Iterable[object] | None) -> str | None:
    return separator.join(map(str, parts or ())) or None
