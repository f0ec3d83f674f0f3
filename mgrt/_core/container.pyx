# cython: boundscheck=False, wraparound=False
"""Each node's operator container: the one-operator programs behind eager execution.

Their sizes are symbolic, so a program serves every call with its dtypes and class of layout.
Elementwise work on contiguous operands of one shape launches its kernel directly, at any size.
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
from mgrt._core.array cimport current_graph
from mgrt._core.cpu cimport BRIEF_WORK
from mgrt._core.dtypes cimport (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    dtype_code,
    numpy_dtype,
)
from mgrt._core.env cimport Environment, settings
from mgrt._core.layout cimport Axes, Span, collapse
from mgrt._core.node cimport HOST, CompNode, Launch
from mgrt._core.pool cimport run_kernel
from mgrt._core.program cimport Program, StepForm
from mgrt._core.recipes cimport (
    Recipe,
    RecipeBook,
    Signature,
    add_layout,
    add_number,
    add_operand,
    begin,
    look_up,
    new_recipe,
    run_program,
)
from mgrt._core.tensor cimport Tensor, as_tensor, new_tensor, new_view
from mgrt._core.variants cimport Variants, compile_program, remember

import re
from functools import partial

import numpy as np

from mgrt._core.env import env as _env
from mgrt._core.errors import DeviceError, GraphError
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.program import ArgumentSpec, Results
from mgrt._core.sizes import symbol

cnp.import_array()

cdef Environment env = _env

cdef enum:
    MAX_ENTRIES = 2048
    RECENT_BITS = 9
    MAX_OPERANDS = 4    # of an elementwise primitive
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


@cython.final
cdef class Container(RecipeBook):
    def __cinit__(self):
        self.programs, self.directs = {}, {}
        self.recent = [Direct()] * (1 << RECENT_BITS)

    cdef Variants variants(self, tuple key, object function):
        variants = self.programs.get(key)
        if variants is None:
            variants = Variants(partial(_trace, function, *key), None, True, True)
            remember(self.programs, key, variants, MAX_ENTRIES)
        return variants


def _trace(function, *arguments):
    """An eager call has no symbols that its caller knows of, so errors give their values."""
    try:
        return function(*arguments)
    except Exception as error:
        if len(error.args) == 1 and type(error.args[0]) is str:
            values = {str(name): str(hint) for name, hint in current_graph().sizes.hints.items()}
            message, at, origin = error.args[0].partition(" (at ")
            message = re.sub(r"\w+", lambda word: values.get(word[0], word[0]), message)
            error.args = (message + at + origin,)
        raise


def _apply(primitive, attributes, *operands):
    return Results((primitive.apply(operands, attributes),), Ellipsis)


def _assign(target, source):
    target._assign(source)
    return ()


cdef CompNode _node_of(object primitive, object operands):
    cdef CompNode node = None
    for operand in operands:
        if type(operand) is Tensor:
            if node is not None and (<Tensor>operand).device is not node:
                raise DeviceError(
                    f"{primitive.name}: the operands are on {node} and {operand.device}; "
                    "move one with to_device"
                )
            node = (<Tensor>operand).device
    return HOST if node is None else node


cdef Tensor run_operator(object primitive, tuple operands, tuple attributes):
    cdef CompNode node = _node_of(primitive, operands)
    cdef Variants variants = container_of(node).variants((primitive, attributes), _apply)
    return run_program(variants, node, operands)[0]


def copy_by_kernel(Tensor target not None, Tensor source not None) -> None:
    """Copy between tensors of one node, shape and dtype that do not overlap."""
    operands = _collapsed([target, source], target.rank, target.extents)
    run_program(container_of(target.device).variants((), _assign), target.device, operands)


cdef Tensor run_elementwise(object primitive, PyObject** operands, int count):
    if count > MAX_OPERANDS:
        raise ValueError(f"an elementwise primitive has at most {<int>MAX_OPERANDS} operands")
    result = _run_direct(primitive, operands, count)
    return _run_by_recipe(primitive, operands, count) if result is None else result


# The direct path


cdef inline Tensor _run_direct(object primitive, PyObject** operands, int count):
    """None if the operands need more than this."""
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
    cdef uint64_t key = env.fingerprint + 1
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
    # First, as it may let other threads run, and they share the launch.
    cdef Tensor result = new_tensor(
        (<Tensor>like).device, direct.code, (<Tensor>like).rank, (<Tensor>like).extents
    )
    if not _fit(direct, result.count, externals, count):
        return None
    externals[count] = <int64_t>result.data
    for index in range(count + 1):
        direct.arguments[direct.places[index]] = externals[index]
    if result.device is HOST and direct.launch.work < <int64_t>BRIEF_WORK and ordering.is_idle():
        run_kernel(&direct.launch)  # with the GIL, so no other run can come between
    else:
        _launch_in_turn(direct, operands, count)
    return result


cdef int _launch_in_turn(Direct direct, PyObject** operands, int count) except -1:
    """Launch a copy of the direct kernel's call, once no earlier run writes its operands."""
    cdef int64_t[MAX_ARGUMENTS] arguments
    memcpy(arguments, direct.arguments, sizeof(arguments))
    cdef Launch launch = direct.launch
    launch.arguments = arguments

    cdef Span[MAX_OPERANDS] spans
    cdef ordering.Claim claim
    claim.spans, claim.count, claim.writes = &spans[0], 0, False
    cdef int index
    for index in range(count):
        if type(<object>operands[index]) is Tensor:
            spans[claim.count] = (<Tensor>operands[index]).span()
            claim.count += 1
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


cdef inline Direct _find_direct(
    CompNode node, object primitive, uint64_t key, PyObject** operands, int count
):
    cdef Container container = container_of(node)
    cdef uint64_t mixed = (key ^ <uint64_t><void*>primitive << 20) * 0x9E3779B97F4A7C15ULL
    cdef Py_ssize_t place = mixed >> (64 - <int>RECENT_BITS)
    cdef Direct direct = <Direct>container.recent[place]
    if direct.key != key or direct.primitive is not primitive:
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
    dtypes, _ = _promote(primitive, [<object>operands[index] for index in range(count)])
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

    cdef Program program = compile_program(partial(_apply, primitive, ()), specs, hints, node, None)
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


# The general path


cdef tuple _promote(object primitive, list operands):
    return tuple(primitive.promote(*[
        operand.dtype if isinstance(operand, (Tensor, cnp.generic)) else type(operand)
        for operand in operands
    ]))


cdef Tensor _run_by_recipe(object primitive, PyObject** operands, int count):
    cdef Signature signature
    cdef CompNode node = None
    cdef bint describable = True
    cdef int index
    begin(&signature, <void*>primitive, env.fingerprint)
    for index in range(count):
        operand = <object>operands[index]
        if type(operand) is Tensor and (node is None or node is (<Tensor>operand).device):
            node = (<Tensor>operand).device
            add_layout(&signature, <Tensor>operand)
            add_operand(&signature, operands[index], <int64_t>(<Tensor>operand).data)
        else:
            describable &= add_number(&signature, operand)
    describable &= node is not None
    cdef Recipe recipe = look_up(container_of(node), &signature) if describable else None
    if recipe is not None:
        return <Tensor>recipe.follow(&signature)
    cdef list given = [<object>operands[index] for index in range(count)]
    recipe = new_recipe(_node_of(primitive, given))
    result = _run_broadcast(primitive, given, recipe)
    if describable and recipe.plan is not None:  # its program is for other views of the operands
        container_of(node).add(recipe, &signature, primitive)
    return result


cdef Tensor _run_broadcast(object primitive, list operands, Recipe recipe):
    cdef CompNode node = recipe.node
    cdef bint converted = False, has_ints = False
    cdef Py_ssize_t index
    for index, operand in enumerate(operands):
        if type(operand) not in (Tensor, bool, int, float):
            operands[index], converted = _plain(operand), True
        has_ints |= type(operands[index]) is int
    if has_ints:
        _check_ints(primitive, operands)
    if converted and node is HOST:
        result = _run_direct(primitive, PySequence_Fast_ITEMS(operands), len(operands))
        if result is not None:
            return result

    cdef Axes extents
    cdef int rank = _broadcast(primitive, operands, extents), axis
    for axis in range(rank):
        if extents[axis] == 0:
            code = dtype_code(_promote(primitive, operands)[1])
            code = FLOAT32 if code in (FLOAT16, BFLOAT16) and env.precision_boost else code
            return new_tensor(node, code, rank, extents)
    cdef Variants variants = container_of(node).variants((primitive, ()), _apply)
    shape = tuple([extents[axis] for axis in range(rank)])
    return recipe.learn_program(variants, _collapsed(operands, rank, extents), 0, shape)


cdef object _plain(object operand):
    """A Tensor, or a Python number of exactly the built-in type."""
    if isinstance(operand, (cnp.ndarray, cnp.generic)):
        return as_tensor(operand)
    if isinstance(operand, (int, float)):
        return int(operand) if isinstance(operand, int) else float(operand)
    check_unmasked(operand)
    return as_tensor(np.asarray(operand) if isinstance(operand, (list, tuple)) else operand)


cdef int _check_ints(object primitive, list operands) except -1:
    """Raise OverflowError for ints that do not fit, and make arrays of those beyond int64."""
    dtypes, result = _promote(primitive, operands)
    for index, dtype in enumerate(dtypes):
        if type(operands[index]) is int:
            if result.kind == "b" and dtype.kind == "i" and operands[index] > INT64_MAX:
                dtype = np.uint64  # a comparison takes any pair of integers
            array = np.asarray(operands[index], dtype)
            if not INT64_MIN <= operands[index] <= INT64_MAX:
                operands[index] = as_tensor(array)


cdef int _broadcast(object primitive, list operands, int64_t* extents) except -1:
    """Fill in the result's extents, and return its rank."""
    cdef list tensors = [operand for operand in operands if type(operand) is Tensor]
    cdef Tensor tensor
    cdef int rank = 0, axis
    cdef int64_t* extent
    for tensor in tensors:
        rank = max(rank, tensor.rank)
    for axis in range(rank):
        extents[axis] = 1
    for tensor in tensors:
        for axis in range(tensor.rank):
            extent = &extents[rank - tensor.rank + axis]
            if extent[0] == 1:
                extent[0] = tensor.extents[axis]
            elif tensor.extents[axis] not in (1, extent[0]):
                shapes = " and ".join([str(each.shape) for each in tensors])
                raise GraphError(f"{primitive.name}: the shapes {shapes} do not broadcast together")
    return rank


cdef tuple _collapsed(list operands, int rank, const int64_t* shape):
    """The operands broadcast to `shape`, with as few axes as their layouts allow."""
    cdef Axes extents
    cdef Axes[MAX_OPERANDS] steps
    cdef Tensor tensor
    cdef int index, axis, own
    memcpy(extents, shape, rank * sizeof(int64_t))
    for index, operand in enumerate(operands):
        tensor = operand if type(operand) is Tensor else None
        for axis in range(rank):
            own = -1 if tensor is None else axis - rank + tensor.rank
            steps[index][axis] = tensor.steps[own] if own >= 0 and tensor.extents[own] != 1 else 0
    rank = collapse(rank, extents, steps, len(operands))
    cdef list views = list(operands)
    for index, operand in enumerate(operands):
        if type(operand) is Tensor:
            tensor = operand
            # A single element stays one, which is all that another node has to be sent.
            own = 0 if tensor.count == 1 else rank
            views[index] = new_view(tensor, tensor.data, own, extents, steps[index])
    return tuple(views)
