cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Account:
    # The live bytes of one device, or of a group of devices. The GIL makes a test and a count one.
    cdef readonly str name
    cdef readonly int64_t used
    cdef int64_t ceiling     # INT64_MAX if there is no limit
    cdef readonly Account group   # "host" or "device"; None for those two


# The one account with this name, which outlives `finalize`, as its buffers may.
cpdef Account open_account(str name, str group=*)
