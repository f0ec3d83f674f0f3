"""The kernel of every collective. It calls MPI through addresses, so it builds without MPI.

The ranks first compare a digest of what they are about to do. Only that step has a time-out: once
it is over everybody has arrived, and MPI holds buffers that cannot be taken back.
"""

from libc.stdint cimport INT32_MAX, int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset
from libcpp.mutex cimport mutex
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport usleep

import ctypes
import zlib

import numpy as np

from mgrt._core.errors import Error

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "../op.h":
    ctypedef struct mgrt_array:
        void* data
        const int64_t* shape
        int64_t rank
        int64_t size

# An int in MPICH and a pointer in Open MPI. Either is passed in one word.
ctypedef uintptr_t Handle
ctypedef int (*Reducing)(void*, void*, int, Handle, Handle, Handle, Handle*) noexcept nogil
ctypedef int (*ReducingTo)(void*, void*, int, Handle, Handle, int, Handle, Handle*) noexcept nogil
ctypedef int (*Moving)(void*, int, Handle, void*, int, Handle, Handle, Handle*) noexcept nogil
ctypedef int (*Rooted)(void*, int, Handle, void*, int, Handle, int, Handle, Handle*) noexcept nogil
ctypedef int (*Broadcasting)(void*, int, Handle, int, Handle, Handle*) noexcept nogil
ctypedef int (*Direct)(void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
ctypedef int (*Testing)(Handle*, int*, void*) noexcept nogil

cdef enum:
    ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, ALL_TO_ALL
    GATHER, SCATTER, BROADCAST, SEND, RECV, TEST
    FUNCTION_COUNT

# In the order of the enum.
cdef dict FUNCTIONS = {
    "all_reduce": "MPI_Iallreduce",
    "reduce_scatter": "MPI_Ireduce_scatter_block",
    "reduce": "MPI_Ireduce",
    "all_gather": "MPI_Iallgather",
    "all_to_all": "MPI_Ialltoall",
    "gather": "MPI_Igather",
    "scatter": "MPI_Iscatter",
    "broadcast": "MPI_Ibcast",
    "send": "MPI_Isend",
    "recv": "MPI_Irecv",
    "test": "MPI_Test",
}

cdef struct Request:  # the kernel's second input
    int64_t kind
    int64_t peer
    uint64_t datatype
    uint64_t op
    int64_t itemsize
    int64_t digest

cdef struct Group:
    void* functions[<int>FUNCTION_COUNT]
    Handle communicator
    Handle int64
    Handle maximum
    int rank
    int size
    double timeout
    bint broken
    # Here and not on the stack, as MPI still holds them after a time-out.
    int64_t mine[2]
    int64_t theirs[2]

cdef const char* DISAGREED = (
    "the ranks disagree on the collective, or on its shape, dtype, reduction or root"
)
cdef const char* TIMED_OUT = (
    "another rank did not arrive within the time-out; see mgrt.dist.init(timeout=...)"
)
cdef const char* FAILED = "MPI reported a failure; another rank may have died"
cdef const char* BROKEN = "an earlier collective failed, so the group is of no more use"
cdef const char* TOO_LARGE = "an array has more than 2**31 - 1 elements; split it"
cdef double SECONDS_BEFORE_SLEEPING = 0.01

cdef Group group
cdef mutex lock
cdef object mpi = None, control = None


def connect(module, communicator, double timeout) -> None:
    """Makes the kernel use a communicator of `module`, which is mpi4py.MPI."""
    global mpi, control
    control = communicator
    library = ctypes.CDLL(module.__file__)  # a look-up goes on to the libraries that it links
    for index, name in enumerate(FUNCTIONS.values()):
        address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
        group.functions[index] = <void*><size_t>address
    mpi, group.communicator, group.timeout = module, communicator.handle, timeout
    group.int64, group.maximum = module.INT64_T.handle, module.MAX.handle
    group.rank, group.size = communicator.rank, communicator.size


def kernel_address() -> int:
    """An `mgrt_cpu_kernel`, whose inputs are an array and what `encode` gives."""
    return <size_t>&_kernel


def is_broken() -> bool:
    return group.broken


def encode(str kind not None, op: str | None, int peer, dtype: np.dtype) -> np.ndarray:
    """A request, as the kernel reads it."""
    if op is None:
        datatype, reduction = getattr(mpi, f"UINT{8 * dtype.itemsize}_T"), mpi.OP_NULL
    else:
        name = {"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype.name, f"{dtype.name}_t")
        datatype, reduction = getattr(mpi, name.upper()), getattr(mpi, op.upper())
    code = list(FUNCTIONS).index(kind)
    # The two ends of a message agree on who sends it.
    agreed = ("send", group.rank if code == SEND else peer) if code >= SEND else (kind, op, peer)
    digest = zlib.crc32(repr((agreed, dtype.name)).encode())
    words = code, peer, datatype.handle, reduction.handle, dtype.itemsize, digest
    return np.array(words, np.uint64)


def agree(str kind not None, op: str | None, int peer, dtype: np.dtype, tuple shape) -> None:
    """Only the first step, for a collective whose data goes another way."""
    cdef uint64_t[::1] words = encode(kind, op, peer, dtype)
    # One more extent sets it apart from the same collective on a CPU node.
    cdef int64_t[::1] extents = np.array((*shape, -1), np.int64)
    cdef mgrt_array[2] inputs
    inputs[0].shape, inputs[0].rank, inputs[1].data = &extents[0], extents.shape[0], &words[0]
    cdef const char* problem
    with nogil:
        problem = _kernel(NULL, inputs)
    if problem != NULL:
        raise Error(f"{kind}: {problem.decode()}")


def share(buffer: memoryview, members: tuple[int, ...]) -> None:
    """Copies a few bytes from the first of some ranks, which have just agreed, to the others."""
    if group.rank != members[0]:
        control.Recv(buffer, members[0], tag=1)
    else:
        for member in members[1:]:
            control.Send(buffer, member, tag=1)


cdef const char* _kernel(const mgrt_array* output, const mgrt_array* inputs) noexcept nogil:
    cdef const Request* request = <const Request*>inputs[1].data
    cdef const char* problem = BROKEN
    lock.lock()
    if not group.broken:
        problem = _agree(request, inputs)
        if problem == NULL and output != NULL:
            problem = _exchange(request, inputs, output)
        group.broken = problem == TIMED_OUT or problem == FAILED
    lock.unlock()
    return problem


cdef const char* _agree(const Request* request, const mgrt_array* x) noexcept nogil:
    cdef uint64_t digest = request.digest
    cdef Handle first = 0, second = 0
    cdef const char* problem
    cdef int64_t axis
    for axis in range(x.rank):
        digest = (digest ^ digest >> 29 ^ <uint64_t>x.shape[axis]) * 0x9E3779B97F4A7C15ULL + 1
    # The greatest of the complements gives the least of the digests.
    group.mine[0], group.mine[1] = <int64_t>digest, <int64_t>~digest
    if request.kind < SEND:
        if (<Reducing>group.functions[<int>ALL_REDUCE])(
            group.mine, group.theirs, 2, group.int64, group.maximum, group.communicator, &first
        ):
            return FAILED
    else:
        if _post(RECV, group.theirs, 2, group.int64, request.peer, &first):
            return FAILED
        if _post(SEND, group.mine, 2, group.int64, request.peer, &second):
            return FAILED
        problem = _wait(&second, True)
        if problem != NULL:
            return problem
    problem = _wait(&first, True)
    if problem == NULL and (group.theirs[0] != group.mine[0] or group.theirs[1] != group.mine[1]):
        return DISAGREED
    return problem


cdef const char* _exchange(
    const Request* request, const mgrt_array* x, const mgrt_array* y
) noexcept nogil:
    if x.size > INT32_MAX or y.size > INT32_MAX:
        return TOO_LARGE
    cdef int kind = request.kind, peer = request.peer, count = min(x.size, y.size), failed
    cdef Handle datatype = request.datatype, everyone = group.communicator, pending = 0
    cdef void* start = group.functions[kind]
    if kind == SEND or (peer != group.rank and (kind == REDUCE or kind == GATHER)):
        memset(y.data, 0, y.size * request.itemsize)
    if kind == ALL_REDUCE or kind == REDUCE_SCATTER:
        failed = (<Reducing>start)(x.data, y.data, count, datatype, request.op, everyone, &pending)
    elif kind == REDUCE:
        failed = (<ReducingTo>start)(
            x.data, y.data, count, datatype, request.op, peer, everyone, &pending
        )
    elif kind == ALL_GATHER or kind == ALL_TO_ALL:
        if kind == ALL_TO_ALL:
            count = count // group.size
        failed = (<Moving>start)(
            x.data, count, datatype, y.data, count, datatype, everyone, &pending
        )
    elif kind == GATHER or kind == SCATTER:
        failed = (<Rooted>start)(
            x.data, count, datatype, y.data, count, datatype, peer, everyone, &pending
        )
    elif kind == BROADCAST:
        if peer == group.rank:
            memcpy(y.data, x.data, count * request.itemsize)
        failed = (<Broadcasting>start)(y.data, count, datatype, peer, everyone, &pending)
    else:
        failed = _post(kind, x.data if kind == SEND else y.data, x.size, datatype, peer, &pending)
    return FAILED if failed else _wait(&pending, False)


cdef int _post(
    int kind, void* data, int count, Handle datatype, int peer, Handle* pending
) noexcept nogil:
    cdef Direct start = <Direct>group.functions[kind]
    return start(data, count, datatype, peer, 0, group.communicator, pending)


cdef const char* _wait(Handle* pending, bint for_arrival) noexcept nogil:
    """Polls, and yields in between: there may be more ranks than cores."""
    cdef int64_t[8] status  # more than any MPI_Status takes
    cdef int done = 0
    cdef double started = _now(), waited
    while not (<Testing>group.functions[<int>TEST])(pending, &done, status):
        if done:
            return NULL
        waited = _now() - started if for_arrival else 0
        if waited > group.timeout:
            return TIMED_OUT
        if waited > SECONDS_BEFORE_SLEEPING:
            usleep(50)
        else:
            sched_yield()
    return FAILED


cdef double _now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec
