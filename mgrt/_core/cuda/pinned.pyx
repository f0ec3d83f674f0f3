"""Mapped, page-locked host memory. Pinning takes half a millisecond, so small blocks are pooled."""

cimport cython
from cuda.bindings cimport cydriver as cu

from mgrt._core.cuda.driver cimport Device

cdef size_t SMALLEST_BLOCK = 64
cdef size_t SLAB_BYTES = 1 << 16

# The addresses of free blocks, by size. Slabs are cut into equal blocks and never given back.
cdef dict spare = {}


@cython.final
@cython.no_gc
cdef class PinnedBlock:
    """A block that goes back to the pool, or to the driver, when it is dropped."""

    def __dealloc__(self):
        cdef cu.CUcontext previous
        if self.address == NULL or not self.device.enter_to_free(&previous):
            return
        if self.nbytes <= SLAB_BYTES:
            spare[self.nbytes].append(<size_t>self.address)
        else:
            with nogil:
                cu.cuMemFreeHost(self.address)
        self.device.leave(previous)


cdef PinnedBlock pin(Device device, size_t nbytes):
    cdef PinnedBlock block = PinnedBlock.__new__(PinnedBlock)
    block.device = device
    block.nbytes = SMALLEST_BLOCK
    while block.nbytes < nbytes:
        block.nbytes *= 2
    if block.nbytes > SLAB_BYTES:
        block.address = _allocate(device, block.nbytes)
        return block
    cdef list addresses = spare.setdefault(block.nbytes, [])
    if not addresses:
        slab = <size_t>_allocate(device, SLAB_BYTES)
        addresses.extend(range(slab, slab + SLAB_BYTES, block.nbytes))
    block.address = <char*><size_t>addresses.pop()
    return block


cdef char* _allocate(Device device, size_t nbytes) except NULL:
    cdef void* address = NULL
    cdef cu.CUresult result
    cdef cu.CUcontext previous = device.enter()
    with nogil:
        result = cu.cuMemHostAlloc(
            &address, nbytes, cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        )
    device.leave(previous)
    device.check(result, "pin host memory")
    return <char*>address
