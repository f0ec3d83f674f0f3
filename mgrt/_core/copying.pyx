# cython: cdivision=True
"""Copies between strided layouts, as a CPU kernel whose tasks share out the first axis."""

from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport llabs
from libc.string cimport memcpy

from mgrt._core.layout cimport Axes, collapse
from mgrt._core.node cimport Launch

cdef extern from "blocks.h" namespace "mgrt" nogil:
    void transpose_block[T](T* target, int64_t target_step, T* source, int64_t source_step)
    void prefetch(const void* start, int64_t nbytes)

ctypedef fused Element:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef struct Axis:
    int64_t extent
    int64_t target_step
    int64_t source_step

cdef enum:
    TILE = 64
    ROW_CHUNK = 4096  # elements to a task, if there is only one axis


cdef void arrange(Copy* copy, int rank, int64_t* extents, Axes* steps) noexcept nogil:
    cdef Axis* axes = <Axis*>copy.axes
    cdef int axis
    rank = collapse(rank, extents, steps, 2)
    copy.rank = max(rank, 1)
    axes[0] = Axis(1, 1, 1)
    for axis in range(rank):
        axes[axis] = Axis(extents[axis], steps[0][axis], steps[1][axis])
    for axis in range(rank - 1):
        if llabs(axes[axis].target_step) < llabs(axes[rank - 1].target_step):
            axes[axis], axes[rank - 1] = axes[rank - 1], axes[axis]
    for axis in range(rank - 2):
        if 0 < llabs(axes[axis].source_step) < llabs(axes[rank - 2].source_step):
            axes[axis], axes[rank - 2] = axes[rank - 2], axes[axis]


cdef bint is_transpose(const Copy* copy) noexcept nogil:
    return copy.rank >= 2 and _crosses(<const Axis*>copy.axes + copy.rank - 2)


cdef inline bint _crosses(const Axis* pair) noexcept nogil:
    return 0 < llabs(pair[0].source_step) < llabs(pair[1].source_step)


cdef inline int64_t _grain(const Copy* copy) noexcept nogil:
    """How much of the first axis makes one task."""
    return <int>ROW_CHUNK if copy.rank == 1 else <int>TILE if copy.rank == 2 else 1


cdef Launch host_launch(Copy* copy) noexcept nogil:
    cdef int64_t work = 1, tasks = (copy.axes[0] + _grain(copy) - 1) // _grain(copy)
    cdef int axis
    for axis in range(copy.rank):
        work *= copy.axes[3 * axis]
    return Launch(<void*>_kernel, 0, 4 + 3 * copy.rank, <int64_t*>copy, tasks, work)


cdef void _kernel(const int64_t* arguments, int64_t first, int64_t last) noexcept nogil:
    cdef Copy part
    memcpy(&part, arguments, 8 * (4 + 3 * (<const Copy*>arguments).rank))
    cdef Axis* axes = <Axis*>part.axes
    first *= _grain(&part)
    axes[0].extent = min(last * _grain(&part), axes[0].extent) - first
    part.target += first * axes[0].target_step * part.size
    part.source += first * axes[0].source_step * part.size
    if part.size == 1:
        _copy(<uint8_t*>part.target, <uint8_t*>part.source, part.rank, axes)
    elif part.size == 2:
        _copy(<uint16_t*>part.target, <uint16_t*>part.source, part.rank, axes)
    elif part.size == 4:
        _copy(<uint32_t*>part.target, <uint32_t*>part.source, part.rank, axes)
    else:
        _copy(<uint64_t*>part.target, <uint64_t*>part.source, part.rank, axes)


cdef void _copy(Element* target, Element* source, int rank, const Axis* axes) noexcept nogil:
    cdef int64_t at
    if rank == 1:
        _copy_row(target, source, axes[0])
    elif rank == 2 and _crosses(axes):
        _transpose(target, source, axes[0], axes[1])
    else:
        for at in range(axes[0].extent):
            _copy(
                target + at * axes[0].target_step, source + at * axes[0].source_step, rank - 1,
                axes + 1,
            )


cdef void _transpose(Element* target, Element* source, Axis rows, Axis columns) noexcept nogil:
    cdef int64_t row = 0, column
    while row < rows.extent:
        column = 0
        while column < columns.extent:
            _transpose_tile(
                target + row * rows.target_step + column * columns.target_step,
                source + row * rows.source_step + column * columns.source_step,
                Axis(min(<int>TILE, rows.extent - row), rows.target_step, rows.source_step),
                Axis(
                    min(<int>TILE, columns.extent - column), columns.target_step,
                    columns.source_step,
                ),
            )
            column += TILE
        row += TILE


cdef inline void _transpose_tile(
    Element* target, Element* source, Axis rows, Axis columns
) noexcept nogil:
    """It passes through a buffer, as lines a power of two apart would evict each other.

    Its rows are too short for the hardware to prefetch, so it asks for those of the next tile.
    """
    cdef Element[TILE * TILE] tile
    cdef int64_t lanes = 16 // sizeof(Element), row_bytes = <int>TILE * sizeof(Element), row, column
    for column in range(columns.extent):
        prefetch(source + (column + <int>TILE) * columns.source_step, row_bytes)
        _copy_row(
            &tile[column * <int>TILE], source + column * columns.source_step,
            Axis(rows.extent, 1, rows.source_step),
        )
    cdef int64_t height = rows.extent // lanes * lanes if columns.target_step == 1 else 0
    cdef int64_t width = columns.extent // lanes * lanes, done
    cdef Element* line
    for row in range(rows.extent):
        line, done = target + row * rows.target_step, width if row < height else 0
        prefetch(line + <int>TILE, row_bytes)
        for column in range(done // lanes if row % lanes == 0 else 0):
            transpose_block(
                line + column * lanes, rows.target_step, &tile[column * lanes * <int>TILE + row],
                TILE,
            )
        if done < columns.extent:
            _copy_row(
                line + done, &tile[done * <int>TILE + row],
                Axis(columns.extent - done, columns.target_step, TILE),
            )


cdef inline void _copy_row(Element* target, Element* source, Axis axis) noexcept nogil:
    cdef int64_t at
    if axis.target_step == 1 and axis.source_step == 1:
        memcpy(target, source, axis.extent * sizeof(Element))
    else:
        for at in range(axis.extent):
            target[at * axis.target_step] = source[at * axis.source_step]
