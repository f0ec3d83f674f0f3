cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.memory cimport Heap, Storage

# Fixed when the process starts, so that every block is of one kind.
cdef bint guarded

# A block of its own pages, with one end against an inaccessible one. NULL when there is none.
cdef void* map_block(size_t nbytes) noexcept nogil
cdef void unmap_block(void* address) noexcept nogil


@cython.final
cdef class Scattered:
    # A block for each temporary of an arena, which it is the `owner` of. No limit counts them.
    cdef Heap heap
    cdef vector[int64_t] addresses
    cdef vector[int64_t] sizes

    cdef int add(self, int64_t nbytes) except -1


# Where a program's temporary with this index and planned offset is. An empty arena may be None.
cdef inline int64_t temporary_address(Storage arena, int index, int64_t offset) noexcept:
    if arena is None:
        return 0
    if arena.owner is None:
        return <int64_t>arena.address + offset
    return (<Scattered>arena.owner).addresses[index]
