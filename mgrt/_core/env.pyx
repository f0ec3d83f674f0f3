"""`mgrt.env`, the one settings object. Each setting starts from the variable MGRT_<NAME>."""

cimport cython

import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mgrt._core.dtypes import DTYPES, as_dtype
from mgrt._core.pool import set_thread_limit


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), member: Path = Path("/proc/self/cgroup")):
    """The CPUs that this process may run on, or as many as its quota keeps busy, if fewer."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    groups = [Path(line.partition(":/")[2]) for line in _text(member).splitlines()]
    # A quota on any ancestor binds too. Version 2 has one file for it, and version 1 has two.
    for group in {ancestor for own in groups for ancestor in (own, *own.parents)}:
        old = cgroups / "cpu" / group
        words = _text(cgroups / group / "cpu.max").split() or (
            _text(old / "cpu.cfs_quota_us").split() + _text(old / "cpu.cfs_period_us").split()
        )
        if len(words) == 2 and words[0].isdigit():
            count = min(count, math.floor(int(words[0]) / int(words[1])))
    return max(count or 1, 1)


cdef str _text(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def _default_cache_dir():
    from platformdirs import user_cache_path  # slow to import, and seldom needed

    return user_cache_path("mgrt")


def _parse_threads(value):
    count = int(value) if isinstance(value, str) else operator.index(value)
    if count < 1:
        raise ValueError("expected at least 1")
    return count


def _parse_float(value):
    dtype = as_dtype(value)
    if dtype.kind in "biu":
        raise ValueError("expected a floating-point dtype")
    return dtype


def _parse_features(value):
    if value not in ("host", "avx2"):
        raise ValueError("expected 'host' or 'avx2'")
    return value


# For each setting, how to check a value and how to find the default.
cdef dict SETTINGS = {
    "max_threads": (_parse_threads, usable_cpus),
    "default_float": (_parse_float, lambda: "float32"),
    "cache_dir": (lambda value: Path(value).expanduser(), _default_cache_dir),
    "cpu_features": (_parse_features, lambda: "host"),
}


cdef object _parse(str name, object value, str source):
    try:
        return SETTINGS[name][0](value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} cannot be {value!r}: {error}") from None


@cython.final
cdef class Environment:
    """The settings of this process."""

    def __cinit__(self):
        self.settings = {}
        self.apply()

    cdef object get(self, str name):
        if name not in self.settings:
            variable = f"MGRT_{name.upper()}"
            value = os.environ.get(variable) or SETTINGS[name][1]()
            self.settings[name] = _parse(name, value, variable)
        return self.settings[name]

    cdef int set(self, str name, object value) except -1:
        self.settings[name] = _parse(name, value, f"env.{name}")
        self.apply()

    cdef int apply(self) except -1:
        set_thread_limit(self.max_threads)
        self.fingerprint = 2 * DTYPES.index(self.default_float) + (self.cpu_features == "avx2")

    @property
    def max_threads(self) -> int:
        """The most threads that work on one CPU kernel, the caller included."""
        return self.get("max_threads")

    @max_threads.setter
    def max_threads(self, value: int) -> None:
        self.set("max_threads", value)

    @property
    def default_float(self) -> np.dtype:
        """The dtype of floats that are created without one."""
        return self.get("default_float")

    @default_float.setter
    def default_float(self, value: object) -> None:
        self.set("default_float", value)

    @property
    def cache_dir(self) -> Path:
        """Where compiled kernels are kept between processes."""
        return self.get("cache_dir")

    @cache_dir.setter
    def cache_dir(self, value: str | Path) -> None:
        self.set("cache_dir", value)

    @property
    def cpu_features(self) -> str:
        """The instructions that CPU kernels may use: "host" or "avx2"."""
        return self.get("cpu_features")

    @cpu_features.setter
    def cpu_features(self, value: str) -> None:
        self.set("cpu_features", value)

    @contextmanager
    def override(self, **settings: object) -> Iterator[None]:
        """Change settings, for every thread, until the `with` block ends."""
        for name in settings.keys() - SETTINGS.keys():
            raise TypeError(f"there is no setting {name!r}; there are {', '.join(SETTINGS)}")
        before = {name: self.settings.get(name) for name in settings}
        try:
            for name, value in settings.items():
                self.set(name, value)
            yield
        finally:
            for name, value in before.items():
                if value is None:  # it had not been read, and its default may be costly
                    self.settings.pop(name, None)
                else:
                    self.settings[name] = value
            self.apply()

    def __repr__(self):
        return f"env({', '.join([f'{name}={self.get(name)}' for name in SETTINGS])})"


env: Environment = Environment()
