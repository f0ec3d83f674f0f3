"""Questions about run-time sizes, and the guards that keep their answers true.

A trace answers from the sizes of the call that caused it (the hints), and records a guard. A call
that fails a guard gets another variant. An explicit graph has no hints: it can only assume what an
operator requires, and checks that when it is replayed with real sizes. Saving traces with
made-up hints, which answer questions but need not meet what operators require.
"""

cimport cython

import operator

import numpy as np

from mgrt._core.sizes cimport Expr

from mgrt._core.errors import GraphError
from mgrt._core.sizes import maximum, minimum, nonnegative, product, substitute, symbols_of


class TraceError(GraphError):
    """A program that cannot be traced, whatever the shapes of its arguments."""


@cython.final
cdef class SizeContext:
    """The symbols of one graph, and what has been taken for granted about them."""

    def __init__(self, hints: dict | None = None, *, bint trusting=False):
        self.trusting = trusting
        self.hints = {} if hints is None else dict(hints)
        self.symbols = list(self.hints)
        self.guards = []
        self.guarded = set()
        self.assumptions = []
        self.unions = {}

    cdef bint has_dynamic(self) noexcept:
        return len(self.symbols) > len(self.hints)

    cdef object hint(self, object dim):
        """The value of `dim` in the call being traced, or None."""
        if type(dim) is not Expr:
            return dim
        value = substitute(dim, self.hints)
        return None if type(value) is Expr else value

    cdef int guard(self, object dim) except -1:
        if dim not in self.guarded and not nonnegative(dim):
            self.guarded.add(dim)
            self.guards.append(dim)
        return 0

    cpdef bint holds(self, object dim) except -1:
        """Whether `dim >= 0`. The answer is guarded."""
        if type(dim) is not Expr:
            return dim >= 0
        cdef bint answer
        value = self.hint(dim)
        if value is not None:
            answer = value >= 0
            self.guard(dim if answer else -1 - dim)
            return answer
        if nonnegative(dim):
            return True
        if nonnegative(-1 - dim):
            return False
        raise _unknown(self, dim, f"whether {dim} >= 0")

    cpdef bint equal(self, object left, object right) except -1:
        """Whether two Dims are equal. The answer is guarded."""
        if left == right:
            return True
        difference = left - right
        if _never_zero(difference):
            return False
        value = self.hint(difference)
        if value is None:
            raise _unknown(self, difference, f"whether {left} == {right}")
        if value == 0:
            self.guard(difference)
            self.guard(-difference)
            return True
        self.guard(maximum(difference, -difference) - 1)
        return False

    cpdef bint require(self, object dim) except -1:
        """`holds`, but what cannot be known yet is assumed."""
        hinted = not self.trusting and self.hint(dim) is not None
        if hinted or nonnegative(dim) or nonnegative(-1 - dim):
            return self.holds(dim)
        self.assumptions.append(dim)
        return True

    cpdef bint require_equal(self, object left, object right) except -1:
        """`equal`, but what cannot be known yet is assumed."""
        if left == right:
            return True
        if not self.trusting and self.hint(left - right) is not None:
            return self.equal(left, right)
        return self.require(left - right) and self.require(right - left)

    cpdef object specialize(self, object dim):
        """The value of a Dim, which from now on is the only one that the trace serves."""
        value = self.hint(dim)
        if value is None or (self.trusting and type(dim) is Expr):
            raise _unknown(self, dim, f"the size {dim}")
        self.equal(dim, value)
        return value

    cpdef object wrap(self, object dim):
        """A Dim as user code sees it: an int or a Size."""
        if type(dim) is not Expr:
            return dim
        cdef Size size = Size.__new__(Size)
        size.dim, size.context = dim, self
        return size

    cdef tuple settle(self, tuple dims):
        """`dims`, with an exact 1 for each that is 1 now: only that broadcasts."""
        for dim in dims:
            if type(dim) is Expr and (self.hints.get(dim) or self.hint(dim)) == 1:
                self.equal(dim, 1)
                dims = tuple([1 if other == dim else other for other in dims])
        return dims

    def stretches(self, old: int | Expr, new: int | Expr) -> bool:
        """Whether an axis of size `old` can be broadcast to `new`."""
        return old == 1 or self.require_equal(old, new)

    def broadcast(self, *shapes: tuple) -> tuple:
        """The shape that all of `shapes` broadcast to."""
        cdef list result = []
        cdef Py_ssize_t axis
        for shape in shapes:
            result[:0] = [1] * (len(shape) - len(result))
            for axis, dim in enumerate(self.settle(tuple(shape)), len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = dim
                elif not self.stretches(dim, result[axis]):
                    listed = " and ".join([str(each) for each in shapes])
                    raise GraphError(f"the shapes {listed} do not broadcast together")
                elif type(dim) is not Expr and dim != 1:
                    result[axis] = dim
        return tuple(result)


cdef bint _never_zero(object dim) except -1:
    return nonnegative(dim - 1) or nonnegative(-1 - dim)


cdef object _unknown(SizeContext sizes, object dim, str question):
    if any([each in sizes.symbols and each not in sizes.hints for each in symbols_of(dim)]):
        return TraceError(
            f"{question} depends on the data: compute with x.shape[0], not len(x), "
            "and branch with mgrt.cond"
        )
    return TraceError(
        f"{question} is not known until the graph runs; "
        "give the input a fixed size, or use mgrt.compile, which traces with real sizes"
    )


# What NumPy's operators turn into when an array or a NumPy scalar is on the left of a Size.
cdef dict REFLECTED = {
    np.add: "__radd__",
    np.subtract: "__rsub__",
    np.multiply: "__rmul__",
    np.true_divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__",
    np.remainder: "__rmod__",
}


@cython.final
cdef class Size:
    """A run-time size, as found in `Var.shape`. It behaves as an int.

    Arithmetic stays symbolic. A comparison guards its answer, and `int()` pins the value.
    """

    def __add__(self, other):
        return _combine(operator.add, self, other, self)

    def __radd__(self, other):
        return _combine(operator.add, other, self, self)

    def __sub__(self, other):
        return _combine(operator.sub, self, other, self)

    def __rsub__(self, other):
        return _combine(operator.sub, other, self, self)

    def __mul__(self, other):
        return _combine(operator.mul, self, other, self)

    def __rmul__(self, other):
        return _combine(operator.mul, other, self, self)

    def __floordiv__(self, other):
        return _combine(operator.floordiv, self, other, self)

    def __rfloordiv__(self, other):
        return _combine(operator.floordiv, other, self, self)

    def __mod__(self, other):
        return _combine(operator.mod, self, other, self)

    def __rmod__(self, other):
        return _combine(operator.mod, other, self, self)

    def __divmod__(self, other):
        return self // other, self % other

    def __rdivmod__(self, other):
        return other // self, other % self

    def __truediv__(self, other):
        return _lift(self) / other

    def __rtruediv__(self, other):
        return other / _lift(self)

    def __pow__(self, other, modulus=None):
        if type(other) is int and other >= 0:
            return self.context.wrap(product([self.dim] * other))
        return _lift(self) ** (float(other) if type(other) is int else other)

    def __rpow__(self, other, modulus=None):
        return other ** (self.__index__() if type(other) is int else _lift(self))

    def __neg__(self):
        return self.context.wrap(-self.dim)

    def __pos__(self):
        return self

    def __abs__(self):
        return self.context.wrap(maximum(self.dim, -self.dim))

    def __eq__(self, other):
        if _is_integer(other):
            return self.context.equal(self.dim, as_dim(other))
        return self.__index__() == other if _is_real(other) else NotImplemented

    def __ge__(self, other):
        return _compare(self, other, 1, 0, operator.ge)

    def __gt__(self, other):
        return _compare(self, other, 1, 1, operator.gt)

    def __le__(self, other):
        return _compare(self, other, -1, 0, operator.le)

    def __lt__(self, other):
        return _compare(self, other, -1, 1, operator.lt)

    def __bool__(self):
        return not self.context.equal(self.dim, 0)

    def __index__(self):
        return self.context.specialize(self.dim)

    def __int__(self):
        return self.__index__()

    def __float__(self):
        return float(self.__index__())

    def __hash__(self):
        return hash(self.__index__())

    def __repr__(self):
        return repr(self.dim)

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        if method == "__call__" and not options and ufunc in REFLECTED and operands[1] is self:
            return getattr(self, REFLECTED[ufunc])(operands[0])
        pinned = [int(operand) if type(operand) is Size else operand for operand in operands]
        return getattr(ufunc, method)(*pinned, **options)


cdef bint _is_integer(object value) except -1:
    return isinstance(value, (int, Size, Expr, np.integer))


cdef bint _is_real(object value) except -1:
    return isinstance(value, (float, np.floating))


cdef object _lift(Size size):
    return size.context.graph.lift(size)


cdef object _combine(object operation, object left, object right, Size size):
    other = right if left is size else left
    if _is_integer(other):
        divides = operation is operator.floordiv or operation is operator.mod
        if divides and right is size and size.context.hint(size.dim) == 0:
            right = size.__index__()  # so that this raises, as it does for an int
        return size.context.wrap(operation(as_dim(left), as_dim(right)))
    if _is_real(other) or hasattr(other, "dtype"):
        return operation(_lift(size), right) if left is size else operation(left, _lift(size))
    return NotImplemented


cdef object _compare(Size size, object other, int sign, int margin, object operation):
    if _is_integer(other):
        return size.context.holds(sign * (size.dim - as_dim(other)) - margin)
    return operation(size.__index__(), other) if _is_real(other) else NotImplemented


cpdef object as_dim(object size):
    """The Dim for an int, a NumPy integer, a Size, an Expr or a traced Python int."""
    if type(size) is int or type(size) is Expr:
        return size
    size = as_size(size)
    return (<Size>size).dim if type(size) is Size else size


def as_size(size: object) -> int | Size:
    """The int or Size for an int, a NumPy integer, a Size or a traced Python int."""
    if type(size) is int or type(size) is Size:
        return size
    traced = getattr(size, "_size", None)
    return operator.index(size) if traced is None else traced


cdef object _choose(object choice, object left, object right):
    left, right = as_size(left), as_size(right)
    dim = choice(as_dim(left), as_dim(right))
    if type(dim) is not Expr:
        return dim
    return (<Size>(left if type(left) is Size else right)).context.wrap(dim)


def size_min(left: int | Size, right: int | Size) -> int | Size:
    """The smaller of two sizes, without a guard."""
    return _choose(minimum, left, right)


def size_max(left: int | Size, right: int | Size) -> int | Size:
    """The larger of two sizes, without a guard."""
    return _choose(maximum, left, right)
