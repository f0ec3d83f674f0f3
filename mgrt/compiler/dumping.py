"""What `env.dump_dir` receives: for each compilation, its graph and the source of its kernels."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import count

from mgrt._core.env import env
from mgrt._core.graph import Graph
from mgrt._core.node import CompNode
from mgrt.kernel.loops import Rendered

SUFFIXES = {"cpu": "ll", "cuda": "cu"}

_numbers = count()


class Dump:
    """The files of one compilation. Each is written early, so that a failed one leaves them too."""

    def __init__(self, graph: Graph) -> None:
        self._folder = env.dump_dir
        self._stem = f"{os.getpid()}-{next(_numbers):04}"
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._stem}.graph.txt").write_bytes(
                f"{graph}\n".encode(errors="replace")
            )

    def add_kernels(self, node: CompNode, kernels: Iterable[Rendered]) -> None:
        if self._folder is not None:
            path = self._folder / f"{self._stem}.{node}.{SUFFIXES[node.backend]}"
            path.write_text("\n\n".join(kernel.source for kernel in kernels))
