"""Mapped, page-locked host memory. Pinning takes half a millisecond, so it has its own cache."""

cimport cython
from cuda.bindings cimport cydriver as cu
from libc.stdint cimport int64_t

from mgrt._core.accounts cimport open_account
from mgrt._core.cuda.driver cimport Device
from mgrt._core.memory cimport Allocator, Heap, Storage, allocate_from

cdef int64_t CACHE_BYTES = 1 << 26
cdef int64_t SLAB_BYTES = 1 << 16
cdef int64_t LARGEST_IN_SLAB = 1 << 12

cdef dict allocators = {}


@cython.final
@cython.no_gc
cdef class PinnedHeap(Heap):
    """Small blocks are cut from slabs, which are never given back."""

    cdef Device device
    cdef dict spare  # the addresses of free blocks in slabs, by size

    def __cinit__(self, Device device not None):
        self.device, self.spare = device, {}
        self.cache_limit = self.largest_cached = CACHE_BYTES

    cdef void* take(self, int64_t nbytes) except? NULL:
        if nbytes > LARGEST_IN_SLAB:
            return self.pin(nbytes)
        cdef list addresses = self.spare.setdefault(nbytes, [])
        if not addresses:
            slab = <size_t>self.pin(SLAB_BYTES)
            if not slab:
                return NULL
            addresses.extend(range(slab, slab + SLAB_BYTES - nbytes + 1, nbytes))
        return <void*><size_t>addresses.pop()

    cdef void give(self, void* address, int64_t nbytes) noexcept:
        if nbytes <= LARGEST_IN_SLAB:
            self.spare[nbytes].append(<size_t>address)
        else:
            self.count(-nbytes)
            self.device.free(_unpin, address)

    cdef void* pin(self, int64_t nbytes) except? NULL:
        cdef void* address = NULL
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.device.enter()
        with nogil:
            result = cu.cuMemHostAlloc(
                &address, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
            )
        self.device.leave(previous)
        if result == cu.CUDA_ERROR_OUT_OF_MEMORY:
            return NULL
        self.device.check(result, "pin host memory")
        self.count(nbytes)
        return address


cdef cu.CUresult _unpin(void* address) noexcept nogil:
    return cu.cuMemFreeHost(address)


cdef Allocator pinned_allocator(Device device):
    if device not in allocators:
        name = f"pinned memory of gpu{device.index}"
        account = open_account(name, "host")
        allocators.setdefault(device, Allocator(name, PinnedHeap(device), account))
    return allocators[device]


cdef Storage pin(Device device, int64_t nbytes):
    return allocate_from(pinned_allocator(device), nbytes)
