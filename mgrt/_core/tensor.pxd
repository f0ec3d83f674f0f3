cimport cython
from libc.stdint cimport int64_t

from mgrt._core.array cimport Array
from mgrt._core.layout cimport Span
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode


cdef enum:
    INLINE_RANK = 4


@cython.final
cdef class Tensor(Array):
    # A strided view of a storage. Nothing but its elements ever changes.
    cdef readonly Storage _storage
    cdef readonly CompNode device
    cdef char* data          # element [0, 0, ...], aligned to its size
    cdef int64_t* extents    # `rank` sizes
    cdef int64_t* steps      # `rank` strides, in elements; they follow `extents` in memory
    cdef int64_t count       # of elements
    cdef int rank
    cdef int code            # a `dtypes.DType`
    cdef bint contiguous     # row-major without gaps; true of every empty tensor
    cdef readonly bint writable
    cdef int64_t inline_axes[2 * INLINE_RANK]
    cdef bytearray outer_axes  # where they are if there are more
    cdef object __weakref__

    cdef Span span(self) noexcept
    # A NumPy array over the same addresses. Touch it only if the node is `addressable`.
    cdef object alias(self)


# A contiguous tensor with undefined elements.
cdef Tensor new_tensor(CompNode node, int code, int rank, const int64_t* extents)
# Another view of `base`'s storage. NULL `steps` means contiguous. The caller keeps it in bounds.
cdef Tensor new_view(
    Tensor base, char* data, int rank, const int64_t* extents, const int64_t* steps
)
# A tensor over memory that `owner` keeps alive.
cdef Tensor wrap(
    CompNode node, object owner, char* data, int code, int rank, const int64_t* extents,
    const int64_t* steps, bint writable,
)
# A tensor over the memory of an aligned NumPy array in native byte order.
cdef Tensor over_ndarray(object given, CompNode node)
# A read-only view that repeats `source` as broadcasting does.
cdef Tensor stretched(Tensor source, int rank, const int64_t* extents)
