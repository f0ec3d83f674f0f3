"""CUDA as this machine has it, and ways to bring streams and kernels of your own.

None of the questions starts CUDA, so the process can still fork afterwards.
"""

from __future__ import annotations

import ctypes
import operator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mgrt._core import probing
from mgrt._core.env import env
from mgrt._core.naming import cuda_module
from mgrt._core.node import CompNode
from mgrt._core.probing import is_built

if TYPE_CHECKING:
    from mgrt._core.cuda.custom import Kernel

__all__ = [
    "compile_kernel",
    "device_count",
    "device_names",
    "gencode",
    "has_context",
    "include_paths",
    "is_built",
    "library_paths",
    "version",
    "wrap_stream",
]


def device_count() -> int:
    """How many GPUs mgrt can use."""
    return len(probing.gpus())


def device_names() -> list[str]:
    """The model of each GPU."""
    return [gpu.name for gpu in probing.gpus()]


def has_context() -> bool:
    """Whether this thread has a current CUDA context, from mgrt or from any other library."""
    context, driver = ctypes.c_void_p(), probing.driver()
    return bool(driver and driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context.value)


def gencode() -> list[str]:
    """nvcc's flags for the architectures for which kernels are compiled: those of these GPUs."""
    numbers = sorted({10 * major + minor for major, minor in env.capabilities})
    return [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]


def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None if there is no driver."""
    number, driver = ctypes.c_int(), probing.driver()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(number)):
        return None
    return number.value // 1000, number.value % 1000 // 10


def library_paths() -> list[Path]:
    """The folders with NVIDIA's libraries: those of its wheels, then a toolkit's."""
    return probing.toolkit_folders("lib", "lib64")


def include_paths() -> list[Path]:
    """The folders with NVIDIA's headers, in the same order."""
    return probing.toolkit_folders("include")


def wrap_stream(stream: Any) -> CompNode:
    """The node that queues its work on a stream of yours, and keeps that object alive.

    `stream` is a handle, or has `__cuda_stream__`, `cuda_stream` (PyTorch) or `ptr` (CuPy).
    """
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise TypeError(f"expected a CUDA stream or its handle, got {type(stream).__name__}")
    return cuda_module("node").wrap_stream(operator.index(handle), stream, env.default_device)


def compile_kernel(source: str, name: str) -> Kernel:
    """The `extern "C" __global__` function `name`. Its first `launch` on a GPU compiles it."""
    return cuda_module("custom").Kernel(source, name)
