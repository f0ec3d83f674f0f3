"""Eager calls that need no Python frame, though their functions are written in Python."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t

from mgrt._core.array cimport current_graph
from mgrt._core.container cimport run_operator
from mgrt._core.dtypes cimport numpy_dtype
from mgrt._core.layout cimport MAX_RANK, Axes
from mgrt._core.tensor cimport Tensor, new_tensor, new_view
from mgrt._core.vectorcall cimport call_by_vector, enable_vectorcall, positional_count

from functools import update_wrapper
from inspect import CO_VARARGS

cdef extern from "Python.h":
    object forward "PyObject_Vectorcall" (object, PyObject**, size_t, PyObject*)

cdef extern from "numpy/arrayobject.h":
    int pack "PyArray_Pack" (cnp.dtype, void*, object) except -1

cdef extern from *:
    bint multiply_overflows "__builtin_mul_overflow" (int64_t, int64_t, int64_t*) nogil

cnp.import_array()

cdef tuple NUMERIC = ("Array", "ArrayLike", "float")


@cython.final
cdef class Fused:
    """A function with one array for a result, which runs on Tensors as one cached program.

    Tensors and Python floats are the program's operands, and so are ints and bools where the
    parameter is annotated as an array or a float. Any other argument is part of the program's key,
    so it should take few values, as an axis does. A call that is traced, or has an argument that
    can be neither, goes to the function itself.
    """

    cdef void* vectorcall
    cdef object function
    cdef readonly str name
    cdef tuple positional  # the names of the parameters, ending with that of `*arguments`
    cdef frozenset numeric  # those that take numbers as operands
    cdef dict __dict__

    def __init__(self, function):
        self.function, self.name = function, function.__name__.lstrip("_")
        code = function.__code__
        rest = code.co_argcount + code.co_kwonlyargcount
        self.positional = code.co_varnames[: code.co_argcount] + (
            code.co_varnames[rest] if code.co_flags & CO_VARARGS else None,
        )
        self.numeric = frozenset(
            [name for name, kind in function.__annotations__.items() if kind in NUMERIC]
        )
        update_wrapper(self, function)
        enable_vectorcall(self, &self.vectorcall, _call_fused)

    def __call__(self, *arguments):
        return call_by_vector(self, arguments, NULL)

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return f"<function {self.name}>"

    def apply(self, tuple operands not None, tuple key not None):
        """Calls the function. `key` has the keywords, then each argument or `...` for operands."""
        given = iter(operands)
        names, *values = [next(given) if item is Ellipsis else item for item in key]
        first = len(values) - len(names)
        return self.function(*values[:first], **dict(zip(names, values[first:])))


cdef inline bint _is_operand(
    Fused fused, object value, Py_ssize_t position, Py_ssize_t count, tuple names
) except -1:
    """Whether one of `count` arguments, of which the last have `names`, is an operand."""
    if type(value) is not int and type(value) is not bool:
        return type(value) is Tensor or type(value) is float
    if position >= count - len(names):
        return names[position - count] in fused.numeric
    return fused.positional[min(position, len(fused.positional) - 1)] in fused.numeric


cdef bint _is_fixed(object value) except -1:
    if type(value) is tuple:
        for item in <tuple>value:
            if not _is_fixed(item):
                return False
        return True
    return (
        value is None
        or type(value) in (int, bool, str, type)
        or isinstance(value, cnp.dtype)
    )


cdef inline void _place(tuple items, Py_ssize_t position, object item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, position, item)


cdef object _call_fused(PyObject* callable, PyObject** arguments, size_t flags, PyObject* keywords):
    cdef tuple names = () if keywords == NULL else <tuple>keywords
    cdef Py_ssize_t count = positional_count(flags) + len(names), operand_count = 0, position
    cdef bint has_tensor = False, fits = current_graph() is None
    for position in range(count):
        has_tensor |= type(<object>arguments[position]) is Tensor
        if _is_operand(<Fused>callable, <object>arguments[position], position, count, names):
            operand_count += 1
        else:
            fits = fits and _is_fixed(<object>arguments[position])
    if not (fits and has_tensor):
        return forward((<Fused>callable).function, arguments, flags, keywords)
    cdef tuple operands = PyTuple_New(operand_count), key = PyTuple_New(1 + count)
    _place(key, 0, names)
    operand_count = 0
    for position in range(count):
        if _is_operand(<Fused>callable, <object>arguments[position], position, count, names):
            _place(operands, operand_count, <object>arguments[position])
            _place(key, 1 + position, Ellipsis)
            operand_count += 1
        else:
            _place(key, 1 + position, <object>arguments[position])
    return run_operator(<object>callable, operands, key)


# Each of these does the plainest case on a Tensor, and leaves the rest to its caller.


cdef inline bint _is_eager(object x) except -1:
    return type(x) is Tensor and current_graph() is None


def reshaped(x: object, shape: object) -> Tensor | None:
    """`reshape` of a contiguous Tensor to ints, or None."""
    cdef tuple sizes = shape if type(shape) is tuple else (shape,)
    if not (_is_eager(x) and (<Tensor>x).contiguous and len(sizes) <= MAX_RANK):
        return None
    cdef Axes extents
    cdef int64_t known = 1, count = (<Tensor>x).count
    cdef int rank = 0, unknown = -1
    for size in sizes:
        if type(size) is not int:
            return None
        extents[rank] = size
        if extents[rank] == -1 and unknown < 0:
            unknown = rank
        elif extents[rank] < 1 or multiply_overflows(known, extents[rank], &known):
            return None
        rank += 1
    if unknown >= 0:
        extents[unknown] = count // known
        known *= extents[unknown]
    return new_view(x, (<Tensor>x).data, rank, extents, NULL) if known == count else None


def permuted(x: object, axes: object) -> Tensor | None:
    """`permute_dims` of a Tensor by a tuple of ints, or None. No axes means in reverse."""
    if not _is_eager(x):
        return None
    cdef Tensor tensor = x
    if axes is not None and (type(axes) is not tuple or len(<tuple>axes) != tensor.rank):
        return None
    cdef Axes extents, steps
    cdef unsigned long long seen = 0
    cdef Py_ssize_t place, axis
    for place in range(tensor.rank):
        axis = tensor.rank - 1 - place if axes is None else (<tuple>axes)[place]
        if not 0 <= axis < tensor.rank or seen >> axis & 1:
            return None
        seen |= 1ULL << axis
        extents[place], steps[place] = tensor.extents[axis], tensor.steps[axis]
    return new_view(tensor, tensor.data, tensor.rank, extents, steps)


cdef inline bint _is_basic(object item) noexcept:
    return type(item) is int or type(item) is slice or item is None or item is Ellipsis


def assigned(x: object, key: object, value: object) -> bool:
    """Whether it did `x[key] = value`, for basic indices and a number or a Tensor of that dtype."""
    if not _is_eager(x):
        return False
    for item in key if type(key) is tuple else (key,):
        if not _is_basic(item):
            return False
        if type(item) is slice:
            for end in ((<slice>item).start, (<slice>item).stop):
                if end is not None and type(end) is not int:
                    return False
    cdef Tensor target = x[key], source
    if type(value) in (float, int, bool) and target.device.host_memory:
        source = new_tensor(target.device, target.code, 0, NULL)
        pack(numpy_dtype(target.code), source.data, value)
    elif type(value) is Tensor:
        source = value
    else:
        return False
    if source.code != target.code or source.rank > target.rank:
        return False
    target._assign(source)
    return True
