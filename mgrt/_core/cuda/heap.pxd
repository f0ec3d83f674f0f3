from mgrt._core.cuda.stream cimport Stream
from mgrt._core.memory cimport Heap


cdef Heap new_device_heap(Stream stream)
