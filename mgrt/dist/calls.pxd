from libc.stdint cimport int64_t, uint64_t

from mgrt._core.node cimport Status


cdef enum Kind:  # in the order of `KINDS`
    ALL_REDUCE, REDUCE_SCATTER, REDUCE, ALL_GATHER, ALL_TO_ALL
    GATHER, SCATTER, BROADCAST, SEND, RECV


cdef enum Problem:  # in the order of `PROBLEMS`
    NO_PROBLEM, DISAGREED, TIMED_OUT, FAILED, BROKEN, TOO_LARGE


cdef struct Call:
    # The arguments of a collective's kernel, as `compiler.linking` lays them out.
    char* y
    char* x              # for an all-reduce, the same as `y`
    Status* status       # on a CPU node
    char* predicate      # if `is_predicated`
    int64_t is_predicated
    int64_t error        # the code for `status`
    # From `Collective.kernel`.
    int64_t kind
    int64_t peer
    int64_t itemsize
    int64_t agreed       # a digest of what is known before the run
    int64_t device
    uint64_t datatype    # this and the next are in the library's own terms
    uint64_t op
    # From `compiler.exchanges`.
    int64_t y_size
    int64_t x_size
    int64_t word_count   # how many words follow, which give the shapes


cdef struct Vote:
    # A digest and its complement. Their maxima over all ranks are the same only if all agree.
    int64_t digest
    int64_t complement


cdef inline Vote vote_for(const Call* call) noexcept nogil:
    cdef const int64_t* words = <const int64_t*>(call + 1)
    cdef uint64_t digest = call.agreed
    cdef int64_t index
    for index in range(call.word_count):
        digest = (digest ^ digest >> 29 ^ <uint64_t>words[index]) * 0x9E3779B97F4A7C15ULL + 1
    return Vote(<int64_t>digest, <int64_t>~digest)


cdef inline bint is_same(Vote one, Vote other) noexcept nogil:
    return one.digest == other.digest and one.complement == other.complement


# Gives up the core, in a wait that has lasted this long. There may be more ranks than cores.
cdef void pause(double seconds) noexcept nogil
