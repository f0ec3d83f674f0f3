from libc.stdint cimport int64_t


cdef struct Counts:
    int64_t allocations         # blocks handed out
    int64_t system_allocations  # those that the cache did not have
    int64_t compilations        # programs built
    int64_t kernels_built       # kernels that were in no cache
    int64_t plans               # sets of sizes that were planned


cdef Counts counts
