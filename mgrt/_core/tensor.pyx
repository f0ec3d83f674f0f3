"""`Tensor`: an array on a comp node. Its operators and most of its methods are `Array`'s."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t
from libc.string cimport memmove, memset

from mgrt._core cimport ordering
from mgrt._core.array cimport Array, current_graph
from mgrt._core.copying cimport Copy, arrange, host_launch, is_transpose
from mgrt._core.dtypes cimport UINT8, UINT32, dtype_code, item_size, numpy_dtype
from mgrt._core.elements cimport is_number, is_small_int, read_number, write_number
from mgrt._core.layout cimport MAX_RANK, Axes, Span, overlap, reshape_steps, span_of
from mgrt._core.memory cimport Storage, allocate, borrow
from mgrt._core.ndarrays cimport may_write, ndarray_over, refuse_masked
from mgrt._core.node cimport HOST, CompNode, Launch, as_node
from mgrt._core.subscripts cimport Selection, get_item, select, set_item
from mgrt._core.tuples cimport fill_item

import operator

import numpy as np

from mgrt._core.env import env
from mgrt._core.errors import GraphError, OutOfMemoryError
from mgrt._core.ndarrays import check_unmasked

cdef extern from *:
    """
    #define mgrt_clear_owner(view) Py_CLEAR((view)->obj)
    """
    void clear_owner "mgrt_clear_owner" (Py_buffer* view)
    bint multiply_overflows "__builtin_mul_overflow" (int64_t, int64_t, int64_t*) nogil

cdef extern from "recycling.h":
    void recycle_instances "mgrt_recycle_instances" (object cls, bint (*empty)(PyObject*) noexcept)
    bint has_spare "mgrt::has_spare" ()
    object recycled "mgrt::recycled" ()

cdef enum:
    LARGE_COPY = 1 << 18  # elements; it may be worth compiling a kernel
    SHORT_ROW = 32
    SMALL_COPY = 16384  # elements; it is not worth threads, or handing the GIL over

cnp.import_array()

# NumPy asks for a buffer, drops any exception, and at once calls `__array__`. An error of queued
# work, like Ctrl-C, is raised only once, so the first of those calls hands it to the second.
cdef object dropped_error = None
recycle_instances(Tensor, _empty)

as_node("cpu")  # which sets HOST


@cython.final
@cython.no_gc
cdef class Tensor(Array):
    """An array on a comp node. Make one with `mgrt.asarray` or another creation function."""

    def __init__(self, *arguments: object) -> None:
        raise TypeError("make a Tensor with mgrt.asarray")

    @property
    def shape(self) -> tuple[int, ...]:
        return _as_tuple(self.extents, self.rank)

    @property
    def dims(self) -> tuple[int, ...]:
        return _as_tuple(self.extents, self.rank)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        return _as_tuple(self.steps, self.rank)

    @property
    def ndim(self) -> int:
        return self.rank

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.count

    def __len__(self) -> int:
        return self.extents[0] if self.rank else Array.__len__(self)

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.code)

    @property
    def _offset(self) -> int:
        return (self.data - self._storage.address) // item_size(self.code)

    @property
    def _is_contiguous(self) -> bool:
        return self.contiguous

    cdef Span span(self) noexcept:
        cdef int size = item_size(self.code)
        return span_of(self.data, self.rank, self.extents, self.steps, size, size)

    # Reading on the host

    cdef object alias(self):
        cdef Axes strides
        cdef int axis
        for axis in range(self.rank):
            strides[axis] = self.steps[axis] * item_size(self.code)
        dtype = numpy_dtype(self.code)
        return ndarray_over(self, self.data, dtype, self.rank, self.extents, strides, self.writable)

    def numpy(self) -> np.ndarray:
        """The elements, once queued work is done: shared on a CPU node, else copied."""
        _refuse_stale_read()
        return _on_host(self)

    def item(self) -> bool | int | float:
        """The only element, as a Python number."""
        return _item(self)

    def __bool__(self) -> bool:
        return bool(_item(self))

    def __int__(self) -> int:
        return int(_item(self))

    def __float__(self) -> float:
        number = _item(self)
        return number if type(number) is float else float(number)

    def __index__(self) -> int:
        if self.rank or self.dtype.kind not in "iu":
            raise TypeError(f"an index is a 0-d integer, not {self.dtype} of shape {self.shape}")
        return _item(self)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        global dropped_error
        error, dropped_error = dropped_error, None
        if error is not None:
            raise error
        if copy is False and not self.device.addressable:
            raise ValueError(f"NumPy cannot share the memory of {self.device}")
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __getbuffer__(self, Py_buffer* view, int flags):
        global dropped_error
        dropped_error = None
        if not self.device.addressable:
            raise BufferError(f"the host cannot address the memory of {self.device}")
        try:
            array = self.numpy()
        except BaseException as error:
            dropped_error = error
            raise
        clear_owner(view)  # Cython has put None there
        PyObject_GetBuffer(array, view, flags)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None) -> object:
        from mgrt._core.dlpack import export  # which cimports this module

        return export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1 if self.device.addressable else 2, self.device.device_index  # kDLCPU, kDLCUDA

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if self.device.addressable:
            raise AttributeError(f"a Tensor on {self.device} has no __cuda_array_interface__")
        _refuse_stale_read()
        strides = tuple([step * item_size(self.code) for step in self.strides])
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (<size_t>self.data if self.count else 0, not self.writable),
            "strides": None if self.contiguous else strides,
            "stream": self.device.__cuda_stream__()[1],
        }

    def __reduce__(self):
        return from_numpy, (self.numpy(), self.device, True)

    def __repr__(self) -> str:
        elements = np.array2string(_on_host(self), separator=", ", prefix="Tensor(")
        return f"Tensor({elements}, dtype={self.dtype}, device={self.device.name!r})"

    # Copies

    def to_device(self, device: CompNode | str, /, *, stream: None = None) -> Tensor:
        """This tensor if it is on `device`, else a copy that is."""
        if stream is not None:
            raise ValueError("a node is its own stream: name one such as 'gpu0:1'")
        cdef CompNode node = as_node(device)
        if node is not self.device and current_graph() is not None:
            return current_graph().capture(self).to_device(node)
        return _moved(self, node)

    def _assign(self, value: object) -> None:
        """Overwrite the elements with those of an array of this dtype, broadcast to this shape."""
        _assign(self, as_tensor(value))

    def _took(self, result: object) -> bool:
        """Whether it took the result of an in-place operator, as one of its own dtype can be."""
        if type(result) is not Tensor or (<Tensor>result).code != self.code:
            return False
        _assign(self, <Tensor>result)
        return True

    # Views

    def _transposed(self, order: tuple[int, ...]) -> Tensor:
        view = _permuted(self, PySequence_Fast_ITEMS(order)) if len(order) == self.rank else None
        if view is None:
            raise GraphError(f"{order} is not an order of the axes of the shape {self.shape}")
        return view

    def _reshaped(self, dims: tuple[int, ...]) -> Tensor:
        cdef Axes extents
        cdef int rank = _read_axes(dims, extents)
        if _count(rank, extents, 1) != self.count:
            raise GraphError(f"cannot reshape {self.shape} to {dims}")
        return _reshaped(self, rank, extents)

    def _sliced(
        self, starts: tuple[int, ...], steps: tuple[int, ...], dims: tuple[int, ...]
    ) -> Tensor:
        cdef Axes extents, view_steps
        cdef int64_t offset = 0
        cdef int axis
        for axis, (start, step, dim, old) in enumerate(
            zip(starts, steps, dims, self.shape, strict=True)
        ):
            if dim < 0 or (dim and not (0 <= start < old and 0 <= start + step * (dim - 1) < old)):
                raise IndexError(f"a slice reaches outside axis {axis} of the shape {self.shape}")
            extents[axis] = dim
            view_steps[axis] = self.steps[axis] * (step if dim > 1 else 1)
            offset += self.steps[axis] * (start if dim else 0)
        cdef char* data = self.data + offset * item_size(self.code)
        return new_view(self, data, self.rank, extents, view_steps)

    def _broadcast(self, dims: tuple[int, ...]) -> Tensor:
        cdef Axes extents
        cdef int rank = _read_axes(dims, extents)
        _count(rank, extents, item_size(self.code))
        return _stretched(self, rank, extents)

    # Each of these does the plain cases at once, and leaves the rest to `Array`.

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return _permuted(self, NULL) if current_graph() is None else Array.transpose(self)

    @cython.binding(False)  # which the interpreter calls faster
    def reshape(self, *shape):
        """The same elements in another shape: a view where the strides allow."""
        cdef tuple sizes = _one_or_many(shape)
        cdef Axes extents
        if current_graph() is None and _resolve(sizes, self.count, extents):
            return _reshaped(self, len(sizes), extents)
        return Array.reshape(self, *shape)

    @cython.binding(False)
    def transpose(self, *axes):
        """A view with the axes in the given order, or reversed."""
        cdef tuple order = _one_or_many(axes)
        if current_graph() is None and len(order) == self.rank:
            view = _permuted(self, PySequence_Fast_ITEMS(order))
            if view is not None:
                return view
        return Array.transpose(self, *axes)

    @cython.binding(False)
    def copy(self):
        """A contiguous array that shares nothing with this one."""
        if current_graph() is None and self.count <= SMALL_COPY and self.device is HOST:
            return copy_of(self)
        return Array.copy(self)

    def __getitem__(self, key: object) -> Tensor:
        cdef Selection selection
        cdef int64_t index
        if current_graph() is None:
            if is_small_int(key, &index) and self.rank and 0 <= index < self.extents[0]:
                index *= self.steps[0] * item_size(self.code)
                return _view(
                    self, self.data + index, self.rank - 1, self.extents + 1, self.steps + 1
                )
            if select(&selection, key, self.rank, self.extents, self.steps):
                return _selected(self, &selection)
        return get_item(Array, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        cdef Selection selection
        if current_graph() is not None or not select(
            &selection, key, self.rank, self.extents, self.steps
        ):
            set_item(Array, self, key, value)
        elif selection.rank == 0 and is_number(value) and self.writable and _is_free(self):
            write_number(self.data + selection.offset * item_size(self.code), self.code, value)
        elif not _assigned(self, &selection, value):
            if isinstance(value, Array) and type(value) is not Tensor:
                set_item(Array, self, key, value)
            else:  # so that one program serves every key
                set_item(Array, _selected(self, &selection), Ellipsis, value)


cdef inline bint _resolve(tuple sizes, int64_t count, int64_t* extents) noexcept:
    """Whether these are positive ints and at most one -1, for a shape of `count` elements."""
    cdef int64_t known = 1
    cdef Py_ssize_t axis, unknown = -1
    if len(sizes) > MAX_RANK:
        return False
    for axis in range(len(sizes)):
        if not is_small_int(<object>PySequence_Fast_ITEMS(sizes)[axis], &extents[axis]):
            return False
        if extents[axis] == -1 and unknown < 0:
            unknown = axis
        elif extents[axis] < 1 or multiply_overflows(known, extents[axis], &known):
            return False
    if unknown >= 0:
        extents[unknown] = count // known
        known *= extents[unknown]
    return known == count


cdef inline int _refuse_stale_read() except -1:
    if current_graph() is not None:
        raise GraphError(
            "a compiled function cannot read a Tensor's elements in Python, as it would keep them "
            "when the Tensor changes; use mgrt's functions, mgrt.cond or mgrt.constant"
        )


cdef inline object _item(Tensor tensor):
    if tensor.count != 1:
        raise ValueError(f"expected one element, but the shape is {tensor.shape}")
    _refuse_stale_read()
    if not tensor.device.addressable:
        tensor = _moved(tensor, HOST)
    elif tensor.device is not HOST or HOST.finalized or HOST.failures or HOST.sources:
        tensor.device.wait()
    return read_number(tensor.data, tensor.code)


cdef object _on_host(Tensor tensor):
    if not tensor.device.addressable:
        return _moved(tensor, HOST).alias()
    tensor.device.wait()
    return tensor.alias()


cdef Tensor _moved(Tensor tensor, CompNode node):
    cdef CompNode origin = tensor.device
    if node is origin:
        return tensor
    origin.check_open()
    if origin.backend != node.backend and not (node.host_memory or origin.host_memory):
        return _moved(_moved(tensor, HOST), node)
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


def snapshot(Tensor tensor not None) -> Tensor:
    """A contiguous copy, made in queue order on the same node."""
    return copy_of(tensor)


def may_overlap(Tensor left not None, Tensor right not None) -> bool:
    """Whether their ranges of addresses meet."""
    cdef Span first = left.span(), second = right.span()
    return overlap(&first, &second)


def overlaps_itself(Tensor tensor not None) -> bool:
    """Whether two indices may name one element: some axis does not step over the denser ones."""
    if tensor.contiguous:
        return False
    reach = 0
    for step, extent in sorted(zip(map(operator.abs, tensor.strides), tensor.shape)):
        if extent > 1 and step <= reach:
            return True
        reach += step * (extent - 1)
    return False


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


@cython.final
@cython.internal
@cython.no_gc_clear
cdef class Lease:
    """Keeps the owner of borrowed memory alive until a queue is done with that memory."""

    cdef CompNode node
    cdef object owner

    def __cinit__(self, CompNode node, owner):
        self.node, self.owner = node, owner

    def __dealloc__(self):
        self.node.hold(self.owner)


cdef tuple _as_tuple(const int64_t* axes, int rank):
    cdef tuple values = PyTuple_New(rank)
    cdef int axis
    for axis in range(rank):
        fill_item(values, axis, axes[axis])
    return values


cdef int _read_axes(object values, int64_t* axes) except -1:
    cdef int rank = 0
    for value in values:
        if rank == MAX_RANK:
            raise GraphError(f"a tensor has at most {<int>MAX_RANK} axes")
        axes[rank] = operator.index(value)
        rank += 1
    return rank


cdef inline int64_t _count(int rank, const int64_t* extents, int size) except -1:
    """The number of elements, after checking that the extents can be those of a tensor."""
    cdef int64_t count = 1, reach = size
    cdef int axis
    for axis in range(rank):
        if extents[axis] < 0:
            raise GraphError(f"the shape {_as_tuple(extents, rank)} has a negative size")
        if multiply_overflows(reach, max(extents[axis], 1), &reach):
            raise OutOfMemoryError(f"the shape {_as_tuple(extents, rank)} is too large to address")
        count *= extents[axis]
    return count


cdef inline bint _empty(PyObject* tensor) noexcept:
    """Lets go of a dead tensor's memory. One of the host keeps its node, for the next to use."""
    if (<Tensor>tensor).device is not HOST or (<Tensor>tensor).outer_axes is not None:
        return False
    (<Tensor>tensor)._storage = None
    return True


cdef inline Tensor _describe(
    CompNode node, int code, int rank, const int64_t* extents, const int64_t* steps
):
    """A tensor that has everything but its memory."""
    cdef Tensor tensor = <Tensor>recycled() if has_spare() else Tensor.__new__(Tensor)
    tensor.extents = tensor.inline_axes
    if rank > INLINE_RANK:
        tensor.outer_axes = bytearray(2 * rank * sizeof(int64_t))
        tensor.extents = <int64_t*><char*>tensor.outer_axes
    tensor.steps = tensor.extents + rank
    tensor.code, tensor.rank = code, rank
    if tensor.device is not node:
        tensor.device = node
    cdef int64_t count = 1
    cdef bint contiguous = True
    cdef int axis
    for axis in reversed(range(rank)):
        tensor.extents[axis] = extents[axis]
        tensor.steps[axis] = count if steps == NULL or extents[axis] == 1 else steps[axis]
        contiguous &= tensor.steps[axis] == count
        count *= extents[axis]
    tensor.count = count
    tensor.contiguous = contiguous or count == 0
    return tensor


cdef Tensor new_tensor(CompNode node, int code, int rank, const int64_t* extents):
    cdef int size = item_size(code)
    cdef Storage storage = allocate(node, _count(rank, extents, size) * size)
    cdef Tensor tensor = _describe(node, code, rank, extents, NULL)
    tensor._storage, tensor.data, tensor.writable = storage, storage.address, True
    return tensor


cdef Tensor new_view(
    Tensor base, char* data, int rank, const int64_t* extents, const int64_t* steps
):
    return _view(base, data, rank, extents, steps)


cdef inline Tensor _view(
    Tensor base, char* data, int rank, const int64_t* extents, const int64_t* steps
):
    cdef Tensor view = _describe(base.device, base.code, rank, extents, steps)
    view._storage, view.writable = base._storage, base.writable
    view.data = data if view.count else base.data
    return view


cdef Tensor wrap(
    CompNode node, object owner, char* data, int code, int rank, const int64_t* extents,
    const int64_t* steps, bint writable,
):
    cdef Tensor tensor = _describe(node, code, rank, extents, steps)
    tensor.data, tensor.writable = data, writable
    if type(owner) is Storage and (<Storage>owner).address == data and steps == NULL:
        if (<Storage>owner).nbytes == tensor.count * item_size(code) and node.host_memory:
            tensor._storage = <Storage>owner
            return tensor
    cdef Span span = tensor.span()
    if not node.host_memory:
        owner = Lease(node, owner)
    tensor._storage = borrow(span.low if tensor.count else data, span.high - span.low, owner)
    return tensor


cdef Tensor _stretched(Tensor source, int rank, const int64_t* extents):
    cdef Axes steps
    cdef int axis, old
    cdef bint fits = source.rank <= rank
    for axis in range(rank):
        old = axis - rank + source.rank
        steps[axis] = 0
        if old >= 0 and source.extents[old] != 1:
            steps[axis] = source.steps[old]
            fits &= source.extents[old] == extents[axis]
    if not fits:
        raise GraphError(f"cannot broadcast {source.shape} to {_as_tuple(extents, rank)}")
    cdef Tensor view = new_view(source, source.data, rank, extents, steps)
    view.writable = False
    return view


cdef inline Tensor _selected(Tensor tensor, const Selection* selection):
    cdef char* data = tensor.data + selection.offset * item_size(tensor.code)
    return _view(tensor, data, selection.rank, selection.extents, selection.steps)


cdef inline Tensor _permuted(Tensor tensor, PyObject** order):
    """The view with its axes in this order, or for NULL in reverse. None for any odd order."""
    cdef Axes extents, steps
    cdef unsigned long long seen = 0
    cdef int64_t place, axis
    for place in range(tensor.rank):
        axis = tensor.rank - 1 - place
        if order != NULL and not is_small_int(<object>order[place], &axis):
            return None
        if not 0 <= axis < tensor.rank or seen >> axis & 1:
            return None
        seen |= 1ULL << axis
        extents[place], steps[place] = tensor.extents[axis], tensor.steps[axis]
    return new_view(tensor, tensor.data, tensor.rank, extents, steps)


cdef inline Tensor _reshaped(Tensor tensor, int rank, const int64_t* extents):
    cdef Axes steps
    if tensor.contiguous:
        return new_view(tensor, tensor.data, rank, extents, NULL)
    if reshape_steps(tensor.rank, tensor.extents, tensor.steps, rank, extents, steps):
        return new_view(tensor, tensor.data, rank, extents, steps)
    cdef Tensor copy = copy_of(tensor)
    return new_view(copy, copy.data, rank, extents, NULL)


cdef inline tuple _one_or_many(tuple items):
    """Takes `f(2, 3)` and `f((2, 3))` alike."""
    return <tuple>items[0] if len(items) == 1 and type(items[0]) is tuple else items


cdef inline bint _is_free(Tensor tensor) noexcept:
    """Whether this thread, which has the GIL, may touch its elements without waiting its turn."""
    return tensor.device is HOST and ordering.is_idle()


cdef bint _assigned(Tensor tensor, const Selection* selection, object value) except -1:
    """Whether it wrote a number, or an array that needs no cast, to the selected elements."""
    cdef int64_t element
    cdef Axes steps
    if is_number(value) and tensor.writable and tensor.device is HOST:
        write_number(<char*>&element, tensor.code, value)
        memset(steps, 0, selection.rank * sizeof(int64_t))
        _copy_on_host(_selected(tensor, selection), <char*>&element, steps)
        return True
    if type(value) is list:
        check_unmasked(value)
        value = np.asarray(value, numpy_dtype(tensor.code))
    if cnp.PyArray_CheckExact(value) and value.dtype is numpy_dtype(tensor.code):
        value = as_tensor(value)
    if type(value) is not Tensor or (<Tensor>value).code != tensor.code:
        return False
    if (<Tensor>value).rank > selection.rank:
        return False
    _assign(_selected(tensor, selection), <Tensor>value)
    return True


cdef int _assign(Tensor target, Tensor source) except -1:
    if target.writable and source.code == target.code and _moved_at_once(target, source):
        return 0
    target.device.check_open()
    if not target.writable:
        raise GraphError("cannot write to a read-only array")
    if source.code != target.code:
        raise TypeError(f"cannot assign {source.dtype} to {target.dtype} without a cast")
    source = _moved(source, target.device)
    cdef Span written = target.span(), read = source.span()
    if overlap(&written, &read):
        source = copy_of(source)
    _copy(target, _stretched(source, target.rank, target.extents))


cdef inline bint _moved_at_once(Tensor target, Tensor source) noexcept:
    """Whether it copied between small contiguous tensors of one dtype and shape on the host."""
    cdef int axis
    if not (target.contiguous and source.contiguous and target.rank == source.rank):
        return False
    for axis in range(target.rank):
        if target.extents[axis] != source.extents[axis]:
            return False
    if target.count > SMALL_COPY or source.device is not target.device or not _is_free(target):
        return False
    memmove(target.data, source.data, target.count * item_size(target.code))
    return True


cdef int _copy(Tensor target, Tensor source) except -1:
    """Copy between tensors of one node, shape and dtype that do not overlap."""
    if target.count == 0 or _moved_at_once(target, source):
        return 0
    if target.device.addressable and (target.count < LARGE_COPY or target.device is not HOST):
        return _copy_on_host(target, source.data, source.steps)
    cdef Copy copy
    _arrange(&copy, target, source.data, source.steps)
    if not target.device.addressable:
        return _copy_on_gpu(target, source, &copy)
    if not _has_short_rows(&copy):
        return _copy_on_host(target, source.data, source.steps)
    from mgrt._core.container import copy_by_kernel  # it cimports this module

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


cdef int _copy_on_host(Tensor target, char* source, const int64_t* source_steps) except -1:
    if target.count == 0:
        return 0
    cdef Copy copy
    _arrange(&copy, target, source, source_steps)
    cdef Launch launch = host_launch(&copy)
    if target.count <= SMALL_COPY and _is_free(target):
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
    from mgrt._core.container import copy_by_kernel  # these two cimport this module
    from mgrt._core.cuda.transposing import transpose

    axes = [copy.axes[index] for index in range(3 * copy.rank)]
    if not (is_transpose(copy) and transpose(target, source, axes)):
        copy_by_kernel(target, source)


cdef Tensor copy_of(Tensor source):
    cdef Tensor copy = new_tensor(source.device, source.code, source.rank, source.extents)
    _copy(copy, source)
    return copy


cpdef Tensor as_tensor(object array):
    """A Tensor itself, or one that shares (where it can) a NumPy or DLPack array."""
    if type(array) is Tensor:
        return array
    if cnp.PyArray_Check(array) or isinstance(array, cnp.generic):
        return _from_numpy(array, HOST, None)
    return from_dlpack(array)


def from_numpy(
    array: object, node: CompNode | str | None = None, copy: bool | None = None
) -> Tensor:
    """A NumPy array as a Tensor. Unless `copy` says otherwise, it shares the memory if it can."""
    return _from_numpy(array, HOST if node is None else as_node(node), copy)


cdef Tensor _from_numpy(object array, CompNode target, object copy):
    cdef cnp.ndarray source = array if cnp.PyArray_Check(array) else cnp.PyArray_FROM_O(array)
    refuse_masked(source)
    cdef int code = dtype_code(source.descr), axis
    cdef bint readable = cnp.PyArray_ISALIGNED(source) and cnp.PyArray_ISNOTSWAPPED(source)
    if copy is False and not (readable and target.addressable):
        raise ValueError(
            f"this array cannot be used on {target} without a copy"
            + ("" if readable else ": it is unaligned or byte-swapped")
        )
    if not readable:
        source = np.array(source, numpy_dtype(code), order="C")
    cdef Axes steps
    for axis in range(source.ndim):
        steps[axis] = source.strides[axis] // item_size(code)
    # A queue would make its copy too late: the caller may change the array once this returns.
    cdef CompNode first = target if target.addressable and not copy else HOST
    cdef Tensor tensor = wrap(
        first, source, source.data, code, source.ndim, <int64_t*>source.shape, steps,
        may_write(source),
    )
    return copy_of(tensor) if copy and target is HOST else _moved(tensor, target)


def from_dlpack(array: object) -> Tensor:
    """A Tensor that shares the memory of another library's array."""
    from mgrt._core.dlpack import consume  # which cimports this module

    return array if type(array) is Tensor else consume(array)


def try_empty(shape: object, dtype: object, device: object) -> Tensor | None:
    """`mgrt.empty` for ints outside a trace, else None."""
    cdef tuple dims = shape if type(shape) is tuple else (shape,)
    if current_graph() is not None or len(dims) > MAX_RANK:
        return None
    if not (device is None or type(device) is str or isinstance(device, CompNode)):
        return None
    cdef Axes extents
    cdef int axis
    for axis in range(len(dims)):
        if type(dims[axis]) is not int:
            return None
        extents[axis] = dims[axis]
    cdef int code = dtype_code(env.default_float if dtype is None else dtype)
    return new_tensor(HOST if device is None else as_node(device), code, len(dims), extents)


def empty(dims: tuple[int, ...], dtype: object, node: CompNode | str | None = None) -> Tensor:
    """A contiguous Tensor whose elements are undefined."""
    cdef Axes extents
    cdef int rank = _read_axes(dims, extents)
    return new_tensor(HOST if node is None else as_node(node), dtype_code(dtype), rank, extents)
