"""The names that a file may use. Loading looks them up here, and imports nothing that it names."""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import pkgutil
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from mgrt._core import errors, guards

# Where primitives, and the classes of their attributes, are defined.
_HOMES = ("mgrt.ops", "mgrt.nn", "mgrt.random", "mgrt.transforms")


def _modules() -> Iterator[ModuleType]:
    for home in map(import_module, _HOMES):
        yield home
        for found in pkgutil.walk_packages(getattr(home, "__path__", []), f"{home.__name__}."):
            yield import_module(found.name)


def fields_of(kind: Any) -> tuple[str, ...] | None:
    """The fields of a NamedTuple or a frozen dataclass. Anything else has None."""
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None)


def _records() -> Iterator[type]:
    for module in _modules():
        for kind in vars(module).values():
            defined = isinstance(kind, type) and kind.__module__ == module.__name__
            if defined and (fields_of(kind) is not None or issubclass(kind, enum.Enum)):
                yield kind


@functools.cache
def records() -> dict[str, Any]:
    """The classes of plain data, by name. This also registers every primitive."""
    return {kind.__name__: kind for kind in _records()}


@functools.cache
def error_classes() -> dict[str, type[Exception]]:
    """Python's and mgrt's exceptions, by name."""
    return {
        kind.__name__: kind
        for module in (builtins, errors, guards)
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Exception)
    }
