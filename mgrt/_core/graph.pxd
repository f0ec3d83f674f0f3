# The graph proper: immutable values in single-assignment form. Users hold `var.Var` handles.
#
# An operator and its outputs refer to each other, so only the cycle collector frees them, one at
# a time. That is why freeing a long chain does not recurse. The collector also visits them all
# several times while a large graph grows, so most operators are two objects and own no tuple.

cimport cython

from mgrt._core.guards cimport SizeContext

cdef class Graph
cdef class Operator


cdef class Value:
    cdef readonly long id             # unique in its graph
    cdef readonly tuple dims          # of int or `sizes.Expr`
    cdef readonly object dtype
    cdef readonly Operator op
    cdef readonly int index           # its position in `op.outputs`
    cdef public bint checkpoint       # recomputation may start from it
    cdef readonly object given_name   # None if it goes by its operator's


cdef class Scope:
    # What the `with` blocks around an insertion said. Immutable, and shared by its operators.
    cdef readonly object priority     # an int, or None if none was asked for
    cdef readonly tuple trackers      # outermost first
    cdef readonly Operator forward    # the operator whose gradient is being built, or None


cdef class Block:
    # The body of a control-flow operator, which has it among its attributes. The operator's inputs
    # include every outer value that the block reads or returns, other than constants.
    cdef readonly Block parent        # None when directly in the graph
    cdef readonly tuple results       # of Value; set when the block is closed
    cdef readonly list operators      # in insertion order
    cdef readonly dict overwritten    # id -> (Var, earlier Value), for outer Vars written in it
    cdef dict inserted                # its operators, by a hash of what makes two of them equal
    cdef bint entered


@cython.final
cdef class Operator:
    cdef readonly long id             # ascending in insertion order, so inputs come first
    cdef readonly object primitive
    cdef Value left, right            # its inputs, if it has one or two
    cdef tuple all_inputs             # otherwise
    cdef readonly tuple attributes    # hashable; a size among them is an int or an Expr
    cdef int operand_count            # an equal operator has the primitive, so many of the inputs,
    cdef object detail                # and this, which stands for the attributes
    cdef Value output                 # if it has just one
    cdef tuple all_outputs            # otherwise
    cdef readonly Graph graph
    cdef readonly Block block         # None at the top level, and for every input and constant
    cdef readonly tuple assumptions   # Dims taken to be at least 0 for want of hints
    cdef readonly tuple dependencies  # of Value: computed whenever it is. They may be newer.
    cdef readonly Scope scope
    cdef object code                  # the user's code that inserted it, or its place, or None
    cdef int instruction              # a byte offset in `code`


cdef class Graph:
    cdef readonly long id
    cdef readonly SizeContext sizes
    cdef readonly Block block         # where operators are being inserted
    cdef readonly list operators      # those of the top level, in insertion order
    cdef public object device         # the node that it will run on, if that is known
    cdef public Operator replaying    # the operator whose source line and scope new ones take
    cdef public object on_insert      # None, or called with each top-level operator; may refuse it
    cdef public bint finished         # its trace is over, so its Vars are of no more use
    cdef dict inserted                # as in a Block, and constants by their `Constant`
    cdef dict scopes                  # thread id -> Scope, for the threads that are in one
    cdef dict literals                # (number, dtype) -> Value
    cdef long next_id
    cdef long epoch                   # changes whenever a view may need to be derived again
    cdef object __weakref__

    # Returns the outputs of an equal operator if there is one; a bad shape raises GraphError.
    cpdef tuple insert(self, object primitive, tuple inputs, tuple attributes)

    cdef Operator check(self, object primitive, tuple inputs, tuple attributes)
    cdef Scope scope(self)

    # The parts of `insert`, for callers that know the result's type: a list of (dims, dtype).
    cdef Operator find(self, object primitive, tuple inputs, object detail)
    cdef Operator append(
        self, object primitive, tuple inputs, tuple attributes, list types, Block block
    )
    cdef int share(self, Operator op, tuple inputs, object detail) except -1  # lets `find` find it

    cpdef int check_visible(self, Value value) except -1
    cpdef Value add_constant(self, object constant)
    cdef Value literal(self, object number, object dtype)
