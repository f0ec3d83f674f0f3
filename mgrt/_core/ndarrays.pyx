"""What NumPy arrays have to be like to come in. The inline half is in the .pxd."""

cimport numpy as cnp

from mgrt._core.layout cimport MAX_RANK

cnp.import_array()

cdef enum:
    BOOLS = 1
    INTS = 2
    FLOATS = 4
    OTHER = 8


def check_unmasked(value: object) -> None:
    """Raises TypeError for a masked array, also within lists and tuples."""
    _check(value, 0)


cdef int _check(object value, int depth) except -1:
    if cnp.PyArray_Check(value):
        refuse_masked(value)
    elif isinstance(value, (list, tuple)) and depth < MAX_RANK:  # NumPy refuses what is deeper
        for item in value:
            _check(item, depth + 1)


def is_writable(cnp.ndarray array not None) -> bool:
    """`array.flags.writeable`, without its warning for a view from `np.broadcast_arrays`."""
    return cnp.PyArray_ISWRITEABLE(array)


cdef object widest_number(object nested):
    cdef int kinds = _kinds(nested, 0)
    if kinds & OTHER or not kinds:
        return None
    return float if kinds & FLOATS else int if kinds & INTS else bool


cdef int _kinds(object value, int depth) except -1:
    if type(value) is float or type(value) is int or type(value) is bool:
        return FLOATS if type(value) is float else INTS if type(value) is int else BOOLS
    if not (type(value) is list or type(value) is tuple) or depth == MAX_RANK:
        return OTHER
    cdef int kinds = 0
    for item in value:
        kinds |= _kinds(item, depth + 1)
        if kinds & OTHER:
            break
    return kinds
