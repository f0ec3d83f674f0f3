"""What NumPy arrays have to be like to come in. The inline half is in the .pxd."""

cimport numpy as cnp

from mgrt._core.layout cimport MAX_RANK

cnp.import_array()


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
