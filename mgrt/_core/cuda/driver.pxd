cimport cython
from cuda.bindings.cydriver cimport CUcontext, CUevent, CUfunction, CUmodule, CUresult
from libcpp.vector cimport vector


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

    # Makes the context current, and returns the one to give to `leave`.
    cdef CUcontext enter(self) except? NULL
    cdef void leave(self, CUcontext previous) noexcept
    # For destructors: `enter`, unless resources are to be abandoned.
    cdef bint enter_to_free(self, CUcontext* previous) noexcept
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
# Says whether this thread is in a host callback, where CUDA must not be called.
cdef void mark_callback(bint inside) noexcept nogil
