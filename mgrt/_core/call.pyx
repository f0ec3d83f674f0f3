# cython: boundscheck=False, wraparound=False
"""The outside of one run: its arguments, its results, and what they may share."""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from mgrt._core cimport ordering
from mgrt._core.dtypes cimport BOOL, FLOAT64, INT64, item_size, numpy_dtype
from mgrt._core.extents cimport as_tuple
from mgrt._core.intake cimport as_tensor
from mgrt._core.layout cimport Span, overlap, span_of
from mgrt._core.memory cimport Storage, allocate
from mgrt._core.ndarrays cimport code_of, may_write, ndarray_over, refuse_masked
from mgrt._core.node cimport HOST, READ, WRITE, CompNode, External
from mgrt._core.program cimport Plan, Program, ResultForm
from mgrt._core.room cimport check_room
from mgrt._core.sequencer cimport Script
from mgrt._core.tensor cimport Tensor, new_tensor
from mgrt._core.transfers cimport copy_of
from mgrt._core.tuples cimport fill_item

import numpy as np

from mgrt._core.errors import DeviceError, GraphError
from mgrt._core.ports import convert

cnp.import_array()

cdef PyObject* TO_BE_COPIED = <PyObject*>None  # in `Argument.copy`, between `read` and `run`
cdef Call spare = None


cdef Call begin_call():
    global spare
    cdef Call call = spare
    spare = None
    return Call.__new__(Call) if call is None else call


cdef void end_call(Call call) noexcept:
    global spare
    if call.held is not None:
        call.held = None
    spare = call


@cython.final
cdef class Call:
    cdef str label(self, Py_ssize_t index):
        if index >= <Py_ssize_t>self.arguments.size():
            return "a captured Tensor"
        return f"argument {index}" if self.ports is None else f"input {self.ports[index].name!r}"

    cdef int read(
        self, PyObject** given, Py_ssize_t count, tuple ports, CompNode node, bint strided
    ) except -1:
        if self.arguments.size() != <size_t>count:
            self.arguments.resize(count)
        if self.ports is not ports:
            self.ports = ports
        if self.node is not node:
            self.node = node
        self.has_tensors = False
        cdef Argument* argument
        cdef Py_ssize_t index
        for index in range(count):
            argument = &self.arguments[index]
            _read(self, argument, <object>given[index], index)
            if type(<object>argument.source) is Tensor:
                _meet(self, argument, node is not None, index)
        cdef bint staged = self.node is not None and not self.node.host_memory
        for index in range(count):
            argument = &self.arguments[index]
            if argument.steps != NULL and (not strided or (staged and argument.on_host)):
                argument.steps = NULL
                argument.copy = TO_BE_COPIED

    cdef tuple run(self, Plan plan, object out):
        cdef Program program = plan.program
        self.externals.clear()
        self.spans.clear()
        check_room(plan, out is None and (self.has_tensors or program.node is HOST))
        _add_inputs(self, program)
        cdef tuple targets = None if out is None else _targets(out, program)
        cdef tuple results = PyTuple_New(program.result_forms.size())
        cdef size_t index
        for index in range(program.result_forms.size()):
            if program.result_forms[index].late:
                result = None
                _add_output(self, 0, 0, False)
            elif targets is not None and _add_target(self, plan, index, targets[index]):
                result = targets[index]
            else:
                result = _add_result(self, plan, &program.result_forms[index])
            fill_item(results, index, result)

        cdef bint writes = targets is not None or len(program.written) > 0
        cdef ordering.Claim claim
        claim.spans, claim.count, claim.writes = self.spans.data(), self.spans.size(), writes
        ordering.enter(&claim)
        try:
            if program.script is None and program.first_script is None:
                program.run(plan, self.externals.data())
            else:
                _run_script(self, plan, results, targets)
        finally:
            ordering.leave(&claim)
        return _write_back(self, program, results, targets) if writes else results


cdef tuple _write_back(Call call, Program program, tuple results, tuple targets):
    """Takes what the run wrote to stand-ins to the caller's arrays, and returns the results."""
    cdef size_t index
    for index in range(call.arguments.size()):
        if program.writes[index] and call.arguments[index].copy != NULL:
            _overwrite(<object>call.arguments[index].source, <object>call.arguments[index].copy)
    if targets is None:
        return results
    for target, result in zip(targets, results):
        if result is not target:
            _overwrite(target, result)
    return targets


cdef int _run_script(Call call, Plan plan, tuple results, tuple targets) except -1:
    """Runs a sequenced program, and puts the late results in their places in the new tuple."""
    cdef Program program = plan.program
    cdef Script script = <Script>(
        program.script if program.first_script is None else program.first_script
    )
    cdef list late = script.run(plan, call.externals.data())
    cdef Py_ssize_t index, taken = 0
    cdef Tensor tensor
    for index in range(0 if late is None else len(results)):
        if program.result_forms[index].late:
            tensor, taken = <Tensor>late[taken], taken + 1
            if targets is not None:
                _check_target(index, targets[index], tensor.dtype, tensor.shape)
            fill_item(results, index, tensor if call.has_tensors else _as_ndarray(tensor))
            Py_DECREF(None)  # which held its place
    program.first_script = None


cdef inline object _as_ndarray(Tensor tensor):
    if tensor.device is not HOST:
        return tensor.numpy()
    storage, dtype = tensor._storage, numpy_dtype(tensor.code)
    return ndarray_over(storage, tensor.data, dtype, tensor.rank, tensor.extents, NULL, True)


cdef object _hold(Call call, object temporary):
    if call.held is None:
        call.held = []
    call.held.append(temporary)
    return temporary


# Arguments


cdef inline int _read(Call call, Argument* argument, object given, Py_ssize_t index) except -1:
    argument.source, argument.number = <PyObject*>given, False
    argument.copy = NULL
    argument.steps = NULL
    if type(given) is Tensor:
        return _read_tensor(argument, <Tensor>given)
    if cnp.PyArray_CheckExact(given) and cnp.PyArray_TYPE(<cnp.ndarray>given) <= cnp.NPY_DOUBLE:
        return _read_ndarray(call, argument, <cnp.ndarray>given)  # which cannot refuse it
    return _read_other(call, argument, given, index)


cdef int _read_other(Call call, Argument* argument, object given, Py_ssize_t index) except -1:
    if cnp.PyArray_Check(given):
        try:
            return _read_ndarray(call, argument, <cnp.ndarray>given)
        except TypeError as error:
            raise TypeError(f"{call.label(index)}: {error}") from None
    if isinstance(given, cnp.generic):  # before the numbers, as a float64 is also a float
        array = np.asarray(given)
    elif call.ports is not None and isinstance(given, (int, float, list, tuple)):
        array = convert(given, call.ports[index])
    elif isinstance(given, (int, float)):
        return _read_number(call, argument, given, index)
    elif hasattr(given, "__dlpack__"):
        array = as_tensor(given)
    elif hasattr(given, "__array__") or hasattr(given, "__array_interface__"):
        array = np.asanyarray(given).view()
        array.flags.writeable = False  # it may be a copy, so a write could be lost
    else:
        raise TypeError(f"{call.label(index)} must be an array, not {type(given).__name__}")
    return _read(call, argument, _hold(call, array), index)


cdef inline int _read_tensor(Argument* argument, Tensor tensor) except -1:
    argument.value = <int64_t>tensor.data
    argument.nbytes = tensor.count * item_size(tensor.code)
    argument.code, argument.rank, argument.extents = tensor.code, tensor.rank, tensor.extents
    argument.on_host, argument.writable = tensor.device.host_memory, tensor.writable
    if tensor.contiguous:
        argument.span = _dense_span(argument.value, argument.nbytes)
    else:
        argument.steps, argument.span = tensor.steps, tensor.span()


cdef inline int _read_ndarray(Call call, Argument* argument, cnp.ndarray array) except -1:
    refuse_masked(array)
    argument.code = code_of(array)
    argument.rank, argument.extents = array.ndim, <int64_t*>array.shape
    argument.value, argument.nbytes = <int64_t>array.data, item_size(argument.code)
    argument.on_host, argument.writable = True, may_write(array)
    cdef int axis
    for axis in range(argument.rank):
        argument.nbytes *= argument.extents[axis]
    if cnp.PyArray_ISCARRAY_RO(array):
        argument.span = _dense_span(argument.value, argument.nbytes)
        return 0
    return _read_strides(call, argument, array)


cdef int _read_strides(Call call, Argument* argument, cnp.ndarray array) except -1:
    argument.span = span_of(
        array.data, array.ndim, argument.extents, <int64_t*>array.strides, 1,
        item_size(argument.code),
    )
    if cnp.PyArray_ISBEHAVED_RO(array):
        argument.steps = (<Tensor>_hold(call, as_tensor(array))).steps
    else:
        argument.copy = TO_BE_COPIED


cdef int _read_number(Call call, Argument* argument, object number, Py_ssize_t index) except -1:
    cdef double real
    cdef int overflow = 0
    if isinstance(number, float):
        argument.code, real = FLOAT64, number
        memcpy(&argument.value, &real, sizeof(double))
    else:
        argument.code = BOOL if type(number) is bool else INT64
        argument.value = PyLong_AsLongLongAndOverflow(number, &overflow)
    if overflow:
        raise OverflowError(f"{call.label(index)} is {number}, which does not fit in int64")
    argument.number = argument.writable = True
    argument.rank, argument.nbytes, argument.on_host = 0, 0, False
    argument.span = Span(NULL, NULL, False)


cdef inline Span _dense_span(int64_t address, int64_t nbytes) noexcept:
    cdef char* low = <char*>address if nbytes else NULL
    return Span(low, low + nbytes, False)


cdef inline int _meet(Call call, Argument* argument, bint fixed, Py_ssize_t index) except -1:
    """Note a Tensor's node. A host Tensor may also go to a node that was asked for by name."""
    cdef CompNode node = (<Tensor>argument.source).device
    call.has_tensors = True
    if call.node is None:
        call.node = node
    elif node is not call.node and not (fixed and node.host_memory):
        if not fixed or call.ports is None:
            raise _elsewhere(call, index, node)
        argument.steps = NULL  # a declared input may be on any node that the program spans
        argument.copy = TO_BE_COPIED


cdef object _elsewhere(Call call, Py_ssize_t index, CompNode node):
    return DeviceError(
        f"{call.label(index)} is on {node}, but the call runs on {call.node}; "
        "move it with to_device"
    )


cdef inline int _add_inputs(Call call, Program program) except -1:
    cdef Argument state
    cdef size_t index
    for index in range(call.arguments.size()):
        if call.arguments[index].copy != NULL:
            _make_copy(call, program, index)
        _add_input(call, &call.arguments[index], program.writes[index])
    for index in range(<size_t>len(program.state)):
        _read_tensor(&state, <Tensor>program.state[index])
        _add_input(call, &state, program.writes[call.spans.size()])
    for index in range(<size_t>len(program.written)):
        _check_apart(call, program, program.written[index])


cdef int _make_copy(Call call, Program program, size_t index) except -1:
    cdef Argument* argument = &call.arguments[index]
    cdef Tensor tensor = as_tensor(<object>argument.source)
    if not (tensor.device is program.node or tensor.device.host_memory):
        if tensor.device not in program.nodes:
            raise _elsewhere(call, index, tensor.device)
        tensor, argument.on_host = tensor.to_device(program.node), program.node.host_memory
    tensor = _hold(call, tensor if tensor.contiguous else copy_of(tensor))
    argument.copy, argument.value = <PyObject*>tensor, <int64_t>tensor.data


cdef inline int _add_input(Call call, const Argument* argument, bint written) except -1:
    if written and not argument.writable:
        _refuse_write(call)
    cdef bint on_host = argument.on_host and argument.nbytes > 0
    cdef int access = READ | WRITE if written else READ
    _add_external(call, argument.value, argument.nbytes, access, on_host)
    call.spans.emplace_back()
    cdef Span* span = &call.spans.back()
    span.low, span.high, span.written = argument.span.low, argument.span.high, written


cdef int _refuse_write(Call call) except -1:
    raise GraphError(f"the function writes to {call.label(call.spans.size())}, which is read-only")


cdef inline int _add_external(
    Call call, int64_t value, int64_t nbytes, int access, bint on_host
) except -1:
    # Field by field: copying a struct that was just written stalls the processor.
    call.externals.emplace_back()
    cdef External* external = &call.externals.back()
    external.value, external.nbytes = value, nbytes
    external.access, external.on_host = access, on_host


cdef int _check_apart(Call call, Program program, size_t written) except -1:
    """A program was traced as if each input had memory of its own."""
    cdef size_t other, argument_count = call.arguments.size()
    # Tracing has seen the captured Tensors, and has dealt with what they share.
    for other in range(call.spans.size() if written < argument_count else argument_count):
        if other != written and overlap(&call.spans[written], &call.spans[other]):
            if _share_elements(_input(call, program, written), _input(call, program, other)):
                raise GraphError(
                    f"the function writes to {call.label(written)}, which shares memory with "
                    f"{call.label(other)}; pass a copy"
                )


cdef object _input(Call call, Program program, size_t index):
    if index < call.arguments.size():
        return <object>call.arguments[index].source
    return program.state[index - call.arguments.size()]


cdef bint _share_elements(object left, object right) except -1:
    arrays = [(<Tensor>side).alias() if type(side) is Tensor else side for side in (left, right)]
    try:
        return np.shares_memory(*arrays, max_work=100_000)
    except np.exceptions.TooHardError:
        return True


# Results


cdef object _add_result(Call call, Plan plan, const ResultForm* form):
    cdef int64_t* sizes = &plan.sizes[form.sizes]
    cdef Tensor tensor
    if call.has_tensors:
        tensor = new_tensor(plan.program.node, form.code, form.rank, sizes + 1)
        _add_output(call, <int64_t>tensor.data, sizes[0], tensor.device.host_memory)
        return tensor
    cdef Storage storage = allocate(HOST, sizes[0])
    _add_output(call, <int64_t>storage.address, sizes[0], True)
    dtype = numpy_dtype(form.code)
    return ndarray_over(storage, storage.address, dtype, form.rank, sizes + 1, NULL, True)


cdef inline int _add_output(Call call, int64_t address, int64_t nbytes, bint on_host) except -1:
    _add_external(call, address, nbytes, WRITE, on_host and nbytes > 0)


cdef tuple _targets(object out, Program program):
    cdef tuple targets = tuple(out) if isinstance(out, (tuple, list)) else (out,)
    if len(targets) != len(program.results):
        raise GraphError(f"out= has {len(targets)} arrays for {len(program.results)} results")
    return targets


cdef bint _add_target(Call call, Plan plan, size_t index, object given) except -1:
    """Check an array of `out=`, and let the kernels write to it if they can do so directly."""
    cdef const ResultForm* form = &plan.program.result_forms[index]
    cdef const int64_t* extents = &plan.sizes[form.sizes] + 1
    cdef Argument target
    target.steps = NULL
    target.copy = NULL
    if cnp.PyArray_Check(given):
        _read_ndarray(call, &target, <cnp.ndarray>given)
    elif hasattr(given, "__dlpack__"):
        given = _hold(call, as_tensor(given))
        _read_tensor(&target, <Tensor>given)
    else:
        raise TypeError(f"out[{index}] must be an array, not {type(given).__name__}")
    if (
        target.code != form.code
        or target.rank != form.rank
        or (form.rank and memcmp(target.extents, extents, form.rank * sizeof(int64_t)))
    ):
        raise _misfit(index, given, numpy_dtype(form.code), as_tuple(extents, form.rank))
    if not target.writable:
        raise GraphError(f"out[{index}] is read-only")

    cdef bint direct = target.steps == NULL and target.copy == NULL
    direct &= target.on_host or (<Tensor>given).device is plan.program.node
    for span in call.spans:
        direct &= not overlap(&span, &target.span)
    call.spans.push_back(Span(target.span.low, target.span.high, True))
    if direct:
        _add_output(call, target.value, target.nbytes, target.on_host)
    return direct


cdef int _check_target(size_t index, object given, object dtype, tuple shape) except -1:
    cdef Tensor target = as_tensor(given)
    if target.dtype != dtype or target.shape != shape:
        raise _misfit(index, target, dtype, shape)


cdef object _misfit(size_t index, object given, object dtype, tuple shape):
    return GraphError(
        f"out[{index}] must be {dtype} of shape {shape}, not {given.dtype} of shape {given.shape}"
    )


cdef int _overwrite(object target, object source) except -1:
    if cnp.PyArray_Check(target):  # NumPy also knows unaligned and byte-swapped arrays
        cnp.PyArray_CopyInto(target, source.numpy() if type(source) is Tensor else source)
    else:
        as_tensor(target)._assign(as_tensor(source))
