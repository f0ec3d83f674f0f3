"""Tells, by comparing pointers, whether a name that a traced function reads has been rebound."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.object cimport PyObject, PyTypeObject

import struct
import weakref
from contextlib import suppress

cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)
    PyObject* PyFunction_GET_CODE(object function)
    object PyObject_GenericGetDict(object holder, void* context)
    bint PyWeakref_CheckRefExact(object holder)
    PyObject* PyWeakref_GET_OBJECT(object reference)
    unsigned int PyType_ClearCache()

cnp.import_array()

cdef enum Place:
    ENTRY, CELL, ATTRIBUTE, CONTENTS, FROZEN, CODE, OUTLINE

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
        if self.kind == CODE:
            function = _subject(self)
            return function is None or PyFunction_GET_CODE(function) == <PyObject*>self.value
        if self.kind == OUTLINE:
            return _has_outline(self)
        if self.kind == CONTENTS:
            return _same_contents(self.holder, self.value)
        if self.kind == FROZEN:
            return _is_frozen_as(<cnp.ndarray>self.holder, <tuple>self.value)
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
    if hasattr(container, "clear"):
        container.clear()
    else:
        del container[:]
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


cdef inline bint _is_frozen_as(cnp.ndarray array, tuple form) except -1:
    cdef const cnp.npy_intp* words = <const cnp.npy_intp*>PyBytes_AS_STRING(form[1])
    cdef int rank = cnp.PyArray_NDIM(array), axis
    if cnp.PyArray_ISWRITEABLE(array) or <PyObject*>form[0] != <PyObject*>cnp.PyArray_DESCR(array):
        return False
    if words[0] != <cnp.npy_intp>cnp.PyArray_DATA(array) or words[1] != rank:
        return False
    for axis in range(rank):
        if words[2 + axis] != cnp.PyArray_DIM(array, axis):
            return False
        if words[2 + rank + axis] != cnp.PyArray_STRIDE(array, axis):
            return False
    return True


cdef tuple _form(cnp.ndarray array):
    cdef int rank = cnp.PyArray_NDIM(array)
    cdef list words = [<cnp.npy_intp>cnp.PyArray_DATA(array), rank]
    words += [cnp.PyArray_DIM(array, axis) for axis in range(rank)]
    words += [cnp.PyArray_STRIDE(array, axis) for axis in range(rank)]
    return <object>cnp.PyArray_DESCR(array), struct.pack(f"{len(words)}n", *words)


cdef inline object _subject(Binding binding):
    """The holder, or None if it was held weakly and has gone."""
    if PyWeakref_CheckRefExact(binding.holder):
        return <object>PyWeakref_GET_OBJECT(binding.holder)
    return binding.holder


cdef Binding _loosened(Binding binding):
    """A trace dies with its function or its instance, so it must not keep those alive."""
    with suppress(TypeError):
        binding.holder = weakref.ref(binding.holder)
    return binding


cdef inline object _namespace(object holder):
    if isinstance(holder, type):
        return <object>(<PyTypeObject*>holder).tp_dict
    return PyObject_GenericGetDict(holder, NULL)


cdef inline bint _has_outline(Binding binding) except -1:
    kind, names, absent = <tuple>binding.value
    subject = _subject(binding)
    if subject is None:
        return True
    if type(subject) is not kind or _namespace(subject) is not names:
        return False
    if len(<dict>names) != binding.position:
        if not absent.isdisjoint(names):
            return False
        binding.position = len(<dict>names)
    return True


cdef tuple _contents(object container):
    if isinstance(container, dict):
        return tuple([part for pair in container.items() for part in pair])
    return tuple(container)


cdef object _read(Binding binding):
    cdef PyObject* value
    if binding.kind == OUTLINE:
        return type(_subject(binding)), _namespace(_subject(binding))
    if binding.kind == CODE:
        return _subject(binding).__code__
    if binding.kind == ATTRIBUTE:
        return getattr(binding.holder, binding.key, unbound)
    if binding.kind == CONTENTS:
        return _contents(binding.holder)
    if binding.kind == FROZEN:
        return _form(binding.holder)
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
    names = _namespace(holder) if isinstance(holder, type) else holder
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


def code(function: object) -> Binding:
    """The code of a Python function, which reloading a module in a notebook replaces."""
    return _loosened(_bind(CODE, function, "__code__"))


def outline(holder: object, frozenset names not None) -> Binding:
    """The class and the `__dict__` of an object, and which of `names` it does not have."""
    cdef Binding binding = _bind(OUTLINE, holder, "__dict__")
    own = binding.value[1]
    binding.value, binding.position = (*binding.value, names.difference(own)), len(own)
    return _loosened(binding)


def frozen(array: object) -> Binding:
    """That a NumPy array is read-only, and its shape, strides and dtype, which can still be set."""
    return _bind(FROZEN, array, None)


def contents(holder: object) -> Binding:
    """All the items of a list, dict, set, deque or the like."""
    return _bind(CONTENTS, holder, None)
