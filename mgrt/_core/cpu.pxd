from mgrt._core.memory cimport Heap


cdef enum:
    BRIEF_WORK = 100_000  # a few microseconds: not worth handing the GIL over


cdef class HostHeap(Heap):
    pass
