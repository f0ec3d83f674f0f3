from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t

from mgrt._core.elements cimport is_small_int
from mgrt._core.layout cimport MAX_RANK
from mgrt._core.tuples cimport fill_item

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow" (int64_t, int64_t, int64_t*) nogil

# Returns how many there are.
cdef int read_axes(object values, int64_t* axes) except -1
cdef int refuse_shape(int rank, const int64_t* extents) except -1


cdef inline tuple as_tuple(const int64_t* axes, int rank):
    cdef tuple values = PyTuple_New(rank)
    cdef int axis
    for axis in range(rank):
        fill_item(values, axis, axes[axis])
    return values


cdef inline int64_t checked_count(int rank, const int64_t* extents, int size) except -1:
    """The number of elements, after checking that the extents can be those of a tensor."""
    cdef int64_t count = 1, reach = size
    cdef int axis
    for axis in range(rank):
        if extents[axis] < 0 or multiply_overflows(reach, max(extents[axis], 1), &reach):
            refuse_shape(rank, extents)
        count *= extents[axis]
    return count


cdef inline bint resolve(tuple sizes, int64_t count, int64_t* extents) noexcept:
    """Whether these are positive ints and at most one -1, for a shape of `count` elements."""
    cdef int64_t known = 1
    cdef Py_ssize_t axis, unknown = -1
    if len(sizes) > MAX_RANK:
        return False
    for axis in range(len(sizes)):
        if not is_small_int(<object>PySequence_Fast_ITEMS(sizes)[axis], &extents[axis]):
            return False
        if extents[axis] == -1 and unknown < 0:
            unknown = axis
        elif extents[axis] < 1 or multiply_overflows(known, extents[axis], &known):
            return False
    if unknown >= 0:
        extents[unknown] = count // known
        known *= extents[unknown]
    return known == count
