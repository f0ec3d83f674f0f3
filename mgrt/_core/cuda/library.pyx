"""Steps that cuBLASLt runs: its calls are captured, so that they can be nodes of a run's graph."""

cimport cython
from cuda.bindings cimport cydriver as cu

from mgrt._core.cuda.driver cimport Device, destroy_graph
from mgrt._core.node cimport Kernel, Launch

from mgrt._core.cuda import blas

ctypedef int (*Matmul)(
    void* handle, void* operation, void* alpha, void* a, void* a_layout, void* b, void* b_layout,
    void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm,
    void* workspace, size_t workspace_bytes, cu.CUstream stream,
) noexcept nogil

cdef struct NativeCall:
    Matmul function
    void* words[15]

# Another thread's wait for the whole device, such as PyTorch's `synchronize`, spoils a capture.
cdef int MOST_CAPTURES = 8


@cython.final
@cython.no_gc
cdef class Recording:
    def __dealloc__(self):
        if self.graph != NULL:
            self.device.free(destroy_graph, self.graph)


@cython.final
@cython.no_gc_clear
cdef class LibraryKernel(Kernel):
    """`generated`, or the library if `caller` has a call for the step's sizes and addresses."""

    def __init__(self, Kernel generated not None, Device device not None, caller: blas.Caller):
        Kernel.__init__(self, <size_t>generated.function, generated.owner, generated.block_threads)
        self.device, self.caller, self.recordings = device, caller, {}

    cdef Recording record(self, const Launch* launch):
        gemm = _gemm(self.caller, launch)
        if gemm is None:
            return None
        arguments = _arguments(launch, 0)
        cdef Recording recording = self.recordings.get(arguments)
        if recording is None and (call := self.caller.call(gemm, arguments)) is not None:
            recording = _capture(self.device, call)
            if len(self.recordings) >= blas.MOST_REMEMBERED:
                self.recordings = {}
            self.recordings[arguments] = recording
        return recording

    cdef bint queue(self, const Launch* launch, cu.CUstream stream) except -1:
        gemm = _gemm(self.caller, launch)
        call = None if gemm is None else self.caller.call(gemm, _arguments(launch, 0))
        if call is None:
            return False
        cdef NativeCall native = _native(call)
        cdef int status
        with nogil:
            status = _multiply(&native, stream)
        blas.check(status, "multiply")
        return True


cdef tuple _arguments(const Launch* launch, int first):
    return tuple([launch.arguments[position] for position in range(first, launch.argument_count)])


cdef object _gemm(object caller, const Launch* launch):
    return caller.gemm_at(_arguments(launch, launch.argument_count - caller.size_count))


cdef NativeCall _native(object call) except *:
    cdef NativeCall native
    native.function = <Matmul><size_t>call.function
    for position, word in enumerate(call.arguments):
        native.words[position] = <void*><size_t>word
    return native


cdef int _multiply(const NativeCall* call, cu.CUstream stream) noexcept nogil:
    cdef void** w = <void**>call.words
    return call.function(
        w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12], w[13],
        <size_t>w[14], stream,
    )


cdef Recording _capture(Device device, object call):
    cdef Recording recording = Recording.__new__(Recording)
    recording.device, recording.algorithm = device, call.algorithm
    cdef NativeCall native = _native(call)
    cdef cu.CUresult result = cu.CUDA_SUCCESS
    cdef int status = 0
    # Without the GIL throughout, so that no destructor calls the driver in between.
    with nogil:
        with device.capture_lock:
            if device.capture_stream == NULL:
                result = cu.cuStreamCreate(&device.capture_stream, cu.CU_STREAM_NON_BLOCKING)
            for _ in range(0 if result else MOST_CAPTURES):
                result = cu.cuStreamBeginCapture(
                    device.capture_stream, cu.CU_STREAM_CAPTURE_MODE_RELAXED
                )
                if result == cu.CUDA_SUCCESS:
                    status = _multiply(&native, device.capture_stream)
                    result = cu.cuStreamEndCapture(device.capture_stream, &recording.graph)
                if result != cu.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
                    break
    device.check(result, "capture a product")
    blas.check(status, "multiply")
    return recording
