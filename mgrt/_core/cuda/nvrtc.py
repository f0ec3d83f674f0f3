"""CUDA C to machine code, through NVRTC."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from mgrt._core.env import env
from mgrt._core.errors import DeviceError

# The kernel language says where a fused multiply-add goes, so the compiler must add none.
# Beside a real driver NVRTC caches cubins, and in 13.0 its key for them leaves out `--ftz`.
OPTIONS = ("--std=c++17", "--fmad=false", "--minimal", "--disable-warnings", "--no-cache")
INTRINSICS = Path(__file__).with_name("intrinsics.cuh").read_text()


@cache
def version() -> tuple[int, int]:
    """NVRTC's version; raises DeviceError if it is not installed."""
    try:
        status, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(
            "running on a GPU needs NVRTC 13, which was not found: pip install 'mgrt[cuda]'"
        ) from error
    _check([status])
    return major, minor


def options() -> tuple[str, ...]:
    """The flags that the present settings call for."""
    return (*OPTIONS, "--ftz=true") if env.flush_denormals else OPTIONS


def compile_cubin(source: str, capability: int, headers: Mapping[str, str]) -> bytes:
    """Compile for a compute capability such as 90. "intrinsics.cuh" can always be included.

    The result is a cubin, as a driver refuses the PTX of an NVRTC that is newer than itself.
    """
    files = {"intrinsics.cuh": INTRINSICS, **headers}
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    flags = [flag.encode() for flag in (*options(), f"--gpu-architecture=sm_{capability}")]
    program = _check(
        nvrtc.nvrtcCreateProgram(source.encode(), b"mgrt.cu", len(files), texts, names)
    )
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]):
            log = bytearray(_check(nvrtc.nvrtcGetProgramLogSize(program)))
            _check(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(f"NVRTC could not compile for sm_{capability}:\n{log[:-1].decode()}")
        image = bytearray(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: Any) -> Any:
    if int(result[0]):
        raise DeviceError(f"NVRTC failed with {result[0].name}")
    return result[-1]
