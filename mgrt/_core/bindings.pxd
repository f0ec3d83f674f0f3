cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class Binding:
    # One place from which a trace may have read a Python object, and the object that was there.
    cdef readonly object holder
    cdef readonly object key      # None for a cell, or for a container's whole contents
    cdef readonly object value    # for contents, a tuple of the items (a dict's keys and values)
    cdef int kind
    cdef Py_ssize_t position      # where a dict's entry was last seen, or an outline's length
    cdef uint64_t version         # of an entry's dict when it last held, or 0

    cpdef bint holds(self) except -1


cdef bint all_hold(list bindings) except -1
