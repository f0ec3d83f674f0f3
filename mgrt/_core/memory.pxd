cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.node cimport CompNode


cdef enum:
    SIZE_CLASS_COUNT = 256


@cython.final
cdef class Allocator:
    # A cache of one node's freed blocks, and the one place where its bytes are counted.
    cdef CompNode node
    cdef vector[void*] cached[SIZE_CLASS_COUNT]
    cdef readonly int64_t live_bytes    # as requested, not as rounded up
    cdef readonly int64_t live_blocks
    cdef readonly int64_t peak_bytes
    cdef readonly int64_t cached_bytes

    cdef void* acquire(self, int64_t nbytes) except NULL
    cdef void release(self, void* address, int64_t nbytes) noexcept
    cpdef void trim(self) noexcept


@cython.final
cdef class Storage:
    # A run of bytes that never moves: a block of `allocator`, or memory that `owner` keeps alive.
    cdef char* address
    cdef readonly int64_t nbytes
    cdef Allocator allocator
    cdef readonly object owner


cdef Storage allocate(CompNode node, int64_t nbytes)
cdef Storage borrow(char* address, int64_t nbytes, object owner)
