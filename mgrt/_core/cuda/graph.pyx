"""Kernel launches: singly, and as a CUDA graph that is instantiated once and then updated."""

cimport cython
from cuda.bindings cimport cydriver as cu
from libc.stdint cimport INT32_MAX, int64_t
from libc.string cimport memcmp, memset

from mgrt._core.cuda.driver cimport Device, Module, destroy_graph
from mgrt._core.cuda.library cimport LibraryKernel, Recording
from mgrt._core.node cimport Kernel, Launch

from mgrt._core.cuda import nvrtc
from mgrt._core.errors import DeviceError

COPY_SOURCE = """
#include "intrinsics.cuh"

struct alignas(16) Chunk { long long low, high; };

extern "C" __global__ void copy(Chunk* destination, Chunk* source, long long nbytes) {
    await_inputs();
    const long long chunk = blockIdx.x * blockDim.x + threadIdx.x;
    if (chunk * 16 < nbytes) destination[chunk] = source[chunk];
}
"""
cdef int COPY_THREADS = 128
cdef int FIRST_TO_OVERLAP = 90  # the compute capability that has programmatic dependent launch

cdef enum:
    MOST_ARGUMENTS = 4096  # NVRTC refuses a kernel with 32 KiB of parameters

cdef dict copy_kernels = {}
cdef int64_t[3] NOTHING_TO_COPY = [0, 0, 0]


@cython.final
@cython.no_gc
cdef class KernelChain:
    """A call with no tasks becomes a copy of nothing rather than a disabled node.

    Each kernel waits only for the one before it, so every link of the chain has to do its wait.
    A library's kernels promise no such wait, so they overlap neither of their neighbours.
    """

    def __dealloc__(self):
        if self.executable != NULL:
            self.device.free(_destroy_executable, self.executable)
        if self.graph != NULL:
            self.device.free(destroy_graph, self.graph)

    cdef int append(self, const Launch* call, LibraryKernel library) except -1:
        if call.tasks == 0:
            call = &self.idle
        cdef Recording recording = _recording(library, call)
        cdef KernelNode node
        cdef void* pointers[MOST_ARGUMENTS]
        cdef cu.CUDA_KERNEL_NODE_PARAMS parameters
        cdef cu.CUresult result
        if recording is None:
            parameters = _parameters(call, pointers)
            result = cu.cuGraphAddKernelNode(&node.handle, self.graph, NULL, 0, &parameters)
        else:
            result = cu.cuGraphAddChildGraphNode(&node.handle, self.graph, NULL, 0, recording.graph)
        self.device.check(result, "add a kernel")
        self.libraries.append(library)
        self.algorithms.append(_algorithm(recording))
        cdef cu.CUgraphEdgeData edge
        memset(&edge, 0, sizeof(edge))
        if self.device.capability >= FIRST_TO_OVERLAP and not any(self.algorithms[-2:]):
            edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            edge.type = cu.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        cdef cu.CUgraphNode before
        if not self.nodes.empty():
            before = self.nodes.back().handle
            self.device.check(
                cu.cuGraphAddDependencies(self.graph, &before, &node.handle, &edge, 1),
                "order two kernels",
            )
        _remember(&node, call)
        self.nodes.push_back(node)
        return 0

    cdef int instantiate(self) except -1:
        cdef cu.CUresult result
        with nogil:
            result = cu.cuGraphInstantiate(&self.executable, self.graph, 0)
        return self.device.check(result, "instantiate a graph")

    cdef bint update(self, size_t position, const Launch* call) except -1:
        if call.tasks == 0:
            call = &self.idle
        cdef KernelNode* node = &self.nodes[position]
        if (
            node.function == call.function
            and node.tasks == call.tasks
            and memcmp(node.arguments.data(), call.arguments, 8 * call.argument_count) == 0
        ):
            return True
        cdef Recording recording = _recording(self.libraries[position], call)
        if _algorithm(recording) != self.algorithms[position]:
            return False
        cdef void* pointers[MOST_ARGUMENTS]
        cdef cu.CUDA_KERNEL_NODE_PARAMS parameters
        if recording is None:
            parameters = _parameters(call, pointers)
            self.device.check(
                cu.cuGraphExecKernelNodeSetParams(self.executable, node.handle, &parameters),
                "update a graph",
            )
        elif cu.cuGraphExecChildGraphNodeSetParams(self.executable, node.handle, recording.graph):
            return False  # the driver may refuse any change that it cannot make in place
        _remember(node, call)
        return True

    cdef int launch(self, cu.CUstream stream) except -1:
        cdef cu.CUresult result
        with nogil:  # it waits if the queue is full
            result = cu.cuGraphLaunch(self.executable, stream)
        return self.device.check(result, "launch a graph")


cdef cu.CUresult _destroy_executable(void* executable) noexcept nogil:
    return cu.cuGraphExecDestroy(<cu.CUgraphExec>executable)


cdef inline Recording _recording(LibraryKernel library, const Launch* call):
    is_own = library is not None and call.function == library.function  # and not the idle call
    return library.record(call) if is_own else None


cdef inline bytes _algorithm(Recording recording):
    return None if recording is None else recording.algorithm


cdef KernelChain new_chain(Device device, object code_owner):
    cdef KernelChain chain = KernelChain.__new__(KernelChain)
    chain.device = device
    chain.code_owner = code_owner
    chain.libraries, chain.algorithms = [], []
    chain.idle = copy_call(device, NOTHING_TO_COPY)
    chain.idle.tasks = 1
    device.check(cu.cuGraphCreate(&chain.graph, 0), "make a graph")
    return chain


cdef int launch_kernel(Device device, cu.CUstream stream, const Launch* call) except -1:
    cdef void* pointers[MOST_ARGUMENTS]
    cdef cu.CUDA_KERNEL_NODE_PARAMS given = _parameters(call, pointers)
    cdef cu.CUresult result
    with nogil:
        result = cu.cuLaunchKernel(
            given.func, given.gridDimX, 1, 1, given.blockDimX, 1, 1,
            given.sharedMemBytes, stream, given.kernelParams, NULL,
        )
    return device.check(result, "launch a kernel")


cdef Launch copy_call(Device device, int64_t* arguments) except *:
    cdef Kernel kernel = copy_kernels.get(device)
    if kernel is None:
        module = Module(device, nvrtc.compile_cubin(COPY_SOURCE, device.capability, {}))
        kernel = copy_kernels.setdefault(device, module.kernel("copy", COPY_THREADS))
    cdef Launch call
    memset(&call, 0, sizeof(call))
    call.function = kernel.function
    call.block_threads = COPY_THREADS
    call.argument_count = 3
    call.arguments = arguments
    call.tasks = (arguments[2] // 16 + COPY_THREADS - 1) // COPY_THREADS
    return call


cdef cu.CUDA_KERNEL_NODE_PARAMS _parameters(const Launch* call, void** pointers) except *:
    """The driver's description of a call. It refers to `pointers`."""
    if call.tasks > INT32_MAX:
        raise DeviceError(f"a kernel needs {call.tasks} blocks, but CUDA allows {INT32_MAX}")
    cdef int position
    for position in range(call.argument_count):
        pointers[position] = &call.arguments[position]
    cdef cu.CUDA_KERNEL_NODE_PARAMS parameters
    memset(&parameters, 0, sizeof(parameters))
    parameters.func = <cu.CUfunction>call.function
    parameters.gridDimX = call.tasks
    parameters.blockDimX = call.block_threads
    parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
    parameters.kernelParams = pointers
    return parameters


cdef int _remember(KernelNode* node, const Launch* call) except -1:
    node.function = call.function
    node.tasks = call.tasks
    node.arguments.assign(call.arguments, call.arguments + call.argument_count)
    return 0
