"""Collectives on GPU nodes, queued on the node's stream by a host call.

MPI still carries the control data: the ranks' agreement on each call, and NCCL's unique ids.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_void_p
from functools import cache
from typing import Any

from cuda import pathfinder
from cuda.bindings import driver

from mgrt import ops
from mgrt._core.errors import DeviceError
from mgrt._core.tensor import Tensor
from mgrt.dist import group, transport
from mgrt.ops.custom.libraries import device_address

# The enums of nccl.h, in order.
_DTYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
_REDUCTIONS = ("sum", "prod", "max", "min")
_BYTE = _DTYPES.index("uint8")

# By their ranks: the whole group, or the two ends of a message, as only those take part in it.
_communicators: dict[tuple[int, ...], tuple[int, c_void_p]] = {}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


def run(name: str, op: str | None, peer: int, y: Tensor, x: Tensor) -> None:
    """Queues a collective that fills `y`."""
    if op is not None and x.dtype.name not in _DTYPES:
        raise DeviceError(f"NCCL cannot reduce {x.dtype}; use astype")
    _library()  # before the others count on this rank
    transport.agree(name, op, peer, x.dtype, x.shape)
    if name == "send" or (name in ("reduce", "gather") and peer != group.rank()):
        y._assign(ops.zeros_like(y))
    if x.size:
        node: Any = y.device
        is_message = name in ("send", "recv")
        members = tuple(sorted((group.rank(), peer)) if is_message else range(group.size()))
        with _on_device(node.device_index):
            where = _communicator(members, node.device_index), c_void_p(node.__cuda_stream__()[1])
            _queue(name, op, members.index(peer), y, x, where)


def _queue(
    name: str, op: str | None, peer: int, y: Tensor, x: Tensor, where: tuple[c_void_p, c_void_p]
) -> None:
    source, target, count = device_address(x), device_address(y), min(x.size, y.size)
    ends, nbytes = (c_void_p(source), c_void_p(target)), count * x.dtype.itemsize
    if op is not None:
        how = c_size_t(count), _DTYPES.index(x.dtype.name), _REDUCTIONS.index(op)
        function = "nccl" + name.title().replace("_", "")
        _call(function, *ends, *how, *([peer] if name == "reduce" else []), *where)
    elif name == "broadcast":
        _call("ncclBroadcast", *ends, c_size_t(nbytes), _BYTE, peer, *where)
    elif name == "all_gather":
        _call("ncclAllGather", *ends, c_size_t(nbytes), _BYTE, *where)
    else:
        sends, receives = _partners(name, peer)
        _call("ncclGroupStart")
        try:
            _queue_shares("ncclSend", x, sends, where)
            _queue_shares("ncclRecv", y, receives, where)
        finally:
            _call("ncclGroupEnd")


def _partners(name: str, peer: int) -> tuple[list[int], list[int]]:
    """Whom this rank sends to and receives from, in a collective that is made of messages."""
    everyone = list(range(group.size()))
    if_root = everyone if peer == group.rank() else []
    return {
        "send": ([peer], []),
        "recv": ([], [peer]),
        "gather": ([peer], if_root),
        "scatter": (if_root, [peer]),
        "all_to_all": (everyone, everyone),
    }[name]


def _queue_shares(
    function: str, array: Tensor, ranks: list[int], where: tuple[c_void_p, c_void_p]
) -> None:
    for position, rank in enumerate(ranks):
        share = array.size * array.dtype.itemsize // len(ranks)
        start = c_void_p(device_address(array) + position * share)
        _call(function, start, c_size_t(share), _BYTE, rank, *where)


def _communicator(members: tuple[int, ...], device: int) -> c_void_p:
    if members not in _communicators:
        identity, made, position = UniqueId(), c_void_p(), members.index(group.rank())
        if position == 0:
            _call("ncclGetUniqueId", ctypes.byref(identity))
        transport.share(memoryview(identity).cast("B"), members)
        _call("ncclCommInitRank", ctypes.byref(made), len(members), identity, position)
        _communicators[members] = device, made
    first, made = _communicators[members]
    if first != device:
        raise DeviceError(f"this rank's collectives use gpu{first}, so they cannot use gpu{device}")
    return made


@contextmanager
def _on_device(index: int) -> Iterator[None]:
    """NCCL takes its device from the thread's context."""
    _, previous = driver.cuCtxGetCurrent()
    driver.cuCtxSetCurrent(_context(index))
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(previous)


@cache
def _context(index: int) -> Any:
    """The node has already retained it, so this cannot fail."""
    return driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(index)[1])[1]


@cache
def _library() -> Any:
    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nccl").abs_path)
    except (OSError, RuntimeError) as error:
        raise DeviceError("collectives on a GPU need NCCL: pip install nvidia-nccl-cu13") from error
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise DeviceError(f"{function}: {_library().ncclGetErrorString(status).decode()}")
