"""MGRT_GUARD_PAGES: host memory that makes a kernel fault when it steps outside an array.

A block is mapped as `[length, elements][guard]` to guard its end, and `[length][guard][elements]`
to guard its start. NumPy's arrays are made in the same way, as they are the kernels' inputs.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset, strcpy
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_PRIVATE,
    PROT_NONE,
    PROT_READ,
    PROT_WRITE,
    mmap,
    mprotect,
    munmap,
)

from mgrt._core.memory cimport Heap

import os

from mgrt._core.errors import OutOfMemoryError

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void*, size_t) noexcept nogil
        void* (*calloc)(void*, size_t, size_t) noexcept nogil
        void* (*realloc)(void*, void*, size_t) noexcept nogil
        void (*free)(void*, void*, size_t) noexcept nogil

    ctypedef struct PyDataMem_Handler:
        char name[127]
        uint8_t version
        PyDataMemAllocator allocator

    object PyDataMem_SetHandler(object handler)

side: str | None = os.environ.get("MGRT_GUARD_PAGES") or None
if side and side not in ("end", "start"):
    raise ValueError(f"MGRT_GUARD_PAGES cannot be {side!r}: expected 'end' or 'start'")

cdef bint guarded = side is not None
cdef bint at_end = side == "end"
cdef size_t PAGE = os.sysconf("SC_PAGE_SIZE")
cdef size_t LENGTH_BEFORE = sizeof(size_t) + (0 if at_end else PAGE)
cdef size_t MOST_DIRTIED = 1 << 20  # touching all of a large block would cost its memory
cdef PyDataMem_Handler numpy_handler


cdef inline size_t _span(size_t nbytes) noexcept nogil:
    """Of the whole mapping."""
    cdef size_t used = nbytes + sizeof(size_t) if at_end else nbytes + PAGE
    return ((used + PAGE - 1) & -PAGE) + PAGE


cdef inline size_t _lead(size_t nbytes) noexcept nogil:
    """How far the elements are from the start of the mapping."""
    return _span(nbytes) - PAGE - nbytes if at_end else 2 * PAGE


cdef inline size_t _length(void* address) noexcept nogil:
    cdef size_t nbytes = 0
    memcpy(&nbytes, <char*>address - LENGTH_BEFORE, sizeof(nbytes))
    return nbytes


cdef void* _map_zeros(size_t nbytes) noexcept nogil:
    cdef size_t span = _span(nbytes)
    cdef char* base = <char*>mmap(
        NULL, span, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0
    )
    if base == MAP_FAILED:
        return NULL
    if mprotect(base + (span - PAGE if at_end else PAGE), PAGE, PROT_NONE):
        munmap(base, span)
        return NULL
    memcpy(base + _lead(nbytes) - LENGTH_BEFORE, &nbytes, sizeof(nbytes))
    return base + _lead(nbytes)


cdef void* map_block(size_t nbytes) noexcept nogil:
    cdef void* address = _map_zeros(nbytes)
    if address != NULL:  # zeros would hide a read of what was never written; these are NaNs
        memset(address, 0xFF, min(nbytes, MOST_DIRTIED))
    return address


cdef void unmap_block(void* address) noexcept nogil:
    cdef size_t nbytes = _length(address)
    munmap(<char*>address - _lead(nbytes), _span(nbytes))


@cython.final
@cython.no_gc
cdef class Scattered:
    def __cinit__(self, Heap heap not None):
        self.heap = heap

    def __dealloc__(self):
        cdef size_t index
        for index in range(self.sizes.size()):
            if self.sizes[index]:
                self.heap.give(<void*>self.addresses[index], self.sizes[index])

    cdef int add(self, int64_t nbytes) except -1:
        cdef void* address = self.heap.take(nbytes) if nbytes else NULL
        if nbytes and address == NULL:
            raise OutOfMemoryError(f"cannot map {nbytes:,} bytes with a guard page")
        self.addresses.push_back(<int64_t>address)
        self.sizes.push_back(nbytes)


# NumPy's allocator


cdef void* _malloc(void* context, size_t nbytes) noexcept nogil:
    return map_block(nbytes)


cdef void* _calloc(void* context, size_t count, size_t size) noexcept nogil:
    return _map_zeros(count * size)


cdef void* _realloc(void* context, void* old, size_t nbytes) noexcept nogil:
    cdef void* address = map_block(nbytes)
    if address != NULL and old != NULL:
        memcpy(address, old, min(nbytes, _length(old)))
        unmap_block(old)
    return address


cdef void _free(void* context, void* address, size_t nbytes) noexcept nogil:
    if address != NULL:
        unmap_block(address)


if guarded:
    cnp.import_array()
    strcpy(numpy_handler.name, b"mgrt_guard_pages")
    numpy_handler.version = 1
    numpy_handler.allocator = PyDataMemAllocator(NULL, _malloc, _calloc, _realloc, _free)
    PyDataMem_SetHandler(PyCapsule_New(&numpy_handler, b"mem_handler", NULL))
