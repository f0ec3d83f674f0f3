# Python code sees NumPy dtypes; native code sees these codes.

cdef enum DType:
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64
    DTYPE_COUNT

# Raises TypeError for a dtype that mgrt lacks.
cdef int dtype_code(object dtype) except -1
cdef object numpy_dtype(int code)


cdef inline int item_size(int code) noexcept nogil:
    # One hexadecimal digit for each code, from the right.
    return 0x8422_8421_8421_1ULL >> 4 * code & 15
