cdef class Array:
    # The base of `Tensor` and `Var`: their operators and methods. A subclass provides `dims`,
    # `shape`, `dtype`, `ndim` and `_assign`.
    pass
