"""The element types."""

cimport numpy as cnp

import ml_dtypes
import numpy as np

cnp.import_array()

# In the order of the codes.
cdef tuple BY_CODE = tuple(map(np.dtype, (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", ml_dtypes.bfloat16, "float32", "float64",
)))
DTYPES: tuple[np.dtype, ...] = BY_CODE

cdef int BFLOAT16_NUMBER = BY_CODE[BFLOAT16].num

# By NumPy's type number, of which several can mean one type (long and long long).
cdef enum:
    BUILT_IN_COUNT = 24
cdef int[BUILT_IN_COUNT] CODES
for number in range(<int>BUILT_IN_COUNT):
    CODES[number] = -1
for letter in "?bhilqBHILQefd":
    CODES[np.dtype(letter).num] = BY_CODE.index(np.dtype(letter))


cdef int dtype_code(object dtype) except -1:
    if not isinstance(dtype, cnp.dtype):
        dtype = np.dtype(dtype)
    cdef int number = (<cnp.dtype>dtype).type_num
    if 0 <= number < BUILT_IN_COUNT and CODES[number] >= 0:
        return CODES[number]
    if number == BFLOAT16_NUMBER:
        return BFLOAT16
    raise TypeError(f"mgrt has no dtype {dtype}; it has {', '.join(map(str, BY_CODE))}")


cdef object numpy_dtype(int code):
    return BY_CODE[code]


def as_dtype(dtype: object) -> np.dtype:
    """The native dtype that `dtype` names. Raises TypeError if mgrt lacks it."""
    return numpy_dtype(dtype_code(dtype))
