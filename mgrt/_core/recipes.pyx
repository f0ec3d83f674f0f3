# cython: boundscheck=False, wraparound=False
"""Recipes: the second eager call with the same shapes skips all that the first one worked out.

A recipe either launches the steps of a plan, or makes views. Programs stay symbolic, so dropping a
recipe costs a plan and no compilation.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from mgrt._core cimport ordering
from mgrt._core.call cimport Call, begin_call, end_call
from mgrt._core.cpu cimport BRIEF_WORK
from mgrt._core.dtypes cimport item_size
from mgrt._core.env cimport settings
from mgrt._core.layout cimport Span, overlap
from mgrt._core.node cimport HOST, READ, WRITE, CompNode, External
from mgrt._core.program cimport Context, Plan, Program, ResultForm
from mgrt._core.room cimport check_room
from mgrt._core.sequencer cimport Script
from mgrt._core.tensor cimport Tensor, new_tensor, new_view
from mgrt._core.transfers cimport copy_of
from mgrt._core.trees cimport flatten, unflatten
from mgrt._core.tuples cimport fill_item
from mgrt._core.variants cimport Variants

cdef enum:
    MAX_RECIPES = 2048
    MAX_RESULTS = 64


cdef class RecipeBook:
    """A hash table that starts afresh when it is full.

    Once that has happened, it takes a recipe only for a call that it has lately turned away. Calls
    whose shapes never recur then neither pay for being kept nor push out those that do.
    """

    def __cinit__(self):
        self.recipes = []

    cdef int add(self, Recipe recipe, const Signature* signature, object kept) except -1:
        if signature.length > MAX_WORDS or (self.overflowed and not _recurs(self, signature)):
            return 0
        if len(self.recipes) >= MAX_RECIPES:
            memset(self.buckets, 0, sizeof(self.buckets))
            self.overflowed, self.recipes = True, []
        recipe.words.assign(signature.words, signature.words + signature.length)
        recipe.kept = kept
        self.recipes.append(recipe)
        cdef size_t bucket = hash_bits(signature, BUCKET_BITS)
        if self.buckets[bucket] != NULL:
            recipe.next = <Recipe>self.buckets[bucket]
        self.buckets[bucket] = <PyObject*>recipe


cdef bint _recurs(RecipeBook book, const Signature* signature) noexcept:
    """Whether a call has been seen lately. If not, it has now."""
    cdef size_t bit = hash_bits(signature, SEEN_BITS)
    if book.seen[bit >> 6] >> (bit & 63) & 1:
        return True
    if book.turned_away == MAX_RECIPES:
        memset(book.seen, 0, sizeof(book.seen))
        book.turned_away = 0
    book.seen[bit >> 6] |= <uint64_t>1 << (bit & 63)
    book.turned_away += 1
    return False


cdef Recipe new_recipe(CompNode node):
    cdef Recipe recipe = Recipe.__new__(Recipe)
    recipe.node = node
    return recipe


@cython.final
cdef class Recipe:
    cdef object follow(self, Signature* signature):
        if self.variants is None:
            return _views(self, signature)
        if self.plan is None or (not self.written.empty() and _writes_collide(self, signature)):
            return _run_anew(self, signature)
        if self.plan.nbytes:
            check_room(self.plan, True)
        if self.structure is not Ellipsis or self.plan.program.script is not None:
            return _returned(self.structure, _run_for_all(self, signature), signature.operands)
        cdef Tensor result = _new_result(self, 0)
        _launch(self, signature, <int64_t*>&result.data)
        return result

    cdef object learn_program(self, Variants variants, tuple operands, uint64_t sizes, tuple shape):
        cdef PyObject** given = PySequence_Fast_ITEMS(operands)
        cdef Call call = begin_call()
        cdef Plan plan
        try:
            plan = _plan(call, variants, self.node, given, len(operands), True)
            as_given = call.held is None
            results = call.run(plan, None)
        finally:
            end_call(call)
        cdef Program program = plan.program
        cdef Tensor result
        if shape is not None:
            results = (results[0]._reshaped(shape),)
        self.variants, self.structure = variants, program.structure
        if as_given and _is_self_contained(program, operands, sizes):
            for result in results:
                _add_result(self, result, -1, NULL)
            _list_externals(self, program, operands + results)
            self.brief = self.node is HOST and _is_brief(plan)
            self.plan = plan
        return _returned(self.structure, results, given)

    cdef bint learn_views(self, Signature* signature, object result) except -1:
        cdef list leaves = []
        self.structure = flatten(result, leaves)
        if not any([type(leaf) is Tensor for leaf in leaves]):
            self.structure, self.value = None, result
            return type(result) is not list
        cdef int base
        for leaf in leaves:
            base = _base_of(leaf, signature)
            if base < 0 or len(leaves) > MAX_RESULTS:
                return False
            if result is <object>signature.operands[base]:
                self.structure = base
            _add_result(self, leaf, base, signature)
        return True


cdef int _add_result(Recipe recipe, Tensor result, int base, const Signature* signature) except -1:
    cdef int64_t offset = 0 if base < 0 else <int64_t>result.data - signature.values[base]
    recipe.results.push_back(
        Layout(result.code, result.rank, recipe.axes.size(), base, offset, result.writable)
    )
    recipe.axes.insert(recipe.axes.end(), result.extents, result.extents + 2 * result.rank)


cdef inline object _returned(object structure, tuple results, PyObject** operands):
    if structure is Ellipsis:
        return results[0]
    if type(structure) is int:
        return <object>operands[<Py_ssize_t>structure]
    return None if structure is None else unflatten(structure, results)


# Views


cdef int _base_of(object leaf, const Signature* signature) noexcept:
    """The one operand that `leaf` can be a view of, or -1."""
    cdef int base = -1, index
    for index in range(signature.count if type(leaf) is Tensor else 0):
        if (<Tensor>signature.operands[index])._storage is (<Tensor>leaf)._storage:
            if base >= 0:
                return -1
            base = index
    return base


cdef inline object _views(Recipe recipe, Signature* signature):
    if recipe.structure is Ellipsis:
        return _view(recipe, 0, signature)
    if recipe.structure is None:
        return recipe.value
    views = tuple([_view(recipe, index, signature) for index in range(recipe.results.size())])
    return _returned(recipe.structure, views, signature.operands)


cdef inline Tensor _view(Recipe recipe, size_t index, const Signature* signature):
    cdef const Layout* layout = &recipe.results[index]
    cdef const int64_t* extents = recipe.axes.data() + layout.axes
    cdef Tensor view = new_view(
        <Tensor>signature.operands[layout.base],
        <char*>signature.values[layout.base] + layout.offset,
        layout.rank, extents, extents + layout.rank,
    )
    view.writable = layout.writable
    return view


# Programs


cdef tuple run_program(Variants variants, CompNode node, tuple operands):
    cdef Call call = begin_call()
    try:
        plan = _plan(call, variants, node, PySequence_Fast_ITEMS(operands), len(operands))
        return call.run(plan, None)
    finally:
        end_call(call)


cdef object _run_anew(Recipe recipe, Signature* signature):
    cdef Call call = begin_call()
    cdef Plan plan
    try:
        plan = _plan(call, recipe.variants, recipe.node, signature.operands, signature.count)
        return _returned(plan.program.structure, call.run(plan, None), signature.operands)
    finally:
        end_call(call)


cdef Plan _plan(
    Call call, Variants variants, CompNode node, PyObject** operands, size_t count, bint kept=False
):
    """Reads the operands. If it holds any, they are copies of those that a write would change."""
    call.read(operands, count, None, node, True)
    call.has_tensors = True  # even a function of numbers alone gives Tensors
    cdef Plan plan = variants.new_plan(call) if kept else variants.plan_for(call)
    cdef size_t written, other
    for written in range(count):
        for other in range(count if plan.program.writes[written] else 0):
            if other != written and overlap(
                &call.arguments[written].span, &call.arguments[other].span
            ):
                separate = [<object>operands[index] for index in range(count)]
                separate[other] = copy_of(<Tensor>separate[other])
                call.held = separate
                return _plan(call, variants, node, PySequence_Fast_ITEMS(separate), count)
    return plan


cdef bint _is_self_contained(Program program, tuple operands, uint64_t sizes) except -1:
    """Whether a run needs only its operands, and one plan serves every call of the recipe."""
    cdef int index
    for index in range(len(operands)):
        if type(operands[index]) is int and not sizes >> index & 1:
            if program.specs[index].size in program.used_symbols:
                return False
    return not program.state and len(program.results) <= MAX_RESULTS


cdef bint _is_brief(Plan plan) noexcept:
    cdef double work = 0
    for form in plan.program.step_forms:
        work += plan.sizes[form.sizes + 1]
    cdef bint is_line = plan.program.script is None and not plan.program.step_forms.empty()
    return is_line and work < <int>BRIEF_WORK


cdef int _list_externals(Recipe recipe, Program program, tuple arrays) except -1:
    cdef size_t index
    cdef int64_t nbytes
    cdef int access
    recipe.externals.reserve(len(arrays))
    for index in range(<size_t>len(arrays)):
        array, nbytes, access = arrays[index], 0, WRITE
        if type(array) is Tensor:
            nbytes = (<Tensor>array).count * item_size((<Tensor>array).code)
        if index < program.writes.size():
            access = READ | WRITE if program.writes[index] else READ
        recipe.externals.push_back(External(0, nbytes, access, nbytes and recipe.node.host_memory))
    recipe.written = program.written


cdef inline Tensor _new_result(Recipe recipe, size_t index):
    cdef const Layout* layout = &recipe.results[index]
    return new_tensor(recipe.node, layout.code, layout.rank, recipe.axes.data() + layout.axes)


cdef tuple _run_for_all(Recipe recipe, const Signature* signature):
    cdef tuple results = PyTuple_New(recipe.results.size())
    cdef const ResultForm* forms = recipe.plan.program.result_forms.data()
    cdef int64_t[MAX_RESULTS] addresses
    cdef size_t index, taken = 0
    cdef Tensor result
    for index in range(recipe.results.size()):
        addresses[index] = 0
        if not forms[index].late:
            result = _new_result(recipe, index)
            addresses[index] = <int64_t>result.data
            fill_item(results, index, result)
    cdef list late = _launch(recipe, signature, addresses)
    for index in range(recipe.results.size()):
        if forms[index].late:
            fill_item(results, index, late[taken])
            taken += 1
    return results


cdef inline Span _span(const Signature* signature, int index) noexcept:
    if type(<object>signature.operands[index]) is Tensor:
        return (<Tensor>signature.operands[index]).span()
    return Span(NULL, NULL, False)


cdef bint _writes_collide(Recipe recipe, const Signature* signature) noexcept:
    cdef Span target, other
    cdef int written, index
    for written in recipe.written:
        target = _span(signature, written)
        for index in range(signature.count):
            if index != written:
                other = _span(signature, index)
                if overlap(&target, &other):
                    return True
    return False


cdef inline void _fill(
    External* externals, int count, const Signature* signature, const int64_t* results
) noexcept:
    cdef int index
    for index in range(count):
        if index < signature.count:
            externals[index].value = signature.values[index]
        else:
            externals[index].value = results[index - signature.count]


cdef inline list _launch(Recipe recipe, const Signature* signature, const int64_t* results):
    """Returns the results whose sizes only the run knew, if it had a script."""
    if recipe.context is None and recipe.brief and recipe.plan.nbytes == 0:
        recipe.context = recipe.plan.new_context()
    cdef Context context = recipe.plan.program.idle if recipe.context is None else recipe.context
    if not (recipe.brief and context is not None and context.serial == recipe.plan.serial):
        return _launch_in_turn(recipe, signature, results)
    if settings.observing or not ordering.is_idle():
        return _launch_in_turn(recipe, signature, results)
    # It keeps the GIL, so no other run can come between.
    _fill(recipe.externals.data(), recipe.externals.size(), signature, results)
    context.launcher.run(
        recipe.externals.data(), recipe.externals.size(), recipe.plan.program
    )


cdef list _launch_in_turn(Recipe recipe, const Signature* signature, const int64_t* results):
    """Launch once no earlier run conflicts, with nothing that another thread could share."""
    cdef External[MAX_SIGNED + MAX_RESULTS] externals
    cdef Span[MAX_SIGNED] spans
    cdef int index
    for index in range(<int>recipe.externals.size()):
        externals[index] = recipe.externals[index]
    _fill(externals, recipe.externals.size(), signature, results)
    for index in range(signature.count):
        spans[index] = _span(signature, index)
        spans[index].written = externals[index].access & WRITE != 0
    cdef ordering.Claim claim
    claim.spans, claim.count, claim.writes = &spans[0], signature.count, not recipe.written.empty()
    ordering.enter(&claim)
    try:
        if recipe.plan.program.script is not None:
            return (<Script>recipe.plan.program.script).run(recipe.plan, externals)
        recipe.plan.program.run(recipe.plan, externals)
    finally:
        ordering.leave(&claim)
