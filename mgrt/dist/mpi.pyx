"""The kernels of collectives on CPU nodes. They call MPI through addresses, so build without it.

Collectives wait in a queue. The first is voted on and then transferred, by non-blocking calls that
any of the kernels moves along. Only a vote has a time-out: after it everybody has arrived, and MPI
holds buffers that cannot be taken back.
"""

from libc.stdint cimport INT32_MAX, int64_t, uintptr_t
from libc.string cimport memcpy
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from mgrt._core.clock cimport now
from mgrt._core.env cimport settings
from mgrt._core.node cimport Status
from mgrt.dist.calls cimport (
    ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, BROKEN, DISAGREED, FAILED, GATHER, NO_PROBLEM,
    RECV, REDUCE, REDUCE_SCATTER, SCATTER, SEND, TIMED_OUT, TOO_LARGE, Call, Problem, Vote,
    is_same, pause, vote_for,
)

import ctypes

import numpy as np

# An int in MPICH and a pointer in Open MPI. Either is passed in one word.
ctypedef uintptr_t Handle
ctypedef int (*Reducing)(void*, void*, int, Handle, Handle, Handle, Handle*) noexcept nogil
ctypedef int (*ReducingTo)(void*, void*, int, Handle, Handle, int, Handle, Handle*) noexcept nogil
ctypedef int (*Moving)(void*, int, Handle, void*, int, Handle, Handle, Handle*) noexcept nogil
ctypedef int (*Rooted)(void*, int, Handle, void*, int, Handle, int, Handle, Handle*) noexcept nogil
ctypedef int (*Broadcasting)(void*, int, Handle, int, Handle, Handle*) noexcept nogil
ctypedef int (*Direct)(void*, int, Handle, int, int, Handle, Handle*) noexcept nogil
ctypedef int (*Testing)(Handle*, int*, void*) noexcept nogil

# By `Kind`.
cdef tuple FUNCTIONS = (
    "MPI_Iallreduce", "MPI_Ireduce_scatter_block", "MPI_Ireduce", "MPI_Iallgather", "MPI_Ialltoall",
    "MPI_Igather", "MPI_Iscatter", "MPI_Ibcast", "MPI_Isend", "MPI_Irecv",
)

cdef enum Stage:
    IDLE, VOTING, TRANSFERRING

cdef struct Library:
    void* starts[<int>RECV + 1]
    Testing test
    void* in_place
    Handle int64
    Handle maximum

cdef struct Entry:
    Call call
    Vote vote

cdef struct Group:
    Handle communicator
    int rank
    int size
    double timeout
    bint broken
    int64_t transfers   # how many it has begun
    size_t head         # the place in `queue` of the collective that is under way
    Stage stage
    Handle requests[2]  # of that stage
    int request_count
    Problem problem     # which ended the queue, and has yet to be reported
    # Here, as MPI still holds them after a time-out.
    Vote mine
    Vote theirs

cdef Library library
cdef Group group
cdef vector[Entry] queue
cdef mutex lock
cdef object mpi = None

KERNELS = {
    "whole": <size_t>&_whole,
    "start": <size_t>&_start,
    "poll": <size_t>&_poll,
    "wait": <size_t>&_wait,
}


def connect(module, communicator, double timeout) -> None:
    """Makes the kernels use a communicator of `module`, which is mpi4py.MPI."""
    global mpi
    mpi = module
    for kind, name in enumerate(FUNCTIONS):
        library.starts[kind] = _address(name)
    library.test = <Testing>_address("MPI_Test")
    library.in_place = <void*><Py_ssize_t>int(mpi.IN_PLACE)
    library.int64, library.maximum = mpi.INT64_T.handle, mpi.MAX.handle
    group.communicator, group.timeout = communicator.handle, timeout
    group.rank, group.size = communicator.rank, communicator.size


cdef void* _address(str name) except NULL:
    function = getattr(ctypes.CDLL(mpi.__file__), name)  # this goes on to what the module links
    return <void*><size_t>ctypes.cast(function, ctypes.c_void_p).value


def encode(op: str | None, dtype: np.dtype) -> tuple[int, int]:
    """The `datatype` and the `op` of a call."""
    if op is None:
        return getattr(mpi, f"UINT{8 * dtype.itemsize}_T").handle, 0
    name = {"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype.name, f"{dtype.name}_t")
    return getattr(mpi, name.upper()).handle, getattr(mpi, op.upper()).handle


def is_broken() -> bool:
    return group.broken


def transfers() -> int:
    """How many collectives have been given to MPI, votes apart."""
    return group.transfers


cdef void _whole(const Call* call, int64_t first, int64_t last) noexcept nogil:
    _start(call, first, last)
    _wait(call, first, last)


cdef void _start(const Call* call, int64_t first, int64_t last) noexcept nogil:
    cdef Entry entry
    entry.call, entry.vote = call[0], vote_for(call)
    lock.lock()
    queue.push_back(entry)
    if settings.observing:  # then Python runs between the steps, and may end the run
        _drain()
    else:
        _advance()
    lock.unlock()


cdef void _poll(const Call* call, int64_t first, int64_t last) noexcept nogil:
    lock.lock()
    _advance()
    lock.unlock()


cdef void _wait(const Call* call, int64_t first, int64_t last) noexcept nogil:
    lock.lock()
    _drain()
    if group.problem:
        call.status[0] = Status(call.error, call.kind, group.problem)
    queue.clear()
    group.head, group.problem = 0, NO_PROBLEM
    lock.unlock()


cdef void _drain() noexcept nogil:
    cdef size_t head = group.head
    cdef double started = now(), waited
    while _advance():
        if head != group.head:
            head, started = group.head, now()
        waited = now() - started if group.stage == VOTING else 0
        if waited > group.timeout:
            _give_up(TIMED_OUT)
        pause(waited)


cdef bint _advance() noexcept nogil:
    """Does all that needs no waiting. Returns whether anything is left."""
    cdef Entry* entry
    while group.head < queue.size() and not group.problem:
        entry = &queue[group.head]
        if group.broken:
            _give_up(BROKEN)
        elif group.request_count:
            if not _test():
                return True
        elif group.stage == IDLE:
            group.stage, group.mine = VOTING, entry.vote
            _check(_begin_vote(&entry.call))
        elif group.stage == TRANSFERRING:
            group.stage, group.head = IDLE, group.head + 1
        elif not is_same(group.mine, group.theirs):
            _give_up(DISAGREED)
        elif max(entry.call.x_size, entry.call.y_size) > INT32_MAX:
            _give_up(TOO_LARGE)
        else:
            group.stage, group.transfers = TRANSFERRING, group.transfers + 1
            _check(_begin_transfer(&entry.call, _new_request()))
    return False


cdef void _give_up(Problem problem) noexcept nogil:
    """Skips the rest of the queue too. After a vote all ranks do that, so they stay in step."""
    group.problem, group.stage = problem, IDLE
    group.broken |= problem == TIMED_OUT or problem == FAILED


cdef void _check(int result) noexcept nogil:
    if result:
        _give_up(FAILED)


cdef Handle* _new_request() noexcept nogil:
    group.request_count += 1
    return &group.requests[group.request_count - 1]


cdef bint _test() noexcept nogil:
    """Whether the last request has ended."""
    cdef int64_t[8] status  # more than any MPI_Status takes
    cdef int done = 0
    _check(library.test(&group.requests[group.request_count - 1], &done, status))
    group.request_count -= done != 0
    return done


cdef int _begin_vote(const Call* call) noexcept nogil:
    if call.kind < SEND:
        return (<Reducing>library.starts[<int>ALL_REDUCE])(
            &group.mine, &group.theirs, 2, library.int64, library.maximum, group.communicator,
            _new_request(),
        )
    return (
        _post(RECV, &group.theirs, 2, library.int64, call.peer, _new_request())
        or _post(SEND, &group.mine, 2, library.int64, call.peer, _new_request())
    )


cdef int _begin_transfer(const Call* call, Handle* request) noexcept nogil:
    cdef int kind = call.kind, peer = call.peer, count = min(call.x_size, call.y_size)
    cdef Handle datatype = call.datatype, everyone = group.communicator
    cdef void* start = library.starts[kind]
    cdef void* x = library.in_place if kind == ALL_REDUCE else call.x
    if kind == ALL_REDUCE or kind == REDUCE_SCATTER:
        return (<Reducing>start)(x, call.y, count, datatype, call.op, everyone, request)
    if kind == REDUCE:
        return (<ReducingTo>start)(x, call.y, count, datatype, call.op, peer, everyone, request)
    if kind == ALL_GATHER or kind == ALL_TO_ALL:
        if kind == ALL_TO_ALL:
            count = count // group.size
        return (<Moving>start)(x, count, datatype, call.y, count, datatype, everyone, request)
    if kind == GATHER or kind == SCATTER:
        return (<Rooted>start)(x, count, datatype, call.y, count, datatype, peer, everyone, request)
    if kind == BROADCAST:
        if peer == group.rank:
            memcpy(call.y, x, count * call.itemsize)
        return (<Broadcasting>start)(call.y, count, datatype, peer, everyone, request)
    return _post(kind, call.x if kind == SEND else call.y, call.x_size, datatype, peer, request)


cdef int _post(
    int kind, void* data, int count, Handle datatype, int peer, Handle* request
) noexcept nogil:
    cdef Direct start = <Direct>library.starts[kind]
    return start(data, count, datatype, peer, 0, group.communicator, request)
