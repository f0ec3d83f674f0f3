from mgrt._core.node cimport Launch, Status, Step

ctypedef void* Pool


# A pool of this many threads, the caller included, or for zero the shared one. It is never freed.
cdef Pool open_pool(int threads) except NULL

# Runs a CPU kernel over all its tasks, on as many threads as pay, and returns when it is done.
cdef void run_kernel(const Launch* launch) noexcept nogil

# Runs steps until one fails a check. `flush` treats denormals as zero meanwhile.
cdef void run_steps(
    Pool pool, const Step* steps, int count, const Status* status, bint flush
) noexcept nogil
