# The one interface that a device implements. Nothing above it asks which device it has.

from libc.stdint cimport int64_t, uint8_t


cdef struct Status:
    # What a kernel writes when a check fails. Zero `code` means that none did.
    int64_t code   # one more than an index into the program's `errors`
    int64_t value  # the offending value
    int64_t limit


cdef struct Launch:
    # One kernel call. Every argument is 8 bytes: addresses (or a number's bits), then sizes.
    void* function      # CPU: void f(const int64_t* arguments, int64_t first, int64_t last)
    int block_threads   # CUDA only
    int shared_bytes    # CUDA only
    int argument_count
    int64_t* arguments
    int64_t tasks       # CPU: the range that threads share. CUDA: blocks. Zero: skip the call.
    int64_t work        # rough count of scalar operations, which decides whether threads pay


cdef struct Step:
    Launch launch
    # -1, or the position in `launch.arguments` of the address of a bool. If that is false when
    # the step is reached, the step does nothing. (A CUDA kernel tests it for itself.)
    int predicate


cdef struct Patch:
    # An argument that changes between runs: `*argument` is to be `externals[external]`.
    int step
    int external
    int64_t* argument


cdef enum Access:
    READ = 1
    WRITE = 2


cdef struct External:
    # An argument, live tensor or result of one run.
    int64_t value    # its address, or the bits of a Python number
    int64_t nbytes   # 0 for a number
    uint8_t access   # READ, WRITE or both
    bint on_host     # contiguous host memory, which a node with memory of its own must stage


cdef class Kernel:
    # Loaded machine code. `owner` keeps it loaded.
    cdef void* function
    cdef readonly int block_threads
    cdef readonly int shared_bytes
    cdef readonly object owner


cdef class Launcher:
    # Runs one context's steps, for one thread at a time. On CUDA it owns the graph instance.
    # `status` is an address that both the host and the kernels can use.
    cdef Status* status

    # The arrays belong to the caller and stay valid until the next `bind`. Between two binds the
    # steps and their functions are the same; only `arguments`, `tasks` and `work` differ.
    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1

    # Applies the patches and queues the steps. Called with the GIL, which it releases unless the
    # work is tiny. Host externals have been read, and written, when it returns. A failed check
    # raises `program.error(code, value, limit)`: at once if the run has finished, else at the
    # node's next wait. Until then the launcher keeps `program` alive.
    cdef int run(self, const External* externals, int external_count, object program) except -1


cdef class CompNode:
    cdef readonly str name
    cdef readonly str backend        # the package under `mgrt.backends` that writes its kernels
    cdef readonly bint host_memory   # whether the host can address its memory
    cdef readonly int device_index
    cdef readonly object allocator   # its `memory.Allocator`
    cdef public object operators     # its operator container, made on first use
    cdef public object user_data
    cdef object __weakref__

    # Raw memory, aligned to 64 bytes or more, for the caching allocator. NULL when there is none.
    # A cached block is reused at once, which is safe in queue order; `raw_free` waits if it must.
    cdef void* raw_allocate(self, size_t nbytes) except? NULL
    cdef void raw_free(self, void* address) noexcept

    # Both are ordered after queued work, and are done with the host memory when they return.
    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1
    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1

    # Queues one kernel that makes no checks. Called with the GIL.
    cdef int launch(self, const Launch* launch) except -1
    cdef Launcher new_launcher(self)

    # Waits for queued work without the GIL, and raises its errors.
    cdef int wait(self) except -1


# The node itself, or the one with this name. From Python, `CompNode(name)` does the same.
cpdef CompNode as_node(object device)
