# mgrt for other Cython projects, in C or C++. A consumer links nothing; see docs/embedding.md.
#
# Importing the consumer compares the C signature of each function that it uses with mgrt's. The C
# names of the types below hold the version, so a consumer built for another one fails to import.
# Any change to a layout or a meaning here needs new names. Functions may be added freely.

from libc.stdint cimport int64_t

cdef enum:
    API_VERSION = 1

cdef enum DType "mgrt_api_1_dtype":
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64

cdef enum Outcome "mgrt_api_1_outcome":
    OK, FAILED

cdef struct Array "mgrt_api_1_array":
    # It owns nothing.
    void* data
    DType dtype
    int rank
    const int64_t* shape
    const int64_t* strides  # in elements; NULL for row-major without gaps

cdef struct Binding "mgrt_api_1_binding"
cdef struct Node "mgrt_api_1_node"

ctypedef int (*RunFunction)(void* context) noexcept nogil


# Bindings. Each serves one thread at a time.

# Compiles and plans an Executable or a compiled function for these arrays, which are contiguous,
# are on `node`, and outlive the binding.
# With `threads`, large kernels are shared with mgrt's pool.
cdef Binding* bind(
    object executable, Node* node, const Array* inputs, int input_count, const Array* outputs,
    int output_count, bint threads,
) except NULL
# A new handle for a `BoundRun` that was made in Python.
cdef Binding* retain(object bound) except NULL
# Ends a handle. NULL is allowed.
cdef void release(Binding* binding) noexcept nogil

cdef Outcome run(Binding* binding) noexcept nogil
# Moves an array to another buffer like its first. The inputs are counted first, then the outputs.
# It fails for a bad position or a misaligned address, and does not look for overlaps.
cdef Outcome repoint(Binding* binding, int position, void* data) noexcept nogil
# `run` for C callers. Its context is the binding.
cdef RunFunction run_function(Binding* binding) noexcept nogil

# Why the latest failure happened. The text is good until the next failure. It takes the GIL.
cdef const char* message(Binding* binding) noexcept nogil
# Raises that failure as the exception that a call from Python would have raised.
cdef int raise_failure(Binding* binding) except -1


# Tensors

cdef bint is_tensor(object candidate) noexcept
# A Tensor over memory that `owner` keeps alive.
cdef object wrap(Node* node, const Array* array, object owner)
# Describes a Tensor, for as long as that lives. Work that is queued on its node may still write.
cdef int unwrap(object tensor, Array* array) except -1


# Nodes. A handle is good for the life of the process.

# `device` is a CompNode or a name, such as "cpu" or "gpu0".
cdef Node* get_node(object device) except NULL
cdef Node* node_of(object tensor) except NULL
# A contiguous Tensor with undefined elements.
cdef object allocate(Node* node, DType dtype, int rank, const int64_t* shape)
# Waits for the node's queued work without the GIL, and raises its errors.
cdef int wait(Node* node) except -1
# Stores the CUstream of a GPU node, and raises TypeError for any other.
cdef int get_stream(Node* node, void** stream) except -1
