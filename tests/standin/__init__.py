"""A stand-in for libcuda.so.1, so that the real CUDA back end runs on a machine with no GPU.

NVRTC still compiles every kernel; the stand-in runs the same source, compiled for the host, with
a fiber for each thread. It is strict where a GPU is forgiving: streams run only when waited for,
new memory holds 0xFF, the host cannot read device addresses, and every call needs the right
context. It cannot show memory ordering, the overlap of kernels or speed.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "standin"
COMPILER = [os.environ.get("CXX", "g++"), "-std=c++17", "-shared", "-fPIC", f"-I{HERE}"]
# Kernels must round as they do under NVRTC: explicit fused multiply-adds, and no others.
KERNEL_FLAGS = ["-O1", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-nostdlib", "-w"]

driver = None  # the loaded library, once `activate` has chosen the stand-in


@cache
def activate():
    """Load the stand-in, unless there is a real GPU. Returns whether there is."""
    global driver
    if _has_gpu():
        return True
    from mgrt._core import probing
    from mgrt._core.cuda import nvrtc

    CACHE.mkdir(parents=True, exist_ok=True)
    driver = ctypes.CDLL(str(_driver_library()))
    driver.standin_count.restype = driver.standin_live.restype = ctypes.c_long
    driver.standin_set_resolver(_host_library)
    nvrtc.compile_cubin = _keeping_source(nvrtc)
    probing.blas = blas
    return False


@cache
def blas():
    """The stand-in for cuBLASLt, or None if the real one's header is not installed."""
    if not any((folder / "cublasLt.h").exists() for folder in _header_folders()):
        return None
    source = HERE / "blas" / "cublasLt.cpp"
    target = CACHE / f"libcublasLt-{_digest(source.read_bytes(), _version().encode())}.so"
    includes = (f"-isystem{folder}" for folder in _header_folders())
    flags = ("-O2", "-ftree-vectorize", "-march=native", "-Wall", *includes)
    return ctypes.CDLL(str(_build(target, *flags, source, _driver_library())))


def live():
    """How many objects of each kind the driver and cuBLASLt have handed out."""
    kinds = ("block", "page", "module", "graph", "descriptor")
    return {kind: driver.standin_live(kind.encode()) for kind in kinds}


def count(call):
    """How often a function of the driver has been called, by the name that the loader asks for."""
    return driver.standin_count(call.encode())


def set_capacity(device, nbytes):
    """Give a device this much memory in all."""
    driver.standin_set_capacity(device, ctypes.c_size_t(nbytes))


@contextmanager
def thread_order(reverse):
    """Run blocks, warps and lanes backwards, or not. A real GPU chooses for itself."""
    if driver is not None:
        driver.standin_set_reverse(reverse)
    try:
        yield
    finally:
        if driver is not None:
            driver.standin_set_reverse(False)


def _has_gpu():
    # In another process, as a driver that has been loaded cannot be replaced.
    probe = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-Sc", probe], capture_output=True).returncode == 0


def _digest(*parts):
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


@cache
def _version():
    return _digest(*(path.read_bytes() for path in sorted(HERE.glob("*.*"))))


def _build(target, *arguments):
    if not target.exists():
        # Not a TemporaryDirectory, which exit would remove from under a daemon thread's compiler.
        draft = CACHE / f"{uuid.uuid4()}.draft"
        subprocess.run([*COMPILER, *arguments, "-o", draft], check=True)
        os.replace(draft, target)
    return target


def _header_folders():
    folders = [Path(entry, "nvidia/cu13/include") for entry in sys.path]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    return [folder for folder in folders if folder.is_dir()]


def _driver_library():
    return _build(
        CACHE / f"libcuda-{_version()}.so",
        *("-O1", "-Wall", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"),
        *(f"-I{folder}" for folder in _header_folders()),
        *sorted(HERE.glob("*.cpp")),
    )


def _keeping_source(nvrtc):
    """The driver is given only a cubin, so file each one's source under its digest."""
    compile_cubin = nvrtc.compile_cubin

    def compile_and_keep(source, capability, headers):
        cubin = compile_cubin(source, capability, headers)
        if "--ftz=true" in nvrtc.options():
            source = f"#define FLUSH_DENORMALS\n{source}"
        for name, text in headers.items():
            source = source.replace(f'#include "{name}"', text)
        for line in source.splitlines():
            if "__global__" in line:
                name = line[: line.rindex("(")].split()[-1]
                source += f"\nEXPORT_KERNEL({name})"
        with tempfile.NamedTemporaryFile("w", dir=CACHE, delete=False) as file:
            file.write(source)
        os.replace(file.name, CACHE / f"{_digest(cubin)}.cpp")
        return cubin

    return compile_and_keep


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
def _host_library(image, path):
    """Write the path of the host's build of a cubin, or leave it empty if the cubin is unknown."""
    source = CACHE / f"{_digest(_elf_file(image))}.cpp"
    if source.exists():
        target = CACHE / f"{_digest(source.read_bytes(), _version().encode())}.so"
        # Without AVX512-FP16, g++ calls libgcc to compare halves.
        found = bytes(_build(target, *KERNEL_FLAGS, source, "-lgcc")) + b"\0"
        ctypes.memmove(path, found, len(found))


def _elf_file(address):
    """The whole file, which ends with its table of sections or of segments."""
    header = ctypes.string_at(address, 64)

    def field(offset, size):
        return int.from_bytes(header[offset : offset + size], "little")

    segments = field(32, 8) + field(54, 2) * field(56, 2)
    sections = field(40, 8) + field(58, 2) * field(60, 2)
    return ctypes.string_at(address, max(segments, sections))
