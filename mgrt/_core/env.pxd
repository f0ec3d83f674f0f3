cimport cython
from libc.stdint cimport int64_t


cdef struct Settings:
    # Copies of the settings that native code reads at every call, also without the GIL.
    int64_t elementwise_threshold
    int64_t subarray_threshold
    int max_threads
    int max_op_threads
    bint flush_denormals
    bint detect_leaks
    bint debug
    bint profiling
    bint observing  # either of the last two


cdef Settings settings


@cython.final
cdef class Environment:
    cdef dict values
    cdef object lock
    # A small number that stands for the settings that shape compiled code; part of every key.
    cdef readonly int fingerprint

    cdef int change(self, dict values) except -1
