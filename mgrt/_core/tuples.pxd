from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM


# Fills a place in a tuple that nothing else has seen yet.
cdef inline void fill_item(tuple items, Py_ssize_t index, object item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, index, item)


cdef inline tuple tuple_of(PyObject** items, Py_ssize_t count):
    cdef tuple result = PyTuple_New(count)
    cdef Py_ssize_t index
    for index in range(count):
        fill_item(result, index, <object>items[index])
    return result


# Takes `f(2, 3)` and `f((2, 3))` alike.
cdef inline tuple one_or_many(tuple items):
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], (tuple, list)) else items
