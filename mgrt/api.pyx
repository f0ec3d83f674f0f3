"""Running executables from native code. api.pxd is the interface, and says what each part does."""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uintptr_t
from libcpp.vector cimport vector

from mgrt._core cimport dtypes, tensor as tensors
from mgrt._core.env cimport settings
from mgrt._core.extents cimport as_tuple, checked_count
from mgrt._core.intake cimport as_tensor
from mgrt._core.layout cimport MAX_RANK, Span, overlap
from mgrt._core.node cimport CompNode, Status, as_node
from mgrt._core.pool cimport Pool, open_pool, run_steps
from mgrt._core.program cimport Context, Plan, Program
from mgrt._core.sequencer cimport native_walker, walk
from mgrt._core.tensor cimport Tensor

from collections.abc import Sequence
from typing import Any

import numpy as np

from mgrt._core.dispatch import CompiledFunction
from mgrt._core.errors import DeviceError, GraphError
from mgrt._core.executable import Executable

cdef Pool ALONE = open_pool(1), SHARED = open_pool(0)
cdef set lent_nodes = set()


@cython.final
cdef class BoundRun:
    """An executable with fixed shapes, an arena of its own, and the buffers that it works on.

    C calls it as `int function(void* context)`, which returns 0 for success. It serves one thread
    at a time, and is not ordered with other work on the same memory.
    """

    cdef readonly object executable
    cdef readonly bint native  # whether a run needs nothing of Python
    cdef Plan plan
    cdef Pool pool
    cdef Context line          # for a straight line of kernels
    cdef object walker         # for kernels in loops
    cdef list arrays           # the inputs and then the outputs, as they were bound
    cdef int input_count
    cdef int state_count
    cdef vector[int64_t] addresses  # by slot: the inputs, the state, and then the outputs
    cdef vector[int] alignments     # by position
    cdef Status failed_check   # this and the next two: at most one tells of the latest failure
    cdef const char* refusal
    cdef object error
    cdef bytes text

    def __cinit__(
        self, executable: Any, inputs: Sequence[Any], outputs: Sequence[Any], *,
        bint threads=False,
    ):
        if not isinstance(inputs, (list, tuple)) or not isinstance(outputs, (list, tuple)):
            raise TypeError("the inputs and the outputs are each a list or tuple of arrays")
        self.input_count, self.pool = len(inputs), SHARED if threads else ALONE
        self.arrays = [
            _shared(array, self.label(position))
            for position, array in enumerate([*inputs, *outputs])
        ]
        self.executable = _executable_of(executable, self.arrays[:self.input_count])
        self.plan = self.executable.prepare(*self.arrays[:self.input_count])
        cdef Program program = self.plan.program
        self.state_count = len(program.state)
        self.check_outputs()
        self.check_writes()
        cdef Tensor tensor
        for tensor in self.by_slot():
            self.addresses.push_back(<int64_t>tensor.data)
        for tensor in self.arrays:
            self.alignments.push_back(dtypes.item_size(tensor.code))
        if program.node.host_memory and program.script is None:
            self.line = self.plan.new_context()
        elif program.node.host_memory:
            self.walker = native_walker(self.plan)
        self.native = self.line is not None or self.walker is not None
        for position, tensor in enumerate(self.arrays):
            if self.native and tensor.device is not program.node:
                label = self.label(position)
                raise DeviceError(f"{label} is on {tensor.device}, not on {program.node}")

    def __call__(self) -> None:
        """Run it, and raise if that fails."""
        cdef Outcome outcome
        with nogil:
            outcome = self.run()
        if outcome != OK:
            raise self.failure()

    @property
    def function(self) -> int:
        """The address of the C function."""
        return <uintptr_t>_run_context

    @property
    def context(self) -> int:
        """That function's argument. It is good for as long as this object lives."""
        return <uintptr_t><PyObject*>self

    def failure(self) -> BaseException | None:
        """The exception for the latest failure, or None if there has been none."""
        cdef Status* check = &self.failed_check
        if check.code:
            self.error = self.plan.program.error(check.code, check.value, check.limit)
        elif self.refusal != NULL:
            self.error = ValueError(self.refusal.decode())
        check.code = 0
        self.refusal = NULL
        return self.error

    cdef str label(self, int position):
        if position < self.input_count:
            return f"input {position}"
        return f"output {position - self.input_count}"

    cdef list by_slot(self):
        cdef int count = self.input_count
        return [*self.arrays[:count], *self.plan.program.state, *self.arrays[count:]]

    cdef inline int slot_of(self, int position) noexcept nogil:
        return position if position < self.input_count else position + self.state_count

    cdef int check_outputs(self) except -1:
        cdef Program program = self.plan.program
        cdef const int64_t* extents
        cdef list outputs = self.arrays[self.input_count:]
        if len(outputs) != len(program.results):
            raise GraphError(f"got {len(outputs)} outputs for {len(program.results)} results")
        for number, output in enumerate(outputs):
            form, dtype = program.result_forms[number], program.results[number][0]
            extents = self.plan.sizes.data() + form.sizes + 1
            shape = output.shape if form.late else as_tuple(extents, form.rank)
            if (output.dtype, output.shape) != (dtype, shape):
                raise GraphError(
                    f"output {number} must be {dtype} of shape {shape}, "
                    f"not {output.dtype} of shape {output.shape}"
                )

    cdef int check_writes(self) except -1:
        cdef list arrays = self.by_slot()
        cdef list labels = [self.label(position) for position in range(len(self.arrays))]
        labels[self.input_count:self.input_count] = ["a captured Tensor"] * self.state_count
        cdef int first_output = self.input_count + self.state_count
        cdef Span written, other
        state = range(self.input_count, first_output)  # tracing has dealt with what these share
        for slot in [*self.plan.program.written, *range(first_output, len(arrays))]:
            if not arrays[slot].writable:
                raise GraphError(f"a run writes to {labels[slot]}, which is read-only")
            written = (<Tensor>arrays[slot]).span()
            for at, array in enumerate(arrays):
                other = (<Tensor>array).span()
                if at != slot and not (at in state and slot in state) and overlap(&written, &other):
                    raise GraphError(
                        f"a run writes to {labels[slot]}, which shares memory with {labels[at]}"
                    )

    cdef inline Outcome run(self) noexcept nogil:
        cdef const Status* status
        if self.line is not None:
            status = self.run_line()
        elif self.native:
            status = walk(<void*>self.walker, self.pool, self.addresses.data())
        else:
            return self.call_executable()
        if status.code:
            self.failed_check = status[0]
            self.refusal = NULL
            return FAILED
        return OK

    cdef inline const Status* run_line(self) noexcept nogil:
        cdef Status* status = self.line.launcher.status
        for patch in self.line.patches:
            patch.argument[0] = self.addresses[patch.external]
        status.code = 0
        run_steps(
            self.pool, self.line.steps.data(), self.line.steps.size(), status,
            settings.flush_denormals,
        )
        return status

    cdef Outcome call_executable(self) noexcept with gil:
        cdef Tensor bound
        cdef list arrays = []
        cdef char* data
        try:
            for position, bound in enumerate(self.arrays):
                data = <char*>self.addresses[self.slot_of(position)]
                arrays.append(bound if data == bound.data else tensors.wrap(
                    bound.device, None, data, bound.code, bound.rank, bound.extents, NULL,
                    bound.writable,
                ))
            self.executable(*arrays[:self.input_count], out=arrays[self.input_count:])
        except BaseException as error:
            self.error = error
            self.refusal = NULL
            return FAILED
        return OK

    cdef inline Outcome repoint(self, int position, void* data) noexcept nogil:
        if not 0 <= position < <int>self.alignments.size():
            self.refusal = "repoint: there is no array at that position"
        elif data == NULL or <uintptr_t>data & (self.alignments[position] - 1):
            self.refusal = "repoint: the address is null, or is not aligned for its dtype"
        else:
            self.addresses[self.slot_of(position)] = <int64_t>data
            return OK
        self.failed_check.code = 0
        return FAILED


cdef object _executable_of(object given, list inputs):
    if isinstance(given, CompiledFunction):
        return given.executable(*inputs)
    if not isinstance(given, Executable):
        raise TypeError(f"expected an Executable or compiled function, not {type(given).__name__}")
    return given


cdef Tensor _shared(object array, str label):
    """A Tensor over the very memory of an array."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{label} must be an array, not {type(array).__name__}")
    cdef Tensor tensor = as_tensor(array)
    copied = isinstance(array, np.ndarray) and not (array.flags.aligned and array.dtype.isnative)
    if copied or not tensor.contiguous:
        raise ValueError(f"{label} must be contiguous, aligned and in the machine's byte order")
    return tensor


cdef int _run_context(void* context) noexcept nogil:
    return (<BoundRun>context).run()


# Bindings


cdef Binding* bind(
    object executable, Node* node, const Array* inputs, int input_count, const Array* outputs,
    int output_count, bint threads,
) except NULL:
    return retain(BoundRun(
        executable,
        [wrap(node, &inputs[index], None) for index in range(input_count)],
        [wrap(node, &outputs[index], None) for index in range(output_count)],
        threads=threads,
    ))


cdef Binding* retain(object bound) except NULL:
    if type(bound) is not BoundRun:
        raise TypeError(f"expected a BoundRun, not {type(bound).__name__}")
    Py_INCREF(bound)
    return <Binding*><PyObject*>bound


cdef void release(Binding* binding) noexcept nogil:
    if binding != NULL:
        with gil:
            Py_DECREF(<object><PyObject*>binding)


cdef Outcome run(Binding* binding) noexcept nogil:
    return (<BoundRun><PyObject*>binding).run()


cdef Outcome repoint(Binding* binding, int position, void* data) noexcept nogil:
    return (<BoundRun><PyObject*>binding).repoint(position, data)


cdef RunFunction run_function(Binding* binding) noexcept nogil:
    return _run_context


cdef const char* message(Binding* binding) noexcept nogil:
    return _describe_failure(<PyObject*>binding)


cdef const char* _describe_failure(PyObject* binding) noexcept with gil:
    cdef BoundRun bound = <BoundRun>binding
    error = bound.failure()
    text = "" if error is None else f"{type(error).__name__}: {error}"
    encoded = text.encode(errors="replace")
    if encoded != bound.text:
        bound.text = encoded
    return bound.text


cdef int raise_failure(Binding* binding) except -1:
    raise (<BoundRun><PyObject*>binding).failure() or ValueError("this binding has not failed")


# Tensors


cdef bint is_tensor(object candidate) noexcept:
    return type(candidate) is Tensor


cdef Tensor _checked_tensor(object candidate):
    if not is_tensor(candidate):
        raise TypeError(f"expected a Tensor, not {type(candidate).__name__}")
    return candidate


cdef int _check_type(DType dtype, int rank, const int64_t* shape) except -1:
    if not 0 <= <int>dtype < <int>dtypes.DTYPE_COUNT:
        raise ValueError(f"{<int>dtype} is not a DType")
    if not 0 <= rank <= MAX_RANK or (rank and shape == NULL):
        raise ValueError(f"expected a shape of 0 to {<int>MAX_RANK} axes, got a rank of {rank}")
    checked_count(rank, shape, dtypes.item_size(dtype))


cdef object wrap(Node* node, const Array* array, object owner):
    _check_type(array.dtype, array.rank, array.shape)
    cdef Tensor tensor = tensors.wrap(
        _node(node), owner, <char*>array.data, array.dtype, array.rank, array.shape, array.strides,
        True,
    )
    if tensor.count and (array.data == NULL or <uintptr_t>array.data % tensor.dtype.itemsize):
        raise ValueError(f"the address is null, or is not aligned for {tensor.dtype}")
    return tensor


cdef int unwrap(object tensor, Array* array) except -1:
    cdef Tensor source = _checked_tensor(tensor)
    array.data, array.dtype, array.rank = source.data, <DType>source.code, source.rank
    array.shape = source.extents
    array.strides = <int64_t*>NULL if source.contiguous else source.steps


# Nodes


cdef inline CompNode _node(Node* node):
    return <CompNode><PyObject*>node


cdef Node* get_node(object device) except NULL:
    cdef CompNode node = as_node(device)
    lent_nodes.add(node)
    return <Node*><PyObject*>node


cdef Node* node_of(object tensor) except NULL:
    return get_node(_checked_tensor(tensor).device)


cdef object allocate(Node* node, DType dtype, int rank, const int64_t* shape):
    _check_type(dtype, rank, shape)
    return tensors.new_tensor(_node(node), dtype, rank, shape)


cdef int wait(Node* node) except -1:
    _node(node).synchronize()


cdef int get_stream(Node* node, void** stream) except -1:
    if not hasattr(_node(node), "__cuda_stream__"):
        raise TypeError(f"{_node(node)} has no CUDA stream")
    stream[0] = <void*><uintptr_t>_node(node).__cuda_stream__()[1]
