"""Tells, by comparing pointers, whether a name that a traced function reads has been rebound."""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject, PyTypeObject

cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)
    unsigned int PyType_ClearCache()

cdef enum Place:
    ENTRY, CELL, ATTRIBUTE, CONTENTS

# The value of a name that is not bound.
cdef object unbound = object()
UNBOUND = unbound


@cython.final
cdef class Binding:
    """A place and what it held. Make one with the functions of this module."""

    cpdef bint holds(self) except -1:
        """Whether the place still holds the same object, or an equal Python number."""
        cdef Py_ssize_t position = self.position
        cdef PyObject* key
        cdef PyObject* value
        if self.kind == ENTRY and PyDict_Next(self.holder, &position, &key, &value):
            if key == <PyObject*>self.key and value == <PyObject*>self.value:
                return True
        if self.kind == CONTENTS:
            return _same_contents(self.holder, self.value)
        return _same(_read(self), self.value)

    def current(self) -> object:
        """What the place holds now."""
        return _read(self)

    def restore(self) -> None:
        """Puts back what the place held, if it now holds something else."""
        if self.holds():
            return
        if self.kind == CONTENTS:
            _refill(self.holder, self.value)
        elif self.kind == ENTRY and self.value is unbound:
            del self.holder[self.key]
        elif self.kind == ENTRY:
            self.holder[self.key] = self.value
        elif self.value is unbound:
            delattr(self.holder, self.key or "cell_contents")
        else:
            setattr(self.holder, self.key or "cell_contents", self.value)
        if self.kind == ENTRY:
            PyType_ClearCache()  # the dict may be a class's


cdef int _refill(object container, tuple items) except -1:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
    return 0


cdef inline bint _same(object now, object then) except -1:
    if now is then:
        return True
    return (type(now) is int or type(now) is float) and type(now) is type(then) and (
        now == then and (now != 0 or repr(now) == repr(then))
    )


cdef bint _same_contents(object container, tuple items) except -1:
    cdef Py_ssize_t position = 0
    if type(container) is dict:
        if 2 * len(<dict>container) != len(items):
            return False
        for key, value in (<dict>container).items():
            if not (_same(key, items[position]) and _same(value, items[position + 1])):
                return False
            position += 2
        return True
    now = container if type(container) is list else _contents(container)
    if len(now) != len(items):
        return False
    for item in now:
        if not _same(item, items[position]):
            return False
        position += 1
    return True


cdef tuple _contents(object container):
    if isinstance(container, dict):
        return tuple([part for pair in container.items() for part in pair])
    return tuple(container)


cdef object _read(Binding binding):
    cdef PyObject* value
    if binding.kind == ATTRIBUTE:
        return getattr(binding.holder, binding.key, unbound)
    if binding.kind == CONTENTS:
        return _contents(binding.holder)
    if binding.kind == CELL:
        value = PyCell_GET(binding.holder)
    else:
        value = PyDict_GetItemWithError(binding.holder, binding.key)
    return unbound if value == NULL else <object>value


cdef Binding _bind(int kind, object holder, object key):
    cdef Binding binding = Binding.__new__(Binding)
    binding.kind, binding.holder, binding.key = kind, holder, key
    binding.value = _read(binding)
    return binding


def entry(holder: dict | type, str name not None) -> Binding:
    """A name in a namespace: a dict, or a class that is defined in Python."""
    names = <object>(<PyTypeObject*>holder).tp_dict if isinstance(holder, type) else holder
    cdef Binding binding = _bind(ENTRY, names, name)
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* value
    while PyDict_Next(names, &position, &key, &value) and <object>key != name:
        binding.position = position
    return binding


def cell(holder: object) -> Binding:
    """A variable of a closure."""
    return _bind(CELL, holder, None)


def attribute(holder: object, str name not None) -> Binding:
    """An attribute that is stored in a slot."""
    return _bind(ATTRIBUTE, holder, name)


def contents(holder: object) -> Binding:
    """All the items of a list, dict, set or deque."""
    return _bind(CONTENTS, holder, None)
