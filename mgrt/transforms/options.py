"""The options of a graph. Each starts from the variable MGRT_<NAME>, if that is set."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mgrt._core.env import env
from mgrt._core.errors import GraphError

T = TypeVar("T")

_SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}


def _level(value: Any) -> int:
    if value not in (0, 1, 2, "0", "1", "2") or isinstance(value, bool | float):
        raise ValueError("0, 1 or 2")
    return int(value)


def _switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in _SWITCH_WORDS:
        raise ValueError("True or False")
    return _SWITCH_WORDS[word]


def _one_of(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in words:
            raise ValueError("one of " + ", ".join(map(repr, words)))
        return value

    return parse


def _byte_count(value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
        if match and (match[2] or "b") in _UNITS:
            return int(float(match[1]) * _UNITS[match[2] or "b"])
    elif hasattr(value, "__index__") and not isinstance(value, bool) and value >= 0:
        return operator.index(value)
    raise ValueError("a number of bytes, a size such as '512MiB', or None")


class _Option(Generic[T]):
    """An attribute whose values go through `parse`, which says what it expects in a ValueError."""

    def __init__(self, parse: Callable[[Any], T], default: T | Callable[[], T]) -> None:
        self.parse, self.default = parse, default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.variable = name, f"MGRT_{name.upper()}"

    def __get__(self, options: GraphOptions, owner: type) -> T:
        if self.name in options.chosen:
            value: T = options.chosen[self.name]
            return value
        # Where `env` has a setting of this name, it has read the variable, and may have moved on.
        if (text := os.environ.get(self.variable)) and not hasattr(env, self.name):
            return self._checked(text, self.variable)
        return self.default() if callable(self.default) else self.default

    def __set__(self, options: GraphOptions, value: Any) -> None:
        options.chosen[self.name] = self._checked(value, self.name)

    def _checked(self, value: Any, source: str) -> T:
        try:
            return self.parse(value)
        except ValueError as expected:
            raise GraphError(f"{source} must be {expected}, got {value!r}") from None


class GraphOptions:
    """Settings that are read when a graph is compiled. `chosen` holds those that were set."""

    __slots__ = ("chosen",)
    chosen: dict[str, Any]

    opt_level = _Option(_level, 2)
    fusion = _Option(_switch, True)
    memory_reuse = _Option(_switch, lambda: env.memory_reuse)
    allocate_at_compile = _Option(_switch, False)
    sanity_check = _Option(_switch, lambda: env.debug)
    log_level = _Option(_one_of("off", "info", "debug"), "off")
    memory_budget = _Option(_byte_count, None)
    memory_strategy = _Option(_one_of("auto", "sublinear", "dtr", "swap"), "auto")

    def __init__(self, **options: Any) -> None:
        super().__setattr__("chosen", {})
        for name, value in options.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in NAMES:
            raise GraphError(_unknown(name))
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_unknown(name))

    def __copy__(self) -> GraphOptions:
        return GraphOptions(**self.chosen)

    def as_dict(self) -> dict[str, Any]:
        """The value of every option."""
        return {name: getattr(self, name) for name in NAMES}

    def __repr__(self) -> str:
        return f"GraphOptions({', '.join(f'{k}={v!r}' for k, v in self.as_dict().items())})"


NAMES = tuple(name for name, item in vars(GraphOptions).items() if isinstance(item, _Option))


def _unknown(name: str) -> str:
    from difflib import get_close_matches  # slow to import, and only ever needed here

    nearest = get_close_matches(name, NAMES, n=1, cutoff=0.5)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"there are {', '.join(NAMES)}"
    return f"there is no graph option {name!r}; {advice}"
