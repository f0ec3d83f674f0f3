"""`gpuN:S`: stream S of CUDA device N."""

cimport cython
from cuda.bindings cimport cydriver as cu

from mgrt._core.cuda.driver cimport Device, open_device
from mgrt._core.cuda.graph cimport launch_kernel
from mgrt._core.cuda.launcher cimport new_graph_launcher
from mgrt._core.cuda.stream cimport Stream
from mgrt._core.node cimport CompNode, Launch, Launcher

from mgrt._core.cuda import nvrtc


@cython.final
cdef class CudaNode(CompNode):
    """A queue on a GPU."""

    cdef readonly Device gpu
    cdef Stream stream

    def __cuda_stream__(self) -> tuple[int, int]:
        """The version of the protocol, and the stream's handle."""
        return 0, <size_t>self.stream.handle

    cdef void* raw_allocate(self, size_t nbytes) except? NULL:
        cdef cu.CUdeviceptr address = 0
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.gpu.enter()
        with nogil:
            result = cu.cuMemAlloc(&address, nbytes)
        self.gpu.leave(previous)
        if result == cu.CUDA_ERROR_OUT_OF_MEMORY:
            return NULL
        self.gpu.check(result, "allocate memory")
        return <void*>address

    cdef void raw_free(self, void* address) noexcept:
        cdef cu.CUcontext previous
        if self.gpu.enter_to_free(&previous):
            with nogil:
                cu.cuStreamSynchronize(self.stream.handle)
                cu.cuMemFree(<cu.CUdeviceptr>address)
            self.gpu.leave(previous)

    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1:
        if nbytes == 0:
            return 0
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.gpu.enter()
        with nogil:
            result = cu.cuMemcpyHtoDAsync(
                <cu.CUdeviceptr>destination, source, nbytes, self.stream.handle
            )
        self.gpu.leave(previous)
        self.gpu.check(result, "copy from the host")
        # If the caller happens to have pinned the source, the copy has only been queued.
        return self.stream.drain()

    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1:
        if nbytes == 0:
            return self.stream.wait()
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.gpu.enter()
        with nogil:
            result = cu.cuMemcpyDtoHAsync(
                destination, <cu.CUdeviceptr>source, nbytes, self.stream.handle
            )
        self.gpu.leave(previous)
        self.gpu.check(result, "copy to the host")
        return self.stream.wait()

    cdef int launch(self, const Launch* launch) except -1:
        if launch.tasks == 0:
            return 0
        cdef cu.CUcontext previous = self.gpu.enter()
        try:
            return launch_kernel(self.gpu, self.stream.handle, launch)
        finally:
            self.gpu.leave(previous)

    cdef Launcher new_launcher(self):
        return new_graph_launcher(self, self.stream)

    cdef int wait(self) except -1:
        return self.stream.wait()


def open_node(device_index: int, stream_index: int) -> CudaNode:
    """A new node; raises DeviceError if the driver, the device or NVRTC is missing."""
    cdef Device gpu = open_device(device_index)
    nvrtc.version()
    cdef CudaNode node = CudaNode.__new__(CudaNode)
    node.name = f"gpu{device_index}:{stream_index}" if stream_index else f"gpu{device_index}"
    node.backend = "cuda"
    node.device_index = device_index
    node.gpu = gpu
    node.stream = Stream(gpu)
    return node
