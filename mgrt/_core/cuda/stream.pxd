cimport cython
from cuda.bindings.cydriver cimport CUcontext, CUevent, CUstream

from mgrt._core.cuda.driver cimport Device
from mgrt._core.node cimport Event


@cython.final
@cython.no_gc
cdef class Stream:
    # An in-order queue: a caller's, or one of ours, which lives as long as the process.
    cdef Device device
    cdef CUstream handle
    cdef object owner     # of a caller's
    cdef bint is_shared   # whether anyone else has the handle, and so may capture it into a graph
    cdef list returned    # Tensors that other libraries have let go of, but may have work queued on

    # The device's functions of these names. They refuse a stream that is being captured, and free
    # what has been returned, so a destructor must not call them.
    cdef CUcontext make_current(self) except? NULL
    cdef CUcontext enter(self) except? NULL
    cdef int reclaim(self) except -1
    # The device's `enter_to_free`, and a wait for this stream's work. False if either cannot be.
    cdef bint enter_idle(self, CUcontext* previous) noexcept

    cdef int drain(self) except -1
    # An event after its work so far. The caller fills in the node.
    cdef CudaEvent record(self, bint timing)
    # Make its later work wait.
    cdef int follow(self, CudaEvent event) except -1


@cython.final
@cython.no_gc_clear
cdef class CudaEvent(Event):
    cdef Device device
    cdef CUevent handle


# Our stream of this name.
cdef Stream open_stream(Device device, str name)
# A caller's stream. Zero and one are the legacy default stream, and two the thread's own.
cdef Stream borrow_stream(Device device, size_t handle, object owner)
