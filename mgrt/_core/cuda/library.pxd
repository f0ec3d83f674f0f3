cimport cython
from cuda.bindings.cydriver cimport CUgraph, CUstream

from mgrt._core.cuda.driver cimport Device
from mgrt._core.node cimport Kernel, Launch


@cython.final
@cython.no_gc
cdef class Recording:
    # What one call of the library queues, as a graph.
    cdef Device device
    cdef CUgraph graph
    cdef bytes algorithm  # recordings of one algorithm differ only in their kernels' arguments


@cython.final
cdef class LibraryKernel(Kernel):
    # A generated kernel whose work the library may do instead. Callers have entered the device.
    cdef Device device
    cdef object caller
    cdef dict recordings  # by arguments

    # None, or False, if this launch is left to the generated kernel.
    cdef Recording record(self, const Launch* launch)
    cdef bint queue(self, const Launch* launch, CUstream stream) except -1
