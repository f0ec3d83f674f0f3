"""The settings of `mgrt.env`: how to check a value of each, and how to find its default."""

import math
import operator
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.dtypes import as_dtype

FLAG_WORDS = dict.fromkeys(("1", "true", "on", "yes"), True)
FLAG_WORDS |= dict.fromkeys(("0", "false", "off", "no"), False)


def usable_cpus(
    cgroups: Path = Path("/sys/fs/cgroup"), member: Path = Path("/proc/self/cgroup")
) -> int:
    """The CPUs that this process may run on, or as many as its quota keeps busy, if fewer."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = count or 1
    groups = [Path(line.partition(":/")[2]) for line in _text(member).splitlines()]
    # A quota on any ancestor binds too. Version 2 has one file for it, and version 1 has two.
    for group in {ancestor for own in groups for ancestor in (own, *own.parents)}:
        old = cgroups / "cpu" / group
        words = _text(cgroups / group / "cpu.max").split() or (
            _text(old / "cpu.cfs_quota_us").split() + _text(old / "cpu.cfs_period_us").split()
        )
        if len(words) == 2 and words[0].isdigit():
            count = min(count, math.floor(int(words[0]) / int(words[1])))
    return max(count, 1)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _default_cache_dir() -> Path:
    from platformdirs import user_cache_path  # slow to import, and seldom needed

    return user_cache_path("mgrt")


def _default_threads() -> int:
    # OpenMP allows a list, with a count for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return parse("max_threads", outermost, "OMP_NUM_THREADS") if outermost else usable_cpus()


def _at_least(lowest: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        count = int(value) if isinstance(value, str) else operator.index(value)
        if isinstance(value, bool) or not lowest <= count < 2**63:
            raise ValueError(f"expected an integer of at least {lowest}")
        return count

    return check


def _one_of(*words: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if value not in words:
            raise ValueError(f"expected {' or '.join(map(repr, words))}")
        return value

    return check


def _optional(check: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else check(value)


def _flag(value: Any) -> bool:
    flag = FLAG_WORDS.get(str(value).lower())
    if flag is None:
        raise ValueError("expected true or false")
    return flag


def _float_dtype(value: Any) -> np.dtype:
    dtype = as_dtype(value)
    if dtype.kind in "biu":
        raise ValueError("expected a floating-point dtype")
    return dtype


def _path(value: Any) -> Path:
    return Path(value).expanduser()


class Setting(NamedTuple):
    check: Callable[[Any], Any]
    default: Any  # or a function that finds it


SETTINGS = {
    "verbose": Setting(_flag, False),
    "debug": Setting(_flag, False),
    "profiling": Setting(_flag, False),
    "detect_leaks": Setting(_flag, False),
    "max_threads": Setting(_at_least(1), _default_threads),
    "max_op_threads": Setting(_optional(_at_least(1)), None),
    "elementwise_threshold": Setting(_at_least(0), 200_000),
    "subarray_threshold": Setting(_at_least(0), 2),
    "default_device": Setting(_at_least(0), 0),
    "default_float": Setting(_float_dtype, "float32"),
    "precision_boost": Setting(_flag, False),
    "flush_denormals": Setting(_flag, False),
    "helpers": Setting(_flag, True),
    "tf32": Setting(_flag, False),
    "memory_reuse": Setting(_flag, True),
    "cpu_features": Setting(_one_of("host", "avx2"), "host"),
    "cuda_fork_policy": Setting(_one_of("silent", "warn", "raise"), "warn"),
    "cache_dir": Setting(_path, _default_cache_dir),
    "dump_dir": Setting(_optional(_path), None),
    "print_file": Setting(_optional(_path), None),
}


def parse(name: str, value: Any, source: str) -> Any:
    """The checked value of a setting. The error names `source`, which is where it came from."""
    try:
        return SETTINGS[name].check(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source} cannot be {value!r}: {error}") from None


def initial(name: str) -> Any:
    """The value of the variable MGRT_<NAME>, else the default."""
    variable, default = f"MGRT_{name.upper()}", SETTINGS[name].default
    value = os.environ.get(variable) or (default() if callable(default) else default)
    return parse(name, value, variable)
