# The part of nccl.h that mgrt calls. Its enums are ints, and every function returns a result.

from cuda.bindings.cydriver cimport CUstream

ctypedef void* Comm


cdef enum:
    UINT8 = 1
    INT64 = 4
    MAX = 2


cdef struct UniqueId:
    char internal[128]


cdef struct Library:
    int (*GetUniqueId)(UniqueId*) noexcept nogil
    int (*CommInitRank)(Comm*, int, UniqueId, int) noexcept nogil
    int (*CommAbort)(Comm) noexcept nogil
    int (*CommGetAsyncError)(Comm, int*) noexcept nogil
    const char* (*GetErrorString)(int) noexcept nogil
    int (*AllReduce)(const void*, void*, size_t, int, int, Comm, CUstream) noexcept nogil
    int (*ReduceScatter)(const void*, void*, size_t, int, int, Comm, CUstream) noexcept nogil
    int (*Reduce)(const void*, void*, size_t, int, int, int, Comm, CUstream) noexcept nogil
    int (*AllGather)(const void*, void*, size_t, int, Comm, CUstream) noexcept nogil
    int (*Broadcast)(const void*, void*, size_t, int, int, Comm, CUstream) noexcept nogil
    int (*Send)(const void*, size_t, int, int, Comm, CUstream) noexcept nogil
    int (*Recv)(void*, size_t, int, int, Comm, CUstream) noexcept nogil
    int (*GroupStart)() noexcept nogil
    int (*GroupEnd)() noexcept nogil


# Filled in by `encode`, before any kernel is linked.
cdef Library nccl
# Raises DeviceError for a failure. `action` follows "could not".
cdef int check(int result, const char* action) except -1
