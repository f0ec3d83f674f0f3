cdef class Array:
    # The base of `Tensor` and `Var`: their operators and methods. A subclass provides `dims`,
    # `shape`, `dtype`, `ndim` and `_assign`.
    pass


# The graph that this thread is tracing, or None. It costs one load when no thread is tracing.
cpdef object current_graph()

# Sets it, and returns what it was.
cpdef object swap_current_graph(object graph)
