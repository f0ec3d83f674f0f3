"""`Tensor`: an array on a comp node, and its views.

Its operators and most of its methods are `Array`'s. `transfers` copies its elements, into Tensors
that it makes, so that module and this one cimport each other.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_GetBuffer
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t
from libc.string cimport memset

from mgrt._core.array cimport Array
from mgrt._core.dtypes cimport item_size, numpy_dtype
from mgrt._core.elements cimport is_number, is_small_int, read_number, write_number
from mgrt._core.extents cimport as_tuple, checked_count, read_axes, resolve
from mgrt._core.layout cimport Axes, Span, reshape_steps, span_of
from mgrt._core.memory cimport Storage, allocate, borrow
from mgrt._core.ndarrays cimport code_of, may_write, ndarray_over
from mgrt._core.node cimport HOST, CompNode, as_node
from mgrt._core.subscripts cimport Selection, get_item, select, set_item
from mgrt._core.tracing cimport current_graph, is_tracing
from mgrt._core.transfers cimport SMALL_COPY, assign, copy_of, copy_on_host, is_free, moved_to
from mgrt._core.tuples cimport one_or_many

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.ndarrays import check_unmasked

cdef extern from *:
    """
    #define mgrt_clear_owner(view) Py_CLEAR((view)->obj)
    """
    void clear_owner "mgrt_clear_owner" (Py_buffer* view)

cdef extern from "recycling.h":
    void recycle_instances "mgrt_recycle_instances" (object cls, bint (*empty)(PyObject*) noexcept)
    bint has_spare "mgrt::has_spare" ()
    object recycled "mgrt::recycled" ()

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
        return as_tuple(self.extents, self.rank)

    @property
    def dims(self) -> tuple[int, ...]:
        return as_tuple(self.extents, self.rank)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        return as_tuple(self.steps, self.rank)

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
        if error is not None and _went_unseen(error):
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

        _refuse_stale_read()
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
        from mgrt._core.intake import from_numpy  # which cimports this module

        return from_numpy, (self.numpy(), self.device, True)

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        elements = np.array2string(_on_host(self), separator=", ", prefix="Tensor(")
        return f"Tensor({elements}, dtype={self.dtype}, device={self.device.name!r})"

    # Copies

    def to_device(self, device: CompNode | str, /, *, stream: None = None) -> Tensor:
        """This tensor if it is on `device`, else a copy that is."""
        if stream is not None:
            raise ValueError("a node is its own stream: name one such as 'gpu0:1'")
        cdef CompNode node = as_node(device)
        if node is not self.device and is_tracing():
            return current_graph().capture(self).to_device(node)
        return moved_to(self, node)

    def _assign(self, value: object) -> None:
        """Overwrite the elements with those of a Tensor of this dtype, broadcast to this shape."""
        assign(self, <Tensor?>value)

    def _took(self, result: object) -> bool:
        """Whether it took the result of an in-place operator, as one of its own dtype can be."""
        if type(result) is not Tensor or (<Tensor>result).code != self.code:
            return False
        assign(self, <Tensor>result)
        return True

    # Views

    def _transposed(self, order: tuple[int, ...]) -> Tensor:
        view = _permuted(self, PySequence_Fast_ITEMS(order)) if len(order) == self.rank else None
        if view is None:
            raise GraphError(f"{order} is not an order of the axes of the shape {self.shape}")
        return view

    def _reshaped(self, dims: tuple[int, ...]) -> Tensor:
        cdef Axes extents
        cdef int rank = read_axes(dims, extents)
        if checked_count(rank, extents, 1) != self.count:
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
        cdef int rank = read_axes(dims, extents)
        checked_count(rank, extents, item_size(self.code))
        return stretched(self, rank, extents)

    # Each of these does the plain cases at once, and leaves the rest to `Array`.

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return Array.transpose(self) if is_tracing() else _permuted(self, NULL)

    @cython.binding(False)  # which the interpreter calls faster
    def reshape(self, *shape):
        """The same elements in another shape: a view where the strides allow."""
        cdef tuple sizes = one_or_many(shape)
        cdef Axes extents
        if not is_tracing() and resolve(sizes, self.count, extents):
            return _reshaped(self, len(sizes), extents)
        return Array.reshape(self, *shape)

    @cython.binding(False)
    def transpose(self, *axes):
        """A view with the axes in the given order, or reversed."""
        cdef tuple order = one_or_many(axes)
        if not is_tracing() and len(order) == self.rank:
            view = _permuted(self, PySequence_Fast_ITEMS(order))
            if view is not None:
                return view
        return Array.transpose(self, *axes)

    @cython.binding(False)
    def copy(self):
        """A contiguous array that shares nothing with this one."""
        if not is_tracing() and self.count <= SMALL_COPY and self.device is HOST:
            return copy_of(self)
        return Array.copy(self)

    def __getitem__(self, key: object) -> Tensor:
        cdef int64_t index
        if self.rank == 1 and is_small_int(key, &index) and 0 <= index < self.count:
            if not is_tracing():
                index *= self.steps[0] * item_size(self.code)
                return _view(self, self.data + index, 0, NULL, NULL)
        return _subscript(self, key)

    def __setitem__(self, key: object, value: object) -> None:
        cdef Selection selection
        if is_tracing() or not select(&selection, key, self.rank, self.extents, self.steps):
            set_item(Array, self, key, value)
        elif selection.rank == 0 and is_number(value) and self.writable and is_free(self):
            write_number(self.data + selection.offset * item_size(self.code), self.code, value)
        elif not _assigned(self, &selection, value):
            if isinstance(value, Array) and type(value) is not Tensor:
                set_item(Array, self, key, value)
            else:  # so that one program serves every key
                set_item(Array, _selected(self, &selection), Ellipsis, value)


cdef inline int _refuse_stale_read() except -1:
    if is_tracing():
        raise GraphError(
            "a compiled function cannot read a Tensor's elements in Python, as it would keep them "
            "when the Tensor changes; use mgrt's functions, mgrt.cond or mgrt.constant"
        )


cdef inline object _item(Tensor tensor):
    if tensor.count != 1 or tensor.device is not HOST or is_tracing():
        return _awaited_item(tensor)
    if HOST.finalized or HOST.failures or HOST.sources:
        return _awaited_item(tensor)
    return read_number(tensor.data, tensor.code)


cdef object _awaited_item(Tensor tensor):
    if tensor.count != 1:
        raise ValueError(f"expected one element, but the shape is {tensor.shape}")
    _refuse_stale_read()
    if tensor.device.addressable:
        tensor.device.wait()
    else:
        tensor = moved_to(tensor, HOST)
    return read_number(tensor.data, tensor.code)


cdef object _on_host(Tensor tensor):
    if not tensor.device.addressable:
        return moved_to(tensor, HOST).alias()
    tensor.device.wait()
    return tensor.alias()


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
    cdef Storage storage = allocate(node, checked_count(rank, extents, size) * size)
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
    cdef Span span = Span(data, data + tensor.count * item_size(code), False)
    if not tensor.contiguous:
        span = tensor.span()
    if not node.host_memory:
        owner = Lease(node, owner)
    tensor._storage = borrow(span.low, span.high - span.low, owner)
    return tensor


cdef bint _went_unseen(object error) except -1:
    """Whether an error of `__getbuffer__` was dropped before it reached any Python frame."""
    trace = error.__traceback__
    return trace is not None and trace.tb_frame.f_code.co_name.endswith("__getbuffer__")


cdef Tensor over_ndarray(object given, CompNode node):
    cdef cnp.ndarray array = <cnp.ndarray>given
    cdef Axes steps
    cdef bint contiguous = cnp.PyArray_IS_C_CONTIGUOUS(array)
    cdef int code = code_of(array), axis
    for axis in range(0 if contiguous else array.ndim):
        steps[axis] = array.strides[axis] // item_size(code)
    cdef bint owns = cnp.PyArray_CHKFLAGS(array, cnp.NPY_ARRAY_OWNDATA)
    return wrap(
        node, given if owns else _first_lender(given), array.data, code, array.ndim,
        <int64_t*>array.shape, <int64_t*>NULL if contiguous else &steps[0], may_write(array),
    )


cdef object _first_lender(object array):
    """What keeps an array's memory alive, so that trips to NumPy and back do not form a chain."""
    holder = array
    while holder is not None:
        if type(holder) is Tensor and (<Tensor>holder)._storage.allocator is None:
            return (<Tensor>holder)._storage.owner
        if type(holder) is memoryview:
            holder = holder.obj
        elif cnp.PyArray_Check(holder) and not cnp.PyArray_CHKFLAGS(holder, cnp.NPY_ARRAY_OWNDATA):
            holder = cnp.get_array_base(<cnp.ndarray>holder)
        else:
            break
    return array


cdef Tensor stretched(Tensor source, int rank, const int64_t* extents):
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
        raise GraphError(f"cannot broadcast {source.shape} to {as_tuple(extents, rank)}")
    cdef Tensor view = new_view(source, source.data, rank, extents, steps)
    view.writable = False
    return view


cdef object _subscript(Tensor tensor, object key):
    cdef Selection selection
    if is_tracing() or not select(&selection, key, tensor.rank, tensor.extents, tensor.steps):
        return get_item(Array, tensor, key)
    return _selected(tensor, &selection)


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


cdef bint _assigned(Tensor tensor, const Selection* selection, object value) except -1:
    """Whether it wrote a number, or an array that needs no cast, to the selected elements."""
    cdef int64_t element
    cdef Axes steps
    if is_number(value) and tensor.writable and tensor.device is HOST:
        write_number(<char*>&element, tensor.code, value)
        memset(steps, 0, selection.rank * sizeof(int64_t))
        copy_on_host(_selected(tensor, selection), <char*>&element, steps)
        return True
    if type(value) is list:
        check_unmasked(value)
        value = np.asarray(value, numpy_dtype(tensor.code))
    if cnp.PyArray_CheckExact(value) and value.dtype is numpy_dtype(tensor.code):
        value = over_ndarray(value, HOST) if cnp.PyArray_ISALIGNED(value) else value
    if type(value) is not Tensor or (<Tensor>value).code != tensor.code:
        return False
    if (<Tensor>value).rank > selection.rank:
        return False
    assign(_selected(tensor, selection), <Tensor>value)
    return True
