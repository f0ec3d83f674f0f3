# The graph proper: immutable values in single-assignment form. Users hold `var.Var` handles.

cdef class Graph
cdef class Operator


cdef class Value:
    cdef readonly long id             # unique in its graph
    cdef readonly tuple dims          # of int or `sizes.Expr`
    cdef readonly object dtype
    cdef readonly Operator op
    cdef readonly int index           # its position in `op.outputs`


cdef class Block:
    # The body of a control-flow operator, which has it among its attributes. The operator's inputs
    # include every outer value that the block reads or returns, other than constants.
    cdef readonly Block parent        # None when directly in the graph
    cdef readonly tuple results       # of Value; set when the block is closed


cdef class Operator:
    cdef readonly long id             # ascending in insertion order, so inputs come first
    cdef readonly object primitive
    cdef readonly tuple inputs        # of Value
    cdef readonly tuple attributes    # hashable; a size among them is an int or an Expr
    cdef readonly tuple outputs       # of Value
    cdef readonly Graph graph
    cdef readonly Block block         # None at the top level, and for every constant


cdef class Graph:
    cdef readonly long id
    cdef readonly object sizes        # its `guards.SizeContext`
    cdef readonly Block block         # where operators are being inserted

    # Returns the outputs of an equal operator if there is one; a bad shape raises GraphError.
    cpdef tuple insert(self, object primitive, tuple inputs, tuple attributes)
