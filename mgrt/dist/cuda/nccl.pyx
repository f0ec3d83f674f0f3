"""The kernels of collectives on GPU nodes: host functions that queue NCCL's work.

The vote goes through NCCL too, on a second stream, so the host waits for the other ranks but not
for the kernels that it has just queued. An all-reduce that overlaps kernels uses that stream too.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cuda.bindings cimport cydriver as cu
from libc.string cimport memcpy

from mgrt._core.clock cimport now
from mgrt._core.cuda.driver cimport Device, open_device
from mgrt._core.cuda.pinned cimport pin
from mgrt._core.cuda.stream cimport CudaEvent, Stream, borrow_stream, open_stream
from mgrt._core.env cimport settings
from mgrt._core.memory cimport Storage
from mgrt.dist.calls cimport (
    ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, BROKEN, DISAGREED, GATHER, RECV, REDUCE,
    REDUCE_SCATTER, SCATTER, SEND, TIMED_OUT, Call, Vote, is_same, pause, vote_for,
)
from mgrt.dist.cuda.library cimport INT64, MAX, UINT8, Comm, UniqueId, check, nccl

import os
import sys
import threading
import time

from mgrt._core.errors import DeviceError
from mgrt.dist import group
from mgrt.dist.calls import failure

cdef int EVERYONE = -1
cdef double SECONDS_BETWEEN_WATCHES = 1

# By the other end of a message, as only the two take part in it, or else under EVERYONE.
cdef dict channels = {}

KERNELS = {"whole": <size_t>&_whole, "start": <size_t>&_start, "wait": <size_t>&_wait}


cdef int _whole(const Call* call, cu.CUstream handle) except -1:
    cdef Stream stream = _stream(call, handle)
    if _is_taken(call, stream):
        _channel(call).run(call, stream, False)


cdef int _start(const Call* call, cu.CUstream handle) except -1:
    cdef Stream stream = _stream(call, handle)
    if _is_taken(call, stream):
        # Under observation Python runs between the steps, and may end the run.
        _channel(call).run(call, stream, not settings.observing)


cdef int _wait(const Call* call, cu.CUstream handle) except -1:
    cdef Channel channel = channels.get(EVERYONE)
    if channel is not None:
        _stream(call, handle).follow(channel.side.record(False))


cdef Stream _stream(const Call* call, cu.CUstream handle):
    return borrow_stream(open_device(call.device), <size_t>handle, None)


cdef bint _is_taken(const Call* call, Stream stream) except -1:
    """Whether the branch that a call is in runs, which only the device knows."""
    cdef char taken = True
    cdef cu.CUresult result
    if call.is_predicated:
        with nogil:
            result = cu.cuMemcpyDtoHAsync(&taken, <cu.CUdeviceptr>call.predicate, 1, stream.handle)
        stream.device.check(result, "read a predicate")
        stream.drain()
    return taken != 0


cdef Channel _channel(const Call* call):
    for each in channels.values():
        if (<Channel>each).gpu.index != call.device:
            used = f"gpu{(<Channel>each).gpu.index}"
            raise DeviceError(f"this rank's collectives use {used}, and so not gpu{call.device}")
    cdef int other = call.peer if call.kind >= SEND else EVERYONE
    if other not in channels:
        ranks = tuple(range(group.size()) if other == EVERYONE else sorted((group.rank(), other)))
        channels[other] = Channel(open_device(call.device), ranks)
        if group.size() == 2:  # the pair is everyone
            channels[EVERYONE] = channels[1 - group.rank()] = channels[other]
    return channels[other]


@cython.final
@cython.internal
cdef class Channel:
    """A communicator. It lives as long as the process."""

    cdef Device gpu
    cdef Comm comm          # NULL once it has been aborted
    cdef int rank           # this process's, among its `size` members
    cdef int size
    cdef Stream side
    cdef Storage ballot     # a Vote in pinned memory
    cdef Vote* tally        # one on the device
    cdef CudaEvent latest   # the end of the last transfer
    cdef double queued_at

    def __cinit__(self, Device gpu not None, tuple members not None):
        self.gpu, self.rank, self.size = gpu, members.index(group.rank()), len(members)
        self.side = open_stream(gpu, f"collectives of gpu{gpu.index}")
        self.ballot = pin(gpu, sizeof(Vote))
        cdef UniqueId identity
        cdef bytes shared = b""
        if self.rank == 0:
            check(nccl.GetUniqueId(&identity), "make a unique id")
            shared = identity.internal[:sizeof(identity)]
        shared = group.share("NCCL's start", shared, members)
        memcpy(&identity, <char*>shared, min(sizeof(identity), <size_t>len(shared)))
        cdef int result
        with nogil:
            result = nccl.CommInitRank(&self.comm, self.size, identity, self.rank)
        check(result, "join the other ranks")
        gpu.check(cu.cuMemAlloc(<cu.CUdeviceptr*>&self.tally, sizeof(Vote)), "allocate a vote")
        threading.Thread(target=self.watch, name="mgrt collectives", daemon=True).start()

    cdef int run(self, const Call* call, Stream stream, bint overlaps) except -1:
        if self.comm == NULL:
            raise failure(call.kind, BROKEN)
        cdef bint agreed
        try:
            agreed = self.vote(call)
            if agreed and call.x_size:
                if overlaps:
                    self.side.follow(stream.record(False))
                self.transfer(call, self.side if overlaps else stream)
        except BaseException:
            self.abort()
            raise
        if not agreed:
            raise failure(call.kind, DISAGREED)

    cdef bint vote(self, const Call* call) except -1:
        cdef Vote mine = vote_for(call)
        cdef Vote* ballot = <Vote*>self.ballot.address
        cdef cu.CUstream side = self.side.handle
        cdef cu.CUresult copied
        cdef int result
        ballot[0] = mine
        with nogil:
            copied = cu.cuMemcpyHtoDAsync(<cu.CUdeviceptr>self.tally, ballot, sizeof(Vote), side)
        self.gpu.check(copied, "send a vote")
        with nogil:
            result = nccl.AllReduce(self.tally, self.tally, 2, INT64, MAX, self.comm, side)
            copied = cu.cuMemcpyDtoHAsync(ballot, <cu.CUdeviceptr>self.tally, sizeof(Vote), side)
        check(result, "reach the other ranks")
        self.gpu.check(copied, "fetch a vote")
        cdef CudaEvent counted = self.side.record(False)
        cdef double started = now(), timeout = group.patience
        cdef bint reached = False
        while not reached:
            if now() - started > timeout:
                raise failure(call.kind, TIMED_OUT)
            with nogil:
                pause(now() - started)
            PyErr_CheckSignals()
            reached = counted.reached()
            check(nccl.CommGetAsyncError(self.comm, &result) or result, "reach the other ranks")
        return is_same(ballot[0], mine)

    cdef int transfer(self, const Call* call, Stream stream) except -1:
        cdef int result
        with nogil:
            result = self.queue(call, stream.handle)
        check(result, "queue a collective")
        self.latest, self.queued_at = stream.record(False), now()

    cdef int queue(self, const Call* call, cu.CUstream on) noexcept nogil:
        cdef size_t count = min(call.x_size, call.y_size), nbytes = count * call.itemsize
        cdef int kind = call.kind, root = call.peer, datatype = call.datatype
        if kind == ALL_REDUCE:
            return nccl.AllReduce(call.x, call.y, count, datatype, call.op, self.comm, on)
        if kind == REDUCE_SCATTER:
            return nccl.ReduceScatter(call.x, call.y, count, datatype, call.op, self.comm, on)
        if kind == REDUCE:
            return nccl.Reduce(call.x, call.y, count, datatype, call.op, root, self.comm, on)
        if kind == ALL_GATHER:
            return nccl.AllGather(call.x, call.y, nbytes, UINT8, self.comm, on)
        if kind == BROADCAST:
            return nccl.Broadcast(call.x, call.y, nbytes, UINT8, root, self.comm, on)
        if kind == SEND:
            nbytes = call.x_size * call.itemsize
            return nccl.Send(call.x, nbytes, UINT8, 1 - self.rank, self.comm, on)
        if kind == RECV:
            return nccl.Recv(call.y, nbytes, UINT8, 1 - self.rank, self.comm, on)
        return self.queue_shares(call, nbytes // self.size if kind == ALL_TO_ALL else nbytes, on)

    cdef int queue_shares(self, const Call* call, size_t nbytes, cu.CUstream on) noexcept nogil:
        """A gather, a scatter or an all-to-all, as messages of `nbytes` each."""
        cdef bint gathers = call.kind == GATHER, scatters = call.kind == SCATTER
        cdef bint is_root = self.rank == call.peer
        cdef int result = nccl.GroupStart(), other, ended
        cdef char* share
        for other in range(self.size):
            if other == call.peer if gathers else is_root or not scatters:
                share = call.x if gathers else call.x + other * nbytes
                result = result or nccl.Send(share, nbytes, UINT8, other, self.comm, on)
            if other == call.peer if scatters else is_root or not gathers:
                share = call.y if scatters else call.y + other * nbytes
                result = result or nccl.Recv(share, nbytes, UINT8, other, self.comm, on)
        ended = nccl.GroupEnd()
        return result or ended

    cdef void abort(self) noexcept:
        """Ends NCCL's kernels, which would hold up their streams for ever."""
        cdef Comm comm = self.comm
        self.comm, self.latest = NULL, None
        with nogil:
            nccl.CommAbort(comm)

    def watch(self) -> None:
        """Ends the process if a transfer hangs, as when a rank dies after the vote.

        Its run has returned by then, so nobody is left to raise to; and aborting the transfer would
        let the kernels that are queued behind it take garbage for its result.
        """
        cdef CudaEvent latest
        while self.comm != NULL:
            time.sleep(SECONDS_BETWEEN_WATCHES)
            latest = self.latest
            is_due = latest is not None and now() - self.queued_at > group.patience
            if is_due and not latest.reached():
                problem = "a collective did not end within the time-out; another rank may have died"
                print(f"mgrt.dist: {problem}", file=sys.stderr, flush=True)
                os._exit(1)
