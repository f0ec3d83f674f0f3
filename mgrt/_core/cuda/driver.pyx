"""The driver, its devices and their loaded code."""

cimport cython
from cuda.bindings cimport cydriver as cu
from cuda.bindings.cydriver cimport CUcontext, CUfunction, CUresult

import atexit
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

from mgrt._core.env import env
from mgrt._core.errors import DeviceError, OutOfMemoryError
from mgrt._core.node import Kernel
from mgrt._core.probing import OLDEST_DRIVER

cdef extern from *:
    """
    static thread_local int mgrt_in_callback, mgrt_entries;
    static thread_local CUstreamCaptureMode mgrt_capture_mode;
    """
    bint in_callback "mgrt_in_callback"
    int entries "mgrt_entries"  # calls of `relax_capture` that have yet to be undone
    cu.CUstreamCaptureMode capture_mode "mgrt_capture_mode"

# After one of these, every call in the context fails until the process ends.
cdef frozenset FATAL_ERRORS = frozenset((214, 226, 700, 702, 710, *range(714, 720), 721, 810, 911))
cdef frozenset CAPTURE_ERRORS = frozenset((900, 901, 905, 906, 907))
cdef str CAPTURE_REFUSAL = (
    "a CUDA graph is being captured, and mgrt's work cannot be part of it; "
    "call mgrt before or after the capture"
)

cdef dict devices = {}
cdef bint started = False
cdef bint forked = False
cdef bint exiting = False


class DriverOutOfMemoryError(OutOfMemoryError, DeviceError):
    """The driver has no memory left for its own use."""


@cython.final
@cython.no_gc
cdef class Device:
    """A GPU."""

    def __init__(self):
        raise TypeError("a Device comes from its node")

    cdef CUcontext make_current(self) except? NULL:
        _refuse_if_forked()
        if in_callback:
            raise DeviceError("a callback on a GPU cannot use a GPU")
        if self.fatal_error is not None:
            raise DeviceError(self.fatal_error)
        for _ in range(len(self.deferred)):
            if self.deferred:  # a call may have let another thread in
                function, arguments = self.deferred.pop(0)
                function(*arguments)
        cdef CUcontext previous = NULL
        self.check(cu.cuCtxGetCurrent(&previous), "read the current context")
        if previous != self.context:
            self.check(cu.cuCtxSetCurrent(self.context), "set the context")
        return previous

    cdef void restore(self, CUcontext previous) noexcept:
        if previous != NULL and previous != self.context:
            cu.cuCtxSetCurrent(previous)

    cdef CUcontext enter(self) except? NULL:
        cdef CUcontext previous = self.make_current()
        relax_capture(1)
        return previous

    cdef void leave(self, CUcontext previous) noexcept:
        relax_capture(-1)
        self.restore(previous)

    cdef bint enter_to_free(self, CUcontext* previous) noexcept:
        if forked or exiting or in_callback or self.fatal_error is not None:
            return False
        if cu.cuCtxGetCurrent(previous) or cu.cuCtxSetCurrent(self.context):
            return False
        relax_capture(1)
        return True

    cdef void defer(self, object function, tuple arguments) noexcept:
        if not (forked or exiting or self.fatal_error is not None):
            self.deferred.append((function, arguments))

    cdef void free(self, Destroy destroy, void* handle) noexcept:
        cdef CUcontext previous
        cdef Disposal disposal
        if self.enter_to_free(&previous):
            with nogil:  # it may wait for running kernels
                destroy(handle)
            self.leave(previous)
        else:
            disposal = Disposal.__new__(Disposal)
            disposal.device, disposal.destroy, disposal.handle = self, destroy, handle
            self.defer(disposal, ())

    cdef int check(self, CUresult result, const char* action) except -1:
        if result == cu.CUDA_SUCCESS:
            return 0
        if <int>result in FATAL_ERRORS:
            self.fatal_error = (
                f"gpu{self.index} has failed with {_describe(result)}; "
                "only a new process can use it again"
            )
            raise DeviceError(self.fatal_error)
        if <int>result in CAPTURE_ERRORS:
            raise DeviceError(f"gpu{self.index} could not {action.decode()}: {CAPTURE_REFUSAL}")
        kind = DriverOutOfMemoryError if result == cu.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"gpu{self.index} could not {action.decode()}: {_describe(result)}")

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a vendor library's function in this device's context."""
        cdef CUcontext previous = self.enter()
        try:
            return function(*arguments)
        finally:
            self.leave(previous)

    def call_to_free(self, function: Callable[..., Any], *arguments: object) -> None:
        """`call`, now or as soon as the driver may be called."""
        cdef CUcontext previous
        if self.enter_to_free(&previous):
            try:
                function(*arguments)
            finally:
                self.leave(previous)
        else:
            self.defer(self.call_to_free, (function, *arguments))


@cython.final
@cython.internal
@cython.no_gc
cdef class Disposal:
    cdef Device device
    cdef Destroy destroy
    cdef void* handle

    def __call__(self) -> None:
        self.device.free(self.destroy, self.handle)


cdef void relax_capture(int change) noexcept:
    global entries, capture_mode
    if entries == 0:
        capture_mode = cu.CU_STREAM_CAPTURE_MODE_RELAXED
    if entries == 0 or entries + change == 0:
        cu.cuThreadExchangeStreamCaptureMode(&capture_mode)
    entries += change


cdef CUresult destroy_graph(void* graph) noexcept nogil:
    return cu.cuGraphDestroy(<cu.CUgraph>graph)


cdef CUresult _unload(void* module) noexcept nogil:
    return cu.cuModuleUnload(<cu.CUmodule>module)


@cython.final
@cython.no_gc
cdef class Module:
    """The kernels of a cubin, loaded on a device."""

    def __cinit__(self, Device device not None, bytes cubin not None):
        self.device = device
        cdef const char* image = cubin
        cdef CUresult result
        cdef CUcontext previous = device.enter()
        with nogil:  # it waits for running kernels
            result = cu.cuModuleLoadData(&self.handle, image)
        device.leave(previous)
        device.check(result, "load kernels")

    def __dealloc__(self):
        if self.handle != NULL:
            self.device.free(_unload, self.handle)

    cdef CUfunction function(self, str name) except NULL:
        cdef bytes encoded = name.encode()
        cdef const char* text = encoded
        cdef CUfunction found = NULL
        cdef CUresult result
        cdef CUcontext previous = self.device.enter()
        with nogil:  # code is loaded lazily, so this may wait as well
            result = cu.cuModuleGetFunction(&found, self.handle, text)
        self.device.leave(previous)
        self.device.check(result, "find a kernel")
        return found

    def kernel(self, name: str, block_threads: int) -> Kernel:
        """One of its kernels, which keeps the module loaded."""
        return Kernel(<size_t>self.function(name), self, block_threads)


cdef Device open_device(int index):
    _refuse_if_forked()
    if index in devices:
        return devices[index]
    cdef int count = _start_driver()
    if index >= count:
        raise DeviceError(f"there is no gpu{index}: the CUDA driver sees {count} device(s)")

    cdef Device device = Device.__new__(Device)
    cdef cu.CUdevice handle
    cdef char name[256]
    cdef CUresult result
    device.index, device.deferred = index, []
    device.check(cu.cuDeviceGet(&handle, index), "be opened")
    device.check(cu.cuDeviceGetName(name, sizeof(name), handle), "give its name")
    device.name = name.decode()
    major = _attribute(device, handle, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    minor = _attribute(device, handle, cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    device.capability = 10 * major + minor
    device.multiprocessors = _attribute(device, handle, cu.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
    with nogil:
        result = cu.cuDevicePrimaryCtxRetain(&device.context, handle)
    device.check(result, "make its context")
    return devices.setdefault(index, device)


cdef int _attribute(Device device, cu.CUdevice handle, cu.CUdevice_attribute which) except -1:
    cdef int value = 0
    device.check(cu.cuDeviceGetAttribute(&value, which, handle), "describe itself")
    return value


cdef int _start_driver() except -1:
    """Initialise the driver, and count its devices."""
    global started
    cdef int version = 0, count = 0
    cdef CUresult result
    advice = "install NVIDIA's driver, release 580 (CUDA 13) or later"
    try:
        cu.cuDriverGetVersion(&version)
    except RuntimeError as error:
        raise DeviceError(f"no CUDA driver (libcuda.so.1) was found: {advice}") from error
    if version < OLDEST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise DeviceError(f"the driver is for CUDA {found}, which is too old: {advice}")
    if not started:
        sys.addaudithook(_before_fork)  # an at-fork handler could not stop the fork
    started = True
    with nogil:
        result = cu.cuInit(0)
    if result == cu.CUDA_SUCCESS:
        result = cu.cuDeviceGetCount(&count)
    if result != cu.CUDA_SUCCESS:
        raise DeviceError(
            f"the CUDA driver could not start: {_describe(result)}; "
            "check that nvidia-smi lists a GPU and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    return count


cdef str _describe(CUresult result):
    cdef const char* name = NULL
    cdef const char* meaning = NULL
    if cu.cuGetErrorName(result, &name) or cu.cuGetErrorString(result, &meaning):
        return f"CUDA error {<int>result}"
    return f"{name.decode()} ({meaning.decode()})"


cdef int _refuse_if_forked() except -1:
    if forked:
        raise DeviceError(
            "CUDA cannot be used in a process that was forked after CUDA started; "
            "use multiprocessing's 'spawn' or 'forkserver' start method"
        )
    return 0


cdef void mark_callback(bint inside) noexcept nogil:
    global in_callback
    in_callback = inside


def _before_fork(event: str, arguments: tuple) -> None:
    if event not in ("os.fork", "os.forkpty") or forked or not devices:
        return
    message = (
        "this process forks after CUDA has started, so the child cannot use a GPU; "
        "use multiprocessing's 'spawn' start method, or set mgrt.env.cuda_fork_policy"
    )
    if env.cuda_fork_policy == "raise":
        raise DeviceError(message)
    if env.cuda_fork_policy == "warn":
        warnings.warn(message, RuntimeWarning)


def _after_fork() -> None:
    global forked
    forked = started


def _at_exit() -> None:
    # The driver may be gone before the last destructors run.
    global exiting
    exiting = True


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
