cimport cython
from cuda.bindings.cydriver cimport CUstream

from mgrt._core.cuda.driver cimport Device
from mgrt._core.node cimport Launcher


@cython.final
cdef class Stream:
    # An in-order queue that lives as long as the process.
    cdef Device device
    cdef CUstream handle
    cdef dict unchecked   # Launcher -> program, for runs whose status nobody has read
    cdef set awaited      # launchers whose own thread is waiting to read their status
    cdef object failure   # the first error that was found and not yet raised

    # Keeps a queued run alive, and leaves its error for a later `wait`.
    cdef int defer(self, Launcher launcher, object program) except -1
    # Waits for queued work, and leaves failed checks unraised.
    cdef int drain(self) except -1
    # Waits for queued work, and raises its first error.
    cdef int wait(self) except -1
    # The same, but the error of this run cannot be raised in another thread instead.
    cdef int wait_for(self, Launcher launcher, object program) except -1
    cdef int _collect(self) except -1
