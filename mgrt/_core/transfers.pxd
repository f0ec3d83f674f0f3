from libc.stdint cimport int64_t

from mgrt._core cimport ordering
from mgrt._core.node cimport HOST, CompNode
from mgrt._core.tensor cimport Tensor


cdef enum:
    SMALL_COPY = 16384  # elements; it is not worth threads, or handing the GIL over

# A contiguous copy, on the same node.
cdef Tensor copy_of(Tensor source)
# The tensor itself if it is on `node`, else a copy that is.
cdef Tensor moved_to(Tensor tensor, CompNode node)
# `source` may be on any node, may overlap `target`, and is broadcast.
cdef int assign(Tensor target, Tensor source) except -1
# From elements in the target's dtype and shape, which it does not overlap.
cdef int copy_on_host(Tensor target, char* source, const int64_t* source_steps) except -1


cdef inline bint is_free(Tensor tensor) noexcept:
    """Whether this thread, which has the GIL, may touch its elements without waiting its turn."""
    return tensor.device is HOST and ordering.is_idle()
