# cython: boundscheck=False, wraparound=False
"""Eager calls that need no Python frame, though their functions are written in Python.

A call's arguments are read into a signature, by which the node's container has a recipe. A call
that is traced, or has an argument that no signature can describe, goes to the function itself.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from mgrt._core.container cimport Container, container_of
from mgrt._core.env cimport settings
from mgrt._core.intake cimport as_tensor
from mgrt._core.ndarrays cimport widest_number
from mgrt._core.node cimport HOST, CompNode, as_node
from mgrt._core.recipes cimport (
    KEYWORD,
    LIST,
    MAX_SIGNED,
    NODE,
    SLICE,
    TUPLE,
    VALUE,
    Recipe,
    Signature,
    add_layout,
    add_number,
    add_operand,
    add_word,
    begin,
    look_up,
    new_recipe,
)
from mgrt._core.shortcuts cimport Shortcut
from mgrt._core.tensor cimport Tensor
from mgrt._core.tracing cimport is_tracing
from mgrt._core.trees cimport flatten
from mgrt._core.tuples cimport tuple_of
from mgrt._core.vectorcall cimport enable_vectorcall, forward, positional_count

from inspect import CO_VARARGS

import numpy as np

from mgrt._core import variants
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.program import Results

cnp.import_array()

cdef int64_t MAX_SIZE = 1 << 31  # a program's arithmetic on a larger one could overflow
cdef int64_t LARGE = variants.LARGE, SHORT = variants.SHORT_AXIS

cdef enum:
    MAX_DEPTH = 3
    FLOAT_SETTING = VALUE | 1 << 8

MAX_JOINED: int = 8  # arrays in a sequence; each count takes a program of its own
cdef Py_ssize_t MAX_ARRAYS = MAX_JOINED

# What a parameter takes.
cdef enum Role:
    SETTING  # few values, as an axis has: each gets a program of its own
    ARRAY    # an array or a number
    ARRAYS   # a sequence of those
    SIZES    # ints, nested or not, that one program takes at run time
    INDEX    # what stands between the brackets
    ITEM     # one part of that
    DEVICE

cdef dict ROLES = {
    **dict.fromkeys(["Array", "ArrayLike", "float"], ARRAY),
    **dict.fromkeys(["Length", "Length | None", "ShapeLike", "ShapeLike | None"], SIZES),
    "PadWidths": SIZES,
    "Sequence[ArrayLike]": ARRAYS,
    "Index": INDEX,
    "Device": DEVICE,
}


cdef struct Reading:
    Signature signature
    PyObject* node    # that of the Tensors or the device, or NULL
    PyObject* held    # an owned list of the operands that were converted, or NULL
    PyObject* tokens  # NULL, or a list for each argument's kind and value, in prefix order
    uint64_t sizes    # a bit for each operand that is a size
    bint views        # no int is an operand
    bint large        # after a large Tensor, a short size is worth kernels of its own


@cython.final
cdef class Fused(Shortcut):
    """A function that runs on Tensors as one cached program, or with `views` as none.

    Arrays and floats are the program's operands. So are ints where the parameter is annotated as
    an array, a float, a size or an index. Any other argument is part of the program's key.

    With `views` the function is called once for each signature. If it gave views of its arguments,
    or no array, later calls get the same.
    """

    cdef bint views
    cdef bint creates         # whether it runs on the host even if it is given no Tensor
    cdef tuple names          # of the parameters
    cdef vector[Role] roles   # for each of those, and then for `*arguments`
    cdef Py_ssize_t positional

    def __init__(self, function, *, bint views=False):
        code, annotations = function.__code__, function.__annotations__
        count = code.co_argcount + code.co_kwonlyargcount
        rest = code.co_varnames[count] if code.co_flags & CO_VARARGS else None
        Shortcut.__init__(self, function)
        self.views = views
        self.names, self.positional = code.co_varnames[:count], code.co_argcount
        self.roles = [ROLES.get(annotations.get(name), SETTING) for name in (*self.names, rest)]
        self.creates = views or "Device" in annotations.values()
        enable_vectorcall(self, &self.vectorcall, _call)


cdef object _call(PyObject* fused, PyObject** arguments, size_t flags, PyObject* keywords):
    cdef Reading reading
    cdef Recipe recipe
    reading.held = reading.tokens = NULL
    try:
        if not is_tracing() and _read(&reading, <Fused>fused, arguments, flags, keywords):
            recipe = look_up(container_of(<CompNode>reading.node), &reading.signature)
            if recipe is not None:
                return recipe.follow(&reading.signature)
            return _learn(&reading, <Fused>fused, arguments, flags, keywords)
    finally:
        Py_XDECREF(reading.held)
    return forward((<Fused>fused).function, arguments, flags, keywords)


cdef object _learn(
    Reading* reading, Fused fused, PyObject** arguments, size_t flags, PyObject* keywords
):
    """Does a call that has no recipe, and gives it one."""
    cdef list tokens = []
    reading.tokens = <PyObject*>tokens
    if not _read(reading, fused, arguments, flags, keywords):  # another thread changed a list
        return forward(fused.function, arguments, flags, keywords)
    cdef Signature* signature = &reading.signature
    cdef Recipe recipe = new_recipe(<CompNode>reading.node)
    cdef Container container = container_of(recipe.node)
    key = (fused, () if keywords == NULL else <tuple>keywords, tuple(tokens))
    if fused.views:
        result = forward(fused.function, arguments, flags, keywords)
        if not recipe.learn_views(signature, result):
            return result
    else:
        operands = tuple_of(signature.operands, signature.count)
        programs = container.variants(key, _trace)
        result = recipe.learn_program(programs, operands, reading.sizes, None)
    container.add(recipe, signature, key)
    return result


def _trace(Fused fused, tuple names, tuple tokens, *operands):
    cdef list remaining = list(reversed(tokens)), values = [], leaves = []
    given = iter(operands)
    while remaining:
        values.append(_rebuild(remaining, given))
    first = len(values) - len(names)
    result = fused.function(*values[:first], **dict(zip(names, values[first:])))
    for index, operand in enumerate(operands):
        if result is operand and not operand.weak:
            return Results((), index)
    return Results(leaves, flatten(result, leaves))


cdef object _rebuild(list remaining, object operands):
    kind, value = remaining.pop(), remaining.pop()
    if kind is None:
        return next(operands)
    if kind is tuple or kind is list or kind is slice:
        items = [_rebuild(remaining, operands) for _ in range(value)]
        return slice(*items) if kind is slice else kind(items)
    return None if kind is CompNode else value


# Each of these returns False if no signature can describe the call.


cdef inline bint _read(
    Reading* reading, Fused fused, PyObject** arguments, size_t flags, PyObject* keywords
) except -1:
    cdef Py_ssize_t count = positional_count(flags), position, place
    reading.node = NULL
    reading.sizes, reading.views, reading.large = 0, fused.views, False
    begin(&reading.signature, <void*>fused, settings.fingerprint)
    for position in range(count):
        place = position if position < fused.positional else len(fused.names)
        if not _read_value(reading, <object>arguments[position], fused.roles[place], 0):
            return False
    for position in range(0 if keywords == NULL else len(<tuple>keywords)):
        place = _place_of(fused.names, (<tuple>keywords)[position])
        add_word(&reading.signature, <int>KEYWORD | place << 8)
        if place < 0 or not _read_value(
            reading, <object>arguments[count + position], fused.roles[place], 0
        ):
            return False
    if reading.node == NULL and fused.creates:
        reading.node = <PyObject*>HOST
    return reading.node != NULL


cdef inline Py_ssize_t _place_of(tuple names, object name) except -2:
    cdef Py_ssize_t place
    for place in range(len(names)):
        if PySequence_Fast_ITEMS(names)[place] == <PyObject*>name:
            return place
    return names.index(name) if name in names else -1


cdef inline bint _read_value(Reading* reading, object value, Role role, int depth) except -1:
    if reading.signature.count == MAX_SIGNED:
        return False
    if type(value) is Tensor:
        if role == SIZES:
            return _read_sizes(reading, value, depth)
        if role == ARRAYS or (role == SETTING and not reading.views):
            return False
        return _read_tensor(reading, <Tensor>value)
    if value is None or isinstance(value, cnp.dtype):
        return _read_object(reading, value)
    return _read_other(reading, value, role, depth)


cdef inline bint _read_tensor(Reading* reading, Tensor tensor) except -1:
    reading.large |= tensor.count >= LARGE
    add_layout(&reading.signature, tensor)
    add_operand(&reading.signature, <PyObject*>tensor, <int64_t>tensor.data)
    return _meet(reading, tensor.device) and _note(reading, None, None)


cdef inline bint _read_object(Reading* reading, object value) except -1:
    add_word(&reading.signature, <int64_t><void*>value)
    return _note(reading, <object>(<PyObject*>value).ob_type, value)


cdef bint _read_other(Reading* reading, object value, Role role, int depth) except -1:
    if role == DEVICE:
        if type(value) is not str and not isinstance(value, CompNode):
            return False
        add_word(&reading.signature, NODE)
        return _meet(reading, as_node(value)) and _note(reading, CompNode, None)
    if type(value) is int and (role != ARRAY or reading.views):
        return _read_int(reading, value, role)
    if type(value) is float or type(value) is int or (type(value) is bool and role == ARRAY):
        if reading.views or not (role == ARRAY or role == SETTING):
            return False
        if role == SETTING:
            return _read_float_setting(reading, value)
        return add_number(&reading.signature, value) and _note(reading, None, None)
    if (type(value) is tuple or type(value) is list) and role == ARRAY:
        return widest_number(value) is not None and _read_ndarray(reading, np.asarray(value))
    if type(value) is tuple:
        return role != ITEM and _read_items(reading, value, TUPLE, role, depth)
    if type(value) is bool or type(value) is str or type(value) is type or value is Ellipsis:
        return _read_object(reading, value)
    if type(value) is slice and (role == INDEX or role == ITEM):
        add_word(&reading.signature, SLICE)
        return (
            _note(reading, slice, 3)
            and _read_value(reading, (<slice>value).start, SIZES, MAX_DEPTH)
            and _read_value(reading, (<slice>value).stop, SIZES, MAX_DEPTH)
            and ((<slice>value).step is None or type((<slice>value).step) is int)
            and _read_value(reading, (<slice>value).step, SETTING, MAX_DEPTH)
        )
    if type(value) is range and (role == INDEX or role == ITEM):
        return _read_ndarray(reading, np.arange(value.start, value.stop, value.step))
    if type(value) is list and (role == INDEX or role == ITEM):
        check_unmasked(value)
        return len(<list>value) > 0 and _read_ndarray(reading, np.asarray(value))
    if type(value) is list:
        return _read_items(reading, value, LIST, role, depth)
    if cnp.PyArray_CheckExact(value):
        if role == SIZES:
            return _read_sizes(reading, value, depth)
        return (role == ARRAY or role == INDEX or role == ITEM) and _read_ndarray(reading, value)
    if isinstance(value, (cnp.floating, cnp.integer)) and role == ARRAY:
        return _read_ndarray(reading, cnp.PyArray_FROM_O(value))
    # In a setting of `result_type` its dtype matters, which an int does not have.
    if isinstance(value, cnp.integer) and not (reading.views and role == SETTING):
        return _read_int(reading, _held(reading, int(value)), role)
    return False


cdef bint _read_float_setting(Reading* reading, object number) except -1:
    cdef double value = number
    cdef int64_t bits
    memcpy(&bits, &value, sizeof(bits))
    add_word(&reading.signature, FLOAT_SETTING)
    add_word(&reading.signature, bits)
    return _note(reading, float, number)


cdef bint _read_sizes(Reading* reading, object array, int depth) except -1:
    """An array that stands for sizes counts as the ints in it."""
    if array.dtype.kind not in "iu" or array.size > MAX_SIGNED:
        return False
    return _read_value(reading, _held(reading, array.tolist()), SIZES, depth)


cdef inline bint _read_int(Reading* reading, object number, Role role) except -1:
    cdef int overflow = 0
    cdef int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow)
    add_word(&reading.signature, VALUE)
    add_word(&reading.signature, value)
    if overflow or role == ARRAYS:
        return False
    cdef bint is_short = reading.large and role == SIZES and 0 <= value <= SHORT
    if role == SETTING or reading.views or is_short:
        return _note(reading, int, number)
    if not -MAX_SIZE < value < MAX_SIZE:
        return False
    reading.sizes |= <uint64_t>1 << reading.signature.count
    add_operand(&reading.signature, <PyObject*>number, value)
    return _note(reading, None, None)


cdef bint _read_items(Reading* reading, object items, int tag, Role role, int depth) except -1:
    if tag == LIST:  # another thread could take an operand out of it during the run
        items = _held(reading, tuple(items))
    cdef Py_ssize_t count = len(<tuple>items), index
    if role == ARRAYS and count > MAX_ARRAYS:
        return False
    add_word(&reading.signature, tag | count << 8)
    if depth == MAX_DEPTH or not _note(reading, list if tag == LIST else tuple, count):
        return False
    role = ARRAY if role == ARRAYS else ITEM if role == INDEX else role
    for index in range(count):
        if not _read_value(reading, <object>PySequence_Fast_ITEMS(items)[index], role, depth + 1):
            return False
    return True


cdef bint _read_ndarray(Reading* reading, cnp.ndarray array) except -1:
    if reading.views or not cnp.PyArray_ISBEHAVED_RO(array):
        return False
    if cnp.PyArray_TYPE(array) > cnp.NPY_DOUBLE:  # the function words the refusal, or converts
        return False
    return _read_tensor(reading, <Tensor>_held(reading, as_tensor(array)))


cdef inline bint _meet(Reading* reading, CompNode node) noexcept:
    if reading.node == NULL:
        reading.node = <PyObject*>node
    return reading.node == <PyObject*>node


cdef inline bint _note(Reading* reading, object kind, object value) except -1:
    if reading.tokens != NULL:
        (<list>reading.tokens).append(kind)
        (<list>reading.tokens).append(value)
    return True


cdef object _held(Reading* reading, object made):
    cdef list held
    if reading.held == NULL:
        held = [made]
        Py_INCREF(held)
        reading.held = <PyObject*>held
    else:
        (<list>reading.held).append(made)
    return made
