from libc.stdint cimport int64_t

cimport cython


@cython.final
cdef class Pace:
    cdef readonly bint alone  # whether the next run should stay on the caller's thread
    cdef int interval  # the runs between two trials
    cdef int remaining  # the runs until the trial; negative during it
    cdef int64_t usual, tried  # the least nanoseconds of a run just before the trial, and in it

    # Tells of a run that was made as `alone` said.
    cpdef void record(self, int64_t nanoseconds) noexcept
