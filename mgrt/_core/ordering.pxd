from mgrt._core.layout cimport Span


cdef struct Claim:
    # The memory that one run uses. It must not move between `enter` and `leave`.
    const Span* spans
    int count
    bint writes  # whether any span is written
    Claim* earlier
    Claim* later
    size_t thread


# Returns once every earlier claim that conflicts with this one has left. It sets the links
# and the thread. A host callback may use what its run has claimed, so one thread's never conflict.
cdef int enter(Claim* claim) except -1
cdef void leave(Claim* claim) noexcept
# Whether nothing is claimed.
cdef bint is_idle() noexcept
