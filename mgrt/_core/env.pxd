cimport cython


@cython.final
cdef class Environment:
    cdef dict settings
    # A small number that stands for the settings that shape compiled code; part of every key.
    cdef readonly int fingerprint

    cdef object get(self, str name)
    cdef int set(self, str name, object value) except -1
    cdef int apply(self) except -1
