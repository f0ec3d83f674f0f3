"""The operators and methods that Tensors and Vars share.

Each forwards to the function of the same meaning in `mgrt.ops`, which installs them here.
"""

import numpy as np

from cpython.object cimport PyObject

from mgrt._core.guards cimport Size

cdef extern from *:
    """
    static thread_local PyObject* traced_graph = nullptr;
    """
    PyObject* traced_graph  # borrowed from whoever swapped it in

cdef Py_ssize_t tracing_threads = 0
cdef dict functions = {}
cdef object traced_type = None
cdef tuple NUMPY_TYPES = (np.ndarray, np.generic)
# The ufuncs behind NumPy's operators, which hand over to ours.
cdef dict OPERATOR_UFUNCS = {
    getattr(np, name): name
    for name in """
        add subtract multiply divide floor_divide remainder pow matmul equal not_equal less
        less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor bitwise_left_shift
        bitwise_right_shift
    """.split()
}


cpdef object current_graph():
    """The graph that this thread is tracing, or None."""
    if tracing_threads == 0 or traced_graph == NULL:
        return None
    return <object>traced_graph


cpdef object swap_current_graph(object graph):
    """Makes this thread trace `graph`, which the caller keeps alive. Returns the previous one."""
    global traced_graph, tracing_threads
    previous = current_graph()
    tracing_threads += <int>(graph is not None) - <int>(previous is not None)
    traced_graph = <PyObject*>NULL if graph is None else <PyObject*>graph
    return previous


def install(**implementations) -> None:
    """Gives the operators and methods their functions, by Array API name."""
    functions.update(implementations)


cdef inline bint _is_operand(object value) except -1:
    return isinstance(value, (Array, float, int, Size)) or isinstance(value, NUMPY_TYPES)


def set_traced_type(kind: type) -> None:
    """Names Var, the one subclass whose instances can be weak."""
    global traced_type
    traced_type = kind


cdef inline bint _is_weak(object value) except -1:
    return type(value) is traced_type and value.weak


# Python's operators on numbers give numbers, as `apply` does. A call gives an array, as eagerly.


cdef inline object _unary(str name, object operand):
    return functions[name].apply((operand,)) if _is_weak(operand) else functions[name](operand)


cdef inline object _binary(str name, object left, object right):
    if not (_is_operand(left) and _is_operand(right)):
        return NotImplemented
    if (_is_weak(left) or _is_weak(right)) and name != "matmul":
        return functions[name].apply((left, right))
    return functions[name](left, right)


cdef object _in_place(str name, object target, object other):
    result = _binary(name, target, other)
    # A Python number is immutable, so the statement only rebinds its name.
    if result is NotImplemented or _is_weak(target):
        return result
    store(target, result)
    return target


def store(target: Array, result: Array) -> None:
    """Writes the result of an in-place operation, if NumPy would allow its dtype there."""
    if result.dtype != target.dtype:
        if _rank_of_kind(result.dtype) > _rank_of_kind(target.dtype):
            raise TypeError(f"cannot write a {result.dtype} result into a {target.dtype} array")
        result = functions["astype"](result, target.dtype)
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
        total = 1
        for extent in self.shape:
            total = total * extent
        return total

    @property
    def T(self):
        """A view with the axes in reverse order."""
        return functions["permute_dims"](self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self):
        """A view with the last two axes exchanged."""
        return functions["matrix_transpose"](self)

    def __len__(self):
        if self.ndim == 0:
            raise TypeError("a 0-d array has no length")
        return self.shape[0].__index__()

    def __iter__(self):
        return iter([self[position] for position in range(len(self))])

    def __getitem__(self, key):
        return functions["getitem"](self, key)

    def __setitem__(self, key, value):
        functions["setitem"](self, key, value)

    def __array_namespace__(self, *, api_version: str | None = None):
        return __import__(__name__.partition(".")[0])

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        if method == "__call__" and not options and ufunc in OPERATOR_UFUNCS:
            return _binary(OPERATOR_UFUNCS[ufunc], operands[0], operands[1])
        if "out" in options:
            options["out"] = _on_host(options["out"])
        return getattr(ufunc, method)(*_on_host(operands), **options)

    def reshape(self, *shape):
        """The same elements in another shape: a view where the strides allow."""
        return functions["reshape"](self, _sequence(shape))

    def transpose(self, *axes):
        """A view with the axes in the given order, or reversed."""
        return functions["permute_dims"](self, _sequence(axes)) if axes else self.T

    def astype(self, dtype, *, copy: bool = True):
        """The elements as another dtype."""
        return functions["astype"](self, dtype, copy=copy)

    def copy(self):
        """A contiguous array that shares nothing with this one."""
        return functions["astype"](self, self.dtype, copy=True)

    def sum(self, axis=None, **options):
        """The sum along `axis`."""
        return functions["sum"](self, axis=axis, **options)

    def prod(self, axis=None, **options):
        """The product along `axis`."""
        return functions["prod"](self, axis=axis, **options)

    def mean(self, axis=None, **options):
        """The mean along `axis`."""
        return functions["mean"](self, axis=axis, **options)

    def var(self, axis=None, **options):
        """The variance along `axis`."""
        return functions["var"](self, axis=axis, **options)

    def std(self, axis=None, **options):
        """The standard deviation along `axis`."""
        return functions["std"](self, axis=axis, **options)

    def max(self, axis=None, **options):
        """The largest element along `axis`."""
        return functions["max"](self, axis=axis, **options)

    def min(self, axis=None, **options):
        """The smallest element along `axis`."""
        return functions["min"](self, axis=axis, **options)

    def argmax(self, axis=None, **options):
        """The position of the largest element along `axis`."""
        return functions["argmax"](self, axis=axis, **options)

    def argmin(self, axis=None, **options):
        """The position of the smallest element along `axis`."""
        return functions["argmin"](self, axis=axis, **options)

    def any(self, axis=None, **options):
        """The logical or along `axis`."""
        return functions["any"](self, axis=axis, **options)

    def all(self, axis=None, **options):
        """The logical and along `axis`."""
        return functions["all"](self, axis=axis, **options)

    def __neg__(self):
        return _unary("negative", self)

    def __pos__(self):
        return _unary("positive", self)

    def __abs__(self):
        return _unary("abs", self)

    def __invert__(self):
        return _unary("bitwise_invert", self)

    def __eq__(self, other):
        return _binary("equal", self, other)

    def __ne__(self, other):
        return _binary("not_equal", self, other)

    def __lt__(self, other):
        return _binary("less", self, other)

    def __le__(self, other):
        return _binary("less_equal", self, other)

    def __gt__(self, other):
        return _binary("greater", self, other)

    def __ge__(self, other):
        return _binary("greater_equal", self, other)

    def __add__(self, other):
        return _binary("add", self, other)

    def __radd__(self, other):
        return _binary("add", other, self)

    def __iadd__(self, other):
        return _in_place("add", self, other)

    def __sub__(self, other):
        return _binary("subtract", self, other)

    def __rsub__(self, other):
        return _binary("subtract", other, self)

    def __isub__(self, other):
        return _in_place("subtract", self, other)

    def __mul__(self, other):
        return _binary("multiply", self, other)

    def __rmul__(self, other):
        return _binary("multiply", other, self)

    def __imul__(self, other):
        return _in_place("multiply", self, other)

    def __truediv__(self, other):
        return _binary("divide", self, other)

    def __rtruediv__(self, other):
        return _binary("divide", other, self)

    def __itruediv__(self, other):
        return _in_place("divide", self, other)

    def __floordiv__(self, other):
        return _binary("floor_divide", self, other)

    def __rfloordiv__(self, other):
        return _binary("floor_divide", other, self)

    def __ifloordiv__(self, other):
        return _in_place("floor_divide", self, other)

    def __mod__(self, other):
        return _binary("remainder", self, other)

    def __rmod__(self, other):
        return _binary("remainder", other, self)

    def __imod__(self, other):
        return _in_place("remainder", self, other)

    def __pow__(self, other):
        return _binary("pow", self, other)

    def __rpow__(self, other):
        return _binary("pow", other, self)

    def __ipow__(self, other):
        return _in_place("pow", self, other)

    def __matmul__(self, other):
        return _binary("matmul", self, other)

    def __rmatmul__(self, other):
        return _binary("matmul", other, self)

    def __imatmul__(self, other):
        return _in_place("matmul", self, other)

    def __and__(self, other):
        return _binary("bitwise_and", self, other)

    def __rand__(self, other):
        return _binary("bitwise_and", other, self)

    def __iand__(self, other):
        return _in_place("bitwise_and", self, other)

    def __or__(self, other):
        return _binary("bitwise_or", self, other)

    def __ror__(self, other):
        return _binary("bitwise_or", other, self)

    def __ior__(self, other):
        return _in_place("bitwise_or", self, other)

    def __xor__(self, other):
        return _binary("bitwise_xor", self, other)

    def __rxor__(self, other):
        return _binary("bitwise_xor", other, self)

    def __ixor__(self, other):
        return _in_place("bitwise_xor", self, other)

    def __lshift__(self, other):
        return _binary("bitwise_left_shift", self, other)

    def __rlshift__(self, other):
        return _binary("bitwise_left_shift", other, self)

    def __ilshift__(self, other):
        return _in_place("bitwise_left_shift", self, other)

    def __rshift__(self, other):
        return _binary("bitwise_right_shift", self, other)

    def __rrshift__(self, other):
        return _binary("bitwise_right_shift", other, self)

    def __irshift__(self, other):
        return _in_place("bitwise_right_shift", self, other)


cdef tuple _sequence(tuple items):
    """Takes `f(2, 3)` and `f((2, 3))` alike."""
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], (tuple, list)) else items


cdef tuple _on_host(tuple operands):
    return tuple([np.asarray(item) if isinstance(item, Array) else item for item in operands])
