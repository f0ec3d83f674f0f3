"""What the kernels on MPI and on NCCL have in common.

Before any data moves, the ranks vote on a digest of what they are about to do. So ranks that
disagree get an error, and a rank that never comes is noticed while nothing holds the arrays.
"""

from posix.unistd cimport usleep

from mgrt._core.errors import Error

cdef extern from "<sched.h>" nogil:
    int sched_yield()

KINDS = (
    "all_reduce", "reduce_scatter", "reduce", "all_gather", "all_to_all",
    "gather", "scatter", "broadcast", "send", "recv",
)
cdef tuple PROBLEMS = (
    None,
    "the ranks disagree on the collective, or on its shape, dtype, reduction or root",
    "another rank did not arrive within the time-out; see mgrt.dist.init(timeout=...)",
    "the transport reported a failure; another rank may have died",
    "an earlier collective failed, so the group is of no more use",
    "an array has more than 2**31 - 1 elements; split it",
)
cdef double SECONDS_BEFORE_SLEEPING = 0.01


def failure(int kind, int problem) -> Exception:
    """The exception for a `Problem` in a collective of some `Kind`."""
    return Error(f"{KINDS[kind]}: {PROBLEMS[problem]}")


cdef void pause(double seconds) noexcept nogil:
    if seconds > SECONDS_BEFORE_SLEEPING:
        usleep(50)
    else:
        sched_yield()
