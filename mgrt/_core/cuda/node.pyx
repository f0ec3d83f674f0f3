"""`gpuN:S`: stream S of CUDA device N."""

cimport cython
from cuda.bindings cimport cydriver as cu
from libc.string cimport memcpy

from mgrt._core.accounts cimport open_account
from mgrt._core.cuda.driver cimport Device, mark_callback, open_device
from mgrt._core.cuda.graph cimport launch_kernel
from mgrt._core.cuda.heap cimport new_device_heap
from mgrt._core.cuda.launcher cimport new_graph_launcher
from mgrt._core.cuda.pinned cimport pin, pinned_allocator
from mgrt._core.cuda.stream cimport CudaEvent, Stream, borrow_stream, open_stream
from mgrt._core.memory cimport Allocator, Storage
from mgrt._core.node cimport CompNode, Event, Job, Launch, Launcher, call_back

from contextlib import suppress

from mgrt._core.cuda import nvrtc
from mgrt._core.errors import DeviceError, OutOfMemoryError
from mgrt._core.node import open_nodes, register

cdef size_t LARGEST_QUEUED_UPLOAD = 1 << 18
cdef size_t PER_THREAD_STREAM = 2


@cython.final
cdef class CudaNode(CompNode):
    """A queue on a GPU."""

    def __cuda_stream__(self) -> tuple[int, int]:
        """The version of the protocol, and the stream's handle."""
        self.check_open()
        self.stream.is_shared = True
        return 0, <size_t>self.stream.handle

    def pinned_memory_stats(self) -> dict[str, int]:
        """`memory_stats` of the page-locked host memory that this device's streams share."""
        return pinned_allocator(self.gpu).stats()

    def _precede(self, size_t handle) -> None:
        """Make another library's stream wait for the work so far."""
        if handle != <size_t>self.stream.handle:
            borrow_stream(self.gpu, handle, None).follow(self.stream.record(False))

    def _take_back(self, tensor: object) -> None:
        """Keep a Tensor that another library has let go of, until the node is next used.

        That may happen at any time, as during a capture, so the driver is not called now.
        """
        self.stream.returned.append(tensor)

    def _reclaim(self) -> None:
        self.stream.reclaim()

    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1:
        if nbytes == 0:
            return 0
        cdef Storage staged = None
        if nbytes <= LARGEST_QUEUED_UPLOAD:
            with suppress(OutOfMemoryError):  # the driver's own path needs none of the host's
                staged = pin(self.gpu, nbytes)
                source = memcpy(staged.address, source, nbytes)
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.stream.enter()
        with nogil:
            result = cu.cuMemcpyHtoDAsync(
                <cu.CUdeviceptr>destination, source, nbytes, self.stream.handle
            )
        self.gpu.leave(previous)
        self.gpu.check(result, "copy from the host")
        # If the caller happens to have pinned the source, that copy too has only been queued.
        return self.stream.drain() if staged is None else self.hold(staged)

    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1:
        if nbytes == 0:
            return self.stream.drain()
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.stream.enter()
        with nogil:
            result = cu.cuMemcpyDtoHAsync(
                destination, <cu.CUdeviceptr>source, nbytes, self.stream.handle
            )
        self.gpu.leave(previous)
        self.gpu.check(result, "copy to the host")
        return self.stream.drain()

    cdef int fetch(self, void* destination, CompNode peer, void* source, size_t nbytes) except -1:
        cdef cu.CUcontext origin = (<CudaNode?>peer).gpu.context
        cdef cu.CUdeviceptr target = <cu.CUdeviceptr>destination, start = <cu.CUdeviceptr>source
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.stream.enter()
        with nogil:
            if origin == self.gpu.context:
                result = cu.cuMemcpyDtoDAsync(target, start, nbytes, self.stream.handle)
            else:
                result = cu.cuMemcpyPeerAsync(
                    target, self.gpu.context, start, origin, nbytes, self.stream.handle
                )
        self.gpu.leave(previous)
        return self.gpu.check(result, "copy from another stream")

    cdef int launch(self, const Launch* launch) except -1:
        if launch.tasks == 0:
            return 0
        cdef cu.CUcontext previous = self.stream.make_current()
        try:
            return launch_kernel(self.gpu, self.stream.handle, launch)
        finally:
            self.gpu.restore(previous)

    cdef Launcher new_launcher(self):
        self.check_open()
        return new_graph_launcher(self, self.stream)

    cdef Event record(self, bint timing):
        cdef Event event = self.stream.record(timing)
        event.node = self
        return event

    cdef int follow(self, Event event) except -1:
        if type(event) is CudaEvent:
            return self.stream.follow(event)
        return CompNode.follow(self, event)

    cdef int queue_callback(self, Job job) except -1:
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.stream.enter()
        with nogil:
            result = cu.cuLaunchHostFunc(self.stream.handle, <cu.CUhostFn>_call_back, <void*>job)
        self.gpu.leave(previous)
        return self.gpu.check(result, "queue a callback")

    cdef int drain(self) except -1:
        return self.stream.drain()


cdef void _call_back(void* job) noexcept nogil:
    mark_callback(True)
    call_back(job)
    mark_callback(False)


cdef CudaNode _new_node(str name, Stream stream):
    nvrtc.version()
    cdef CudaNode node = CudaNode.__new__(CudaNode)
    node.name, node.backend, node.device_index = name, "cuda", stream.device.index
    node.gpu, node.stream = stream.device, stream
    account = open_account(f"gpu{node.device_index}", "device")
    node.allocator = Allocator(name, new_device_heap(stream), account)
    return node


def open_node(name: str, device_index: int) -> CudaNode:
    """A new node; raises DeviceError if the driver, the device or NVRTC is missing."""
    return _new_node(name, open_stream(open_device(device_index), name))


def wrap_stream(size_t handle, owner: object, device_index: int) -> CudaNode:
    """The node for a caller's stream, which `owner` keeps alive."""
    if handle == PER_THREAD_STREAM:
        raise DeviceError("the per-thread default stream is many queues, so it cannot be a node")
    cdef Device gpu = open_device(device_index)
    cdef Stream stream = borrow_stream(gpu, handle, owner)
    cdef cu.CUdevice actual = 0
    cdef cu.CUcontext previous = gpu.enter()
    cdef cu.CUresult result = cu.cuStreamGetDevice(stream.handle, &actual)
    gpu.leave(previous)
    gpu.check(result, "use this stream")
    if actual != device_index:
        return wrap_stream(handle, owner, actual)
    for node in open_nodes():
        if type(node) is CudaNode and node.gpu is gpu:
            if (<CudaNode>node).stream.handle == stream.handle:
                return node
    return register(_new_node(f"gpu{device_index}@{<size_t>stream.handle:#x}", stream))
