"""The caching allocator, which sits above every node's raw one, and the owners of its blocks."""

cimport cython
from libc.stdint cimport int64_t

from mgrt._core.counters cimport counts
from mgrt._core.node cimport CompNode

from mgrt._core.errors import OutOfMemoryError

cdef extern from *:
    int leading_zeros "__builtin_clzll" (unsigned long long) nogil

cdef int64_t LARGEST_BLOCK = 1 << 56
cdef int64_t HOST_CACHE_BYTES = 1 << 28
cdef int64_t DEVICE_CACHE_BYTES = 1 << 31  # freeing there waits for the device, so keep more


cdef inline int _size_class(int64_t nbytes) noexcept:
    """Blocks have 64, 128, 192 or 256 bytes, and from there four sizes to each doubling."""
    cdef int64_t last = max(nbytes, 1) - 1
    cdef int shift = 61 - leading_zeros(last | 256)
    return 4 * (shift - 6) + (last >> shift)


cdef inline int64_t _class_bytes(int size_class) noexcept:
    cdef int doublings = max((size_class >> 2) - 1, 0)
    return <int64_t>(size_class - 4 * doublings + 1) << (doublings + 6)


@cython.final
@cython.no_gc
cdef class Allocator:
    """Hands out one node's memory."""

    def __cinit__(self, CompNode node not None):
        self.node = node

    cdef void* acquire(self, int64_t nbytes) except NULL:
        if not 0 <= nbytes <= LARGEST_BLOCK:
            raise _refusal(self, nbytes)
        cdef int size_class = _size_class(nbytes)
        cdef void* address
        if self.cached[size_class].empty():
            address = _allocate_block(self, nbytes)
        else:
            address = self.cached[size_class].back()
            self.cached[size_class].pop_back()
            self.cached_bytes -= _class_bytes(size_class)
        counts.allocations += 1
        self.live_blocks += 1
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return address

    cdef void release(self, void* address, int64_t nbytes) noexcept:
        cdef int size_class = _size_class(nbytes)
        cdef int64_t block_bytes = _class_bytes(size_class)
        cdef int64_t limit = HOST_CACHE_BYTES if self.node.host_memory else DEVICE_CACHE_BYTES
        self.live_blocks -= 1
        self.live_bytes -= nbytes
        if block_bytes > limit:
            self.node.raw_free(address)
            return
        if self.cached_bytes + block_bytes > limit:
            self.trim()  # rather than refuse this block, so that sizes no longer in use make way
        self.cached[size_class].push_back(address)
        self.cached_bytes += block_bytes

    cpdef void trim(self) noexcept:
        """Give every cached block back to the system."""
        cdef void* address
        cdef int size_class
        for size_class in range(<int>SIZE_CLASS_COUNT):
            while not self.cached[size_class].empty():
                address = self.cached[size_class].back()
                self.cached[size_class].pop_back()
                self.cached_bytes -= _class_bytes(size_class)
                self.node.raw_free(address)  # last, as it may release the GIL


cdef void* _allocate_block(Allocator allocator, int64_t nbytes) except NULL:
    cdef int64_t block_bytes = _class_bytes(_size_class(nbytes))
    cdef void* address = allocator.node.raw_allocate(block_bytes)
    if address == NULL:
        allocator.trim()
        address = allocator.node.raw_allocate(block_bytes)
    if address == NULL:
        raise _refusal(allocator, nbytes)
    counts.system_allocations += 1
    return address


cdef object _refusal(Allocator allocator, int64_t nbytes):
    return OutOfMemoryError(
        f"{allocator.node} cannot allocate {nbytes:,} bytes; "
        f"mgrt holds {allocator.live_bytes:,} bytes there"
    )


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Storage:
    """The memory behind tensors, NumPy results and arenas."""

    def __dealloc__(self):
        if self.allocator is not None:
            self.allocator.release(self.address, self.nbytes)


cdef Storage allocate(CompNode node, int64_t nbytes):
    cdef Storage storage = Storage.__new__(Storage)
    storage.address = <char*>(<Allocator>node.allocator).acquire(nbytes)
    storage.nbytes = nbytes
    storage.allocator = <Allocator>node.allocator
    return storage


cdef Storage borrow(char* address, int64_t nbytes, object owner):
    cdef Storage storage = Storage.__new__(Storage)
    storage.address = address
    storage.nbytes = nbytes
    storage.owner = owner
    return storage
