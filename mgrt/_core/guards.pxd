cimport cython


@cython.final
cdef class SizeContext:
    cdef readonly list symbols
    cdef readonly dict hints      # each symbol's value in the call being traced
    cdef readonly list guards     # Dims that are at least 0 in every call that the trace serves
    cdef set guarded
    cdef readonly list assumptions  # required without a hint, and not yet claimed by an operator
    cdef readonly dict unions     # the dynamic Dims of which a Dim is the broadcast
    cdef readonly bint trusting   # the hints are made up: they answer questions, and no more
    cdef readonly object graph    # the graph that it belongs to, once there is one

    # Whether it has symbols that no argument gives.
    cdef bint has_dynamic(self) noexcept
    cdef object hint(self, object dim)
    cdef int guard(self, object dim) except -1
    cpdef bint holds(self, object dim) except -1
    cpdef bint equal(self, object left, object right) except -1
    cpdef bint require(self, object dim) except -1
    cpdef bint require_equal(self, object left, object right) except -1
    cpdef object specialize(self, object dim)
    cpdef object wrap(self, object dim)
    cdef tuple settle(self, tuple dims)


@cython.final
cdef class Size:
    cdef readonly object dim      # a `sizes.Expr`
    cdef readonly SizeContext context


cpdef object as_dim(object size)
