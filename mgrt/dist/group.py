"""Joining the other processes: through MPI if its launcher started them, else through a server."""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import Any

from mgrt._core import session
from mgrt._core.errors import Error
from mgrt._core.forking import new_lock
from mgrt.dist import mpi
from mgrt.dist.extras import require
from mgrt.dist.places import Place, configured_place, mpi_size, rendezvous_address
from mgrt.dist.rendezvous import client
from mgrt.dist.rendezvous.messages import DEFAULT_TIMEOUT, Endpoint, Request
from mgrt.dist.rendezvous.server import Server

_REMEDY = (
    "start the processes with the mpiexec of the MPI that mpi4py loads, or with srun --mpi=...; "
    "or, for GPU nodes alone, set MGRT_RENDEZVOUS to address:port on rank 0's machine"
)
_SHARING_TAG = 1  # the kernels' messages have 0

patience = DEFAULT_TIMEOUT  # the time-out in force
_joined: Place | None = None
_communicator: Any = None  # if it was joined through MPI
_endpoint: Endpoint | None = None  # if through a server
_lock = new_lock()


def init(*, timeout: float | None = None) -> None:
    """Joins the group that the launcher started. First use does so too, and later calls nothing.

    `timeout` is how many seconds a collective waits for the other ranks to reach it.
    """
    global _joined, patience
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the time-out must be positive, got {timeout}")
    with _lock:
        if _joined is None:
            patience = float(timeout or DEFAULT_TIMEOUT)
            _joined = _join(configured_place(os.environ))
            session.rank_settings.update(rank=_joined.rank, size=_joined.size)
        elif timeout is not None:
            raise Error("the group has been joined already; give the time-out before first use")


def rank() -> int:
    """This process's number, from 0."""
    return _place().rank


def size() -> int:
    """How many processes the group has."""
    return _place().size


def local_rank() -> int:
    """This process's number on its machine, or the device that the launcher gave it."""
    return _place().local_rank or 0


def has_mpi() -> bool:
    _place()
    return _communicator is not None


def require_mpi() -> None:
    if not has_mpi():
        raise Error(
            "collectives on CPU nodes need MPI, but no MPI launcher started this group; "
            "move the arrays to a GPU node, or start the processes with mpiexec"
        )


def share(purpose: str, data: bytes, members: tuple[int, ...]) -> bytes:
    """A few bytes of the first of some ranks, once all of those have asked for them."""
    if len(members) == 1:
        return data
    if _endpoint is None:
        return _share_by_mpi(data, members)
    name = purpose if len(members) == size() else f"{purpose} in the pair {members}"
    request = Request(name, len(members), members.index(rank()), patience, data.hex())
    try:
        return bytes.fromhex(client.meet(_endpoint, request))
    except TimeoutError as error:
        raise Error(str(error)) from None


def _share_by_mpi(data: bytes, members: tuple[int, ...]) -> bytes:
    deadline = time.monotonic() + patience

    def receive(source: int) -> bytes:
        while not _communicator.iprobe(source, _SHARING_TAG):
            if time.monotonic() > deadline:
                raise Error(f"rank {source} did not arrive within the time-out")
            time.sleep(0.001)
        received = require("mpi4py.MPI").Status()
        _communicator.Probe(source, _SHARING_TAG, received)
        _communicator.Recv(buffer := bytearray(received.count), source, _SHARING_TAG)
        return bytes(buffer)

    first, *others = members
    if rank() != first:
        _communicator.Send(b"", first, _SHARING_TAG)
        return receive(first)
    for other in others:
        receive(other)
    for other in others:
        _communicator.Send(data, other, _SHARING_TAG)
    return data


def _place() -> Place:
    if _joined is None:
        init()
    assert _joined is not None
    return _joined


def _join(wanted: Place | None) -> Place:
    launched = mpi_size(os.environ)
    if launched == 1 and (wanted is None or wanted.size == 1):
        if wanted is None and "MGRT_RENDEZVOUS" in os.environ:
            raise Error("MGRT_RENDEZVOUS is set without a rank and a size; set those, or unset it")
        return wanted or Place(0, 1, 0)
    if wanted and wanted.size not in (1, launched) and (address := rendezvous_address(os.environ)):
        _join_server(wanted, Endpoint(*address, os.environ.get("MGRT_RENDEZVOUS_SECRET")))
        return wanted
    return _join_mpi(wanted)


def _join_server(place: Place, endpoint: Endpoint) -> None:
    global _endpoint
    if not (endpoint.secret or endpoint.is_loopback):
        raise Error(
            f"the rendezvous at {endpoint.address} is not on loopback; "
            "give every rank the same MGRT_RENDEZVOUS_SECRET"
        )
    if place.local_rank is None:
        raise Error("without MPI each rank must be given its GPU; set LOCAL_RANK or DEVICE_ID")
    server = Server(endpoint) if place.rank == 0 else None
    try:
        client.meet(endpoint, Request("the group", place.size, place.rank, patience))
    except BaseException:
        if server:
            server.stop()
        raise
    _endpoint = endpoint
    if server:
        atexit.register(_serve_until_others_leave, server, os.getpid())


def _serve_until_others_leave(server: Server, pid: int) -> None:
    """Two of them may yet need it for their first message."""
    if os.getpid() == pid and not _is_failing():
        server.wait_until_serving(1, patience)


def _join_mpi(wanted: Place | None) -> Place:
    global _communicator
    module = require("mpi4py.MPI")
    world = module.COMM_WORLD
    if wanted is not None and wanted[:2] != (world.rank, world.size):
        raise Error(
            f"the environment makes this rank {wanted.rank} of {wanted.size}, but MPI makes it "
            f"rank {world.rank} of {world.size}; {_REMEDY}"
        )
    machine = world.Split_type(module.COMM_TYPE_SHARED)
    local = machine.rank if wanted is None or wanted.local_rank is None else wanted.local_rank
    machine.Free()
    _communicator = world.Dup()  # so that no message of the user's matches ours
    mpi.connect(module, _communicator, patience)
    atexit.register(_abort_after_failure)
    return Place(world.rank, world.size, local)


def _abort_after_failure() -> None:
    """MPI_Finalize would wait for ranks that are waiting for this one."""
    if _is_failing() or mpi.is_broken():
        require("mpi4py.run").set_abort_status(1)


def _is_failing() -> bool:
    """Whether an uncaught exception is ending the process."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
