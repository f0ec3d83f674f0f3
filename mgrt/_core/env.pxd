from libc.stdint cimport int64_t


cdef enum:
    MAX_THREADS = 256  # of one pool


cdef struct Settings:
    # Copies of the settings that native code reads at every call, also without the GIL.
    int64_t elementwise_threshold
    int64_t subarray_threshold
    int max_threads
    int max_op_threads
    bint flush_denormals
    bint detect_leaks
    bint debug
    bint profiling
    bint observing  # either of the last two
    int fingerprint  # stands for the settings that shape compiled code; part of every key


cdef Settings settings
