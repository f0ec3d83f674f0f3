# cython: boundscheck=False, wraparound=False
"""Tells, by comparing pointers, whether a name that a traced function reads has been rebound."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport Py_SIZE, PyObject, PyTypeObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

import struct
import weakref
from contextlib import suppress

cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)
    PyObject* PyFunction_GET_CODE(object function)
    object PyObject_GenericGetDict(object holder, void* context)
    bint PyWeakref_CheckRefExact(object holder)
    unsigned int PyType_ClearCache()

cdef extern from *:
    """
    // Each change gives a dict a new version. From Python 3.12 on, that cannot be relied on.
    #if PY_VERSION_HEX < 0x030C0000
    #define mgrt_version_of(dict) (((PyDictObject*)(dict))->ma_version_tag)
    #else
    #define mgrt_version_of(dict) 0
    #endif

    // Borrowed, and without a call; Python 3.13 deprecates its own macro for that.
    static inline PyObject* mgrt_referent(PyObject* reference) {
        PyObject* object = ((PyWeakReference*)reference)->wr_object;
        return Py_REFCNT(object) > 0 ? object : Py_None;
    }
    """
    PyObject* referent "mgrt_referent" (object reference)
    uint64_t version_of "mgrt_version_of" (PyObject* names)

# Over plain pointers, so that a look at an array counts no references.
cdef extern from "numpy/arrayobject.h":
    int PyArray_NDIM(cnp.PyArrayObject*)
    bint PyArray_ISWRITEABLE(cnp.PyArrayObject*)
    void* PyArray_DATA(cnp.PyArrayObject*)
    void* PyArray_DESCR(cnp.PyArrayObject*)
    cnp.npy_intp PyArray_DIM(cnp.PyArrayObject*, int)
    cnp.npy_intp PyArray_STRIDE(cnp.PyArrayObject*, int)

cnp.import_array()

cdef enum Place:
    ENTRY, CELL, ATTRIBUTE, CONTENTS, FROZEN, MEMORY, CODE, OUTLINE

# The value of a name that is not bound.
cdef object unbound = object()
UNBOUND = unbound


@cython.final
cdef class Binding:
    """A place and what it held. Make one with the functions of this module."""

    cpdef bint holds(self) except -1:
        """Whether the place still holds the same object, or an equal Python number."""
        return _holds(self)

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


cdef bint all_hold(list bindings) except -1:
    cdef Py_ssize_t index = 0
    cdef PyObject* binding
    while index < len(bindings):
        binding = PyList_GET_ITEM(bindings, index)
        if not (_is_untouched(binding) or _holds(<Binding>binding)):
            return False
        index += 1
    return True


cdef inline bint _is_untouched(PyObject* binding) noexcept:
    cdef uint64_t version = (<Binding>binding).version
    return version != 0 and version == version_of(<PyObject*>(<Binding>binding).holder)


cdef inline bint _is_in_place(Binding binding) noexcept:
    cdef Py_ssize_t position = binding.position
    cdef PyObject* key
    cdef PyObject* value
    if not PyDict_Next(binding.holder, &position, &key, &value):
        return False
    return key == <PyObject*>binding.key and value == <PyObject*>binding.value


cdef inline bint _holds(Binding binding) except -1:
    cdef uint64_t version
    if binding.kind == ENTRY:
        version = version_of(<PyObject*>binding.holder)
        if not (_is_in_place(binding) or _same(_read(binding), binding.value)):
            return False
        binding.version = version
        return True
    if binding.kind == CELL and PyCell_GET(binding.holder) == <PyObject*>binding.value:
        return True
    if binding.kind == FROZEN:
        return _are_frozen_as(<tuple>binding.holder, <tuple>binding.value)
    if binding.kind == MEMORY:
        return _has_bytes(<tuple>binding.value)
    if binding.kind == CODE:
        function = _subject(binding)
        return function is None or PyFunction_GET_CODE(function) == <PyObject*>binding.value
    if binding.kind == OUTLINE:
        return _has_outline(binding)
    if binding.kind == CONTENTS:
        return _same_contents(binding.holder, binding.value)
    return _same(_read(binding), binding.value)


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
    if Py_SIZE(now) != len(items):
        return False
    for position in range(len(items)):
        if not _same(<object>PySequence_Fast_ITEMS(now)[position], items[position]):
            return False
    return True


cdef inline bint _are_frozen_as(tuple arrays, tuple forms) noexcept:
    cdef const cnp.npy_intp* words = <const cnp.npy_intp*>PyBytes_AS_STRING(forms[0])
    cdef cnp.PyArrayObject* array
    cdef Py_ssize_t index
    cdef cnp.npy_intp changed
    cdef int rank, axis
    for index in range(len(arrays)):
        array = <cnp.PyArrayObject*>PySequence_Fast_ITEMS(arrays)[index]
        rank = PyArray_NDIM(array)
        changed = PyArray_ISWRITEABLE(array) | (words[0] ^ rank)
        changed |= words[1] ^ <cnp.npy_intp>PyArray_DATA(array)
        changed |= words[2] ^ <cnp.npy_intp>PyArray_DESCR(array)
        for axis in range(0 if changed else rank):
            changed |= words[3 + 2 * axis] ^ PyArray_DIM(array, axis)
            changed |= words[4 + 2 * axis] ^ PyArray_STRIDE(array, axis)
        if changed:
            return False
        words += 3 + 2 * rank
    return True


cdef tuple _forms(tuple arrays):
    """The words that `_are_frozen_as` compares, and the dtypes whose addresses are among them."""
    cdef list words = [], dtypes = []
    cdef cnp.ndarray array
    for array in arrays:
        dtypes.append(<object>cnp.PyArray_DESCR(array))
        words += array.ndim, <cnp.npy_intp>array.data, <cnp.npy_intp>cnp.PyArray_DESCR(array)
        for axis in range(array.ndim):
            words += array.shape[axis], array.strides[axis]
    return struct.pack(f"{len(words)}n", *words), dtypes


cdef inline bint _has_bytes(tuple copies) noexcept:
    cdef const size_t* place = <const size_t*>PyBytes_AS_STRING(copies[0])
    cdef const char* expected = PyBytes_AS_STRING(copies[1])
    cdef const char* end = expected + Py_SIZE(copies[1])
    while expected < end:
        if memcmp(<const void*>place[0], expected, place[1]):
            return False
        expected += place[1]
        place += 2
    return True


cdef tuple _copies(tuple runs):
    """The address and the length of each run, and all their bytes."""
    cdef list words = [], parts = []
    cdef cnp.ndarray run
    for run in runs:
        parts.append(run.data[:cnp.PyArray_NBYTES(run)])
        words += <size_t>run.data, cnp.PyArray_NBYTES(run)
    return struct.pack(f"{len(words)}N", *words), b"".join(parts)


cdef inline object _subject(Binding binding):
    """The holder, or None if it was held weakly and has gone."""
    if PyWeakref_CheckRefExact(binding.holder):
        return <object>referent(binding.holder)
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
        return _forms(binding.holder)
    if binding.kind == MEMORY:
        return _copies(binding.holder)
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


def frozen(arrays: object) -> Binding:
    """That NumPy arrays are read-only, and their shapes, strides and dtypes, which can be set."""
    return _bind(FROZEN, tuple(arrays), None)


def memory(runs: object) -> Binding:
    """The bytes of contiguous NumPy arrays. These are views that only the binding holds."""
    return _bind(MEMORY, tuple(runs), None)


def contents(holder: object) -> Binding:
    """All the items of a list, dict, set, deque or the like."""
    return _bind(CONTENTS, holder, None)
