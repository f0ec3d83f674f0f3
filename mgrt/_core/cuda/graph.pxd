cimport cython
from cuda.bindings.cydriver cimport CUgraph, CUgraphExec, CUgraphNode, CUstream
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.cuda.driver cimport Device
from mgrt._core.cuda.library cimport LibraryKernel
from mgrt._core.node cimport Launch


cdef struct KernelNode:
    # A node, and the call that the executable graph has for it now.
    CUgraphNode handle
    void* function
    int64_t tasks
    vector[int64_t] arguments


@cython.final
@cython.no_gc
cdef class KernelChain:
    # Kernels that run one after another, as a CUDA graph. Its caller has entered the device.
    cdef Device device
    cdef CUgraph graph  # kept, because updates name its nodes
    cdef CUgraphExec executable
    cdef vector[KernelNode] nodes
    cdef list libraries   # each node's LibraryKernel, or None
    cdef list algorithms  # of each node that is the library's graph, and None for a kernel
    cdef Launch idle
    cdef object code_owner  # so that no module is unloaded while a graph refers to it

    cdef int append(self, const Launch* call, LibraryKernel library) except -1
    cdef int instantiate(self) except -1
    # Changes a call for later launches. It costs nothing much if the call is the same.
    # False if only a new chain can make that call.
    cdef bint update(self, size_t position, const Launch* call) except -1
    cdef int launch(self, CUstream stream) except -1


cdef KernelChain new_chain(Device device, object code_owner)
# Queues a single kernel, with no graph.
cdef int launch_kernel(Device device, CUstream stream, const Launch* call) except -1
# A call that copies `arguments[2]` bytes, a multiple of 16, to `arguments[0]` from `arguments[1]`.
cdef Launch copy_call(Device device, int64_t* arguments) except *
