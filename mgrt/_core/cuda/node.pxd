cimport cython

from mgrt._core.cuda.driver cimport Device
from mgrt._core.cuda.stream cimport Stream
from mgrt._core.node cimport CompNode


@cython.final
cdef class CudaNode(CompNode):
    cdef readonly Device gpu
    cdef Stream stream
