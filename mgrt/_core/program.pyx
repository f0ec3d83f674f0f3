"""What the compiler makes, and how it runs.

A `Program` is immutable and symbolic. A `Plan` adds the numbers for one set of sizes. A run borrows
a `Context`, which holds the arena and the steps with all addresses filled in but the outside ones.

Steps name memory by slot: the arguments, the state, the results, one status, the constants and
then the temporaries. The first three kinds are the externals, which change from run to run.

A straight line of kernels runs here, as one launch. `sequencer` runs every other program.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t
from libcpp.vector cimport vector

from mgrt._core.counters cimport counts
from mgrt._core.dtypes cimport dtype_code, item_size
from mgrt._core.evaluator cimport Evaluator
from mgrt._core.guard_pages cimport Scattered, guarded, temporary_address
from mgrt._core.memory cimport Allocator, Storage, allocate
from mgrt._core.node cimport CompNode, External, Kernel, Launch, Patch, Step
from mgrt._core.planner cimport Arena, Buffer, place
from mgrt._core.tensor cimport Tensor

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.actions import Action, DefineSize
from mgrt._core.errors import GraphError, OutOfMemoryError
from mgrt._core.evaluator import checkable
from mgrt._core.lifetimes import lifetimes
from mgrt._core.plans import ArenaPlan, PlannedBuffer
from mgrt._core.provenance import attach_origin
from mgrt._core.sizes import Expr, product, symbols_of

cdef int MAX_IDLE_CONTEXTS = 16
cdef int64_t ARENA_SLACK = 1 << 20  # an arena is kept while within this, or 4 times, of the need
cdef Kernel NO_KERNEL = Kernel(0, None)


class ArgumentSpec(NamedTuple):
    """What a program may assume about one argument."""

    dtype: np.dtype
    dims: tuple[int | Expr, ...]
    strides: tuple[int | Expr, ...] | None = None  # in elements; None if contiguous
    number: bool = False  # a Python number, which kernels get by value
    size: Expr | None = None  # the symbol for its value, if it is a Python int


class StepSpec(NamedTuple):
    """One kernel call or action. Its arguments are the addresses of `slots`, then `sizes`."""

    name: str
    kernel: Kernel | Action
    slots: tuple[int, ...]
    sizes: tuple[int | Expr, ...]
    tasks: int | Expr
    work: int | Expr
    predicated: bool = False  # whether the last slot is a bool that must be true
    written: int = 0  # how many of the first slots it stores to
    operators: tuple[Any, ...] = ()  # those that it computes, from the last to the first
    node: CompNode | None = None  # None: the program's


class Results(NamedTuple):
    """What a traced function may return: its Vars, and how to nest their values again."""

    vars: Sequence[Any]
    structure: Any


@cython.final
cdef class Program:
    """Compiled steps, and the sizes that they depend on."""

    def __init__(
        self,
        CompNode node not None,
        sizes: Any,
        specs: Sequence[ArgumentSpec],
        state: Sequence[Tensor],
        written: Sequence[int],
        results: Sequence[tuple[np.dtype, tuple[int | Expr, ...]]],
        constants: Sequence[Tensor],
        temporaries: Sequence[int | Expr],
        steps: Sequence[StepSpec],
        errors: Sequence[Callable[[int, int], Exception]],
        structure: Any = None,
        memory_reuse: bool = True,
    ) -> None:
        self.node, self.structure = node, structure
        self.specs, self.state, self.written = tuple(specs), tuple(state), tuple(written)
        self.results, self.constants = tuple(results), tuple(constants)
        self.steps, self.errors = tuple(steps), tuple(errors)
        self.external_count = len(specs) + len(state) + len(results)
        self.idle_arena_limit = INT64_MAX
        self.writes = [index in written for index in range(len(specs) + len(state))]
        self.first_temporary = self.external_count + 1 + len(constants)
        self.nodes = tuple(dict.fromkeys([node, *[step.node or node for step in steps]]))
        self.homes.assign(self.first_temporary + len(temporaries), 0)

        cdef list dims = list(temporaries)
        for dtype, shape in results:
            self.result_forms.push_back(ResultForm(dtype_code(dtype), len(shape), len(dims), False))
            dims += [product(shape) * item_size(dtype_code(dtype)), *shape]
        self.temporaries.assign(len(temporaries), Buffer(0, -1, -1))
        for step in self.steps:
            _add_step(self, step, len(dims))
            dims += [step.tasks, step.work, *step.sizes]
        _add_lifetimes(self, memory_reuse)
        _find_dynamic_slots(self, temporaries)

        self.symbols, self.hints = tuple(sizes.symbols), dict(sizes.hints)
        self.used_symbols = frozenset().union(*map(symbols_of, [*dims, *sizes.guards]))
        self.guards = Evaluator(self.symbols, checkable(sizes.guards, self.symbols, self.hints))
        try:
            self.sizes = Evaluator(self.symbols, dims)
        except OverflowError:
            raise _too_large() from None
        if len(self.nodes) > 1 or any([isinstance(step.kernel, Action) for step in steps]):
            from mgrt._core.sequencer import Script  # which cimports this module

            self.script = Script(self)
        for each in self.nodes:
            each.adopt(self)
        counts.compilations += 1

    def error(self, code: int, value: int, limit: int) -> Exception:
        """The exception for a failed check in a kernel."""
        return self.errors[code - 1](value, limit)

    def drop_contexts(self) -> None:
        """Free the arenas that no run is using."""
        self.idle, self.idle_count = None, 0
        for script in filter(None, (self.script, self.first_script)):
            script.drop_walkers()

    def reserve(self, Plan plan not None) -> None:
        """Allocate now what a run of this plan would allocate for its intermediates."""
        if self.script is not None:
            self.script.reserve(plan)
        elif self.idle is None and not self.step_forms.empty():
            self.idle, self.idle_count = plan.new_context(), 1

    def operators_by_slot(self) -> dict[int, Any]:
        """The operator behind each slot that a step writes."""
        return {
            slot: step.operators[0]
            for step in reversed(self.steps) if step.operators
            for slot in step.slots[:step.written]
        }

    def blame(self, error: Exception, slot: int) -> Exception:
        """An error about a slot, with the operator behind that."""
        operator = self.operators_by_slot().get(slot)
        return error if operator is None else attach_origin(error, operator)

    cdef Buffer* lifetime(self, int slot) noexcept:
        cdef int index = slot - self.first_temporary
        return &self.temporaries[index] if index >= 0 else NULL

    cdef int bytes_index(self, int slot) noexcept:
        if slot >= self.first_temporary:
            return slot - self.first_temporary
        return self.result_forms[slot + self.result_forms.size() - self.external_count].sizes

    cdef int64_t constant_at(self, int slot) noexcept:
        return <int64_t>(<Tensor>self.constants[slot - self.external_count - 1]).data

    cdef bint evaluate(self, const int64_t* symbols, vector[int64_t]& values) except -1:
        cdef int count = max(self.guards.result_count, self.sizes.result_count), index
        values.resize(count + max(self.guards.scratch_count, self.sizes.scratch_count))
        if not self.guards.run(symbols, values.data() + count, values.data()):
            return False
        for index in range(self.guards.result_count):
            if values[index] < 0:
                return False
        if not self.sizes.run(symbols, values.data() + count, values.data()):
            raise _too_large()
        return True

    cdef Plan plan(self, const int64_t* symbols):
        cdef vector[int64_t] values
        if not self.evaluate(symbols, values):
            return None
        cdef Plan plan = Plan.__new__(Plan)
        plan.program = self
        plan.sizes.assign(values.begin(), values.begin() + self.sizes.result_count)
        plan.symbols.assign(symbols, symbols + self.sizes.symbol_count)
        cdef int axis, index
        for index in range(<int>self.result_forms.size()):
            form = self.result_forms[index]
            for axis in range(form.sizes + 1, form.sizes + 1 + (0 if form.late else form.rank)):
                if values[axis] < 0:
                    error = GraphError(f"these inputs give a result an axis of size {values[axis]}")
                    raise self.blame(error, self.external_count - len(self.results) + index)
        plan.offsets.assign(self.temporaries.size(), 0)
        for index in range(len(self.nodes)):
            _place_on(plan, index)
        counts.plans += 1
        plan.serial = counts.plans
        return plan

    cdef int run(self, Plan plan, const External* externals) except -1:
        if self.step_forms.empty():
            return 0
        cdef Context context = self.idle
        if context is None:
            context = _new_context(self)
        else:
            self.idle, context.below = context.below, None
            self.idle_count -= 1
        try:
            if context.serial != plan.serial:
                _bind(context, plan)
            context.launcher.run(externals, self.external_count, self)
        finally:
            if plan.nbytes > self.idle_arena_limit:
                context.serial, context.arena = 0, None
            if self.idle_count < MAX_IDLE_CONTEXTS:
                context.below, self.idle = self.idle, context
                self.idle_count += 1


cdef object _too_large():
    return OutOfMemoryError("the sizes of this run do not fit in 64 bits")


cdef int _add_step(Program program, object spec, int first_size) except -1:
    cdef bint acts = isinstance(spec.kernel, Action)
    cdef Kernel kernel = NO_KERNEL if acts else <Kernel?>spec.kernel
    cdef int slot, slot_count = len(spec.slots)
    cdef Launch launch = Launch(
        kernel.function, kernel.block_threads, slot_count + len(spec.sizes), NULL, 0, 0
    )
    cdef Step step = Step(launch, slot_count - 1 if spec.predicated else -1)
    program.step_forms.push_back(StepForm(step, program.slots.size(), slot_count, first_size))
    for slot in spec.slots:
        if not 0 <= slot < <int>program.homes.size():
            raise ValueError(f"the step {spec.name} uses slot {slot}, which does not exist")
        program.slots.push_back(slot)
    if spec.predicated and slot < len(program.specs) and program.specs[slot].number:
        raise ValueError(f"the predicate of the step {spec.name} has to be in memory")


cdef int _add_lifetimes(Program program, bint memory_reuse) except -1:
    cdef int slot
    for slot, life in lifetimes(program.steps, program.node, memory_reuse).items():
        program.homes[slot] = program.nodes.index(life.node)
        if slot >= program.first_temporary:
            program.lifetime(slot)[0] = Buffer(0, life.first, life.last)


cdef int _find_dynamic_slots(Program program, object temporaries) except -1:
    dynamic = frozenset([
        step.kernel.symbol for step in program.steps if isinstance(step.kernel, DefineSize)
    ])
    cdef list slots = [
        slot
        for slot, nbytes in enumerate(temporaries, program.first_temporary)
        if dynamic & symbols_of(nbytes)
    ]
    cdef int first = program.external_count - len(program.results), number
    for number, (_, dims) in enumerate(program.results):
        if program.homes[first + number] or any([dynamic & symbols_of(dim) for dim in dims]):
            program.result_forms[number].late = True
            slots.append(first + number)
    program.dynamic_symbols, program.dynamic_slots = dynamic, frozenset(slots)


@cython.final
cdef class Plan:
    """The memory of one run: `nbytes` of intermediates, which cannot go below `lower_bound`."""

    def __repr__(self) -> str:
        return f"Plan(nbytes={self.nbytes}, lower_bound={self.lower_bound})"

    @property
    def steps(self) -> tuple[StepSpec, ...]:
        """The steps in the order in which they run, each with a `name` and its `operators`."""
        return self.program.steps

    @property
    def arenas(self) -> tuple[ArenaPlan, ...]:
        """Where each intermediate is, for each node. Those of a dynamic size are not planned."""
        cdef Program program = self.program
        cdef Buffer life
        cdef size_t index
        cdef list buffers = [[] for _ in program.nodes]
        operators = program.operators_by_slot()
        for index in range(program.temporaries.size()):
            slot, life = program.first_temporary + index, _planned(self, index)
            if life.nbytes:
                buffers[program.homes[slot]].append(PlannedBuffer(
                    self.offsets[index], life.nbytes, life.first, life.last, operators.get(slot)
                ))
        return tuple([
            ArenaPlan(node, self.totals[at].nbytes, self.totals[at].lower_bound, tuple(buffers[at]))
            for at, node in enumerate(program.nodes)
        ])

    def new_context(self) -> Context:
        """A straight line's steps, with an arena of their own."""
        cdef Context context = _new_context(self.program)
        _bind(context, self)
        return context

    def blame_largest(self, error: Exception) -> Exception:
        """An error about the arena, with the operator behind its largest intermediate."""
        sizes = [_planned(self, index).nbytes for index in range(self.program.temporaries.size())]
        if not sizes:
            return error
        return self.program.blame(error, self.program.first_temporary + sizes.index(max(sizes)))

    cdef Storage new_arena(self, int node):
        cdef CompNode home = self.program.nodes[node]
        cdef Storage arena
        try:
            arena = allocate(home, self.totals[node].nbytes)
        except OutOfMemoryError as error:
            raise self.blame_largest(error) from None
        if guarded and home.addressable:
            arena.owner = _scatter(self, node)
        return arena


cdef Scattered _scatter(Plan plan, int node):
    cdef Program program = plan.program
    cdef Scattered blocks = Scattered((<Allocator>program.nodes[node].allocator).heap)
    cdef size_t index
    for index in range(program.temporaries.size()):
        is_here = program.homes[program.first_temporary + index] == node
        blocks.add(_planned(plan, index).nbytes if is_here else 0)
    return blocks


cdef inline Buffer _planned(Plan plan, size_t index) except *:
    """A temporary, with the bytes that it takes in an arena."""
    cdef Program program = plan.program
    cdef Buffer life = program.temporaries[index]
    cdef bint dynamic = program.dynamic_slots and (
        program.first_temporary + index in program.dynamic_slots
    )
    life.nbytes = 0 if life.first < 0 or dynamic else max(plan.sizes[index], 0)
    return life


cdef int _place_on(Plan plan, int node) except -1:
    cdef Program program = plan.program
    cdef vector[Buffer] buffers
    cdef vector[int64_t] offsets
    cdef size_t index
    if program.temporaries.empty():  # as most eager programs are
        plan.totals.push_back(Arena(0, 0))
        return 0
    for index in range(program.temporaries.size()):
        buffers.push_back(_planned(plan, index))
        if program.homes[program.first_temporary + index] != node:
            buffers.back().nbytes = 0
    try:
        plan.totals.push_back(place(buffers, offsets))
    except OutOfMemoryError as error:
        raise plan.blame_largest(error) from None
    plan.nbytes += plan.totals.back().nbytes
    plan.lower_bound += plan.totals.back().lower_bound
    for index in range(offsets.size()):
        plan.offsets[index] += offsets[index]  # an empty buffer is at 0


@cython.final
cdef class Context:
    pass


cdef Context _new_context(Program program):
    cdef Context context = Context.__new__(Context)
    context.launcher = program.node.new_launcher()
    return context


cdef int _bind(Context context, Plan plan) except -1:
    cdef Program program = plan.program
    context.serial = 0
    if context.arena is None or guarded or not (
        plan.nbytes <= context.arena.nbytes <= max(4 * plan.nbytes, ARENA_SLACK)
    ):
        context.arena = None  # first, so that both are never live
        context.arena = plan.new_arena(0) if plan.nbytes else None
    cdef int first_temporary = program.first_temporary

    cdef size_t total = 0, index
    for form in program.step_forms:
        total += form.step.launch.argument_count
    context.arguments.resize(total)
    context.steps.resize(program.step_forms.size())
    context.patches.clear()

    cdef int64_t* argument = context.arguments.data()
    cdef const int64_t* sizes
    cdef Launch* launch
    cdef int position, slot
    for index in range(program.step_forms.size()):
        form = program.step_forms[index]
        sizes = &plan.sizes[form.sizes]
        context.steps[index] = form.step
        launch = &context.steps[index].launch
        launch.arguments, launch.tasks, launch.work = argument, max(sizes[0], 0), max(sizes[1], 0)
        for position in range(form.slot_count):
            slot = program.slots[form.slots + position]
            if slot < program.external_count:
                context.patches.push_back(Patch(index, slot, &argument[position]))
            elif slot == program.external_count:
                argument[position] = <int64_t>context.launcher.status
            elif slot < first_temporary:
                argument[position] = program.constant_at(slot)
            else:
                slot -= first_temporary
                argument[position] = temporary_address(context.arena, slot, plan.offsets[slot])
        for position in range(form.slot_count, launch.argument_count):
            argument[position] = sizes[2 + position - form.slot_count]
        argument += launch.argument_count
    context.launcher.bind(
        context.steps.data(), context.steps.size(), context.patches.data(), context.patches.size()
    )
    context.serial = plan.serial
