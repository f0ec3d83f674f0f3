cimport cython

from mgrt._core.cuda.driver cimport Device


@cython.final
@cython.no_gc
cdef class PinnedBlock:
    # Page-locked host memory, which kernels reach at the same address. Its holder keeps it until
    # the device is done with it.
    cdef char* address
    cdef size_t nbytes
    cdef Device device


cdef PinnedBlock pin(Device device, size_t nbytes)
