"""Comp nodes: their interface, and their names."""

from cpython.object cimport PyObject

from mgrt._core.vectorcall cimport positional_count

import re

from mgrt._core.errors import DeviceError

cdef extern from *:
    """
    #define mgrt_set_constructor(type, function) \\
        (((PyTypeObject*)(type))->tp_vectorcall = (vectorcallfunc)(function))
    """
    void set_constructor "mgrt_set_constructor" (object cls, void* function)

cdef dict by_name = {}
cdef dict by_stream = {}


cdef class Kernel:
    """Machine code at `address`, which stays loaded while `owner` lives."""

    def __init__(self, address: int, owner: object, block_threads: int = 0, shared_bytes: int = 0):
        self.function = <void*><size_t>address
        self.owner = owner
        self.block_threads = block_threads
        self.shared_bytes = shared_bytes


cdef class Launcher:
    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1:
        raise NotImplementedError

    cdef int run(self, const External* externals, int external_count, object program) except -1:
        raise NotImplementedError


cdef class CompNode:
    """One in-order queue on one device. `CompNode(name)` gives the one object for that queue."""

    def __cinit__(self, *arguments: object):
        from mgrt._core.memory import Allocator  # which cimports this module

        if type(self) is CompNode:
            raise TypeError("a comp node is found by its name: CompNode('cpu')")
        self.allocator = Allocator(self)

    cdef void* raw_allocate(self, size_t nbytes) except? NULL:
        raise NotImplementedError

    cdef void raw_free(self, void* address) noexcept:
        pass

    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int launch(self, const Launch* launch) except -1:
        raise NotImplementedError

    cdef Launcher new_launcher(self):
        raise NotImplementedError

    cdef int wait(self) except -1:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the queued work, and raise its errors."""
        self.wait()

    def memory_stats(self) -> dict[str, int]:
        """`live_bytes`, `live_blocks`, `peak_bytes` and `cached_bytes` of this node's memory."""
        names = ("live_bytes", "live_blocks", "peak_bytes", "cached_bytes")
        return {name: getattr(self.allocator, name) for name in names}

    def __reduce__(self):
        return CompNode, (self.name,)

    def __str__(self):
        return self.name

    def __repr__(self):
        return f"CompNode({self.name!r})"


cpdef CompNode as_node(object device):
    """The node that `device` is, or names."""
    if isinstance(device, CompNode):
        return device
    if not isinstance(device, str):
        raise TypeError(f"a device is a CompNode or a name such as 'cpu' or 'gpu0', not {device!r}")
    node = by_name.get(device)
    return by_name.setdefault(device, _open(str(device))) if node is None else node


cdef CompNode _open(str name):
    if name == "cpu":
        from mgrt._core.cpu import CpuNode

        return CpuNode()
    if name == "cpu:default":
        return as_node("cpu")
    if match := re.fullmatch(r"([cgx]pu):(\d+)", name):
        kind, number = match.groups()
        raise DeviceError(
            f"{name!r} is ambiguous: device {number} is spelled '{kind}{number}', "
            f"and stream {number} of the first device '{kind}0:{number}'"
        )
    if match := re.fullmatch(r"gpux?|gpu(\d{1,9})(?::(\d{1,9}))?|cuda(?::(\d{1,9}))?", name):
        return _open_gpu(int(match[1] or match[3] or 0), int(match[2] or 0))
    if re.fullmatch(r"xpu(x|\d+)?", name):
        try:
            return as_node("g" + name[1:])
        except DeviceError:
            return as_node("cpu")
    raise DeviceError(
        f"there is no comp node {name!r}; the names are cpu, gpuN, gpuN:S, cuda:N and xpu"
    )


cdef CompNode _open_gpu(int device_index, int stream_index):
    try:
        from mgrt._core.cuda.node import open_node
    except ImportError as error:
        raise DeviceError(
            f"CUDA needs Linux and the package cuda-bindings 13, and did not load: {error}"
        ) from error
    key = (device_index, stream_index)
    return by_stream.get(key) or by_stream.setdefault(key, open_node(device_index, stream_index))


cdef object _construct(object cls, PyObject** arguments, size_t flags, PyObject* keywords):
    if positional_count(flags) != 1 or keywords != NULL:
        raise TypeError("CompNode takes one positional argument, the name")
    return as_node(<object>arguments[0])


# An extension type has no `__new__` that could return an existing object. Subclasses do not
# inherit this slot, so they are constructed as usual.
set_constructor(CompNode, <void*>_construct)
