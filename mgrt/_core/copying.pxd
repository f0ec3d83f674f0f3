from libc.stdint cimport int64_t

from mgrt._core.layout cimport MAX_RANK, Axes
from mgrt._core.node cimport Launch


cdef struct Copy:
    # A copy between non-empty arrays that do not overlap, laid out as the arguments of a kernel.
    char* target
    const char* source
    int64_t size  # of an element
    int64_t rank
    int64_t axes[3 * MAX_RANK]  # for each axis: its extent, the target's step and the source's


# Fills in the rank and the axes: as few as can be, with the target's densest last and the source's
# next to it. `steps` are the target's, then the source's; they and `extents` are clobbered.
cdef void arrange(Copy* copy, int rank, int64_t* extents, Axes* steps) noexcept nogil
# Whether the two are dense along different axes.
cdef bint is_transpose(const Copy* copy) noexcept nogil
# The CPU kernel call that makes the copy. It points to `copy`.
cdef Launch host_launch(Copy* copy) noexcept nogil
