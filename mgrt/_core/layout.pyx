# cython: cdivision=True
"""Strided layouts: their reach, their simplest form, and copies between them on the host."""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

ctypedef fused Element:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef enum:
    TILE = 32  # a transpose goes tile by tile, so that both sides use whole cache lines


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


cdef void copy_elements(
    char* target, const char* source, int rank, int64_t* extents, Axes* steps, int size
) noexcept nogil:
    rank = collapse(rank, extents, steps, 2)
    if rank == 0:
        memcpy(target, source, size)
        return
    # Bring the axis along which the source is densest next to the last one.
    cdef int axis, rows = rank - 2
    for axis in range(rows):
        if 0 < llabs(steps[1][axis]) < llabs(steps[1][rows]):
            extents[axis], extents[rows] = extents[rows], extents[axis]
            steps[0][axis], steps[0][rows] = steps[0][rows], steps[0][axis]
            steps[1][axis], steps[1][rows] = steps[1][rows], steps[1][axis]
    if size == 1:
        _copy(<uint8_t*>target, <uint8_t*>source, rank, extents, steps[0], steps[1])
    elif size == 2:
        _copy(<uint16_t*>target, <uint16_t*>source, rank, extents, steps[0], steps[1])
    elif size == 4:
        _copy(<uint32_t*>target, <uint32_t*>source, rank, extents, steps[0], steps[1])
    else:
        _copy(<uint64_t*>target, <uint64_t*>source, rank, extents, steps[0], steps[1])


cdef void _copy(
    Element* target, Element* source, int rank,
    const int64_t* extents, const int64_t* target_steps, const int64_t* source_steps,
) noexcept nogil:
    cdef int64_t at, row = 0, column
    if rank == 1:
        _copy_row(target, source, extents[0], target_steps[0], source_steps[0])
    elif rank == 2 and 0 < llabs(source_steps[0]) < llabs(source_steps[1]):
        while row < extents[0]:
            column = 0
            while column < extents[1]:
                for at in range(row, min(row + <int>TILE, extents[0])):
                    _copy_row(
                        target + at * target_steps[0] + column * target_steps[1],
                        source + at * source_steps[0] + column * source_steps[1],
                        min(<int>TILE, extents[1] - column), target_steps[1], source_steps[1],
                    )
                column += TILE
            row += TILE
    else:
        for at in range(extents[0]):
            _copy(
                target + at * target_steps[0], source + at * source_steps[0], rank - 1,
                extents + 1, target_steps + 1, source_steps + 1,
            )


cdef inline void _copy_row(
    Element* target, Element* source, int64_t count, int64_t target_step, int64_t source_step
) noexcept nogil:
    cdef int64_t at
    if target_step == 1 and source_step == 1:
        memcpy(target, source, count * sizeof(Element))
    else:
        for at in range(count):
            target[at * target_step] = source[at * source_step]
