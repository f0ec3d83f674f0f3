"""The operators and methods that Tensors and Vars share.

Each forwards to the function of the same meaning in `mgrt.ops`, which it finds on first use.
"""

cimport cython

from mgrt._core.guards cimport Size
from mgrt._core.tuples cimport one_or_many

import numpy as np

from mgrt._core import hooks, numpy_names
from mgrt._core.numpy_calls import call_function, call_ufunc
from mgrt._core.sizes import product

API_VERSIONS: tuple[str, ...] = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

cdef dict slots = {}
cdef object traced_type = None
cdef tuple HOST_TYPES = (np.ndarray, np.generic, list, tuple)


@cython.final
@cython.internal
cdef class Slot:
    """Where a function is kept, so that an operator finds it without a look-up."""

    cdef str name
    cdef object function  # this object itself, until the first call

    def __cinit__(self, str name):
        self.name, self.function, slots[name] = name, self, self

    def __call__(self, *arguments, **keywords):
        return self.load()(*arguments, **keywords)

    cdef object load(self):
        if self.function is self:
            self.function = hooks.operator(self.name)
        return self.function


cdef Slot ABS = Slot("abs"), ADD = Slot("add"), ALL = Slot("all"), ANY = Slot("any")
cdef Slot ARGMAX = Slot("argmax"), ARGMIN = Slot("argmin")
cdef Slot ASTYPE = Slot("astype"), BITWISE_AND = Slot("bitwise_and")
cdef Slot BITWISE_INVERT = Slot("bitwise_invert"), BITWISE_LEFT_SHIFT = Slot("bitwise_left_shift")
cdef Slot BITWISE_OR = Slot("bitwise_or"), BITWISE_RIGHT_SHIFT = Slot("bitwise_right_shift")
cdef Slot BITWISE_XOR = Slot("bitwise_xor"), DIVIDE = Slot("divide"), EQUAL = Slot("equal")
cdef Slot FLOOR_DIVIDE = Slot("floor_divide"), GETITEM = Slot("getitem"), GREATER = Slot("greater")
cdef Slot GREATER_EQUAL = Slot("greater_equal"), LESS = Slot("less")
cdef Slot LESS_EQUAL = Slot("less_equal"), MATMUL = Slot("matmul")
cdef Slot MATRIX_TRANSPOSE = Slot("matrix_transpose"), MAX = Slot("max"), MEAN = Slot("mean")
cdef Slot MIN = Slot("min"), MULTIPLY = Slot("multiply"), NEGATIVE = Slot("negative")
cdef Slot NOT_EQUAL = Slot("not_equal"), PERMUTE_DIMS = Slot("permute_dims")
cdef Slot POSITIVE = Slot("positive"), POW = Slot("pow")
cdef Slot PROD = Slot("prod"), REMAINDER = Slot("remainder"), RESHAPE = Slot("reshape")
cdef Slot SETITEM = Slot("setitem"), STD = Slot("std")
cdef Slot ARGSORT = Slot("argsort"), CLIP = Slot("clip"), CUMULATIVE_SUM = Slot("cumulative_sum")
cdef Slot NONZERO = Slot("nonzero"), REPEAT = Slot("repeat"), ROUND = Slot("round")
cdef Slot SQUEEZE = Slot("squeeze"), SWAPAXES = Slot("swapaxes")
cdef Slot SUBTRACT = Slot("subtract"), SUM = Slot("sum"), VAR = Slot("var")

cdef dict OPERATOR_UFUNCS = {ufunc: slots[name] for ufunc, name in numpy_names.OPERATORS.items()}


cdef inline bint _is_operand(object value) except -1:
    return isinstance(value, (Array, float, int, Size)) or isinstance(value, HOST_TYPES)


def set_traced_type(kind: type) -> None:
    """Names Var, the one subclass whose instances can be weak."""
    global traced_type
    traced_type = kind


cdef inline bint _is_weak(object value) except -1:
    return type(value) is traced_type and value.weak


# Python's operators on numbers give numbers, by `_operate`. A call gives an array, as eagerly.


cdef inline object _unary(Slot slot, object operand):
    if _is_weak(operand):
        return traced_type._operate(slot.load(), (operand,))
    return slot.function(operand)


cdef inline object _binary(Slot slot, object left, object right):
    # One of the two is an Array, so they need no check if they have the same type.
    if type(left) is not type(right) and not (_is_operand(left) and _is_operand(right)):
        return NotImplemented
    if (_is_weak(left) or _is_weak(right)) and slot is not MATMUL:
        return traced_type._operate(slot.load(), (left, right))
    return slot.function(left, right)


cdef inline object _along(Slot slot, object x, object axis, object keepdims):
    if keepdims is not False:
        return slot.function(x, axis, keepdims=keepdims)
    return slot.function(x) if axis is None else slot.function(x, axis)


cdef inline object _total(Slot slot, object x, object axis, object dtype, object keepdims):
    if dtype is None:
        return _along(slot, x, axis, keepdims)
    return slot.function(x, axis, dtype, keepdims=keepdims)


cdef object _in_place(Slot slot, object target, object other):
    if type(target) is not traced_type and slot is not MATMUL:
        if slot.load()._updated(target, other):
            return target
    result = _binary(slot, target, other)
    # A Python number is immutable, so the statement only rebinds its name.
    if result is NotImplemented or _is_weak(target):
        return result
    if type(target) is traced_type or not target._took(result):
        store(target, result)
    return target


def store(target: Array, result: Array) -> None:
    """Writes the result of an in-place operation, if NumPy would allow its dtype there."""
    if result.dtype != target.dtype:
        if _rank_of_kind(result.dtype) > _rank_of_kind(target.dtype):
            raise TypeError(f"cannot write a {result.dtype} result into a {target.dtype} array")
        result = ASTYPE.function(result, target.dtype)
    if type(target) is not type(result):
        target = result.graph.lift(target)
    target._assign(result)


cdef int _rank_of_kind(object dtype) except -1:
    kind = dtype.kind
    return "bui".index(kind) if kind in "bui" else 3


cdef class Array:
    """The base of Tensor and Var."""

    @property
    def weak(self) -> bool:
        """Whether it stands for a Python number, and so takes the dtype of the array it meets."""
        return False

    @property
    def size(self):
        """The number of elements."""
        return product(self.shape)

    @property
    def T(self):
        """A view with the axes in reverse order."""
        return PERMUTE_DIMS.function(self, None)

    @property
    def mT(self):
        """A view with the last two axes exchanged."""
        return MATRIX_TRANSPOSE.function(self)

    def __complex__(self):
        return complex(float(self))

    def __round__(self, ndigits=None):
        if ndigits is None or _is_weak(self):  # Python's result is a number
            return round(self.item(), ndigits)
        return self.round(ndigits)

    def __contains__(self, value):
        return bool(ANY.function(EQUAL.function(self, value)))

    def __len__(self):
        if self.ndim == 0:
            raise TypeError("a 0-d array has no length")
        return self.shape[0].__index__()

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key):
        return GETITEM.function(self, key)

    def __setitem__(self, key, value):
        SETITEM.function(self, key, value)

    def __array_namespace__(self, *, api_version: str | None = None):
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"mgrt has the Array API versions {API_VERSIONS}, not {api_version!r}")
        return __import__(__name__.partition(".")[0])

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        slot = OPERATOR_UFUNCS.get(ufunc)
        if slot is not None and method == "__call__" and not options:
            return _binary(<Slot>slot, operands[0], operands[1])
        return call_ufunc(Array, getattr(ufunc, method), operands, options)

    def __array_function__(self, function, types, arguments, options):
        if traced_type in types:
            return NotImplemented  # the Var answers
        return call_function(Array, function, types, arguments, options)

    def reshape(self, *shape):
        """The same elements in another shape: a view where the strides allow."""
        return RESHAPE.function(self, one_or_many(shape))

    def transpose(self, *axes):
        """A view with the axes in the given order, or reversed."""
        given = axes and axes[0] is not None
        return PERMUTE_DIMS.function(self, one_or_many(axes) if given else None)

    def swapaxes(self, axis1, axis2):
        """A view with two axes exchanged."""
        return SWAPAXES.function(self, axis1, axis2)

    def squeeze(self, axis=None):
        """A view without the given axes of size 1, or without all."""
        return SQUEEZE.function(self, axis)

    def ravel(self):
        """The elements as a vector: a view where the strides allow."""
        return RESHAPE.function(self, -1)

    def flatten(self):
        """A copy of the elements as a vector."""
        return self.copy().ravel()

    def repeat(self, repeats, axis=None):
        """Each element so many times."""
        return REPEAT.function(self, repeats, axis)

    def item(self):
        """The only element, as a Python number."""
        return self.numpy().item()

    def tolist(self):
        """The elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def fill(self, value) -> None:
        """Writes `value` to every element."""
        self[...] = value

    def clip(self, min=None, max=None):
        """The elements held between two bounds."""
        return CLIP.function(self, min, max)

    def round(self, decimals=0):
        """The elements rounded to so many decimals, ties to even."""
        return ROUND.function(self, decimals)

    def astype(self, dtype, *, copy: bool = True):
        """The elements as another dtype."""
        return ASTYPE.function(self, dtype) if copy else ASTYPE.function(self, dtype, copy=False)

    def copy(self):
        """A contiguous array that shares nothing with this one."""
        return ASTYPE.function(self, self.dtype)

    def sum(self, axis=None, *, dtype=None, keepdims=False):
        """The sum along `axis`."""
        return _total(SUM, self, axis, dtype, keepdims)

    def prod(self, axis=None, *, dtype=None, keepdims=False):
        """The product along `axis`."""
        return _total(PROD, self, axis, dtype, keepdims)

    def mean(self, axis=None, *, dtype=None, keepdims=False):
        """The mean along `axis`."""
        return _total(MEAN, self, axis, dtype, keepdims)

    def var(self, axis=None, *, correction=0.0, keepdims=False):
        """The variance along `axis`."""
        return VAR.function(self, axis=axis, correction=correction, keepdims=keepdims)

    def std(self, axis=None, *, correction=0.0, keepdims=False):
        """The standard deviation along `axis`."""
        return STD.function(self, axis=axis, correction=correction, keepdims=keepdims)

    def max(self, axis=None, *, keepdims=False):
        """The largest element along `axis`."""
        return _along(MAX, self, axis, keepdims)

    def min(self, axis=None, *, keepdims=False):
        """The smallest element along `axis`."""
        return _along(MIN, self, axis, keepdims)

    def argmax(self, axis=None, *, keepdims=False):
        """The position of the largest element along `axis`."""
        return _along(ARGMAX, self, axis, keepdims)

    def argmin(self, axis=None, *, keepdims=False):
        """The position of the smallest element along `axis`."""
        return _along(ARGMIN, self, axis, keepdims)

    def any(self, axis=None, *, keepdims=False):
        """The logical or along `axis`."""
        return _along(ANY, self, axis, keepdims)

    def all(self, axis=None, *, keepdims=False):
        """The logical and along `axis`."""
        return _along(ALL, self, axis, keepdims)

    def cumsum(self, axis=None, *, dtype=None):
        """The running sums along `axis`, or of the flattened array."""
        return CUMULATIVE_SUM.function(self.ravel() if axis is None else self, axis, dtype)

    def argsort(self, axis=-1):
        """The indices that sort it along `axis`."""
        return ARGSORT.function(self, axis)

    def nonzero(self):
        """The indices of the nonzero elements, as a vector for each axis."""
        return NONZERO.function(self)

    def __neg__(self):
        return _unary(NEGATIVE, self)

    def __pos__(self):
        return _unary(POSITIVE, self)

    def __abs__(self):
        return _unary(ABS, self)

    def __invert__(self):
        return _unary(BITWISE_INVERT, self)

    def __eq__(self, other):
        return _binary(EQUAL, self, other)

    def __ne__(self, other):
        return _binary(NOT_EQUAL, self, other)

    def __lt__(self, other):
        return _binary(LESS, self, other)

    def __le__(self, other):
        return _binary(LESS_EQUAL, self, other)

    def __gt__(self, other):
        return _binary(GREATER, self, other)

    def __ge__(self, other):
        return _binary(GREATER_EQUAL, self, other)

    def __add__(self, other):
        return _binary(ADD, self, other)

    def __radd__(self, other):
        return _binary(ADD, other, self)

    def __iadd__(self, other):
        return _in_place(ADD, self, other)

    def __sub__(self, other):
        return _binary(SUBTRACT, self, other)

    def __rsub__(self, other):
        return _binary(SUBTRACT, other, self)

    def __isub__(self, other):
        return _in_place(SUBTRACT, self, other)

    def __mul__(self, other):
        return _binary(MULTIPLY, self, other)

    def __rmul__(self, other):
        return _binary(MULTIPLY, other, self)

    def __imul__(self, other):
        return _in_place(MULTIPLY, self, other)

    def __truediv__(self, other):
        return _binary(DIVIDE, self, other)

    def __rtruediv__(self, other):
        return _binary(DIVIDE, other, self)

    def __itruediv__(self, other):
        return _in_place(DIVIDE, self, other)

    def __floordiv__(self, other):
        return _binary(FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other):
        return _binary(FLOOR_DIVIDE, other, self)

    def __ifloordiv__(self, other):
        return _in_place(FLOOR_DIVIDE, self, other)

    def __mod__(self, other):
        return _binary(REMAINDER, self, other)

    def __rmod__(self, other):
        return _binary(REMAINDER, other, self)

    def __imod__(self, other):
        return _in_place(REMAINDER, self, other)

    def __divmod__(self, other):
        return self // other, self % other

    def __rdivmod__(self, other):
        return other // self, other % self

    def __pow__(self, other):
        return _binary(POW, self, other)

    def __rpow__(self, other):
        return _binary(POW, other, self)

    def __ipow__(self, other):
        return _in_place(POW, self, other)

    def __matmul__(self, other):
        return _binary(MATMUL, self, other)

    def __rmatmul__(self, other):
        return _binary(MATMUL, other, self)

    def __imatmul__(self, other):
        return _in_place(MATMUL, self, other)

    def __and__(self, other):
        return _binary(BITWISE_AND, self, other)

    def __rand__(self, other):
        return _binary(BITWISE_AND, other, self)

    def __iand__(self, other):
        return _in_place(BITWISE_AND, self, other)

    def __or__(self, other):
        return _binary(BITWISE_OR, self, other)

    def __ror__(self, other):
        return _binary(BITWISE_OR, other, self)

    def __ior__(self, other):
        return _in_place(BITWISE_OR, self, other)

    def __xor__(self, other):
        return _binary(BITWISE_XOR, self, other)

    def __rxor__(self, other):
        return _binary(BITWISE_XOR, other, self)

    def __ixor__(self, other):
        return _in_place(BITWISE_XOR, self, other)

    def __lshift__(self, other):
        return _binary(BITWISE_LEFT_SHIFT, self, other)

    def __rlshift__(self, other):
        return _binary(BITWISE_LEFT_SHIFT, other, self)

    def __ilshift__(self, other):
        return _in_place(BITWISE_LEFT_SHIFT, self, other)

    def __rshift__(self, other):
        return _binary(BITWISE_RIGHT_SHIFT, self, other)

    def __rrshift__(self, other):
        return _binary(BITWISE_RIGHT_SHIFT, other, self)

    def __irshift__(self, other):
        return _in_place(BITWISE_RIGHT_SHIFT, self, other)
