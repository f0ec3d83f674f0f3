cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.node cimport External, Status
from mgrt._core.pool cimport Pool
from mgrt._core.program cimport Plan


cdef enum PieceKind:
    KERNELS, LOOP, NEXT, ACTION


cdef struct Piece:
    # Kernels that follow one another on one node, or a single action.
    PieceKind kind
    int first     # its steps, up to but without `end`
    int end
    int node      # its place in `Program.nodes`
    int partner   # the other end of a loop
    int cell      # of a loop's index or the size that it defines; else -1
    bint reverse
    bint native   # whether it can run without the GIL


cdef struct Turnover:
    # What a piece deals with before it runs: dynamic slots, and its loop's index.
    vector[int] freed    # no longer needed
    vector[int] shared   # also used by other pieces
    vector[int] local    # used by it alone
    vector[int] indices  # the arguments that are the index, if it is the whole body


@cython.final
cdef class Script:
    # A program's steps, cut into pieces. Only its idle walkers ever change.
    cdef vector[Piece] pieces
    cdef vector[Turnover] turnovers
    cdef vector[int] cells    # where each argument of each step is in a walker's table
    cdef vector[int] starts   # where each step's are in `cells`
    cdef int first_symbol     # a table has the slots' addresses, the symbols, and then the sizes
    cdef int first_size
    cdef object watcher
    cdef bint on_host         # whether all its steps are
    cdef object idle          # a stack of walkers, linked through `below`
    cdef int idle_count

    # Returns a Tensor for each late result, in order.
    cdef list run(self, Plan plan, const External* externals)


# What runs of one plan need, for `walk`; None if any of them would need the GIL.
cdef object native_walker(Plan plan)
# One whole run on the externals at `addresses`. It looks for no signals.
cdef const Status* walk(void* walker, Pool pool, const int64_t* addresses) noexcept nogil
