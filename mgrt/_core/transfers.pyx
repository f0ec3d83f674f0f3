"""Copies of a Tensor's elements, within a node and between nodes."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memmove

from mgrt._core cimport ordering
from mgrt._core.copying cimport Copy, arrange, host_launch, is_transpose
from mgrt._core.dtypes cimport UINT8, UINT32, item_size
from mgrt._core.layout cimport Axes, Span, overlap, span_of
from mgrt._core.node cimport HOST, CompNode, Launch
from mgrt._core.tensor cimport Tensor, new_tensor, new_view, stretched

import numpy as np

from mgrt._core.errors import GraphError

cdef enum:
    LARGE_COPY = 1 << 18  # elements; it may be worth compiling a kernel
    SHORT_ROW = 32

cnp.import_array()


cdef Tensor copy_of(Tensor source):
    cdef Tensor copy = new_tensor(source.device, source.code, source.rank, source.extents)
    _copy(copy, source)
    return copy


def snapshot(Tensor tensor not None) -> Tensor:
    """A contiguous copy, made in queue order on the same node."""
    return copy_of(tensor)


def as_words(Tensor tensor not None) -> Tensor:
    """Its bytes in row-major order: as uint32 if their address and number allow, else as uint8."""
    tensor = tensor if tensor.contiguous else copy_of(tensor)
    cdef int64_t nbytes = tensor.count * item_size(tensor.code)
    cdef int code = UINT8 if (<int64_t>tensor.data | nbytes) & 3 else UINT32
    cdef int64_t count = nbytes // item_size(code)
    cdef Tensor words = new_view(tensor, tensor.data, 1, &count, NULL)
    words.code = code
    return words


def read_back(Tensor tensor not None) -> np.ndarray:
    """The elements of a `snapshot`. It leaves the errors of queued work to their runs."""
    array = np.empty(tensor.shape, tensor.dtype)
    tensor.device.download(cnp.PyArray_DATA(array), tensor.data, array.nbytes)
    return array


cdef Tensor moved_to(Tensor tensor, CompNode node):
    cdef CompNode origin = tensor.device
    if node is origin:
        return tensor
    origin.check_open()
    if origin.backend != node.backend and not (node.host_memory or origin.host_memory):
        return moved_to(moved_to(tensor, HOST), node)
    cdef Tensor source = tensor if tensor.contiguous else copy_of(tensor)
    cdef Tensor moved = new_tensor(node, source.code, source.rank, source.extents)
    cdef int64_t nbytes = moved._storage.nbytes
    if origin.host_memory:
        node.upload(moved.data, source.data, nbytes)
    elif node.host_memory:
        origin.download(moved.data, source.data, nbytes)
        origin.wait()
    elif nbytes:
        node.wait_event(origin.record(False))
        node.fetch(moved.data, origin, source.data, nbytes)
        origin.follow(node.record(False))  # before the source is overwritten, or freed and reused
    return moved


cdef int assign(Tensor target, Tensor source) except -1:
    if target.writable and source.code == target.code and _moved_at_once(target, source):
        return 0
    target.device.check_open()
    if not target.writable:
        raise GraphError("cannot write to a read-only array")
    if source.code != target.code:
        raise TypeError(f"cannot assign {source.dtype} to {target.dtype} without a cast")
    source = moved_to(source, target.device)
    cdef Span written = target.span(), read = source.span()
    if overlap(&written, &read):
        source = copy_of(source)
    _copy(target, stretched(source, target.rank, target.extents))


cdef inline bint _moved_at_once(Tensor target, Tensor source) noexcept:
    """Whether it copied between small contiguous tensors of one dtype and shape on the host."""
    cdef int axis
    if not (target.contiguous and source.contiguous and target.rank == source.rank):
        return False
    for axis in range(target.rank):
        if target.extents[axis] != source.extents[axis]:
            return False
    if target.count > SMALL_COPY or source.device is not target.device or not is_free(target):
        return False
    memmove(target.data, source.data, target.count * item_size(target.code))
    return True


cdef int _copy(Tensor target, Tensor source) except -1:
    """Copy between tensors of one node, shape and dtype that do not overlap."""
    if target.count == 0 or _moved_at_once(target, source):
        return 0
    if target.device.addressable and (target.count < LARGE_COPY or target.device is not HOST):
        return copy_on_host(target, source.data, source.steps)
    cdef Copy copy
    _arrange(&copy, target, source.data, source.steps)
    if not target.device.addressable:
        return _copy_on_gpu(target, source, &copy)
    if not _has_short_rows(&copy):
        return copy_on_host(target, source.data, source.steps)
    from mgrt._core.broadcasting import copy_by_kernel  # it cimports this module

    copy_by_kernel(target, source)


cdef bint _has_short_rows(const Copy* copy) noexcept:
    """Whether either side moves in runs too short for the vectors of a plain copy."""
    cdef const int64_t* last = &copy.axes[3 * (copy.rank - 1)]
    return last[0] <= SHORT_ROW or (is_transpose(copy) and last[-3] <= SHORT_ROW)


cdef inline void _arrange(
    Copy* copy, Tensor target, char* source, const int64_t* source_steps
) noexcept:
    cdef Axes extents
    cdef Axes[2] steps
    cdef int axis
    for axis in range(target.rank):
        extents[axis] = target.extents[axis]
        steps[0][axis], steps[1][axis] = target.steps[axis], source_steps[axis]
    copy.target, copy.source, copy.size = target.data, source, item_size(target.code)
    arrange(copy, target.rank, extents, steps)


cdef int copy_on_host(Tensor target, char* source, const int64_t* source_steps) except -1:
    if target.count == 0:
        return 0
    cdef Copy copy
    _arrange(&copy, target, source, source_steps)
    cdef Launch launch = host_launch(&copy)
    if target.count <= SMALL_COPY and is_free(target):
        return target.device.launch(&launch)
    cdef Span[2] spans
    spans[0] = target.span()
    spans[1] = span_of(source, target.rank, target.extents, source_steps, copy.size, copy.size)
    spans[0].written = True
    cdef ordering.Claim claim
    claim.spans, claim.count, claim.writes = &spans[0], 2, True
    ordering.enter(&claim)
    try:
        target.device.launch(&launch)
    finally:
        ordering.leave(&claim)


cdef int _copy_on_gpu(Tensor target, Tensor source, const Copy* copy) except -1:
    if target.contiguous and source.contiguous:
        nbytes = copy.size * target.count
        return target.device.fetch(target.data, source.device, source.data, nbytes)
    from mgrt._core.broadcasting import copy_by_kernel  # these two cimport this module
    from mgrt._core.cuda.transposing import transpose

    axes = [copy.axes[index] for index in range(3 * copy.rank)]
    if not (is_transpose(copy) and transpose(target, source, axes)):
        copy_by_kernel(target, source)
