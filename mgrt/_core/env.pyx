"""`mgrt.env`, the one settings object. The settings themselves are listed in `settings`."""

cimport cython
from cpython.object cimport PyObject_GenericGetAttr

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mgrt._core import forking, probing
from mgrt._core.accounts import open_account
from mgrt._core.dtypes import NAMES
from mgrt._core.settings import SETTINGS, initial, parse

cdef extern from *:
    """
    #ifdef __OPTIMIZE__
    #define MGRT_OPTIMIZED 1
    #else
    #define MGRT_OPTIMIZED 0
    #endif
    """
    bint MGRT_OPTIMIZED

MOST_THREADS: int = MAX_THREADS
cdef object UNREAD = object()  # stands for a default that is costly to find

logger: logging.Logger = logging.getLogger("mgrt")
cdef object to_stderr = logging.StreamHandler()
to_stderr.setFormatter(logging.Formatter("mgrt: %(message)s"))


@cython.final
cdef class Environment:
    """The settings of this process, as attributes. Each starts from the variable MGRT_<NAME>."""

    cdef dict values
    cdef dict overridden  # what each open `override` is to restore, by its id, oldest first
    cdef object lock

    def __cinit__(self):
        self.values, self.overridden = {"verbose": False}, {}
        self.lock = forking.new_lock(threading.RLock)
        self.change({name: UNREAD if name == "cache_dir" else initial(name) for name in SETTINGS})

    def __getattribute__(self, name: str) -> Any:
        value = self.values.get(name, self)
        if value is UNREAD:
            value = self.values[name] = initial(name)
        return PyObject_GenericGetAttr(self, name) if value is self else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in SETTINGS:
            read_only = hasattr(Environment, name)
            raise AttributeError(f"env.{name} is read-only" if read_only else _unknown(name))
        self.change({name: parse(name, value, f"env.{name}")})

    def __dir__(self) -> list[str]:
        return [*SETTINGS, *dir(Environment)]

    cdef int change(self, dict values) except -1:
        with self.lock:
            if values.get("verbose", self.values["verbose"]) != self.values["verbose"]:
                _set_verbose(values["verbose"])
            self.values.update(values)
            _publish(self.values)

    @contextmanager
    def override(self, **values: object) -> Iterator[None]:
        """Change settings, for every thread, until the `with` block ends."""
        for name in values.keys() - SETTINGS.keys():
            raise TypeError(_unknown(name))
        values = {name: parse(name, value, f"env.{name}") for name, value in values.items()}
        with self.lock:
            before = {name: self.values[name] for name in values}
            self.change(values)
            self.overridden[id(before)] = before
        try:
            yield
        finally:
            self.end_override(before)

    cdef int end_override(self, dict before) except -1:
        """Those of several threads end in any order. A later one then does the restoring."""
        with self.lock:
            keys = list(self.overridden)
            for key in keys[keys.index(id(before)) + 1:]:
                for name in before.keys() & self.overridden[key].keys():
                    self.overridden[key][name] = before.pop(name)
            del self.overridden[id(before)]
            self.change(before)

    # Memory

    def set_memory_limit(self, where: object, nbytes: int | None) -> None:
        """Limit the live bytes of "host", "device" (all GPUs) or a node's device. None lifts it."""
        _account(where).limit = nbytes

    def memory_limit(self, where: object) -> int | None:
        """The limit that `set_memory_limit` has set."""
        return _account(where).limit

    def memory_used(self, where: object) -> int:
        """The live bytes of "host", "device" (all GPUs) or a node's device."""
        return _account(where).used

    def leaks(self) -> list[Any]:
        """The buffers that were allocated under `detect_leaks` and are still in use."""
        from mgrt._core.memory import surviving_buffers  # which cimports this module

        return surviving_buffers()

    # Facts

    @property
    def cpu_only(self) -> bool:
        """Whether there is no GPU to use."""
        return not probing.gpus()

    @property
    def capabilities(self) -> list[tuple[int, int]]:
        """The compute capability of each GPU."""
        return [gpu.capability for gpu in probing.gpus()]

    @property
    def debug_build(self) -> bool:
        """Whether the native core was compiled without optimisation."""
        return not MGRT_OPTIMIZED

    @property
    def guard_pages(self) -> str | None:
        """Which end of each host buffer touches an inaccessible page, by MGRT_GUARD_PAGES."""
        from mgrt._core.guard_pages import side  # which imports this module, through `memory`

        return side

    @property
    def blas_version(self) -> tuple[int, int, int] | None:
        """The version of cuBLASLt, or None if it is not installed."""
        return probing.blas_version()

    def __repr__(self):
        return f"env({', '.join([f'{name}={getattr(self, name)}' for name in SETTINGS])})"


cdef str _unknown(str name):
    return f"there is no setting {name!r}; there are {', '.join(SETTINGS)}"


cdef object _account(object where):
    from mgrt._core.node import as_node  # which cimports this module

    if where in ("host", "device"):
        return open_account(where)
    return as_node(where).allocator.account


cdef int _set_verbose(bint verbose) except -1:
    logger.setLevel(logging.DEBUG if verbose else logging.NOTSET)
    if not verbose:
        logger.removeHandler(to_stderr)
    elif not logger.hasHandlers():
        logger.addHandler(to_stderr)


cdef int _publish(dict values) except -1:
    settings.elementwise_threshold = values["elementwise_threshold"]
    settings.subarray_threshold = values["subarray_threshold"]
    settings.max_threads = min(values["max_threads"], MOST_THREADS)
    settings.max_op_threads = min(values["max_op_threads"] or MOST_THREADS, MOST_THREADS)
    settings.flush_denormals = values["flush_denormals"]
    settings.detect_leaks = values["detect_leaks"]
    settings.debug, settings.profiling = values["debug"], values["profiling"]
    settings.observing = settings.debug or settings.profiling
    settings.fingerprint = _fingerprint(values)


cdef int _fingerprint(dict values) except -1:
    cdef int fingerprint = NAMES.index(values["default_float"].name)
    for name in ("precision_boost", "flush_denormals", "helpers", "tf32", "memory_reuse"):
        fingerprint = 2 * fingerprint + values[name]
    return 2 * fingerprint + (values["cpu_features"] == "avx2")


env: Environment = Environment()
