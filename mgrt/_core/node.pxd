# The one interface that a device implements. Nothing above it asks which device it has.

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libcpp.vector cimport vector

cdef class CompNode


cdef struct Status:
    # What a kernel writes when a check fails. Zero `code` means that none did.
    int64_t code   # one more than an index into the program's `errors`
    int64_t value  # the offending value
    int64_t limit


cdef struct Launch:
    # One kernel call. Every argument is 8 bytes: addresses (or a number's bits), then sizes.
    void* function      # CPU: void f(const int64_t* arguments, int64_t first, int64_t last)
    int block_threads   # CUDA only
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
    cdef readonly object owner


cdef class Event:
    # A point in a node's queue. This class serves `cpu`, where it has always been passed.
    cdef readonly CompNode node
    cdef readonly bint timing
    cdef int64_t nanoseconds  # on a CPU node

    # Neither raises the errors of queued work. `join` waits without the GIL.
    cdef bint reached(self) except -1
    cdef int join(self) except -1
    # Both events have timing, are of one device, and have been reached.
    cdef double seconds_since(self, Event start) except? -1


@cython.final
cdef class Job:
    # Queued work that can fail: a run that makes checks, or a host callback.
    cdef Status* status     # of a run: `own_status`, unless the node has to place it in `memory`
    cdef Status own_status
    cdef object memory
    cdef object program
    cdef object callback
    cdef object error
    cdef bint reported
    cdef object outcome     # a weak reference to the Outcome that it belongs to, or None

    # Once it has ended.
    cdef object failure(self)


cdef class Launcher:
    # Runs one context's steps, for one thread at a time. On CUDA it owns the graph instance.
    # `status` is an address that both the host and the kernels can use. A run that is not waited
    # for gives its kernels a status of its own instead.
    cdef Status* status
    cdef CompNode node
    cdef int first_step        # where the bound steps start in `program.steps`
    cdef Step* steps
    cdef int step_count
    cdef Patch* patches
    cdef int patch_count
    cdef vector[Patch] checks  # the arguments that are `status`

    # The arrays belong to the caller and stay valid until the next `bind`. Between two binds the
    # steps and their functions are the same; only `arguments`, `tasks` and `work` differ.
    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1

    # Applies the patches and queues the steps. Called with the GIL, which it releases unless the
    # work is tiny. Host externals have been read, and written, when it returns. A failed check
    # raises `program.error(code, value, limit)`: at once if the run has finished, else at the
    # node's next wait.
    cdef int run(self, const External* externals, int external_count, object program) except -1

    # For implementations of `run`.
    cdef void report_to(self, Status* status) noexcept
    cdef int raise_failed_check(self, object program) except -1
    # Under `env.debug` or `env.profiling`: queues the steps one by one, through `queue_step`.
    cdef int observe(self, Status* status, object program) except -1
    cdef int queue_step(self, const Step* step, Status* status) except -1


cdef class CompNode:
    cdef readonly str name
    cdef readonly str backend        # the package under `mgrt.backends` that writes its kernels
    cdef readonly bint addressable   # whether the host can read its memory, after a wait
    cdef readonly bint host_memory   # whether it can at any time, which is so only on `cpu`
    cdef readonly int device_index
    cdef readonly object allocator   # its `memory.Allocator`
    cdef public object operators     # its operator container, made on first use
    cdef public object user_data
    cdef bint finalized
    cdef object library              # its Handle, made on first use
    cdef object programs             # weakly
    cdef object backlog              # what queued work still needs, oldest first
    cdef int64_t held_count
    cdef list failures               # jobs that have failed
    cdef set sources                 # nodes that it has waited for, whose errors it may inherit
    cdef object __weakref__

    # What each kind of node implements. All is ordered after queued work, and raises none of its
    # errors. `upload` and `download` are done with the host memory when they return.
    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1
    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1
    # Queues a copy from another asynchronous node with the same back end.
    cdef int fetch(self, void* destination, CompNode peer, void* source, size_t nbytes) except -1
    # Queues one kernel that makes no checks. Called with the GIL.
    cdef int launch(self, const Launch* launch) except -1
    cdef Launcher new_launcher(self)
    cdef Event record(self, bint timing)
    # Makes later work wait for an event of any node.
    cdef int follow(self, Event event) except -1
    # Queues `call_back(job)`.
    cdef int queue_callback(self, Job job) except -1
    # Waits for queued work, without the GIL.
    cdef int drain(self) except -1

    # Waits for queued work, and raises its errors.
    cdef int wait(self) except -1
    # Keeps an object alive until the work queued so far is done. A Job's error is then noticed.
    cpdef int hold(self, object needed) except -1
    cdef int check_open(self) except -1


# The node `cpu`. `finalize` replaces it, so do not keep a copy.
cdef CompNode HOST

# The node itself, or the one with this name. From Python, `CompNode(name)` does the same.
cpdef CompNode as_node(object device)

# A job for a run of `program`, or for a callback. Queue its work, and then `hold` it.
cdef Job new_job(object program, object callback)
cdef void call_back(void* job) noexcept nogil
