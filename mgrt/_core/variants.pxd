cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from mgrt._core.call cimport Call
from mgrt._core.program cimport Plan, Program


@cython.final
cdef class Variants:
    # The programs and plans of one function.
    cdef object function
    cdef object options
    cdef bint symbolic
    cdef bint strided
    cdef dict families         # the dtypes and ranks of a call -> its `Family`
    cdef dict plans            # signature -> Plan
    cdef uint64_t keyed_ints   # a bit for each argument whose value some program uses as a size
    cdef Plan latest
    cdef vector[int64_t] latest_signature

    # Compiles and plans only if it must.
    cdef Plan plan_for(self, Call call)
    # For a caller that keeps the plan itself. It compiles only if it must.
    cdef Plan new_plan(self, Call call)


cdef Program compile_program(object function, list specs, dict hints, object node, object options)

# Adds to a cache, and drops its oldest entries if there are then more than `limit`.
cdef int remember(dict cache, object key, object value, Py_ssize_t limit) except -1
