# Basic indexing, for `tensor` alone: it is inline because a call would show in its time.

cimport numpy as cnp
from cpython.number cimport PyNumber_AsSsize_t
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.slice cimport PySlice_GetIndicesEx
from libc.stdint cimport int64_t

from mgrt._core.elements cimport is_small_int
from mgrt._core.layout cimport MAX_RANK, Axes


cdef extern from *:
    """
    #define mgrt_mapping(cls) ((PyTypeObject*)(cls))->tp_as_mapping
    #define mgrt_get_item(cls, ...) mgrt_mapping(cls)->mp_subscript(__VA_ARGS__)
    #define mgrt_set_item(cls, ...) mgrt_mapping(cls)->mp_ass_subscript(__VA_ARGS__)
    """
    # A base class's `__getitem__` and `__setitem__`, without their wrappers.
    object get_item "mgrt_get_item" (object cls, object self, object key)
    int set_item "mgrt_set_item" (object cls, object self, object key, object value) except -1


cdef struct Selection:
    int64_t offset  # in elements
    int rank
    Axes extents
    Axes steps


cdef inline bint is_integer(object item) noexcept:
    return type(item) is int or isinstance(item, cnp.integer)


cdef inline bint is_bound(object end) noexcept:
    return end is None or isinstance(end, int) or isinstance(end, cnp.integer)


cdef inline int64_t position(object index, int axis, int64_t length) except -1:
    cdef int64_t given
    if not is_small_int(index, &given):
        given = PyNumber_AsSsize_t(index, IndexError)
    if not -length <= given < length:
        raise IndexError(f"index {index} is out of range for axis {axis} of size {length}")
    return given + length if given < 0 else given


cdef inline int64_t clamped(int64_t bound, int64_t length) noexcept:
    return max(bound + length, 0) if bound < 0 else min(bound, length)


cdef inline void keep(Selection* selection, int64_t extent, int64_t step) noexcept:
    selection.extents[selection.rank], selection.steps[selection.rank] = extent, step
    selection.rank += 1


cdef inline int cut(Selection* selection, slice item, int64_t extent, int64_t step) except -1:
    cdef int64_t first = 0, last = extent, stride = 1
    cdef Py_ssize_t start, stop, every, length
    if (
        (item.step is None or (is_small_int(item.step, &stride) and stride > 0))
        and (item.start is None or is_small_int(item.start, &first))
        and (item.stop is None or is_small_int(item.stop, &last))
    ):
        start, every = clamped(first, extent), stride
        length = max(clamped(last, extent) - start, 0)
        if every > 1:
            length = <size_t>(length + every - 1) // <size_t>every
    else:
        PySlice_GetIndicesEx(item, extent, &start, &stop, &every, &length)
    selection.offset += start * step
    keep(selection, length, step * (every if length > 1 else 1))


cdef inline bint select(
    Selection* selection, object key, int rank, const int64_t* extents, const int64_t* steps
) except -1:
    """What ints, slices, None and one Ellipsis select. False for any other key, or a bad one."""
    cdef PyObject* only = <PyObject*>key
    cdef PyObject** items = PySequence_Fast_ITEMS(key) if type(key) is tuple else &only
    cdef Py_ssize_t count = len(<tuple>key) if type(key) is tuple else 1, index
    cdef Py_ssize_t consumed = 0, ellipses = 0, added = 0
    for index in range(count):
        item = <object>items[index]
        if type(item) is slice:
            if not (is_bound((<slice>item).start) and is_bound((<slice>item).stop)):
                return False
            consumed += 1
        elif item is Ellipsis:
            ellipses += 1
        elif item is None:
            added += 1
        elif is_integer(item):
            consumed += 1
        else:
            return False
    if consumed > rank or ellipses > 1 or rank + added > MAX_RANK:
        return False

    cdef int axis = 0
    selection.offset = selection.rank = 0
    for index in range(count):
        item = <object>items[index]
        if item is None:
            keep(selection, 1, 0)
        elif item is Ellipsis:
            for _ in range(rank - consumed):
                keep(selection, extents[axis], steps[axis])
                axis += 1
        elif type(item) is slice:
            cut(selection, <slice>item, extents[axis], steps[axis])
            axis += 1
        else:
            selection.offset += position(item, axis, extents[axis]) * steps[axis]
            axis += 1
    for axis in range(axis, rank):
        keep(selection, extents[axis], steps[axis])
    return True
