# cython: cdivision=True
"""Strided layouts: their reach and their simplest form."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy


cdef Span span_of(
    char* data, int rank, const int64_t* extents, const int64_t* steps, int unit, int size
) noexcept nogil:
    cdef Span span = Span(data, data + size, False)
    cdef int64_t reach
    cdef int axis
    for axis in range(rank):
        if extents[axis] == 0:
            return Span(NULL, NULL, False)
        reach = (extents[axis] - 1) * steps[axis] * unit
        span.low += min(reach, 0)
        span.high += max(reach, 0)
    return span


cdef int collapse(int rank, int64_t* extents, Axes* steps, int operand_count) noexcept nogil:
    cdef int kept = 0, axis, operand
    cdef bint merges
    for axis in range(rank):
        if extents[axis] == 1:
            continue
        merges = kept > 0
        for operand in range(operand_count):
            merges = merges and steps[operand][kept - 1] == steps[operand][axis] * extents[axis]
        if merges:
            extents[kept - 1] *= extents[axis]
        else:
            extents[kept] = extents[axis]
            kept += 1
        for operand in range(operand_count):
            steps[operand][kept - 1] = steps[operand][axis]
    return kept


cdef bint reshape_steps(
    int rank, const int64_t* extents, const int64_t* steps,
    int new_rank, const int64_t* new_extents, int64_t* new_steps,
) noexcept nogil:
    # Once the old axes are collapsed, each new axis has to lie inside one of them.
    cdef Axes runs, run_steps
    memcpy(runs, extents, rank * sizeof(int64_t))
    memcpy(run_steps, steps, rank * sizeof(int64_t))
    cdef int run = collapse(rank, runs, &run_steps, 1), axis
    cdef int64_t left = 1, step = 1
    for axis in reversed(range(new_rank)):
        if left == 1 and run > 0:
            run -= 1
            left, step = runs[run], run_steps[run]
        if left % new_extents[axis]:
            return False
        new_steps[axis] = step
        left //= new_extents[axis]
        step *= new_extents[axis]
    return True
