"""Builds every .pyx under mgrt/ as C++17. The metadata is in pyproject.toml.

MGRT_BUILD_MODE picks the compiler's flags from `MODES`; each mode has its own folder in build/.
"""

import copy
import filecmp
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy
from Cython.Build.Dependencies import create_dependency_tree
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

MODES = {
    "release": ["-O3", "-g0", "-fno-plt"],
    "quick": ["-O0", "-g0"],
    "debug": ["-O0", "-g", "-UNDEBUG"],
    "asan": ["-O0", "-g1", "-fsanitize=address"],  # see `make test-asan`
}
MODE = os.environ.get("MGRT_BUILD_MODE", "release")
if MODE not in MODES:
    sys.exit(f"MGRT_BUILD_MODE is {MODE!r}; expected one of {', '.join(MODES)}")

# Annotations are for the stubs; C types are declared with cdef.
DIRECTIVES = "language_level=3,annotation_typing=False,auto_pickle=False"
INCLUDES = ["mgrt/_core", numpy.get_include()]
MACROS = [
    ("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"),
    ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION"),
]


def cuda_headers() -> list[str]:
    """The folders with cuda.h and cudaProfiler.h: NVIDIA's wheels first, then a toolkit."""
    folders = [Path(entry, "nvidia/cu13/include") for entry in sys.path]
    folders.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"))
    return [str(folder) for folder in folders if folder.is_dir()]


def extensions() -> list[Extension]:
    found = []
    for source in sorted(Path("mgrt").rglob("*.pyx")):
        uses_cuda = "cuda" in source.parts
        if uses_cuda and sys.platform != "linux":
            continue
        found.append(
            Extension(
                ".".join(source.with_suffix("").parts),
                [str(source)],
                language="c++",
                include_dirs=[*INCLUDES, *(cuda_headers() if uses_cuda else [])],
                depends=[str(header) for header in source.parent.glob("*.h")],
                define_macros=MACROS,
                extra_compile_args=["-std=c++17", "-fvisibility=hidden", "-pthread", *MODES[MODE]],
                extra_link_args=["-pthread", *MODES[MODE]],
            )
        )
    return found


def translate(source: str, dependencies: set[str]) -> str:
    """Run Cython on `source` if it or a dependency has changed, and return the C++ file."""
    target = Path("build/generated", source).with_suffix(".cpp")
    if not target.exists() or max(map(os.path.getmtime, dependencies)) > target.stat().st_mtime:
        target.parent.mkdir(parents=True, exist_ok=True)
        started = time.time()
        command = [sys.executable, "-m", "cython", "--cplus", "-X", DIRECTIVES, "-I", "."]
        command += ["--module-name", ".".join(Path(source).with_suffix("").parts)]
        try:
            subprocess.run([*command, source, "-o", target], check=True)
        except BaseException:
            target.unlink(missing_ok=True)
            raise
        os.utime(target, (started, started))  # so that an edit made meanwhile counts as newer
    return str(target)


class BuildExtensions(build_ext):
    """Builds in parallel, and finishes the other modules before it reports one that failed."""

    def run(self) -> None:
        if self.inplace:  # so that an editable install and `make build` share their work
            self.build_lib, self.build_temp = f"build/{MODE}/lib", f"build/{MODE}/objects"
        self.parallel = self.parallel or os.cpu_count()
        self.failed: list[str] = []
        super().run()
        if self.failed:
            raise CompileError(f"could not build {', '.join(self.failed)}")

    def build_extensions(self) -> None:
        # Here, because the tree is not safe to share between the threads that build.
        tree = create_dependency_tree()
        self.cimported = {
            extension.name: tree.all_dependencies(extension.sources[0])
            for extension in self.extensions
        }
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        translated = copy.copy(extension)
        try:
            translated.sources = [translate(extension.sources[0], self.cimported[extension.name])]
            super().build_extension(translated)
        except (subprocess.CalledProcessError, CompileError):
            self.failed.append(extension.name)

    def copy_extensions_to_source(self) -> None:
        for extension in self.extensions:
            target = Path(self.get_ext_filename(extension.name))
            built = Path(self.build_lib, target)
            if extension.name in self.failed or (target.exists() and filecmp.cmp(built, target)):
                continue
            # A rename, because a running process may have the old file mapped.
            os.replace(shutil.copy2(built, target.with_suffix(".new.so")), target)


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": BuildExtensions})
