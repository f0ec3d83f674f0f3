"""From a call to its plan: the latest one, a cached one, a new plan, or a new program.

A call's signature is a row of words: its node, the settings, and for each argument a header (dtype,
rank, kind), its value if it is a Python int, and an extent and a step (0 if contiguous) an axis. A
variant is a pattern over those words, each fixed or a symbol, with the program compiled for it.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport UINT64_MAX, int64_t, uint64_t
from libcpp.vector cimport vector

from mgrt._core.call cimport Argument, Call
from mgrt._core.dtypes cimport INT64, item_size, numpy_dtype
from mgrt._core.env cimport settings
from mgrt._core.extents cimport as_tuple
from mgrt._core.program cimport Plan, Program

from itertools import islice

from mgrt._core import hooks
from mgrt._core.errors import GraphError
from mgrt._core.forking import compiler_lock
from mgrt._core.guards import SizeContext
from mgrt._core.ports import check_port
from mgrt._core.program import ArgumentSpec
from mgrt._core.sizes import symbol

cdef enum:
    MAX_PLANS = 512
    MAX_FAMILIES = 128
    MAX_VARIANTS = 64  # in a family
    MAX_IDLE_EAGER_ARENA = 1 << 16
    SHORT_STEP = 4

# In an eager call on this many elements, short axes and steps are part of the layout's class.
LARGE: int = 1 << 12
SHORT_AXIS: int = 12

cdef enum Role:
    FIXED, SIZE, STEP, NUMBER


cdef struct Word:
    Role role
    int64_t value  # if FIXED
    int symbol     # otherwise: its place in the program's symbols


@cython.final
@cython.internal
cdef class Variant:
    cdef vector[Word] pattern
    cdef Program program

    cdef Plan plan(self, const vector[int64_t]& words, vector[int64_t]& symbols):
        """None unless the words, which are of this family, fit the pattern and pass the guards."""
        symbols.assign(len(self.program.symbols), 0)
        cdef Word word
        cdef int64_t value
        cdef size_t index
        for index in range(words.size()):
            word, value = self.pattern[index], words[index]
            if word.role == FIXED:
                if value != word.value:
                    return None
                continue
            if word.role == SIZE and (value < 2 or symbols[word.symbol] not in (0, value)):
                return None
            if word.role == STEP and value in (0, 1):  # these get kernels of their own
                return None
            symbols[word.symbol] = value
        return self.program.plan(symbols.data())


@cython.final
@cython.internal
cdef class Family:
    """The variants for calls that differ only in numbers, and what those calls have shown."""

    cdef list variants
    cdef dict first_extents  # by (argument, axis), as is the next
    cdef dict groups         # axes are in one group while they have been equal in every call
    cdef set varied

    def __cinit__(self):
        self.variants, self.first_extents, self.groups, self.varied = [], {}, {}, set()

    cdef Plan plan(self, const vector[int64_t]& words):
        cdef vector[int64_t] scratch
        for variant in self.variants:
            plan = (<Variant>variant).plan(words, scratch)
            if plan is not None:
                return plan
        return None

    cdef dict observe(self, Call call, bint symbolic, int64_t shortest_open):
        """Record a call that no variant serves. Returns the group of each axis to leave open."""
        cdef dict numbering = {}, groups = {}, open_axes = {}
        cdef size_t index
        for index in range(call.arguments.size()):
            for axis in range(call.arguments[index].rank):
                place, extent = (index, axis), call.arguments[index].extents[axis]
                if symbolic or self.first_extents.setdefault(place, extent) != extent:
                    self.varied.add(place)
                groups[place] = numbering.setdefault((self.groups.get(place), extent), len(groups))
                if place in self.varied and extent >= shortest_open:
                    open_axes[place] = groups[place]
        self.groups = groups
        return open_axes


@cython.final
cdef class Variants:
    def __cinit__(self, function, options, bint symbolic, bint strided):
        self.function, self.options = function, options
        self.symbolic, self.strided = symbolic, strided
        self.families, self.plans = {}, {}

    cdef Plan plan_for(self, Call call):
        _sign(call, self.keyed_ints)
        if _are_equal(call.signature, self.latest_signature):
            return self.latest
        return _other_plan(self, call)

    cdef Plan new_plan(self, Call call):
        return _new_plan(self, call)

    def programs(self) -> list[Program]:
        """Every program that is cached."""
        return [
            (<Variant>variant).program
            for family in self.families.values()
            for variant in (<Family>family).variants
        ]


cdef Plan _other_plan(Variants variants, Call call):
    plan = variants.plans.get(_as_key(call.signature))
    if plan is None:
        plan = _new_plan(variants, call)
        _sign(call, variants.keyed_ints)
        remember(variants.plans, _as_key(call.signature), plan, MAX_PLANS)
    variants.latest_signature = call.signature
    variants.latest = plan
    return plan


cdef inline bint _are_equal(const vector[int64_t]& left, const vector[int64_t]& right) noexcept:
    # Not memcmp, whose wide loads would wait for the words that were just stored.
    cdef size_t index = 0
    if left.size() != right.size():
        return False
    while index < left.size() and left[index] == right[index]:
        index += 1
    return index == left.size()


cdef inline int64_t _header(const Argument* argument) noexcept:
    cdef bint strided = argument.steps != NULL
    return argument.code | argument.number << 6 | strided << 7 | argument.rank << 8


cdef inline bint _is_int(const Argument* argument) noexcept:
    return argument.number and argument.code == INT64


cdef inline uint64_t _bit(size_t index) noexcept:
    return <uint64_t>1 << (index & 63)


cdef inline int _sign(Call call, uint64_t keyed_ints) except -1:
    cdef const Argument* argument
    cdef size_t index, length = 2
    cdef int axis
    for index in range(call.arguments.size()):
        length += 2 + 2 * call.arguments[index].rank
    if call.signature.size() != length:
        call.signature.resize(length)
    cdef int64_t* words = call.signature.data()
    words[0], words[1], length = <int64_t><void*>call.node, settings.fingerprint, 2
    for index in range(call.arguments.size()):
        argument = &call.arguments[index]
        words[length] = _header(argument)
        words[length + 1] = argument.value if _is_int(argument) and keyed_ints & _bit(index) else 0
        length += 2
        for axis in range(argument.rank):
            words[length] = argument.extents[axis]
            words[length + 1] = 0 if argument.steps == NULL else _step(argument, axis)
            length += 2


cdef inline int64_t _step(const Argument* argument, int axis) noexcept:
    return 0 if argument.extents[axis] == 1 else argument.steps[axis]


cdef inline bytes _as_key(const vector[int64_t]& words):
    return PyBytes_FromStringAndSize(<const char*>words.data(), words.size() * sizeof(int64_t))


cdef bint _is_large_eager(Variants variants, Call call) except -1:
    """Whether kernels that know the call's short axes are worth compiling."""
    cdef size_t index
    for index in range(call.arguments.size() if variants.symbolic else 0):
        if call.arguments[index].nbytes // item_size(call.arguments[index].code) >= LARGE:
            return True
    return False


cdef Plan _new_plan(Variants variants, Call call):
    cdef vector[int64_t] kinds
    cdef size_t index
    cdef int axis
    _sign(call, UINT64_MAX)
    kinds.reserve(call.signature.size())
    kinds.assign(call.signature.begin(), call.signature.begin() + 2)
    for index in range(call.arguments.size()):
        kinds.push_back(_header(&call.arguments[index]))
        if call.ports is not None:
            _check_declared(call, index)
    if _is_large_eager(variants, call):
        for index in range(call.arguments.size()):
            for axis in range(call.arguments[index].rank):
                kinds.push_back(min(call.arguments[index].extents[axis], SHORT_AXIS + 1))
                if call.arguments[index].steps != NULL:
                    kinds.push_back(min(abs(_step(&call.arguments[index], axis)), SHORT_STEP + 1))
    key = _as_key(kinds)
    cdef Family family = variants.families.get(key)
    cdef Plan plan = None if family is None else family.plan(call.signature)
    if plan is not None:
        return plan
    with compiler_lock.reserving(variants):
        family = variants.families.get(key) or Family()
        plan = family.plan(call.signature)  # another thread may have compiled it meanwhile
        if plan is None:
            plan = _compile_variant(variants, family, call)
            remember(variants.families, key, family, MAX_FAMILIES)
    return plan


cdef int _check_declared(Call call, size_t index) except -1:
    cdef const Argument* argument = &call.arguments[index]
    shape = as_tuple(argument.extents, argument.rank)
    check_port(call.ports[index], numpy_dtype(argument.code), shape)


cdef Plan _compile_variant(Variants variants, Family family, Call call):
    history = dict(family.first_extents), family.groups, set(family.varied)
    cdef bint large = _is_large_eager(variants, call)
    cdef dict open_axes = family.observe(call, variants.symbolic, SHORT_AXIS + 1 if large else 2)
    cdef dict hints = {}, roles = {}  # roles: place in the signature -> (Role, symbol)
    cdef list specs = []
    cdef const Argument* argument
    cdef size_t index, at = 2
    for index in range(call.arguments.size()):
        argument = &call.arguments[index]
        size, dims, steps = None, [], []
        if _is_int(argument):
            size = symbol(f"int{index}", None)
            roles[at + 1] = (NUMBER, size)
        at += 2
        for axis in range(argument.rank):
            dims.append(call.signature[at])
            steps.append(call.signature[at + 1])
            if (index, axis) in open_axes:
                dims[axis] = symbol(f"n{open_axes[index, axis]}", 2)
                roles[at] = (SIZE, dims[axis])
            if steps[axis] not in (0, 1) and not (large and abs(steps[axis]) <= SHORT_STEP):
                steps[axis] = symbol(f"step{index}_{axis}", None)
                roles[at + 1] = (STEP, steps[axis])
            at += 2
        strides = None if argument.steps == NULL else tuple(steps)
        dtype = numpy_dtype(argument.code)
        specs.append(ArgumentSpec(dtype, tuple(dims), strides, argument.number, size))
    for at, (_, variable) in roles.items():
        hints[variable] = call.signature[at]

    cdef Variant variant = Variant()
    try:
        variant.program = compile_program(
            variants.function, specs, hints, call.node, variants.options
        )
    except BaseException:  # a call that was refused says nothing about which axes vary
        family.first_extents, family.groups, family.varied = history
        raise
    if variants.symbolic:  # there are many eager programs, and the allocator caches for them all
        variant.program.idle_arena_limit = MAX_IDLE_EAGER_ARENA
    for at in range(call.signature.size()):
        role, variable = roles.get(at, (FIXED, None))
        place = -1 if variable is None else variant.program.symbols.index(variable)
        variant.pattern.push_back(Word(role, call.signature[at], place))
    for index, spec in enumerate(specs):
        if spec.size in variant.program.used_symbols and not variants.keyed_ints & _bit(index):
            variants.keyed_ints |= _bit(index)
            variants.latest_signature.clear()
            variants.plans.clear()

    cdef vector[int64_t] scratch
    cdef Plan plan = variant.plan(call.signature, scratch)
    if plan is None:
        raise GraphError("the sizes of this call fail the guards of the program compiled for it")
    if len(family.variants) == MAX_VARIANTS:
        del family.variants[1]  # the exact first one stays
    family.variants.append(variant)
    return plan


cdef Program compile_program(object function, list specs, dict hints, object node, object options):
    with compiler_lock:
        return <Program?>hooks.compile(function, specs, SizeContext(hints), node, options)


cdef int remember(dict cache, object key, object value, Py_ssize_t limit) except -1:
    cache[key] = value
    if len(cache) > limit:
        # Several at once, as finding the first entry walks over all that were deleted before it.
        for oldest in list(islice(cache, limit // 8)):
            cache.pop(oldest, None)
