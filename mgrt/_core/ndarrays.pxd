cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t

from mgrt._core.dtypes cimport BOOL, FLOAT32, FLOAT64, INT64, dtype_code

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyArray_Descr
    PyTypeObject PyArray_Type
    object PyArray_NewFromDescr(
        PyTypeObject* cls, PyArray_Descr* dtype, int rank, cnp.npy_intp* extents,
        cnp.npy_intp* strides, void* data, int flags, PyObject* source,
    )

# bool, int or float, for Python numbers in lists and tuples. None for anything else.
cdef object widest_number(object nested)


cdef inline int code_of(cnp.ndarray array) except -1:
    # The commonest dtypes need no call.
    cdef int number = cnp.PyArray_TYPE(array)
    if number == cnp.NPY_FLOAT32 or number == cnp.NPY_FLOAT64:
        return FLOAT32 if number == cnp.NPY_FLOAT32 else FLOAT64
    if number == cnp.NPY_INT64 or number == cnp.NPY_BOOL:
        return INT64 if number == cnp.NPY_INT64 else BOOL
    return dtype_code(array.descr)


# A NumPy array over memory that `owner` keeps alive. NULL `strides` (bytes) means contiguous.
cdef inline object ndarray_over(
    object owner, char* data, object dtype, int rank, int64_t* extents, int64_t* strides,
    bint writable,
):
    Py_INCREF(dtype)  # the array steals this reference
    array = PyArray_NewFromDescr(
        &PyArray_Type, <PyArray_Descr*>dtype, rank, <cnp.npy_intp*>extents, <cnp.npy_intp*>strides,
        data, cnp.NPY_ARRAY_WRITEABLE if writable else 0, NULL,
    )
    cnp.set_array_base(<cnp.ndarray>array, owner)
    return array


cdef inline int refuse_masked(object array) except -1:
    # By its module, as importing `numpy.ma` is slow.
    if not cnp.PyArray_CheckExact(array):
        for base in type(array).__mro__:
            if base.__name__ == "MaskedArray" and base.__module__.startswith("numpy.ma"):
                raise TypeError(
                    "a masked array would lose its mask; pass its filled(value), or its data"
                )
    return 0


cdef inline bint may_write(cnp.ndarray array) noexcept:
    # The top flag marks the views of `np.broadcast_arrays`, which overlap themselves.
    return cnp.PyArray_ISWRITEABLE(array) and cnp.PyArray_FLAGS(array) >= 0
