from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_SET_ITEM


# Fills a place in a tuple that nothing else has seen yet.
cdef inline void fill_item(tuple items, Py_ssize_t index, object item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, index, item)
