"""Where Tensors come from: other libraries' arrays, Python numbers, or only a shape."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject

from mgrt._core.dtypes cimport BOOL, INT64, dtype_code, numpy_dtype
from mgrt._core.elements cimport write_number
from mgrt._core.extents cimport read_axes
from mgrt._core.layout cimport MAX_RANK, Axes
from mgrt._core.ndarrays cimport code_of, refuse_masked, widest_number
from mgrt._core.node cimport HOST, CompNode, as_node
from mgrt._core.shortcuts cimport Shortcut
from mgrt._core.tensor cimport Tensor, new_tensor, over_ndarray
from mgrt._core.tracing cimport is_tracing
from mgrt._core.transfers cimport copy_of, moved_to
from mgrt._core.vectorcall cimport enable_vectorcall, forward, positional_count

import numpy as np

from mgrt._core.env import env

cnp.import_array()


cpdef Tensor as_tensor(object array):
    """A Tensor itself, or one that shares (where it can) a NumPy or DLPack array."""
    if type(array) is Tensor:
        return array
    if cnp.PyArray_Check(array) or isinstance(array, cnp.generic):
        return _from_host_array(array)
    return from_dlpack(array)


def from_numpy(
    array: object, node: CompNode | str | None = None, copy: bool | None = None
) -> Tensor:
    """A NumPy array as a Tensor. Unless `copy` says otherwise, it shares the memory if it can."""
    return _from_numpy(array, HOST if node is None else as_node(node), copy)


cdef Tensor _from_numpy(object array, CompNode target, object copy):
    cdef cnp.ndarray source = array if cnp.PyArray_Check(array) else cnp.PyArray_FROM_O(array)
    refuse_masked(source)
    cdef int code = code_of(source)
    cdef bint readable = cnp.PyArray_ISALIGNED(source) and cnp.PyArray_ISNOTSWAPPED(source)
    if copy is False and not (readable and target.addressable):
        raise ValueError(
            f"this array cannot be used on {target} without a copy"
            + ("" if readable else ": it is unaligned or byte-swapped")
        )
    if not readable:
        source = np.array(source, numpy_dtype(code), order="C")
    # A queue would make its copy too late: the caller may change the array once this returns.
    cdef Tensor tensor = over_ndarray(source, target if target.addressable and not copy else HOST)
    return copy_of(tensor) if copy and target is HOST else moved_to(tensor, target)


cdef inline Tensor _from_host_array(object array):
    if cnp.PyArray_CheckExact(array) and cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>array):
        return over_ndarray(<cnp.ndarray>array, HOST)
    return _from_numpy(array, HOST, None)


def from_dlpack(array: object) -> Tensor:
    """A Tensor that shares the memory of another library's array."""
    from mgrt._core.dlpack import consume  # which cimports this module

    return array if type(array) is Tensor else consume(array)


def try_empty(shape: object, dtype: object, device: object) -> Tensor | None:
    """`mgrt.empty` for ints outside a trace, else None."""
    cdef tuple dims = shape if type(shape) is tuple else (shape,)
    if is_tracing() or len(dims) > MAX_RANK:
        return None
    if not (device is None or type(device) is str or isinstance(device, CompNode)):
        return None
    cdef Axes extents
    cdef int axis
    for axis in range(len(dims)):
        if type(dims[axis]) is not int:
            return None
        extents[axis] = dims[axis]
    cdef int code = dtype_code(env.default_float if dtype is None else dtype)
    return new_tensor(HOST if device is None else as_node(device), code, len(dims), extents)


def empty(dims: tuple[int, ...], dtype: object, node: CompNode | str | None = None) -> Tensor:
    """A contiguous Tensor whose elements are undefined."""
    cdef Axes extents
    cdef int rank = read_axes(dims, extents)
    return new_tensor(HOST if node is None else as_node(node), dtype_code(dtype), rank, extents)


def from_numbers(nested: object, dtype: object) -> Tensor | None:
    """A Python number, or lists and tuples of them, as a Tensor. None for anything else."""
    return _from_numbers(nested, dtype)


cdef Tensor _from_numbers(object nested, object dtype):
    kind = widest_number(nested)
    if kind is None:
        return None
    if dtype is None:
        dtype = env.default_float if kind is float else numpy_dtype(INT64 if kind is int else BOOL)
    cdef int code = dtype_code(dtype)
    if type(nested) is not kind:
        return _from_host_array(np.array(nested, numpy_dtype(code)))
    cdef Tensor number = new_tensor(HOST, code, 0, NULL)
    write_number(number.data, code, nested)
    return number


@cython.final
cdef class Converter(Shortcut):
    """Wraps `asarray`, so that its eager calls with no keyword need no Python frame."""

    def __init__(self, function):
        Shortcut.__init__(self, function)
        enable_vectorcall(self, &self.vectorcall, _convert)


cdef object _convert(PyObject* converter, PyObject** arguments, size_t flags, PyObject* keywords):
    if keywords == NULL and positional_count(flags) == 1 and not is_tracing():
        if type(<object>arguments[0]) is Tensor:
            return <object>arguments[0]
        if cnp.PyArray_CheckExact(<object>arguments[0]):
            return _from_host_array(<object>arguments[0])
        tensor = _from_numbers(<object>arguments[0], None)
        if tensor is not None:
            return tensor
    return forward((<Converter>converter).function, arguments, flags, keywords)
