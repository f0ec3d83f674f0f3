"""Host arrays on their way to and from kernels.

Small ones pass through mapped pinned memory, which saves the several microseconds that a copy
engine takes to start. Many blocks reading across the bus are slow, so one kernel copies the inputs
to the device first. Large arrays are left to the driver's copies.
"""

cimport cython
from cuda.bindings cimport cydriver as cu
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from mgrt._core.cuda.pinned cimport pin
from mgrt._core.cuda.stream cimport Stream
from mgrt._core.memory cimport allocate
from mgrt._core.node cimport READ, WRITE, CompNode, External

cdef int64_t ALIGNMENT = 64
cdef int64_t LARGEST_MAPPED = 1 << 20
# Beyond this, a copy kernel's wide writes cross the bus faster than a kernel's own scattered ones.
cdef int64_t LARGEST_WRITTEN_DIRECTLY = 1 << 12

# In the order of their memory, so that each copy kernel moves one range.
cdef enum Route:
    COPIED_IN
    COPIED_BOTH_WAYS
    COPIED_OUT
    WRITTEN_DIRECTLY
    BY_DRIVER
    NOT_STAGED


@cython.final
cdef class Staging:
    """The memory that a launcher keeps for host arrays."""

    def __cinit__(self, CompNode node not None, Stream stream not None):
        self.node = node
        self.stream = stream

    cdef int arrange(self, const External* externals, int count, const int* uses) except -1:
        cdef int64_t[6] starts = [0, 0, 0, 0, 0, 0]  # by route
        cdef Place* place
        cdef int position, route
        self.places.resize(count)
        for position in range(count):
            place = &self.places[position]
            place.route = _route(&externals[position], uses[position])
            place.offset = starts[place.route]
            starts[place.route] += (externals[position].nbytes + ALIGNMENT - 1) & -ALIGNMENT
        cdef int64_t total = 0
        for route in range(NOT_STAGED + 1):
            starts[route], total = total, total + starts[route]

        cdef int64_t on_device = starts[<int>NOT_STAGED]
        if self.pinned is None or self.pinned.nbytes < starts[<int>BY_DRIVER]:
            self.pinned = None
            self.pinned = pin(self.stream.device, starts[<int>BY_DRIVER])
        if self.memory is None or not (
            on_device <= self.memory.nbytes <= max(4 * on_device, LARGEST_MAPPED)
        ):
            self.memory = None
            self.memory = allocate(self.node, on_device)

        cdef int64_t host = <int64_t>self.pinned.address, device = <int64_t>self.memory.address
        for position in range(count):
            place = &self.places[position]
            place.offset += starts[place.route]
            if place.route == NOT_STAGED:
                place.value = externals[position].value
            else:
                place.value = (host if place.route == WRITTEN_DIRECTLY else device) + place.offset
        cdef int64_t first = starts[<int>COPIED_BOTH_WAYS]
        self.copy_in = [device, host, starts[<int>COPIED_OUT]]
        self.copy_out = [host + first, device + first, starts[<int>WRITTEN_DIRECTLY] - first]
        return 0

    cdef int send(self, const External* externals) except -1:
        cdef const External* external
        cdef Place* place
        cdef cu.CUresult result
        cdef size_t position
        for position in range(self.places.size()):
            external, place = &externals[position], &self.places[position]
            if place.route == NOT_STAGED or not external.access & READ:
                continue
            if place.route != BY_DRIVER:
                memcpy(self.pinned.address + place.offset, <void*>external.value, external.nbytes)
                continue
            with nogil:
                result = cu.cuMemcpyHtoDAsync(
                    place.value, <void*>external.value, external.nbytes, self.stream.handle
                )
            self.stream.device.check(result, "copy an argument")
        return 0

    cdef int receive(self, const External* externals) except -1:
        cdef const External* external
        cdef Place* place
        cdef cu.CUresult result
        cdef size_t position
        for position in range(self.places.size()):
            external, place = &externals[position], &self.places[position]
            if place.route == NOT_STAGED or not external.access & WRITE:
                continue
            if place.route != BY_DRIVER:
                memcpy(<void*>external.value, self.pinned.address + place.offset, external.nbytes)
                continue
            with nogil:
                result = cu.cuMemcpyDtoHAsync(
                    <void*>external.value, place.value, external.nbytes, self.stream.handle
                )
            self.stream.device.check(result, "copy a result")
            self.stream.drain()
        return 0


cdef Route _route(const External* external, int uses) noexcept:
    if not external.on_host or external.nbytes == 0 or uses == 0:
        return NOT_STAGED
    if external.nbytes > LARGEST_MAPPED:
        return BY_DRIVER
    if external.access & READ:
        return COPIED_BOTH_WAYS if external.access & WRITE else COPIED_IN
    # A result that a second kernel is given may be read again, which is slow across the bus.
    if uses == 1 and external.nbytes <= LARGEST_WRITTEN_DIRECTLY:
        return WRITTEN_DIRECTLY
    return COPIED_OUT
