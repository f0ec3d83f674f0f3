"""Helpers for tests of asynchronous nodes, and of what needs a process of its own."""

import os
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import standin

import mgrt

GPUS = ["gpu0"] if sys.platform == "linux" else []
QUEUES = ["cpu0", "multithread2", *GPUS]
needs_cuda = pytest.mark.skipif(not GPUS, reason="CUDA needs Linux")


def open_node(name):
    """The node, on the stand-in driver if there is no GPU. Skips if that GPU is missing."""
    if name.startswith("gpu") and standin.activate():
        index = int(name[3:].partition(":")[0])
        if index >= mgrt.cuda.device_count():
            pytest.skip(f"there is no {name}")
    return mgrt.CompNode(name)


@contextmanager
def stalled(node):
    """Holds the queue up. Loading a kernel would wait for it, so warm everything first."""
    gate = threading.Event()
    node.add_callback(lambda: gate.wait(10))
    try:
        yield
    finally:
        gate.set()


def run_script(script, *, cuda=False, **variables):
    """Runs a script that has `mgrt` and `np`, and asserts that it succeeds."""
    start = "import standin; standin.activate()\n" if cuda else ""
    paths = [Path(__file__).parent, Path(mgrt.__file__).parents[1], os.getenv("PYTHONPATH", "")]
    done = subprocess.run(
        [sys.executable, "-c", f"{start}import mgrt, numpy as np\n{textwrap.dedent(script)}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done
