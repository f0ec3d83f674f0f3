# Arithmetic on extents and steps (strides in elements), for tensors and NumPy arrays alike.

from libc.stdint cimport int64_t


cdef enum:
    MAX_RANK = 64  # NumPy's limit

ctypedef int64_t Axes[MAX_RANK]


cdef struct Span:
    # The addresses from `low` up to `high` hold all of an array. Both are NULL if it is empty.
    char* low
    char* high
    bint written


cdef inline bint overlap(const Span* left, const Span* right) noexcept nogil:
    return left.low < right.high and right.low < left.high


# `unit` is the bytes in one step; `size` those in one element.
cdef Span span_of(
    char* data, int rank, const int64_t* extents, const int64_t* steps, int unit, int size
) noexcept nogil

# Drops axes of extent 1, and merges neighbours that every operand walks as one. Returns the rank.
cdef int collapse(int rank, int64_t* extents, Axes* steps, int operand_count) noexcept nogil

# The steps that show a non-empty array's elements under new extents; false if there are none.
cdef bint reshape_steps(
    int rank, const int64_t* extents, const int64_t* steps,
    int new_rank, const int64_t* new_extents, int64_t* new_steps,
) noexcept nogil
