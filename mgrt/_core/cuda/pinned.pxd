from libc.stdint cimport int64_t

from mgrt._core.cuda.driver cimport Device
from mgrt._core.memory cimport Allocator, Storage


cdef Allocator pinned_allocator(Device device)
# Page-locked host memory, which kernels reach at the same address. Its holder keeps it until the
# device is done with it.
cdef Storage pin(Device device, int64_t nbytes)
