"""Shapes between Python and C, and their checks. The inline half is in the .pxd."""

from libc.stdint cimport int64_t

from mgrt._core.layout cimport MAX_RANK

import operator

from mgrt._core.errors import GraphError, OutOfMemoryError


cdef int read_axes(object values, int64_t* axes) except -1:
    cdef int rank = 0
    for value in values:
        if rank == MAX_RANK:
            raise GraphError(f"a tensor has at most {<int>MAX_RANK} axes")
        axes[rank] = operator.index(value)
        rank += 1
    return rank


cdef int refuse_shape(int rank, const int64_t* extents) except -1:
    shape = as_tuple(extents, rank)
    if min(shape) < 0:
        raise GraphError(f"the shape {shape} has a negative size")
    raise OutOfMemoryError(f"the shape {shape} is too large to address")
