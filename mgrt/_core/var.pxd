cimport cython

from mgrt._core.array cimport Array
from mgrt._core.graph cimport Block, Graph, Value


@cython.final
@cython.trashcan(True)
cdef class Var(Array):
    # A mutable handle on immutable values. A root holds its latest value. A view holds the way to
    # derive its value from its parent's, and is derived again after a write.
    cdef readonly Graph graph
    cdef Value held
    cdef Block home             # the block that it was made in
    cdef bint is_weak
    cdef object number          # the Python number, if it is a literal one

    cdef public object _size       # an int or Size, if it is a Python int that can serve as one
    cdef public object _strides    # those of the Tensor that it stands for, if they are known
    cdef public object _read_only  # None, or a phrase for what it is that cannot be written
    cdef readonly bint _assumed_contiguous  # this root's strides decided whether a reshape aliases

    cdef object lender          # the writable NumPy array that this root has a snapshot of
    cdef bint borrows           # whether its root may have a lender

    cdef Var parent             # None for a root
    cdef object primitive
    cdef tuple attributes
    cdef Value derived_from     # the parent's value that `held` was derived from
    cdef long epoch             # the graph's, when `held` was last known to be current

    cdef Value read(self)


cdef Var new_var(Value value)
cdef Var new_view(Var parent, object primitive, tuple attributes)
cpdef Var as_var(object operand, Graph graph=*)
# The graph that an operation on these belongs to, or None if it runs at once.
cpdef Graph graph_of(object operands)
# `var` as `dtype`. A Python int that does not fit raises OverflowError.
cdef Value converted(Var var, object dtype)
