from libcpp.vector cimport vector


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


cdef class Outline:
    # A program's steps, cut into pieces. Immutable.
    cdef vector[Piece] pieces
    cdef vector[Turnover] turnovers
    cdef vector[int] cells    # where each argument of each step is in a frame's table
    cdef vector[int] starts   # where each step's are in `cells`
    cdef int first_symbol     # a table has the slots' addresses, the symbols, and then the sizes
    cdef int first_size
    cdef bint on_host         # whether all its steps are


cdef inline bint is_whole_body(const vector[Piece]& pieces, size_t at) noexcept nogil:
    if at + 1 == pieces.size() or pieces[at + 1].kind != NEXT:
        return False
    return pieces[at + 1].native and pieces[at + 1].partner + 1 == <int>at
