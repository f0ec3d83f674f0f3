"""One stream's device memory, and the defragmenter.

A large block is a range of addresses with pages mapped into it. When the device or a limit leaves
too few pages for a new one, those of the idle ranges are mapped there instead. So any free pages
make a block of their total size, while live blocks keep their addresses and nothing is copied.
"""

cimport cython
from cuda.bindings cimport cydriver as cu
from libc.stdint cimport int64_t
from libc.string cimport memset
from libcpp.vector cimport vector

from mgrt._core.cuda.driver cimport Device
from mgrt._core.cuda.stream cimport Stream
from mgrt._core.memory cimport Heap

from mgrt._core.env import logger

ctypedef cu.CUmemGenericAllocationHandle Page

cdef int64_t LARGEST_UNPAGED = 1 << 22


@cython.final
@cython.internal
cdef class Range:
    cdef cu.CUdeviceptr address
    cdef vector[Page] pages


@cython.final
@cython.no_gc
cdef class DeviceHeap(Heap):
    cdef Device device
    cdef Stream stream
    cdef cu.CUmemAllocationProp kind
    cdef size_t page_bytes
    cdef size_t total_bytes
    cdef dict live   # ranges by address
    cdef dict spare  # lists of idle ranges, by their number of pages

    cdef void* take(self, int64_t nbytes) except? NULL:
        if <size_t>nbytes > self.total_bytes:
            return NULL
        cdef size_t count = (nbytes + self.page_bytes - 1) // self.page_bytes
        cdef Range block = self.pop_spare(count) if nbytes > LARGEST_UNPAGED else None
        cdef cu.CUcontext previous
        if block is None:
            previous = self.stream.enter()
            try:
                if nbytes <= LARGEST_UNPAGED:
                    return self.allocate_unpaged(nbytes)
                block = self.new_range(count)
            finally:
                self.device.leave(previous)
            if block is None:
                return NULL
        self.live[block.address] = block
        return <void*>block.address

    cdef void give(self, void* address, int64_t nbytes) noexcept:
        if nbytes <= LARGEST_UNPAGED:
            self.free_unpaged(<size_t>address, nbytes)
            return
        cdef Range block = self.live.pop(<cu.CUdeviceptr>address)
        cdef int64_t size = block.pages.size() * self.page_bytes
        if self.idle + size > self.cache_limit:
            self.trim()  # rather than refuse this block, so that old sizes make way
        self.spare.setdefault(block.pages.size(), []).append(block)
        self.idle += size
        if size > self.cache_limit:
            self.trim()

    cdef void trim(self) noexcept:
        if self.spare:
            self.free_spare()

    def free_unpaged(self, cu.CUdeviceptr address, int64_t nbytes) -> None:
        cdef cu.CUcontext previous
        if not self.stream.enter_idle(&previous):
            self.device.defer(self.free_unpaged, (address, nbytes))
            return
        self.count(-nbytes)
        with nogil:
            cu.cuMemFree(address)
        self.device.leave(previous)

    def free_spare(self) -> None:
        cdef vector[Page] pages
        cdef cu.CUcontext previous
        if not self.stream.enter_idle(&previous):
            self.device.defer(self.free_spare, ())
            return
        while self.spare:
            self.unmap(self.pop_spare(next(iter(self.spare))), pages)
        self.release(pages, 0)
        self.device.leave(previous)

    cdef int64_t largest_idle(self) except -1:
        return max(self.spare, default=0) * self.page_bytes

    cdef Range pop_spare(self, size_t count):
        cdef list blocks = self.spare.get(count)
        if blocks is None:
            return None
        if len(blocks) == 1:
            del self.spare[count]
        self.idle -= count * self.page_bytes
        return blocks.pop()

    # The rest need the device's context.

    cdef void* allocate_unpaged(self, int64_t nbytes) except? NULL:
        cdef cu.CUdeviceptr address = 0
        cdef cu.CUresult result
        with nogil:
            result = cu.cuMemAlloc(&address, nbytes)
        if result == cu.CUDA_ERROR_OUT_OF_MEMORY:
            return NULL
        self.device.check(result, "allocate memory")
        self.count(nbytes)
        return <void*>address

    cdef Range new_range(self, size_t count):
        """None if there are too few pages, even with those of the idle ranges."""
        cdef Range block = Range.__new__(Range)
        cdef size_t kept = 0
        try:
            if not self.crowded:
                self.create(block.pages, count)
            if block.pages.size() < count and self.spare:
                logger.debug("gpu%d remaps free pages for a block of %d", self.device.index, count)
            while block.pages.size() < count and self.spare:
                self.unmap(self.pop_spare(min(self.spare)), block.pages)
            self.create(block.pages, count)
            if block.pages.size() >= count and self.map(block, count):
                kept = count
        finally:
            self.release(block.pages, kept)
        return block if kept else None

    cdef int create(self, vector[Page]& pages, size_t count) except -1:
        """Add new pages until there are `count`, or the device has no more."""
        cdef cu.CUresult result = cu.CUDA_SUCCESS
        cdef Page page = 0
        cdef size_t before = pages.size()
        with nogil:
            while pages.size() < count and result == cu.CUDA_SUCCESS:
                result = cu.cuMemCreate(&page, self.page_bytes, &self.kind, 0)
                if result == cu.CUDA_SUCCESS:
                    pages.push_back(page)
        self.count((pages.size() - before) * self.page_bytes)
        if result != cu.CUDA_ERROR_OUT_OF_MEMORY:
            self.device.check(result, "allocate pages")

    cdef bint map(self, Range block, size_t count) except -1:
        """False if the device has no memory left for the mapping itself."""
        cdef size_t size = count * self.page_bytes, mapped = 0
        cdef cu.CUmemAccessDesc access
        access.location = self.kind.location
        access.flags = cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        cdef cu.CUresult result
        with nogil:
            result = cu.cuMemAddressReserve(&block.address, size, 0, 0, 0)
            if result == cu.CUDA_SUCCESS:
                while mapped < count and result == cu.CUDA_SUCCESS:
                    result = cu.cuMemMap(
                        block.address + mapped * self.page_bytes, self.page_bytes, 0,
                        block.pages[mapped], 0,
                    )
                    mapped += result == cu.CUDA_SUCCESS
                if result == cu.CUDA_SUCCESS:
                    result = cu.cuMemSetAccess(block.address, size, &access, 1)
                if result != cu.CUDA_SUCCESS:
                    if mapped:
                        cu.cuMemUnmap(block.address, mapped * self.page_bytes)
                    cu.cuMemAddressFree(block.address, size)
        if result != cu.CUDA_ERROR_OUT_OF_MEMORY:
            self.device.check(result, "map pages")
        return result == cu.CUDA_SUCCESS

    cdef void unmap(self, Range block, vector[Page]& pages) noexcept:
        """Wait for the work that may still use an idle range, and add its pages to `pages`."""
        cdef size_t size = block.pages.size() * self.page_bytes
        with nogil:
            cu.cuStreamSynchronize(self.stream.handle)
            cu.cuMemUnmap(block.address, size)
            cu.cuMemAddressFree(block.address, size)
        pages.insert(pages.end(), block.pages.begin(), block.pages.end())

    cdef void release(self, vector[Page]& pages, size_t kept) noexcept:
        self.count(-<int64_t>((pages.size() - kept) * self.page_bytes))
        with nogil:
            while pages.size() > kept:
                cu.cuMemRelease(pages.back())
                pages.pop_back()


cdef Heap new_device_heap(Stream stream):
    cdef DeviceHeap heap = DeviceHeap.__new__(DeviceHeap)
    cdef Device device = stream.device
    heap.device, heap.stream, heap.live, heap.spare = device, stream, {}, {}
    memset(&heap.kind, 0, sizeof(heap.kind))
    heap.kind.type = cu.CU_MEM_ALLOCATION_TYPE_PINNED
    heap.kind.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
    heap.kind.location.id = device.index
    cdef size_t free_bytes = 0
    cdef cu.CUcontext previous = device.enter()
    try:
        device.check(cu.cuMemGetInfo(&free_bytes, &heap.total_bytes), "measure its memory")
        device.check(
            cu.cuMemGetAllocationGranularity(
                &heap.page_bytes, &heap.kind, cu.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
            ),
            "give its page size",
        )
    finally:
        device.leave(previous)
    # Freeing waits for the device, so keep much.
    heap.cache_limit, heap.largest_cached = heap.total_bytes // 4, LARGEST_UNPAGED
    return heap
