"""The copies by which a program parks its buffers in pinned host memory, beside its kernels."""

cimport cython
from cuda.bindings cimport cydriver as cu

import threading

from mgrt._core.cuda.node cimport CudaNode
from mgrt._core.cuda.pinned cimport pin
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport as_node
from mgrt._core.tensor cimport Tensor

cdef int COPY_STREAM = 63


@cython.final
cdef class Parking:
    """The host memory for one buffer. Each thread that runs the program has its own.

    Each method takes the buffer as flat bytes, and only queues work.
    """

    cdef object local

    def __cinit__(self):
        self.local = threading.local()

    def send(self, Tensor buffer not None) -> None:
        """Start to copy it out, after the kernels that are queued."""
        if not hasattr(self.local, "memory"):
            self.local.memory = pin((<CudaNode?>buffer.device).gpu, buffer.count)
        self.copy(buffer, True)

    def fetch(self, Tensor buffer not None) -> None:
        """Start to copy it back, after the kernels that may still be using its new place."""
        self.copy(buffer, False)

    def wait(self, Tensor buffer not None) -> None:
        """Make later kernels wait for the latest copy."""
        buffer.device.wait_event(self.local.event)
        del self.local.event

    cdef int copy(self, Tensor buffer, bint outwards) except -1:
        cdef CudaNode copier = as_node(f"gpu{buffer.device.device_index}:{COPY_STREAM}")
        cdef Storage memory = self.local.memory
        cdef cu.CUdeviceptr address = <cu.CUdeviceptr>buffer.data
        cdef cu.CUstream stream = copier.stream.handle
        cdef cu.CUresult result
        copier.wait_event(buffer.device.record_event())
        cdef cu.CUcontext previous = copier.gpu.enter()
        with nogil:
            if outwards:
                result = cu.cuMemcpyDtoHAsync(memory.address, address, buffer.count, stream)
            else:
                result = cu.cuMemcpyHtoDAsync(address, memory.address, buffer.count, stream)
        copier.gpu.leave(previous)
        copier.gpu.check(result, "swap a buffer")
        self.local.event = copier.record_event()
        return copier.hold((buffer, memory))  # in case the run fails, and frees its arena
