cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.accounts cimport Account
from mgrt._core.node cimport CompNode


cdef enum:
    SIZE_CLASS_COUNT = 256


cdef class Heap:
    # Where an allocator's blocks come from. Its methods may release the GIL.
    cdef int64_t cache_limit     # the most bytes that the allocator above it keeps
    cdef int64_t largest_cached  # larger requests come here as they are, and go straight back
    cdef int64_t reserved        # taken from the system
    cdef int64_t peak_reserved
    cdef int64_t idle            # the part of that which the heap has kept for itself
    cdef bint crowded            # whether a limit leaves no room for what is idle

    # Aligned to 64 bytes or more. NULL when there is none.
    cdef void* take(self, int64_t nbytes) except? NULL
    # Queued work may still be using the block.
    cdef void give(self, void* address, int64_t nbytes) noexcept
    # Gives what is idle back to the system.
    cdef void trim(self) noexcept
    cdef int64_t largest_idle(self) except -1
    # Records what was taken from the system or, if negative, given back.
    cdef void count(self, int64_t nbytes) noexcept


@cython.final
cdef class Allocator:
    # A cache of freed blocks, and the one place where bytes are counted. A block is reused at
    # once, which is safe in the order of one queue.
    cdef readonly str name
    cdef readonly Account account
    cdef Heap heap
    cdef vector[void*] cached[SIZE_CLASS_COUNT]
    cdef int64_t live_bytes    # as requested, not as rounded up
    cdef int64_t live_blocks
    cdef int64_t peak_bytes
    cdef int64_t cached_bytes
    cdef bint closed
    cdef object __weakref__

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
    cdef bint tracked  # by the leak detector


cdef Storage allocate(CompNode node, int64_t nbytes)
cdef Storage allocate_from(Allocator allocator, int64_t nbytes)
cdef Storage borrow(char* address, int64_t nbytes, object owner)
