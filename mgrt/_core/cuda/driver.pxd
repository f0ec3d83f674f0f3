cimport cython
from cuda.bindings.cydriver cimport CUcontext, CUevent, CUfunction, CUmodule, CUresult, CUstream
from libcpp.vector cimport vector

ctypedef CUresult (*Destroy)(void* handle) noexcept nogil


@cython.final
cdef class Device:
    # One GPU and its primary context, which PyTorch and CuPy share. It is never released.
    cdef CUcontext context
    cdef readonly int index
    cdef readonly str name
    cdef readonly int capability       # 90 for compute capability 9.0
    cdef readonly int multiprocessors
    cdef str fatal_error               # None until the context is lost
    cdef vector[CUevent] spare_events[2]  # without timing, and with
    cdef list deferred                 # the calls that its next one is to make first
    cdef CUstream capture_stream       # for a library's calls; made on first use
    cdef cython.pymutex capture_lock   # held during a capture, and by what would spoil one

    # Makes the context current, and returns the one to give to `restore`. That is enough to launch.
    cdef CUcontext make_current(self) except? NULL
    cdef void restore(self, CUcontext previous) noexcept
    # The same, with `relax_capture`.
    cdef CUcontext enter(self) except? NULL
    cdef void leave(self, CUcontext previous) noexcept
    # For destructors: `enter`, unless the driver must not be called now. Then they `defer`.
    cdef bint enter_to_free(self, CUcontext* previous) noexcept
    cdef void defer(self, object function, tuple arguments) noexcept
    # Destroys one of the driver's objects, now or as soon as it may.
    cdef void free(self, Destroy destroy, void* handle) noexcept
    # Raises DeviceError or OutOfMemoryError for a failure. `action` follows "could not".
    cdef int check(self, CUresult result, const char* action) except -1


@cython.final
@cython.no_gc
cdef class Module:
    # A loaded cubin.
    cdef Device device
    cdef CUmodule handle

    cdef CUfunction function(self, str name) except NULL


cdef Device open_device(int index)
# Called with 1 before calls that may wait or allocate, and with -1 after them. They would
# otherwise spoil a strict capture that a caller has begun on any stream.
cdef void relax_capture(int change) noexcept
cdef CUresult destroy_graph(void* graph) noexcept nogil
# Says whether this thread is in a host callback, where CUDA must not be called.
cdef void mark_callback(bint inside) noexcept nogil
