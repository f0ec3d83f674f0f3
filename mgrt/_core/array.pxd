cdef Py_ssize_t tracing_threads


cdef class Array:
    # The base of `Tensor` and `Var`: their operators and methods. A subclass provides `dims`,
    # `shape`, `dtype`, `ndim` and `_assign`.
    pass


# The graph that this thread is tracing, or None.
cpdef object current_graph()

# Sets it, and returns what it was.
cpdef object swap_current_graph(object graph)


cdef inline bint is_tracing() noexcept:
    return tracing_threads != 0 and current_graph() is not None
