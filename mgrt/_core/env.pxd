cimport cython


@cython.final
cdef class Environment:
    cdef dict settings
    # Grows whenever a setting that affects compiled code changes, so that a trace can be redone.
    cdef readonly long generation

    cdef object get(self, str name)
    cdef int set(self, str name, object value) except -1
    cdef int apply(self, str name) except -1
