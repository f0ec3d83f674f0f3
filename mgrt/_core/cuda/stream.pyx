"""CUDA streams and events.

Every call here releases the GIL, as it may wait for room in a queue whose head is a host callback.
"""

cimport cython
from cuda.bindings cimport cydriver as cu

from mgrt._core.cuda.driver cimport Device, relax_capture
from mgrt._core.node cimport Event

cdef dict streams = {}


@cython.final
@cython.no_gc
cdef class Stream:
    """A queue on a device."""

    cdef cu.CUcontext make_current(self) except? NULL:
        self.reclaim()
        return _make_current(self)

    cdef cu.CUcontext enter(self) except? NULL:
        self.reclaim()
        return _enter(self)

    cdef int reclaim(self) except -1:
        """Make later work wait for every stream of the device, and free what has been returned.

        The driver spoils any capture that is under way, and has no call that tells of one.
        """
        if not self.returned:
            return 0
        cdef list returned = self.returned
        self.returned = []
        try:
            _follow_context(self)
        except BaseException:
            self.returned += returned
            raise

    cdef bint enter_idle(self, cu.CUcontext* previous) noexcept:
        if not self.device.enter_to_free(previous):
            return False
        cdef cu.CUresult result = _capture_error(self)
        if result == cu.CUDA_SUCCESS:
            with nogil:
                result = cu.cuStreamSynchronize(self.handle)
        if result != cu.CUDA_SUCCESS:
            self.device.leave(previous[0])
        return result == cu.CUDA_SUCCESS

    cdef int drain(self) except -1:
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.enter()
        with nogil:
            result = cu.cuStreamSynchronize(self.handle)
        self.device.leave(previous)
        return self.device.check(result, "finish its work")

    cdef CudaEvent record(self, bint timing):
        cdef CudaEvent event = _new_event(self.device, timing)
        cdef cu.CUresult result
        cdef cu.CUcontext previous = _enter(self)  # destructors record events, so reclaim nothing
        with nogil:
            result = cu.cuEventRecord(event.handle, self.handle)
        self.device.leave(previous)
        self.device.check(result, "record an event")
        return event

    cdef int follow(self, CudaEvent event) except -1:
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.enter()
        with nogil:
            result = cu.cuStreamWaitEvent(self.handle, event.handle, 0)
        self.device.leave(previous)
        return self.device.check(result, "wait for an event")


@cython.final
@cython.no_gc_clear
cdef class CudaEvent(Event):
    """A wait sees an event as it was when the wait was queued, so a dropped one is free at once."""

    def __dealloc__(self):
        if self.handle != NULL:
            self.device.spare_events[self.timing].push_back(self.handle)

    cdef bint reached(self) except -1:
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.device.enter()
        with nogil:
            result = cu.cuEventQuery(self.handle)
        self.device.leave(previous)
        if result == cu.CUDA_ERROR_NOT_READY:
            return False
        self.device.check(result, "query an event")
        return True

    cdef int join(self) except -1:
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.device.enter()
        with nogil:
            result = cu.cuEventSynchronize(self.handle)
        self.device.leave(previous)
        return self.device.check(result, "reach an event")

    cdef double seconds_since(self, Event start) except? -1:
        cdef float milliseconds = 0
        cdef cu.CUevent first = (<CudaEvent?>start).handle
        cdef cu.CUresult result
        cdef cu.CUcontext previous = self.device.enter()
        with nogil:
            result = cu.cuEventElapsedTime(&milliseconds, first, self.handle)
        self.device.leave(previous)
        self.device.check(result, "time two events")
        return milliseconds * 1e-3


cdef cu.CUcontext _make_current(Stream stream) except? NULL:
    cdef cu.CUcontext previous = stream.device.make_current()
    cdef cu.CUresult result = _capture_error(stream)
    if result != cu.CUDA_SUCCESS:
        stream.device.restore(previous)
        stream.device.check(result, "use a stream")
    return previous


cdef cu.CUcontext _enter(Stream stream) except? NULL:
    cdef cu.CUcontext previous = _make_current(stream)
    relax_capture(1)
    return previous


cdef int _follow_context(Stream stream) except -1:
    cdef Device device = stream.device
    cdef CudaEvent event = _new_event(device, False)
    cdef cu.CUresult result
    cdef cu.CUcontext previous = _enter(stream)
    with nogil:
        with device.capture_lock:
            result = cu.cuCtxRecordEvent(device.context, event.handle)
    device.leave(previous)
    device.check(result, "record an event for all its streams")
    return stream.follow(event)


cdef cu.CUresult _capture_error(Stream stream) noexcept:
    """A captured run would replay on memory that has since been reused."""
    if not stream.is_shared:
        return cu.CUDA_SUCCESS
    cdef cu.CUstreamCaptureStatus status = cu.CU_STREAM_CAPTURE_STATUS_NONE
    cdef cu.CUresult result = cu.cuStreamIsCapturing(stream.handle, &status)
    if result == cu.CUDA_SUCCESS and status != cu.CU_STREAM_CAPTURE_STATUS_NONE:
        return cu.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
    return result


cdef CudaEvent _new_event(Device device, bint timing):
    cdef CudaEvent event = CudaEvent.__new__(CudaEvent)
    event.device, event.timing = device, timing
    if not device.spare_events[timing].empty():
        event.handle = device.spare_events[timing].back()
        device.spare_events[timing].pop_back()
        return event
    cdef unsigned int flags = cu.CU_EVENT_DEFAULT if timing else cu.CU_EVENT_DISABLE_TIMING
    cdef cu.CUevent handle = NULL
    cdef cu.CUresult result
    cdef cu.CUcontext previous = device.enter()
    with nogil:
        result = cu.cuEventCreate(&handle, flags)
    device.leave(previous)
    device.check(result, "make an event")
    event.handle = handle
    return event


cdef Stream open_stream(Device device, str name):
    if name in streams:
        return streams[name]
    cdef cu.CUstream handle = NULL
    cdef cu.CUresult result
    cdef cu.CUcontext previous = device.enter()
    with nogil:
        result = cu.cuStreamCreate(&handle, cu.CU_STREAM_NON_BLOCKING)
    device.leave(previous)
    device.check(result, "make a stream")
    cdef Stream stream = borrow_stream(device, <size_t>handle, None)
    stream.is_shared = False
    return streams.setdefault(name, stream)


cdef Stream borrow_stream(Device device, size_t handle, object owner):
    cdef Stream stream = Stream.__new__(Stream)
    stream.device, stream.handle, stream.owner = device, <cu.CUstream>(handle or <size_t>1), owner
    stream.is_shared, stream.returned = True, []
    return stream
