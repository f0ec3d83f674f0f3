# cython: boundscheck=False, wraparound=False
"""Eager elementwise calls. Contiguous operands of one shape launch a kernel directly, at any size.

The rest go on to `broadcasting`.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from mgrt._core cimport ordering
from mgrt._core.broadcasting cimport MAX_OPERANDS, promoted_types, run_broadcast
from mgrt._core.container cimport MAX_ENTRIES, RECENT_BITS, Container, container_of, node_of
from mgrt._core.cpu cimport BRIEF_WORK
from mgrt._core.dtypes cimport BOOL, FLOAT64, INT64, dtype_code, numpy_dtype
from mgrt._core.env cimport settings
from mgrt._core.intake cimport as_tensor
from mgrt._core.layout cimport Span, overlap
from mgrt._core.ndarrays cimport code_of
from mgrt._core.node cimport HOST, CompNode, Launch
from mgrt._core.pool cimport run_kernel
from mgrt._core.program cimport Program, StepForm
from mgrt._core.tensor cimport Tensor, new_tensor
from mgrt._core.variants cimport compile_program, remember

from functools import partial

import numpy as np

from mgrt._core.container import apply_primitive
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.program import ArgumentSpec
from mgrt._core.sizes import symbol

cnp.import_array()

cdef enum:
    MAX_ARGUMENTS = 16  # of a kernel that is launched directly
    TYPICAL_COUNT = 4096

# A direct key has a byte for each operand: its dtype's code, and how the kernel gets it.
cdef enum:
    CODE = 15
    VECTOR = 16
    SCALAR = 32  # a 0-d tensor beside larger ones
    NUMBER = 64


@cython.final
@cython.internal
cdef class Direct:
    """An elementwise kernel over one axis, and its launch for the latest sizes."""

    cdef object primitive
    cdef uint64_t key
    cdef Program program  # None if it is more than one plain launch
    cdef int code         # of the result
    cdef int64_t lowest[MAX_OPERANDS]   # the Python ints that each operand can hold
    cdef int64_t highest[MAX_OPERANDS]
    cdef bint takes_ints
    cdef bint sizes_use_numbers
    cdef int64_t symbols[1 + MAX_OPERANDS]  # the element count, then each operand's value
    cdef vector[int64_t] sizes
    cdef bint evaluated
    cdef Launch launch
    cdef int64_t arguments[MAX_ARGUMENTS + 1]  # the last takes the operands that are not read
    cdef int places[MAX_OPERANDS + 1]          # of each operand, then the result, among those


cdef Tensor run_elementwise(object primitive, PyObject** operands, int count):
    if count > MAX_OPERANDS:
        raise ValueError(f"an elementwise primitive has at most {<int>MAX_OPERANDS} operands")
    result = _run_direct(primitive, operands, count, False)
    return _run_otherwise(primitive, operands, count) if result is None else result


cdef bint run_in_place(object primitive, Tensor target, object other) except -1:
    cdef PyObject* operands[2]
    cdef Span written, read
    if not (target.writable and target.device is HOST):
        return False
    if type(other) is Tensor and (<Tensor>other).count not in (1, target.count):
        return False
    if _is_array(other) and other is not target:
        written, read = target.span(), as_tensor(other).span()
        if overlap(&written, &read):
            return False
    operands[0], operands[1] = <PyObject*>target, <PyObject*>other
    HOST.check_open()
    return _run_direct(primitive, operands, 2, True) is not None


cdef inline bint _is_array(object operand) noexcept:
    return type(operand) is Tensor or cnp.PyArray_CheckExact(operand)


cdef Tensor _run_otherwise(object primitive, PyObject** operands, int count):
    cdef int index, plain = 0
    for index in range(count):
        plain += _is_plain(<object>operands[index])
    if plain == count:
        return run_broadcast(primitive, operands, count, None)
    cdef list given = [<object>operands[index] for index in range(count)]
    cdef CompNode node = node_of(primitive, given)  # which the host data then goes to
    given = [operand if _is_plain(operand) else _as_plain(operand) for operand in given]
    operands = PySequence_Fast_ITEMS(given)
    result = _run_direct(primitive, operands, count, False) if node is HOST else None
    return run_broadcast(primitive, operands, count, node) if result is None else result


cdef inline bint _is_plain(object operand) noexcept:
    return type(operand) in (Tensor, float, int, bool)


cdef object _as_plain(object operand):
    """A Tensor, or a Python number of exactly the built-in type."""
    if isinstance(operand, (cnp.ndarray, cnp.generic)):
        return as_tensor(operand)
    if isinstance(operand, (int, float)):
        return int(operand) if isinstance(operand, int) else float(operand)
    check_unmasked(operand)
    return as_tensor(np.asarray(operand) if isinstance(operand, (list, tuple)) else operand)


cdef inline Tensor _run_direct(object primitive, PyObject** operands, int count, bint in_place):
    """None if the operands need more than this. `in_place`, the first of them is the result."""
    cdef PyObject* like = NULL  # a tensor of the result's shape
    cdef int index, overflow = 0
    for index in range(count):
        if type(<object>operands[index]) is Tensor:
            if like == NULL or (<Tensor>operands[index]).rank > (<Tensor>like).rank:
                like = operands[index]
    if like == NULL or (<Tensor>like).count == 0 or settings.observing:
        return None

    cdef int64_t[1 + MAX_OPERANDS] externals
    cdef int64_t[MAX_OPERANDS] scalars  # the elements of NumPy's
    cdef uint64_t key = settings.fingerprint + 1
    cdef PyObject* operand
    cdef int kind
    cdef double real
    for index in range(count):
        operand = operands[index]
        if type(<object>operand) is Tensor:
            kind = _tensor_kind(<Tensor>operand, <Tensor>like)
            if kind == 0:
                return None
            externals[index] = <int64_t>(<Tensor>operand).data
        elif type(<object>operand) is float:
            kind, real = NUMBER | FLOAT64, <object>operand
            memcpy(&externals[index], &real, sizeof(double))
        elif type(<object>operand) is int or type(<object>operand) is bool:
            kind = NUMBER | (INT64 if type(<object>operand) is int else BOOL)
            externals[index] = PyLong_AsLongLongAndOverflow(<object>operand, &overflow)
            if overflow:
                return None
        elif cnp.PyArray_CheckExact(<object>operand):
            kind = _ndarray_kind(<cnp.ndarray>operand, <Tensor>like)
            if kind == 0:
                return None
            externals[index] = <int64_t>(<cnp.ndarray>operand).data
        elif (<Tensor>like).device is HOST and isinstance(<object>operand, cnp.number):
            kind = SCALAR | dtype_code(cnp.PyArray_DescrFromScalar(<object>operand))
            cnp.PyArray_ScalarAsCtype(<object>operand, &scalars[index])
            externals[index] = <int64_t>&scalars[index]
        else:
            return None
        key = key << 8 | kind

    cdef Direct direct = _find_direct((<Tensor>like).device, primitive, key, operands, count)
    if direct.program is None:
        return None
    cdef Tensor result = <Tensor>like
    if not in_place:  # first, as it may let other threads run, and they share the launch
        result = new_tensor(result.device, direct.code, result.rank, result.extents)
    elif like != operands[0] or direct.code != result.code:
        return None
    if not _fit(direct, result.count, externals, count):
        return None
    externals[count] = <int64_t>result.data
    for index in range(count + 1):
        direct.arguments[direct.places[index]] = externals[index]
    if result.device is HOST and direct.launch.work < <int64_t>BRIEF_WORK and ordering.is_idle():
        run_kernel(&direct.launch)  # with the GIL, so no other run can come between
    else:
        _launch_in_turn(direct, operands, count, in_place)
    return result


cdef int _launch_in_turn(Direct direct, PyObject** operands, int count, bint in_place) except -1:
    """Launch a copy of the direct kernel's call, once no earlier run conflicts with it."""
    cdef int64_t[MAX_ARGUMENTS] arguments
    memcpy(arguments, direct.arguments, sizeof(arguments))
    cdef Launch launch = direct.launch
    launch.arguments = arguments

    cdef Span[MAX_OPERANDS] spans
    cdef ordering.Claim claim
    claim.spans, claim.count, claim.writes = &spans[0], 0, in_place
    cdef int index
    for index in range(count):
        operand = <object>operands[index]
        if _is_array(operand):
            spans[claim.count] = as_tensor(operand).span()
            claim.count += 1
    spans[0].written = in_place
    ordering.enter(&claim)
    try:
        direct.program.node.launch(&launch)
    finally:
        ordering.leave(&claim)


cdef inline int _tensor_kind(Tensor tensor, Tensor like) noexcept:
    """Its byte of the key, or zero if the direct path cannot take it."""
    cdef int axis
    if tensor is like:
        return VECTOR | tensor.code if tensor.contiguous else 0
    if tensor.device is not like.device or not tensor.contiguous:
        return 0
    if tensor.rank != like.rank:
        return SCALAR | tensor.code if tensor.count == 1 else 0
    for axis in range(tensor.rank):
        if tensor.extents[axis] != like.extents[axis]:
            return 0
    return VECTOR | tensor.code


cdef inline int _ndarray_kind(cnp.ndarray array, Tensor like) except -1:
    if like.device is not HOST or array.ndim != like.rank or not cnp.PyArray_ISCARRAY_RO(array):
        return 0
    cdef int axis
    for axis in range(like.rank):
        if array.shape[axis] != like.extents[axis]:
            return 0
    return VECTOR | code_of(array)


cdef inline Direct _find_direct(
    CompNode node, object primitive, uint64_t key, PyObject** operands, int count
):
    cdef Container container = container_of(node)
    cdef uint64_t mixed = (key ^ <uint64_t><void*>primitive << 20) * 0x9E3779B97F4A7C15ULL
    cdef Py_ssize_t place = mixed >> (64 - <int>RECENT_BITS)
    cdef Direct direct = <Direct>container.recent[place]
    if direct is None or direct.key != key or direct.primitive is not primitive:
        direct = container.directs.get((primitive, key))
        if direct is None:
            direct = _compile_direct(node, primitive, key, operands, count)
            remember(container.directs, (primitive, key), direct, MAX_ENTRIES)
        container.recent[place] = direct
    return direct


cdef inline bint _fit(Direct direct, int64_t elements, const int64_t* values, int count) except -1:
    """Evaluate the launch's sizes. False if a number is out of range, or a guard fails."""
    cdef int index
    for index in range(count if direct.takes_ints else 0):
        if not direct.lowest[index] <= values[index] <= direct.highest[index]:
            return False
    if elements != direct.symbols[0] or direct.sizes_use_numbers:
        direct.symbols[0] = elements
        memcpy(&direct.symbols[1], values, count * sizeof(int64_t))
        direct.evaluated = False
        direct.evaluated = direct.program.evaluate(direct.symbols, direct.sizes)
        if direct.evaluated:
            _set_launch(direct)
    return direct.evaluated


cdef void _set_launch(Direct direct) noexcept:
    """Fill in all but the operands and the result, from sizes that were just evaluated."""
    cdef const StepForm* form = &direct.program.step_forms[0]
    cdef const int64_t* sizes = &direct.sizes[form.sizes]
    cdef int index, slot
    direct.launch = form.step.launch
    direct.launch.arguments = direct.arguments
    direct.launch.tasks, direct.launch.work = sizes[0], sizes[1]
    for index in range(direct.program.external_count):
        direct.places[index] = MAX_ARGUMENTS
    for index in range(form.slot_count):
        slot = direct.program.slots[index]
        if slot < direct.program.external_count:
            direct.places[slot] = index
        else:
            direct.arguments[index] = direct.program.constant_at(slot)
    for index in range(form.slot_count, direct.launch.argument_count):
        direct.arguments[index] = sizes[2 + index - form.slot_count]


cdef Direct _compile_direct(
    CompNode node, object primitive, uint64_t key, PyObject** operands, int count
):
    cdef Direct direct = Direct()
    direct.primitive, direct.key = primitive, key
    dtypes, _ = promoted_types(primitive, [<object>operands[index] for index in range(count)])
    elements = symbol("n0", 1)
    cdef dict hints = {elements: <int>TYPICAL_COUNT}
    cdef list specs = []
    cdef int kind
    for index in range(count):
        kind = key >> 8 * (count - 1 - index) & 255
        value = symbol(f"int{index}", None)
        hints[value] = 2  # for every operand, so that the symbols line up with the externals
        dims = (elements,) if kind & VECTOR else ()
        size = value if kind == NUMBER | INT64 else None
        specs.append(ArgumentSpec(numpy_dtype(kind & CODE), dims, None, kind & NUMBER != 0, size))
        direct.lowest[index], direct.highest[index] = INT64_MIN, INT64_MAX
        if size is not None and dtypes[index].kind in "iu":
            direct.takes_ints = True
            limits = np.iinfo(dtypes[index])
            direct.lowest[index], direct.highest[index] = limits.min, min(limits.max, INT64_MAX)

    function = partial(apply_primitive, primitive, ())
    cdef Program program = compile_program(function, specs, hints, node, None)
    if (
        len(program.steps) == 1
        and program.symbols == tuple(hints)
        and program.temporaries.empty()
        and program.external_count not in program.steps[0].slots  # it needs no status
        and program.step_forms[0].step.launch.argument_count <= MAX_ARGUMENTS
    ):
        direct.program, direct.code = program, program.result_forms[0].code
        direct.sizes_use_numbers = not program.used_symbols <= {elements}
    return direct
