# cython: boundscheck=False, wraparound=False
"""Runs programs that are more than a straight line of kernels on one node.

A walker goes through the pieces of an `outline`, and fills in a step's arguments from its frame's
table when it gets there. So a loop's index and a size that the data decides are just cells that
change. On the host, kernels and loops run without the GIL; on other nodes each piece is one launch.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.clock cimport now
from mgrt._core.cpu cimport BRIEF_WORK
from mgrt._core.dtypes cimport dtype_code
from mgrt._core.env cimport settings
from mgrt._core.frames cimport Frame
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode, External, Launcher, Status, Step
from mgrt._core.outline cimport ACTION, KERNELS, LOOP, Outline, Piece, is_whole_body
from mgrt._core.pool cimport Pool, open_pool, run_steps
from mgrt._core.program cimport Plan, Program
from mgrt._core.tensor cimport Tensor

from mgrt._core import actions
from mgrt._core.errors import Error, GraphError, OutOfMemoryError
from mgrt._core.provenance import attach_origin

cdef enum:
    MAX_IDLE_WALKERS = 16
    STEP_WORK = 256               # what any step costs, in the units of `Launch.work`
    WORK_BETWEEN_CLOCKS = 100_000
    FIRST_WINDOW = 16

cdef double SECONDS_BETWEEN_SIGNALS = 0.02
cdef Pool shared_pool = open_pool(0)


@cython.final
cdef class Script(Outline):
    """The order of a program's steps.

    With a `watcher`, each kernel runs alone, inside `with watcher(position, walker)`.
    """

    def __init__(self, Program program not None, watcher: object = None) -> None:
        super().__init__(program, watcher is not None)
        self.watcher = watcher

    def drop_walkers(self) -> None:
        """Free the arenas that no run is using."""
        self.idle, self.idle_count = None, 0

    def reserve(self, Plan plan not None) -> None:
        """Allocate the arenas for a run."""
        cdef Walker walker = _borrow(self, plan.program)
        walker.lay_out(plan)
        _give_back(self, walker)

    cdef list run(self, Plan plan, const External* externals):
        cdef Walker walker = _borrow(self, plan.program)
        walker.begin(self, plan, externals)
        return walker.proceed()


cdef inline Walker _borrow(Script script, Program program):
    cdef Walker walker = <Walker>script.idle
    if walker is None:
        return Walker(script, program)
    script.idle, walker.below = walker.below, None
    script.idle_count -= 1
    return walker


cdef inline void _give_back(Script script, Walker walker) noexcept:
    if script.idle_count < MAX_IDLE_WALKERS:
        walker.below, script.idle = <Walker>script.idle, walker
        script.idle_count += 1


@cython.final
@cython.internal
cdef class Walker(Frame):
    """Where one run has got to."""

    cdef Script script            # this and the next are None between runs
    cdef Plan plan
    cdef vector[int64_t] rounds   # how many each loop has made
    cdef vector[Step] steps
    cdef vector[int64_t] arguments
    cdef Status status
    cdef size_t at                # the next piece
    cdef int64_t window           # how many launches may be queued before it waits
    cdef int64_t queued           # since it last did, at the time `window_start`
    cdef double window_start
    cdef dict launchers           # by piece
    cdef Walker below

    def __cinit__(self, Script script not None, Program program not None):
        self.launchers, self.window = {}, FIRST_WINDOW
        self.rounds.resize(script.pieces.size())
        self.arguments.resize(script.cells.size())
        cdef size_t position
        for position in range(program.step_forms.size()):
            self.steps.push_back(program.step_forms[position].step)
            self.steps.back().launch.arguments = self.arguments.data() + script.starts[position]

    cdef int begin(self, Script script, Plan plan, const External* externals) except -1:
        if self.serial != plan.serial:
            self.window = FIRST_WINDOW
        self.script, self.plan, self.at, self.queued = script, plan, 0, 0
        self.enter(plan, externals)

    def resume(self) -> list[Tensor] | None:
        """Go on after a pause."""
        return self.proceed()

    cdef list proceed(self):
        """Run to the end, or to a host call that pauses."""
        cdef Script script = self.script
        while self.at < script.pieces.size():
            if script.pieces[self.at].native and not settings.observing:
                self.free_dead()
                with nogil:
                    self.run_natively(shared_pool, True)
                if self.status.code:
                    raise self.program.error(self.status.code, self.status.value, self.status.limit)
            elif (receiver := self.run_piece()) is not None:
                receiver(self.resume)
                return None
            elif script.on_host and not settings.observing:
                continue  # a host loop comes back to its native pieces
            PyErr_CheckSignals()
        cdef bint small = self.plan.nbytes <= self.program.idle_arena_limit
        results = self.leave()
        self.script = self.plan = None
        if small:
            _give_back(script, self)  # after an error it is dropped instead
        return results

    # Without the GIL

    cdef void run_natively(self, Pool pool, bint interruptible) noexcept nogil:
        """Goes on until a check fails, a piece needs the GIL, or it is time to look for signals."""
        cdef const Piece* pieces = self.script.pieces.data()
        cdef const Piece* piece
        cdef int64_t work = 0
        cdef double deadline = 0
        self.table[self.program.external_count] = <int64_t>&self.status
        while self.at < self.script.pieces.size() and pieces[self.at].native:
            piece = &pieces[self.at]
            if piece.kind == KERNELS:
                work += self.run_kernels(piece, pool)
                if self.status.code:
                    return
                self.at += 1
            else:
                self.turn(piece, not self.predicate(piece) or _is_set(self.predicate(piece)),
                          not self.flag(piece) or _is_set(self.flag(piece)))
            work += <int>STEP_WORK
            if work > <int>WORK_BETWEEN_CLOCKS:
                work = 0
                if not interruptible:
                    continue
                if not deadline:
                    deadline = now() + SECONDS_BETWEEN_SIGNALS
                elif now() > deadline:
                    return

    cdef int64_t run_kernels(self, const Piece* piece, Pool pool) noexcept nogil:
        """Runs them once, or for many rounds if they are a loop's whole body. Returns the work."""
        cdef const Step* steps = &self.steps[piece.first]
        cdef int position, count = piece.end - piece.first
        cdef int64_t work = STEP_WORK
        cdef bint flush = settings.flush_denormals
        for position in range(piece.first, piece.end):
            work += self.fill(position).launch.work
        run_steps(pool, steps, count, &self.status, flush)
        if not is_whole_body(self.script.pieces, self.at):
            return work
        # Between rounds only the index changes, so the other arguments are not filled in again.
        cdef const Piece* loop = piece - 1
        cdef int64_t most = <int>WORK_BETWEEN_CLOCKS // work, made = 0, flag = self.flag(loop)
        cdef int64_t stride = -1 if loop.reverse else 1
        cdef int64_t* arguments = self.arguments.data()
        cdef const vector[int]* indices = &self.script.turnovers[self.at].indices
        if loop.cell >= 0:
            most = min(most, self.length(loop) - 1 - self.rounds[self.at - 1])
        while made < most and not self.status.code and (not flag or _is_set(flag)):
            for position in range(<int>indices.size()):
                arguments[indices[0][position]] += stride
            run_steps(pool, steps, count, &self.status, flush)
            made += 1
        self.rounds[self.at - 1] += made
        return work * (made + 1)

    cdef inline const Step* fill(self, int position) noexcept nogil:
        cdef Step* step = &self.steps[position]
        cdef const int64_t* table = self.table.data()
        cdef const int* cells = self.script.cells.data() + self.script.starts[position]
        cdef const int64_t* sizes = self.sizes + self.program.step_forms[position].sizes
        cdef int index
        for index in range(step.launch.argument_count):
            step.launch.arguments[index] = table[cells[index]]
        step.launch.tasks, step.launch.work = max(sizes[0], 0), max(sizes[1], 0)
        return step

    cdef inline int64_t argument(self, int position, int index) noexcept nogil:
        return self.table[self.script.cells[self.script.starts[position] + index]]

    cdef inline int64_t predicate(self, const Piece* piece) noexcept nogil:
        """The address of the bool without which an action is skipped, or 0."""
        cdef int index = self.steps[piece.first].predicate
        return 0 if index < 0 else self.argument(piece.first, index)

    cdef inline int64_t flag(self, const Piece* end) noexcept nogil:
        """The address of the bool that keeps a loop going, or 0 if it counts."""
        cdef const Piece* loop = end if end.kind == LOOP else &self.script.pieces[end.partner]
        return 0 if loop.cell >= 0 else self.argument(loop.first, 0)

    cdef inline int64_t length(self, const Piece* loop) noexcept nogil:
        return self.sizes[self.program.step_forms[loop.first].sizes + 2]

    cdef inline void turn(self, const Piece* end, bint enabled, bint flag) noexcept nogil:
        """From either end of a loop, go to the start of its body or past it."""
        cdef int start = self.at if end.kind == LOOP else end.partner
        cdef const Piece* loop = &self.script.pieces[start]
        cdef int64_t made = 0 if end.kind == LOOP else self.rounds[start] + 1, length
        self.rounds[start] = made
        if loop.cell >= 0:
            length = self.length(loop)
            flag = made < length
            self.table[loop.cell] = length - 1 - made if loop.reverse else made
        self.at = start + 1 if enabled and flag else loop.partner + 1

    # With the GIL

    cdef object run_piece(self):
        """Returns what a host call did."""
        cdef const Piece* piece = &self.script.pieces[self.at]
        self.free_dead()
        cdef bint enabled = piece.kind == KERNELS or self.is_true(self.predicate(piece))
        cdef const vector[int]* shared = &self.script.turnovers[self.at].shared
        cdef size_t index
        for index in range(shared.size() if enabled else 0):
            self.hold(shared.at(index), self.nbytes(shared.at(index)))
        if piece.kind == KERNELS:
            self.launch(piece)
        elif piece.kind != ACTION:
            self.turn(piece, enabled, enabled and self.is_true(self.flag(piece)))
            return None
        self.at += 1
        if not enabled or piece.kind != ACTION:
            return None
        try:
            return self.act(piece.first) if piece.cell < 0 else self.define(piece)
        except Error as error:
            step = self.program.steps[piece.first]
            raise attach_origin(error, step.operators[0]) if step.operators else error from None

    cdef int launch(self, const Piece* piece) except -1:
        cdef CompNode node = <CompNode>self.program.nodes[piece.node]
        cdef Storage block = self.place_together(&self.script.turnovers[self.at].local, node)
        if node.host_memory and self.script.watcher is None and not settings.observing:
            return self.run_on_host(piece)
        cdef Launcher launcher = self.launchers.get(self.at)
        if launcher is None:
            launcher = self.launchers[self.at] = node.new_launcher()
            launcher.first_step = piece.first
        self.table[self.program.external_count] = <int64_t>launcher.status
        for position in range(piece.first, piece.end):
            self.fill(position)
        launcher.bind(&self.steps[piece.first], piece.end - piece.first, NULL, 0)
        if self.script.watcher is None:
            launcher.run(NULL, 0, self.program)
        else:
            with self.script.watcher(piece.first, self):
                launcher.run(NULL, 0, self.program)
        del block  # the allocator hands it out again in queue order
        if not self.queued:
            self.window_start = now()
        self.queued += 1
        if self.queued >= self.window:
            self.catch_up(node)

    cdef int run_on_host(self, const Piece* piece) except -1:
        cdef const Step* steps = &self.steps[piece.first]
        cdef int position, count = piece.end - piece.first
        cdef double work = 0
        self.table[self.program.external_count] = <int64_t>&self.status
        for position in range(piece.first, piece.end):
            work += self.fill(position).launch.work
        if work < <int>BRIEF_WORK:
            run_steps(shared_pool, steps, count, &self.status, settings.flush_denormals)
        else:
            with nogil:
                run_steps(shared_pool, steps, count, &self.status, settings.flush_denormals)
        if self.status.code:
            raise self.program.error(self.status.code, self.status.value, self.status.limit)

    cdef int catch_up(self, CompNode node) except -1:
        """Keeps a loop from queueing so much that it would run on long after Ctrl-C."""
        node.wait()
        cdef bint brief = now() - self.window_start < SECONDS_BETWEEN_SIGNALS
        self.window = 2 * self.window if brief else max(self.window // 2, 1)
        self.queued = 0

    cdef object act(self, int position):
        step = self.program.steps[position]
        action = step.kernel
        cdef const int64_t* arguments = self.fill(position).launch.arguments
        cdef const int64_t* sizes = arguments + len(step.slots)
        cdef int index
        if isinstance(action, actions.Require):
            if sizes[0] < 0:
                given = [f"{size} = {sizes[index]}" for index, size in enumerate(action.symbols, 1)]
                needs = f"needs {action.need}, but {', '.join(given)}"
                raise GraphError(f"{step.operators[0].primitive.name}: {needs}")
        else:
            tensors = []
            for slot, (dtype, rank) in zip(step.slots, action.types):
                tensors.append(self.tensor(slot, dtype_code(dtype), rank, sizes))
                sizes += <int>rank
            return action.function(*tensors)

    cdef object define(self, const Piece* piece):
        cdef int64_t value
        self.read(&value, self.argument(piece.first, 0), sizeof(value))
        if value < 0:
            raise GraphError(f"a size cannot be negative, got {value}")
        cdef int64_t* scratch = self.sizes + self.program.sizes.result_count
        self.table[piece.cell] = value
        if not self.program.sizes.run(self.symbols, scratch, self.sizes):
            raise OutOfMemoryError(f"a size of {value} leads to sizes that do not fit in 64 bits")

    cdef int read(self, void* value, int64_t address, size_t nbytes) except -1:
        if not self.program.node.host_memory:
            self.program.node.wait()
        return self.program.node.download(value, <void*>address, nbytes)

    cdef bint is_true(self, int64_t address) except -1:
        cdef char value = 1
        if address:
            self.read(&value, address, 1)
        return value != 0

    cdef int free_dead(self) except -1:
        cdef const vector[int]* freed = &self.script.turnovers[self.at].freed
        cdef size_t index
        for index in range(freed.size()):
            self.storages[freed.at(index)] = None


cdef object native_walker(Plan plan):
    cdef Script script = plan.program.script
    for piece in script.pieces:
        if not piece.native:
            return None
    cdef Walker walker = Walker(script, plan.program)
    cdef vector[External] externals = vector[External](plan.program.external_count)
    walker.begin(script, plan, externals.data())
    return walker


cdef const Status* walk(void* walker, Pool pool, const int64_t* addresses) noexcept nogil:
    cdef int slot
    for slot in range((<Walker>walker).program.external_count):
        (<Walker>walker).table[slot] = addresses[slot]
    (<Walker>walker).at = (<Walker>walker).status.code = 0
    (<Walker>walker).run_natively(pool, False)
    return &(<Walker>walker).status


cdef inline bint _is_set(int64_t address) noexcept nogil:
    return (<const char*>address)[0] != 0
