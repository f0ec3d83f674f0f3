"""A CUDA stream, and the errors of the runs that were queued on it."""

cimport cython
from cuda.bindings cimport cydriver as cu

from mgrt._core.cuda.driver cimport Device
from mgrt._core.node cimport Launcher, Status

# A caller that never waits must not keep every program that it has run.
cdef Py_ssize_t MOST_UNCHECKED = 256


@cython.final
cdef class Stream:
    """A queue that is not ordered against the default stream."""

    def __cinit__(self, Device device not None):
        self.device = device
        self.unchecked = {}
        self.awaited = set()
        cdef cu.CUcontext previous = device.enter()
        cdef cu.CUresult result = cu.cuStreamCreate(&self.handle, cu.CU_STREAM_NON_BLOCKING)
        device.leave(previous)
        device.check(result, "make a stream")

    cdef int defer(self, Launcher launcher, object program) except -1:
        self.unchecked[launcher] = program
        if len(self.unchecked) > MOST_UNCHECKED:
            self._collect()
        return 0

    cdef int drain(self) except -1:
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.device.enter()
        with nogil:
            result = cu.cuStreamSynchronize(self.handle)
        self.device.leave(previous)
        return self.device.check(result, "finish its work")

    cdef int wait(self) except -1:
        self._collect()
        if self.failure is not None:
            failure, self.failure = self.failure, None
            raise failure
        return 0

    cdef int wait_for(self, Launcher launcher, object program) except -1:
        self.awaited.add(launcher)
        try:
            self.wait()
        finally:
            self.awaited.remove(launcher)
            failure = _take_error(launcher, program)
        if failure is not None:
            raise failure
        return 0

    cdef int _collect(self) except -1:
        if not self.unchecked:
            return self.drain()
        cdef dict finished = self.unchecked
        self.unchecked = {}
        self.drain()
        for launcher, program in finished.items():
            # Another thread may have queued it again meanwhile; its status is then read later.
            if launcher not in self.unchecked and launcher not in self.awaited:
                failure = _take_error(launcher, program)
                if self.failure is None:
                    self.failure = failure
        return 0


cdef object _take_error(Launcher launcher, object program):
    cdef Status status = launcher.status[0]
    if status.code == 0:
        return None
    launcher.status.code = 0
    return program.error(status.code, status.value, status.limit)
