"""The call path of a compiled function: from Python arguments to the Executable that serves them.

A warm call with plain positional arguments builds no key and enters no Python frame.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from cpython.sequence cimport PySequence_Fast_ITEMS

from types import MethodType

import numpy as np

from mgrt._core.bindings cimport all_hold
from mgrt._core.executable cimport Executable
from mgrt._core.keys cimport typed_key
from mgrt._core.tensor cimport Tensor
from mgrt._core.tracing cimport is_tracing
from mgrt._core.trees cimport flatten, unflatten
from mgrt._core.tuples cimport tuple_of
from mgrt._core.var cimport graph_of
from mgrt._core.vectorcall cimport by_keyword, call_by_vector, enable_vectorcall, positional_count

from mgrt._core.guards import TraceError

cdef type ndarray = np.ndarray
cdef Py_ssize_t MAX_ENTRIES = 256


class NeedsStrides(TraceError):
    """What the function does depends on the strides of its arguments, which it was not given."""


@cython.final
cdef class Entry:
    """The Executable for one nesting of the arguments and one value of each static one."""

    cdef Executable executable
    cdef list bindings  # filled in by each trace

    cdef inline bint is_fresh(self) except -1:
        return all_hold(self.bindings)


@cython.final
cdef class CompiledFunction:
    """A function that is traced and compiled on first use. Made by `mgrt.compile`.

    `source` is a `transforms.compiled.Source`, which does everything that is not done per call.
    """

    cdef void* vectorcall
    cdef readonly object _source
    cdef tuple static_positions
    cdef frozenset static_names
    cdef int skipped  # 1 for a method, whose instance the source already has
    cdef dict entries
    cdef Entry plain  # for positional arguments that are neither nested nor static
    cdef dict __dict__
    cdef object __weakref__

    def __init__(self, source, *, bint is_method=False):
        self._source, self.skipped, self.entries = source, is_method, {}
        self.static_positions, self.static_names = source.static_positions, source.static_names
        enable_vectorcall(self, &self.vectorcall, _call)

    def __call__(self, /, *arguments, **keywords):
        return call_by_vector(self, arguments, <PyObject*>keywords)

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self._source.bind(instance), instance)

    def __set_name__(self, owner, name):
        self._source.owner_class = owner

    def __reduce__(self):
        return self._source.reduce(self)

    def __repr__(self):
        return f"<compiled function {self._source.name}>"

    def executable(self, *arguments, **keywords) -> Executable:
        """The Executable, compiled, that serves these arguments. Its own arguments are flat."""
        cdef list leaves = []
        cdef tuple call = self.split(list(arguments), keywords, leaves)
        try:
            self.find(call, False).executable.prepare(*leaves)
        except NeedsStrides:
            self.find(call, True).executable.prepare(*leaves)
        return self.find(call, False).executable

    cdef tuple split(self, list arguments, dict keywords, list leaves):
        """Collects the run-time arguments. Returns their structure, and the static ones."""
        cdef list static = []
        for position in self.static_positions:
            if position < len(arguments):
                static.append((position, arguments[position]))
                arguments[position] = None
        for name in self.static_names:
            if name in keywords:
                static.append((name, keywords.pop(name)))
        structure = flatten((arguments, keywords or None), leaves)
        if not static and not keywords and structure[1][0][1].count(Ellipsis) == len(arguments):
            structure = None
        return structure, tuple(static)

    cdef Entry find(self, tuple call, bint strided):
        structure, static = call
        key = (structure, typed_key(static)) if static else structure
        cdef Entry entry
        try:
            entry = self.entries.get(key)
        except TypeError as error:
            raise TypeError(f"static arguments must be hashable: {error}") from None
        if strided or entry is None or not entry.is_fresh():
            entry = Entry.__new__(Entry)
            entry.bindings = []
            entry.executable = self._source.executable(structure, static, entry.bindings, strided)
            # Stale entries go at once, since they keep arrays read-only.
            kept = [pair for pair in list(self.entries.items()) if (<Entry>pair[1]).is_fresh()]
            self.entries = dict(kept[1 - MAX_ENTRIES:])
            self.entries[key] = entry
            self.plain = self.entries.get(None)
        return entry

    cdef object call_generally(self, tuple arguments, dict keywords):
        cdef list leaves = []
        if not self.skipped and arguments and isinstance(arguments[0], self._source.owner_class):
            return self._source.bind(arguments[0])(*arguments, **keywords)  # Class.method(self)
        out = None if self._source.takes_out else keywords.pop("out", None)
        cdef tuple call = self.split(list(arguments), dict(keywords), leaves)
        graph = graph_of(leaves)
        if graph is not None:
            return self._source.inline(graph, list(arguments), keywords, out)
        for leaf in leaves:
            if not (_is_plain(<PyObject*>leaf) or isinstance(leaf, (int, float, np.generic))):
                self._source.check_argument(leaf)
        if isinstance(out, (tuple, list, dict)):
            nested, out = out, []
            flatten(nested, out)
        cdef PyObject** items = PySequence_Fast_ITEMS(leaves)
        try:
            return _run(self.find(call, False), items, len(leaves), out)
        except NeedsStrides:
            return _run(self.find(call, True), items, len(leaves), out)


cdef inline bint _is_plain(PyObject* argument) noexcept:
    cdef void* kind = argument.ob_type
    if kind == <void*>ndarray or kind == <void*>Tensor:
        return True
    return kind == <void*>float or kind == <void*>int


cdef inline object _run(Entry entry, PyObject** arguments, Py_ssize_t count, object out):
    cdef PyObject* owned = NULL
    cdef tuple results = entry.executable.run(arguments, count, out, &owned)
    structure = <object>owned
    Py_DECREF(structure)
    return results[0] if structure is Ellipsis else unflatten(structure, results)


cdef object _call(PyObject* callable, PyObject** arguments, size_t flags, PyObject* names):
    cdef CompiledFunction function = <CompiledFunction>callable
    cdef Py_ssize_t count = positional_count(flags) - function.skipped, position
    if count < 0:
        raise TypeError("a compiled method needs its instance")
    if function.skipped and function._source.instance() is not <object>arguments[0]:
        # `deepcopy` gives a bound method the new instance, but keeps its function.
        function = function._source.bind(<object>arguments[0])
    arguments += function.skipped
    cdef Entry entry = function.plain
    cdef bint plain = entry is not None and names == NULL and not is_tracing()
    for position in range(count):
        plain = plain and _is_plain(arguments[position])
    if plain and not function.static_positions and entry.is_fresh():
        try:
            return _run(entry, arguments, count, None)
        except NeedsStrides:
            pass
    return function.call_generally(tuple_of(arguments, count), by_keyword(arguments + count, names))
