"""Finds out about GPUs and their libraries without starting CUDA, which makes forks unsafe."""

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

OLDEST_DRIVER = 13000

# Run in a process of its own. 75 and 76 ask for the two parts of the compute capability.
_PROBE = f"""
import ctypes, json, sys
driver, value, name = ctypes.CDLL(sys.argv[1]), ctypes.c_int(), ctypes.create_string_buffer(256)
def ask(function, *arguments):
    assert function(ctypes.byref(value), *arguments) == 0
    return value.value
assert ask(driver.cuDriverGetVersion) >= {OLDEST_DRIVER} and driver.cuInit(0) == 0
for index in range(ask(driver.cuDeviceGetCount)):
    device = ask(driver.cuDeviceGet, index)
    driver.cuDeviceGetName(name, len(name), device)
    capability = [ask(driver.cuDeviceGetAttribute, which, device) for which in (75, 76)]
    print(json.dumps([name.value.decode(), capability]))
"""


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]


def is_built() -> bool:
    """Whether this installation has the CUDA node."""
    return find_spec("mgrt._core.cuda.driver") is not None


def _file_of(function: Any) -> str:
    """The library that a loaded function is in."""
    place = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(function, place)
    return os.fsdecode(place[0] or b"")


def driver() -> ctypes.CDLL | None:
    """The driver's library. Loading it does not start CUDA."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def gpus() -> tuple[Gpu, ...]:
    """The GPUs that mgrt can use."""
    if not is_built() or (loaded := driver()) is None:
        return ()
    return _probe(_file_of(loaded.cuInit), os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _probe(driver_path: str, _visible_devices: str | None) -> tuple[Gpu, ...]:
    import json  # both are slow to import, and seldom needed
    import subprocess

    command = [sys.executable, "-I", "-S", "-c", _PROBE, driver_path]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    return tuple(Gpu(name, tuple(capability)) for name, capability in map(json.loads, lines))


def toolkit_folders(*names: str) -> list[Path]:
    """The folders with these names that exist in NVIDIA's wheels, and then in a toolkit."""
    roots = [Path(entry, "nvidia/cu13") for entry in sys.path]
    roots.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")))
    folders = (root.absolute() / name for root in roots for name in names)
    return list(dict.fromkeys(folder for folder in folders if folder.is_dir()))


@cache
def library(file: str) -> ctypes.CDLL | None:
    """One of NVIDIA's libraries, or None if it is not installed."""
    for path in [*(folder / file for folder in toolkit_folders("lib", "lib64")), file]:
        try:
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    return None


def blas() -> ctypes.CDLL | None:
    return library("libcublasLt.so.13")


def blas_version() -> tuple[int, int, int] | None:
    if (found := blas()) is None:
        return None
    version = found.cublasLtGetVersion()
    return version // 10000, version // 100 % 100, version % 100
