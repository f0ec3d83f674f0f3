from mgrt._core.node cimport Launch


# Runs a CPU kernel over all its tasks, on as many threads as pay, and returns when it is done.
cdef void run_kernel(const Launch* launch) noexcept nogil
