"""What the compiler makes, and how it runs.

A `Program` is immutable and symbolic. A `Plan` adds the numbers for one set of sizes. A run borrows
a `Context`, which holds the arena and the steps with all addresses filled in but the outside ones.

Steps name memory by slot: the arguments, the state, the results, one status, the constants and
then the temporaries. The first three kinds are the externals, which change from run to run.
"""

cimport cython
from libc.stdint cimport INT64_MAX, int64_t
from libcpp.vector cimport vector

from mgrt._core.counters cimport counts
from mgrt._core.dtypes cimport dtype_code, item_size
from mgrt._core.memory cimport allocate
from mgrt._core.node cimport CompNode, External, Kernel, Launch, Patch, Step
from mgrt._core.planner cimport Arena, Buffer, place
from mgrt._core.sizes cimport Evaluator
from mgrt._core.tensor cimport Tensor

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.errors import DeviceError, GraphError, OutOfMemoryError
from mgrt._core.sizes import Expr, product, symbols_of

cdef int MAX_IDLE_CONTEXTS = 16
cdef int64_t ARENA_SLACK = 1 << 20  # an arena is kept while within this, or 4 times, of the need


class ArgumentSpec(NamedTuple):
    """What a program may assume about one argument."""

    dtype: np.dtype
    dims: tuple[int | Expr, ...]
    strides: tuple[int | Expr, ...] | None = None  # in elements; None if contiguous
    number: bool = False  # a Python number, which kernels get by value
    size: Expr | None = None  # the symbol for its value, if it is a Python int


class StepSpec(NamedTuple):
    """One kernel call. Its arguments are the addresses of `slots`, then `sizes`."""

    name: str
    kernel: Kernel
    slots: tuple[int, ...]
    sizes: tuple[int | Expr, ...]
    tasks: int | Expr
    work: int | Expr
    predicated: bool = False  # whether the last slot is a bool that must be true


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
    ) -> None:
        self.node, self.structure = node, structure
        self.specs, self.state, self.written = tuple(specs), tuple(state), tuple(written)
        self.results, self.constants = tuple(results), tuple(constants)
        self.steps, self.errors = tuple(steps), tuple(errors)
        self.external_count = len(specs) + len(state) + len(results)
        self.idle_arena_limit = INT64_MAX
        self.writes = [index in written for index in range(len(specs) + len(state))]
        for tensor in self.state + self.constants:
            _check_reachable(<Tensor?>tensor, node)

        cdef list dims = list(temporaries)
        for dtype, shape in results:
            self.result_forms.push_back(ResultForm(dtype_code(dtype), len(shape), len(dims)))
            dims += [product(shape) * item_size(dtype_code(dtype)), *shape]
        self.temporaries.assign(len(temporaries), Buffer(0, -1, -1))
        for step in self.steps:
            _add_step(self, step, len(dims))
            dims += [step.tasks, step.work, *step.sizes]

        self.symbols = tuple(sizes.symbols)
        self.used_symbols = frozenset().union(*map(symbols_of, [*dims, *sizes.guards]))
        self.guards = Evaluator(self.symbols, sizes.guards)
        try:
            self.sizes = Evaluator(self.symbols, dims)
        except OverflowError:
            raise _too_large() from None
        counts.compilations += 1

    def error(self, code: int, value: int, limit: int) -> Exception:
        """The exception for a failed check in a kernel."""
        return self.errors[code - 1](value, limit)

    def drop_contexts(self) -> None:
        """Free the arenas that no run is using."""
        self.idle, self.idle_count = None, 0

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
        cdef size_t index
        cdef int axis
        for form in self.result_forms:
            for axis in range(form.sizes + 1, form.sizes + 1 + form.rank):
                if values[axis] < 0:
                    raise GraphError(f"these inputs give a result an axis of size {values[axis]}")
        cdef vector[Buffer] buffers = self.temporaries
        for index in range(buffers.size()):
            buffers[index].nbytes = max(values[index], 0) if buffers[index].first >= 0 else 0
        cdef Arena arena = place(buffers, plan.offsets)
        plan.nbytes, plan.lower_bound = arena.nbytes, arena.lower_bound
        counts.plans += 1
        plan.serial = counts.plans
        return plan

    cdef int run(self, Plan plan, const External* externals) except -1:
        if self.step_forms.empty():
            return 0
        cdef Context context = self.idle
        if context is None:
            context = Context.__new__(Context)
            context.launcher = self.node.new_launcher()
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


cdef int _check_reachable(Tensor tensor, CompNode node) except -1:
    if tensor.device is not node and not (tensor.device.host_memory and tensor.contiguous):
        raise DeviceError(
            f"a program on {node} cannot use a captured Tensor on {tensor.device}; "
            "move it with to_device"
        )


cdef int _add_step(Program program, object spec, int first_size) except -1:
    cdef Kernel kernel = <Kernel?>spec.kernel
    cdef int slot, slot_count = len(spec.slots), index = program.step_forms.size()
    cdef int first_temporary = program.external_count + 1 + len(program.constants)
    cdef Launch launch = Launch(
        kernel.function, kernel.block_threads, kernel.shared_bytes, slot_count + len(spec.sizes),
        NULL, 0, 0,
    )
    cdef Step step = Step(launch, slot_count - 1 if spec.predicated else -1)
    program.step_forms.push_back(StepForm(step, program.slots.size(), slot_count, first_size))
    cdef Buffer* temporary
    for slot in spec.slots:
        if not 0 <= slot < first_temporary + <int>program.temporaries.size():
            raise ValueError(f"the step {spec.name} uses slot {slot}, which does not exist")
        program.slots.push_back(slot)
        if slot >= first_temporary:
            temporary = &program.temporaries[slot - first_temporary]
            temporary.first = index if temporary.first < 0 else temporary.first
            temporary.last = index
    if spec.predicated and slot < len(program.specs) and program.specs[slot].number:
        raise ValueError(f"the predicate of the step {spec.name} has to be in memory")


@cython.final
cdef class Plan:
    """The memory of one run: `nbytes` of intermediates, which cannot go below `lower_bound`."""

    def __repr__(self) -> str:
        return f"Plan(nbytes={self.nbytes}, lower_bound={self.lower_bound})"


@cython.final
cdef class Context:
    pass


cdef int _bind(Context context, Plan plan) except -1:
    cdef Program program = plan.program
    context.serial = 0
    if context.arena is None or not (
        plan.nbytes <= context.arena.nbytes <= max(4 * plan.nbytes, ARENA_SLACK)
    ):
        context.arena = None  # first, so that both are never live
        context.arena = allocate(program.node, plan.nbytes) if plan.nbytes else None
    cdef int64_t arena = 0 if context.arena is None else <int64_t>context.arena.address
    cdef int first_temporary = program.external_count + 1 + len(program.constants)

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
                argument[position] = arena + plan.offsets[slot - first_temporary]
        for position in range(form.slot_count, launch.argument_count):
            argument[position] = sizes[2 + position - form.slot_count]
        argument += launch.argument_count
    context.launcher.bind(
        context.steps.data(), context.steps.size(), context.patches.data(), context.patches.size()
    )
    context.serial = plan.serial
