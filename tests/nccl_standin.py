"""A stand-in for NCCL: C entry points with the prototypes of nccl.h, which move data by MPI.

It cannot show that NCCL's own kernels work, or how they overlap with others.
"""

import ctypes
import os
import traceback
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver
from mpi4py import MPI

from mgrt.dist import nccl

DTYPES = {0: "i1", 1: "u1", 2: "i4", 3: "u4", 4: "i8", 5: "u8", 6: "f2", 7: "f4", 8: "f8"}
REDUCTIONS = {0: MPI.SUM, 1: MPI.PROD, 2: MPI.MAX, 3: MPI.MIN}
BUFFERS = c_void_p, c_void_p, c_size_t, c_int
MESSAGE = c_void_p, c_size_t, c_int, c_int
WHERE = c_void_p, c_void_p

library = SimpleNamespace(ncclGetErrorString=lambda status: b"the stand-in failed")
communicators, sends, receives = [None], [], []


def activate():
    nccl._library = lambda: library


def entry(*types):
    def define(function):
        def checked(*arguments):
            try:
                function(*arguments)
            except Exception:
                traceback.print_exc()
                return 3
            return 0

        setattr(library, function.__name__, CFUNCTYPE(c_int, *types)(checked))

    return define


def read(address, count, dtype, stream):
    array = np.empty(count, DTYPES[dtype])
    assert not int(driver.cuMemcpyDtoHAsync(array, address, array.nbytes, stream or 0)[0])
    assert not int(driver.cuStreamSynchronize(stream or 0)[0])
    return array


def write(address, array, stream):
    assert not int(driver.cuMemcpyHtoDAsync(address, array, array.nbytes, stream or 0)[0])
    assert not int(driver.cuStreamSynchronize(stream or 0)[0])


@entry(c_void_p)
def ncclGetUniqueId(identity):
    ctypes.memmove(identity, os.urandom(128), 128)


@entry(POINTER(c_void_p), c_int, nccl.UniqueId, c_int)
def ncclCommInitRank(made, size, identity, rank):
    world = MPI.COMM_WORLD
    # The tests send messages only between ranks 2k and 2k + 1.
    members = range(size) if size == world.size else [world.rank & ~1, world.rank | 1]
    joined = world.Create_group(world.group.Incl(list(members)))
    assert joined.rank == rank and int(driver.cuCtxGetCurrent()[1])
    assert any(bytes(identity)) and len(set(joined.allgather(bytes(identity)))) == 1
    made[0] = len(communicators)
    communicators.append(joined)


@entry(*BUFFERS, c_int, *WHERE)
def ncclAllReduce(source, target, count, dtype, op, comm, stream):
    array = read(source, count, dtype, stream)
    communicators[comm].Allreduce(MPI.IN_PLACE, array, REDUCTIONS[op])
    write(target, array, stream)


@entry(*BUFFERS, c_int, c_int, *WHERE)
def ncclReduce(source, target, count, dtype, op, root, comm, stream):
    array = read(source, count, dtype, stream)
    communicators[comm].Allreduce(MPI.IN_PLACE, array, REDUCTIONS[op])
    if communicators[comm].rank == root:
        write(target, array, stream)


@entry(*BUFFERS, c_int, *WHERE)
def ncclReduceScatter(source, target, count, dtype, op, comm, stream):
    array = read(source, count * communicators[comm].size, dtype, stream)
    communicators[comm].Allreduce(MPI.IN_PLACE, array, REDUCTIONS[op])
    write(target, array.reshape(-1, count)[communicators[comm].rank], stream)


@entry(*BUFFERS, c_int, *WHERE)
def ncclBroadcast(source, target, count, dtype, root, comm, stream):
    write(target, communicators[comm].bcast(read(source, count, dtype, stream), root), stream)


@entry(*BUFFERS, *WHERE)
def ncclAllGather(source, target, count, dtype, comm, stream):
    arrays = communicators[comm].allgather(read(source, count, dtype, stream))
    write(target, np.concatenate(arrays), stream)


@entry()
def ncclGroupStart():
    assert not sends and not receives


@entry(*MESSAGE, *WHERE)
def ncclSend(source, count, dtype, peer, comm, stream):
    sends.append(communicators[comm].isend(read(source, count, dtype, stream), peer))


@entry(*MESSAGE, *WHERE)
def ncclRecv(*arguments):
    receives.append(arguments)


@entry()
def ncclGroupEnd():
    while receives:
        target, count, dtype, peer, comm, stream = receives.pop(0)
        array = communicators[comm].recv(source=peer)
        assert (array.size, array.dtype) == (count, DTYPES[dtype])
        write(target, array, stream)
    while sends:
        sends.pop().wait()
