"""Finds what a function can read without being given it, by following the names in its code.

The scan starts at the function, and goes through globals, closures, defaults, containers and
attributes, into the helpers that it finds on the way. It errs towards finding too much: an
attribute counts on any object, if any of the code mentions its name.
"""

from __future__ import annotations

import argparse
import array
import builtins
import functools
import gc
import operator
import os
import re
import sys
import sysconfig
import threading
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, MappingView
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from mgrt._core import bindings
from mgrt._core.array import Array
from mgrt._core.bindings import Binding
from mgrt._core.dispatch import CompiledFunction
from mgrt.transforms.exposure import is_exposed, samples
from mgrt.transforms.mentions import ANY_ATTRIBUTE, Mentions

PLAIN_TYPES = (bool, int, float, str, bytes, type(None))

_STATELESS = (*PLAIN_TYPES, np.number, np.bool_, Array)
_MUTATORS = {name for kind in (list, dict, set, deque) for name in vars(kind)} - {
    name for kind in (tuple, MappingProxyType, frozenset) for name in vars(kind)
}
_FORMAT_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]{0,99}})")  # the `v` of "{0.v}"
# Special methods run without being named. These few mention every attribute and compute nothing.
_BOOKKEEPING = {
    *("__init__", "__new__", "__post_init__", "__del__", "__repr__", "__str__", "__eq__"),
    *("__hash__", "__getstate__", "__setstate__", "__reduce__", "__replace__"),
}
_WRAPPER_FIELDS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    memoryview: ("obj",),
}
# The attributes in which library classes, whose own code is not scanned, keep their state.
_LIBRARY_STATE: dict[type, str] = {
    UserDict: "data",
    UserList: "data",
    ChainMap: "maps",
    weakref.WeakValueDictionary: "data",
    weakref.WeakKeyDictionary: "data",
    threading.Event: "_flag",
    type(os.environ): "_data",
}


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


class _Variable:
    """A context variable's value as an attribute, which is what a Binding can watch."""

    def __init__(self, variable: ContextVar[Any]) -> None:
        self._variable = variable

    @property
    def value(self) -> Any:
        return self._variable.get(bindings.UNBOUND)


class Scan:
    """Everything that can be reached from `function` and from the `values` that it is given."""

    def __init__(self, function: Any, values: Iterable[Any]) -> None:
        self.bindings: list[Binding] = []
        self.arrays: list[np.ndarray] = []
        self.objects: list[Any] = []  # all else that may have state of its own
        self.attributes: set[str] = set()
        self.globals: set[str] = set()
        self._stores: set[Any] = set()  # as in `Mentions`
        self._own_package = _package_of(getattr(function, "__module__", None))
        self._pending = [function, *values]
        self._exposed: list[np.ndarray] = []
        self._visited: dict[int, Any] = {}
        self._functions: list[FunctionType] = []
        self._watched: set[tuple[int, str]] = set()
        followed: dict[int, frozenset[str]] = {}
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            names = frozenset(self.attributes)
            for holder in self.objects:
                self._follow(holder, names - followed.get(id(holder), frozenset()))
                followed[id(holder)] = names
        if self._exposed:
            self.bindings.append(samples(self._exposed))

    def outlines(self) -> list[Binding]:
        """That the code stays, and that no object or class gains an attribute that it mentions."""
        names = frozenset(self.attributes)
        instances = [item for item in self.objects if self._is_record(item)]
        classes = {kind for item in self.objects for kind in self._classes(item)}
        found = [bindings.outline(item, names) for item in (*instances, *classes) if names]
        return found + list(map(bindings.code, self._functions))

    def may_change(self, binding: Binding) -> bool:
        """Whether the code itself could have changed a place, rather than another thread."""
        if isinstance(binding.holder, _Variable | tuple):  # a tuple has exposed memory
            return False
        if isinstance(binding.holder, CellType):
            return CellType in self._stores
        if binding.key is not None:
            return binding.key in self._stores or "setattr" in self.globals
        return list in self._stores or not _MUTATORS.isdisjoint(self.attributes)

    def _is_users(self, module_name: str | None) -> bool:
        """Whether a module is the user's. Installed libraries are taken not to change."""
        package = _package_of(module_name)
        if package in ("mgrt", "numpy") or package in sys.builtin_module_names:
            return False
        path = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._own_package or not path.startswith(_library_folders())

    def _is_record(self, item: Any) -> bool:
        """Whether it is an instance whose `__dict__` holds the user's own attributes."""
        if isinstance(item, type) or not type(item).__dictoffset__:
            return False
        return isinstance(item, SimpleNamespace | argparse.Namespace) or bool(self._classes(item))

    def _watch(self, binding: Binding) -> None:
        self.bindings.append(binding)
        self._pending.append(binding.value)

    def _watch_entry(self, holder: dict[str, Any] | type, name: str) -> None:
        if (id(holder), name) not in self._watched:
            self._watched.add((id(holder), name))
            self._watch(bindings.entry(holder, name))

    def _visit(self, item: Any) -> None:
        if isinstance(item, str):
            self.attributes.update(_FORMAT_ATTRIBUTE.findall(item) if "{" in item else ())
        if isinstance(item, _STATELESS) or id(item) in self._visited:
            return
        self._visited[id(item)] = item
        if isinstance(item, np.ndarray):
            self._visit_array(item)
        elif isinstance(item, np.void):  # a record is a view of its array
            self._exposed.append(np.asarray(item))
        elif isinstance(item, CompiledFunction):
            self._pending.append(item._source.function)
        elif type(item) in _WRAPPER_FIELDS:
            self._pending += [getattr(item, field) for field in _WRAPPER_FIELDS[type(item)]]
        elif isinstance(item, weakref.ref):
            self._pending.append(item())
        elif isinstance(item, MappingProxyType | MappingView):
            self._pending += gc.get_referents(item)  # the one way to the mapping behind it
        elif isinstance(item, ContextVar):
            self._watch(bindings.attribute(_Variable(item), "value"))
        elif isinstance(item, operator.attrgetter):
            self.attributes.add(ANY_ATTRIBUTE)
        else:
            self._visit_object(item)

    def _visit_array(self, item: np.ndarray) -> None:
        self.arrays.append(item)
        self._pending += item.flat if item.dtype == object else ()
        if is_exposed(item):
            self._exposed.append(np.asarray(item))
        if type(item) is not np.ndarray:
            self._visit_object(item)

    def _visit_object(self, item: Any) -> None:
        self.objects.append(item)
        if isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, tuple | frozenset):
            self._pending += item
        elif isinstance(item, list | dict | set | deque | bytearray | array.array):
            self._watch(bindings.contents(item))
        self.attributes.update(n for kind, n in _LIBRARY_STATE.items() if isinstance(item, kind))
        for kind in self._classes(item):
            for name, member in list(vars(kind).items()):
                special = name.startswith("__") and isinstance(member, FunctionType)
                if special and (kind is item or name not in _BOOKKEEPING):
                    self._watch_entry(kind, name)
        if callable(item) and "__wrapped__" in getattr(item, "__dict__", ()):
            self._pending += item.__wrapped__, vars(item).get("registry")  # of a singledispatch

    def _visit_function(self, function: FunctionType) -> None:
        if not self._is_users(function.__globals__.get("__name__")):
            return
        self._functions.append(function)
        self._visit_code(Mentions(function.__code__), function.__globals__)
        for cell in function.__closure__ or ():
            self._watch(bindings.cell(cell))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch(bindings.attribute(function, name))

    def _visit_code(self, mentions: Mentions, namespace: dict[str, Any]) -> None:
        self.attributes |= mentions.attributes
        self.globals.update(mentions.globals)
        self._stores |= mentions.stores
        for name in (*mentions.globals, *mentions.quoted_globals & namespace.keys()):
            if name in namespace or not hasattr(builtins, name):
                self._watch_entry(namespace, name)
        self._pending += (*map(sys.modules.get, mentions.imports), *mentions.strings)
        if mentions.reads_environment:
            self._pending.append(os.environ)

    def _classes(self, item: Any) -> list[type]:
        """The user's own classes in which an attribute of `item` is looked up."""
        order = (item if isinstance(item, type) else type(item)).__mro__
        return [kind for kind in order if self._is_users(kind.__module__)]

    def _follow(self, holder: Any, names: frozenset[str]) -> None:
        if not names or (isinstance(holder, ModuleType) and not self._is_users(holder.__name__)):
            return
        own = None if isinstance(holder, type) else getattr(holder, "__dict__", None)
        classes = self._classes(holder)
        is_record = self._is_record(holder)
        if ANY_ATTRIBUTE in names and (classes or is_record):
            names = names.union(own or (), getattr(holder, "__slots__", ()))
        for name in names:
            definers = [kind for kind in classes if name in vars(kind)]
            for kind in definers:
                if isinstance(vars(kind)[name], MemberDescriptorType) and kind is not holder:
                    self._watch(bindings.attribute(holder, name))
                else:
                    self._watch_entry(kind, name)
            # The code may be about to set a name that the instance does not have yet.
            expected = name in self._stores and is_record
            if isinstance(own, dict) and (name in own or expected):
                self._watch_entry(own, name)
