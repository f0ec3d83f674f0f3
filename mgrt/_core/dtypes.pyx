"""The element types."""

cimport numpy as cnp

import numpy as np

cnp.import_array()

# In the order of the codes.
NAMES: tuple[str, ...] = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64",
)
# NumPy has bfloat16 from ml_dtypes, which takes far longer to import than mgrt does.
cdef list BY_CODE = [None if name == "bfloat16" else np.dtype(name) for name in NAMES]

# By NumPy's type number, of which several can mean one type (long and long long).
cdef enum:
    BUILT_IN_COUNT = 24
cdef int[BUILT_IN_COUNT] CODES
for number in range(<int>BUILT_IN_COUNT):
    CODES[number] = -1
for letter in "?bhilqBHILQefd":
    CODES[np.dtype(letter).num] = NAMES.index(np.dtype(letter).name)


cdef int dtype_code(object dtype) except -1:
    if not isinstance(dtype, cnp.dtype):
        dtype = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
    cdef int number = (<cnp.dtype>dtype).type_num
    if 0 <= number < BUILT_IN_COUNT and CODES[number] >= 0:
        return CODES[number]
    if is_bfloat16(dtype):
        return BFLOAT16
    raise TypeError(f"mgrt has no dtype {dtype}; it has {', '.join(NAMES)}")


cdef object numpy_dtype(int code):
    return bfloat16() if code == BFLOAT16 else BY_CODE[code]


def bfloat16() -> np.dtype:
    """The dtype, imported on first use."""
    if BY_CODE[BFLOAT16] is None:
        import ml_dtypes

        BY_CODE[BFLOAT16] = np.dtype(ml_dtypes.bfloat16)
    return BY_CODE[BFLOAT16]


def is_bfloat16(dtype: object) -> bool:
    """Whether this is that dtype, without importing it."""
    return (
        isinstance(dtype, cnp.dtype)
        and (<cnp.dtype>dtype).type_num >= BUILT_IN_COUNT
        and dtype.type.__name__ == "bfloat16"
    )


def as_dtype(dtype: object) -> np.dtype:
    """The native dtype that `dtype` names. Raises TypeError if mgrt lacks it."""
    return numpy_dtype(dtype_code(dtype))
