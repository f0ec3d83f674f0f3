"""Finds NCCL when it is first needed, so that mgrt builds and runs without it."""

import ctypes

import numpy as np
from cuda import pathfinder

from mgrt._core.errors import DeviceError

# In the order of the fields of `Library`, and of the enums of nccl.h.
cdef tuple FUNCTIONS = (
    "GetUniqueId", "CommInitRank", "CommAbort", "CommGetAsyncError", "GetErrorString", "AllReduce",
    "ReduceScatter", "Reduce", "AllGather", "Broadcast", "Send", "Recv", "GroupStart", "GroupEnd",
)
cdef tuple DTYPES = (
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"
)
cdef tuple REDUCTIONS = ("sum", "prod", "max", "min")


def encode(op: str | None, dtype: np.dtype) -> tuple[int, int]:
    """The `datatype` and the `op` of a call. What is not reduced travels as bytes."""
    if nccl.GroupEnd == NULL:
        _load()
    if op is None:
        return <int>UINT8, 0
    return DTYPES.index(dtype.name), REDUCTIONS.index(op)


cdef int _load() except -1:
    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nccl").abs_path)
    except (OSError, RuntimeError) as error:
        raise DeviceError("collectives on a GPU need NCCL: pip install nvidia-nccl-cu13") from error
    for position, name in enumerate(FUNCTIONS):
        address = ctypes.cast(getattr(library, f"nccl{name}"), ctypes.c_void_p).value
        (<size_t*>&nccl)[position] = address


cdef int check(int result, const char* action) except -1:
    if result:
        reason = nccl.GetErrorString(result).decode()
        raise DeviceError(f"NCCL could not {action.decode()}: {reason}")
