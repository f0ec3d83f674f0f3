# Single elements to and from Python numbers. The commonest dtypes do without NumPy's dispatch.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from mgrt._core.dtypes cimport BOOL, FLOAT32, FLOAT64, INT32, INT64, numpy_dtype

cdef extern from "numpy/arrayobject.h":
    int pack "PyArray_Pack" (cnp.dtype, void*, object) except -1
    object unpack "PyArray_Scalar" (void*, cnp.dtype, void*)

cdef extern from *:
    # Cython's own, which reads the digit without a call on every version of Python.
    bint is_compact "__Pyx_PyLong_IsCompact" (object)
    int64_t compact_value "__Pyx_PyLong_CompactValue" (object)


cdef inline bint is_small_int(object number, int64_t* value) noexcept:
    """Whether it is an int of at most 30 bits, which `value` then gets."""
    if type(number) is int and is_compact(number):
        value[0] = compact_value(number)
        return True
    return False


cdef inline bint is_number(object value) noexcept:
    if type(value) is float or type(value) is int or type(value) is bool:
        return True
    return isinstance(value, cnp.generic) and isinstance(value, (cnp.floating, cnp.integer))


cdef inline int write_number(char* element, int code, object number) except -1:
    cdef int64_t value
    if type(number) is float and code == FLOAT32:
        (<float*>element)[0] = <double>number
    elif type(number) is float and code == FLOAT64:
        (<double*>element)[0] = <double>number
    elif code == INT64 and is_small_int(number, &value):
        (<int64_t*>element)[0] = value
    elif code == INT32 and is_small_int(number, &value):
        (<int32_t*>element)[0] = value
    else:
        pack(numpy_dtype(code), element, number)
    return 0


cdef inline object read_number(char* element, int code):
    if code == FLOAT32:
        return (<float*>element)[0]
    if code == FLOAT64:
        return (<double*>element)[0]
    if code == INT64:
        return (<int64_t*>element)[0]
    if code == BOOL:
        return element[0] != 0
    return unpack(element, numpy_dtype(code), NULL).item()
