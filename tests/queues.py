"""Helpers for tests of asynchronous nodes, and of what needs a process of its own."""

import ctypes
import gc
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
from mgrt._core.memory import release_idle_memory
from mgrt._core.node import open_nodes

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
def stalled(node, seconds=10):
    """Holds the queue up. Loading a kernel would wait for it, so warm everything first."""
    gate = threading.Event()
    node.add_callback(lambda: gate.wait(seconds))
    try:
        yield
    finally:
        gate.set()


@contextmanager
def room_for(nbytes, where):
    """A memory limit that leaves exactly this much."""
    mgrt.env.set_memory_limit(where, mgrt.env.memory_used(where) + nbytes)
    try:
        yield
    finally:
        mgrt.env.set_memory_limit(where, None)


def settle():
    """Lets all work end and frees what can be freed. Gives the live bytes: host, then device."""
    for node in open_nodes():
        node.synchronize()
    gc.collect()
    release_idle_memory()
    for node in open_nodes():
        node.synchronize()
    return mgrt.env.memory_used("host"), mgrt.env.memory_used("device")


def heap_bytes():
    """What this process holds from `malloc`, and a guess for Python's small objects."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = _Mallinfo
    fields = libc.mallinfo2().fields
    return fields[4] + fields[7] + 64 * sys.getallocatedblocks()  # mapped, and in use in the heap


class _Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def child_environment():
    """In which another process can import what the tests can."""
    here = Path(__file__).parent
    paths = [here, Path(mgrt.__file__).parents[1], here.parent, os.getenv("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def run_script(script, *, cuda=False, first="", **variables):
    """Runs a script that has `mgrt` and `np`, and asserts that it succeeds.

    The lines of `first` come before the imports.
    """
    start = textwrap.dedent(first)
    start += "import standin; standin.activate()\n" if cuda else ""
    done = subprocess.run(
        [sys.executable, "-c", f"{start}import mgrt, numpy as np\n{textwrap.dedent(script)}"],
        env=child_environment() | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done
