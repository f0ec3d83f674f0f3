"""Builds and loads nccl_standin.cpp, unless there is a real GPU. The ranks must share TMPDIR."""

import ctypes
from functools import cache
from pathlib import Path

import standin

SOURCE = Path(__file__).with_suffix(".cpp")


@cache
def activate():
    """The stand-in, which mgrt then finds under NCCL's own name; or None."""
    if standin.activate():
        return None
    digest = standin._digest(SOURCE.read_bytes(), standin._version().encode())
    includes = (f"-isystem{folder}" for folder in standin._header_folders())
    flags = "-Wall", "-Wl,-soname,libnccl.so.2", *includes
    target = standin.CACHE / f"libnccl-{digest}.so"
    return ctypes.CDLL(str(standin._build(target, *flags, SOURCE, standin._driver_library())))
