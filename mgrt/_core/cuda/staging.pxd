cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.cuda.stream cimport Stream
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode, External


cdef struct Place:
    int route
    int64_t offset  # the same in the pinned block and in device memory
    int64_t value   # what kernels are given for the external


@cython.final
cdef class Staging:
    # Carries one run's host arrays to the device and back. Its caller has entered the device, and
    # waits for each run before it starts the next.
    cdef CompNode node
    cdef Stream stream
    cdef Storage pinned
    cdef Storage memory
    cdef vector[Place] places     # one for each external
    cdef int64_t[3] copy_in       # arguments of the copy kernel that runs first
    cdef int64_t[3] copy_out      # and of the one that runs last

    # `uses` says how many kernel arguments each external is.
    cdef int arrange(self, const External* externals, int count, const int* uses) except -1
    cdef int send(self, const External* externals) except -1
    # Once the run has finished.
    cdef int receive(self, const External* externals) except -1
