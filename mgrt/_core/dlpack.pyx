"""Sharing memory with other libraries through DLPack, with or without its version header."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport (
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetName,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from mgrt._core.dtypes cimport DTYPE_COUNT, item_size
from mgrt._core.extents cimport checked_count
from mgrt._core.layout cimport MAX_RANK
from mgrt._core.node cimport HOST, CompNode, as_node
from mgrt._core.tensor cimport Tensor, wrap
from mgrt._core.transfers cimport copy_of

cdef extern from "Python.h":
    int Py_IsInitialized() nogil

# These three have the layouts of DLTensor, DLManagedTensor and DLManagedTensorVersioned.

cdef struct Description:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t rank
    uint8_t kind
    uint8_t bits
    uint16_t lanes
    int64_t* extents
    int64_t* steps
    uint64_t byte_offset

cdef struct Legacy:
    Description description
    void* owner
    void (*deleter)(Legacy*) noexcept nogil

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* owner
    void (*deleter)(Versioned*) noexcept nogil
    uint64_t flags
    Description description

cdef enum:
    CPU = 1
    CUDA = 2
    PINNED_HOST = 3
    MANAGED = 13
    NO_HANDSHAKE = -1
    LEGACY_STREAM = 1
    READ_ONLY = 1
    IS_COPIED = 2

# DLDataTypeCode for each of our dtypes: int 0, uint 1, float 2, bfloat 4, bool 6.
cdef uint8_t[DTYPE_COUNT] KINDS = [6, 0, 0, 0, 0, 1, 1, 1, 1, 2, 4, 2, 2]


@cython.final
@cython.internal
@cython.no_gc
cdef class Export:
    """A Tensor that another library has been given."""

    cdef Tensor tensor

    def __cinit__(self, Tensor tensor):
        self.tensor = tensor

    def __dealloc__(self):
        # The consumer may have work queued on any stream, and the block may be reused next.
        if not self.tensor.device.addressable:
            self.tensor.device._take_back(self.tensor)


def export(Tensor tensor not None, stream, max_version, dl_device, copy) -> object:
    """`Tensor.__dlpack__`."""
    kind, index = dl_device or tensor.__dlpack_device__()
    cdef bint moves = (kind, index) != tensor.__dlpack_device__()
    if moves and (copy is False or (kind != CUDA and (kind, index) != (CPU, 0))):
        raise BufferError(f"a Tensor on {tensor.device} cannot be shared with device {dl_device}")
    if stream is not None and (kind == CPU or stream == 0 or stream < NO_HANDSHAKE):
        if stream != NO_HANDSHAKE:
            raise ValueError(f"{stream} is not a DLPack stream for a Tensor on {tensor.device}")
    if moves:
        tensor = tensor.to_device("cpu" if kind == CPU else f"gpu{index}")
    elif copy:
        tensor = copy_of(tensor)
    cdef bint versioned = max_version is not None and max_version[0] >= 1
    if not (versioned or tensor.writable):
        raise BufferError("DLPack before 1.0 cannot mark an array read-only")
    tensor.device.check_open()
    if kind == CPU:
        tensor.device.wait()
    elif stream != NO_HANDSHAKE:
        tensor.device._precede(stream or LEGACY_STREAM)
    cdef Description description = Description(
        tensor.data, kind, index, tensor.rank, KINDS[tensor.code], 8 * item_size(tensor.code), 1,
        tensor.extents, tensor.steps, 0,
    )
    cdef Export owner = Export(tensor)
    cdef uint64_t flags = READ_ONLY * (not tensor.writable) + IS_COPIED * bool(moves or copy)
    cdef void* managed = PyMem_Malloc(max(sizeof(Versioned), sizeof(Legacy)))
    if managed == NULL:
        raise MemoryError
    Py_INCREF(owner)
    if versioned:
        (<Versioned*>managed)[0] = Versioned(1, 0, <void*>owner, _delete, flags, description)
        return PyCapsule_New(managed, "dltensor_versioned", _destroy_capsule)
    (<Legacy*>managed)[0] = Legacy(description, <void*>owner, _delete_legacy)
    return PyCapsule_New(managed, "dltensor", _destroy_capsule)


cdef void _delete(Versioned* managed) noexcept nogil:
    _release(managed, managed.owner)


cdef void _delete_legacy(Legacy* managed) noexcept nogil:
    _release(managed, managed.owner)


cdef void _release(void* managed, void* owner) noexcept nogil:
    if Py_IsInitialized():  # a consumer may outlive the interpreter
        with gil:
            Py_DECREF(<object>owner)
            PyMem_Free(managed)


cdef void _destroy_capsule(object capsule) noexcept:
    """A consumer renames the capsule; if none has, the export is still ours to delete."""
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        _delete(<Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        _delete_legacy(<Legacy*>PyCapsule_GetPointer(capsule, "dltensor"))


cdef class Loan:
    """Another library's array, which is given back with the last Tensor over it."""

    cdef Versioned* versioned
    cdef Legacy* legacy

    def __dealloc__(self):
        if self.versioned != NULL and self.versioned.deleter != NULL:
            self.versioned.deleter(self.versioned)
        if self.legacy != NULL and self.legacy.deleter != NULL:
            self.legacy.deleter(self.legacy)


def consume(array: object) -> Tensor:
    """`intake.from_dlpack`."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"expected an array, got {type(array).__name__}")
    kind, index = array.__dlpack_device__()
    if kind not in (CPU, PINNED_HOST, CUDA, MANAGED):
        raise BufferError(f"expected an array on a CPU or a CUDA device, not DLPack's kind {kind}")
    cdef CompNode node = HOST if kind in (CPU, PINNED_HOST) else as_node(f"gpu{index}")
    handshake = {} if node is HOST else {"stream": node.__cuda_stream__()[1]}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **handshake)
    except TypeError:  # a producer from before version 1.0
        capsule = array.__dlpack__(**handshake)
    cdef Loan loan = Loan()
    if not PyCapsule_IsValid(capsule, "dltensor_versioned"):
        loan.legacy = <Legacy*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        return _wrap(node, &loan.legacy.description, loan, True)
    loan.versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
    PyCapsule_SetName(capsule, "used_dltensor_versioned")
    if loan.versioned.major != 1:
        raise BufferError(f"expected DLPack 1, got version {loan.versioned.major}")
    return _wrap(node, &loan.versioned.description, loan, not loan.versioned.flags & READ_ONLY)


cdef Tensor _wrap(CompNode node, const Description* given, Loan loan, bint writable):
    cdef char* data = <char*>given.data + given.byte_offset
    cdef int code
    for code in range(<int>DTYPE_COUNT):
        if KINDS[code] == given.kind and 8 * item_size(code) == given.bits and given.lanes == 1:
            break
    else:
        raise TypeError(f"mgrt has no dtype for DLPack's code {given.kind} of {given.bits} bits")
    if <size_t>data % item_size(code) or not 0 <= given.rank <= MAX_RANK:
        raise BufferError(f"a DLPack array must be aligned, with at most {<int>MAX_RANK} axes")
    checked_count(given.rank, given.extents, item_size(code))
    return wrap(node, loan, data, code, given.rank, given.extents, given.steps, writable)
