# cython: boundscheck=False, wraparound=False
"""Runs programs that are more than a straight line of kernels on one node.

A walker keeps every address and size in one table, and fills in a step's arguments when it gets
there. So a loop's index and a size that the data decides are just cells that change. On the host,
kernels and loops run without the GIL; on other nodes each piece is one launch.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.clock cimport now
from mgrt._core.cpu cimport BRIEF_WORK
from mgrt._core.dtypes cimport UINT8, dtype_code
from mgrt._core.env cimport settings
from mgrt._core.guard_pages cimport guarded, temporary_address
from mgrt._core.memory cimport Storage, allocate
from mgrt._core.node cimport READ, WRITE, CompNode, External, Launcher, Status, Step
from mgrt._core.planner cimport Buffer, place
from mgrt._core.pool cimport Pool, open_pool, run_steps
from mgrt._core.program cimport Plan, Program, ResultForm, StepForm
from mgrt._core.tensor cimport Tensor, wrap

from bisect import bisect_right

from mgrt._core import actions
from mgrt._core.errors import Error, GraphError, OutOfMemoryError
from mgrt._core.provenance import attach_origin

cdef enum:
    MAX_IDLE_WALKERS = 16
    STEP_WORK = 256               # what any step costs, in the units of `Launch.work`
    WORK_BETWEEN_CLOCKS = 100_000
    FIRST_WINDOW = 16
    UNPLANNED_BYTES = 1 << 12     # dynamic slots that fit in this many just lie end to end

cdef double SECONDS_BETWEEN_SIGNALS = 0.02
cdef Pool shared_pool = open_pool(0)


@cython.final
cdef class Script:
    """The order of a program's steps.

    With a `watcher`, each kernel runs alone, inside `with watcher(position, walker)`.
    """

    def __init__(self, Program program not None, watcher: object = None) -> None:
        self.watcher = watcher
        self.on_host = len(program.nodes) == 1 and program.node.host_memory
        self.first_symbol = program.homes.size()
        self.first_size = self.first_symbol + len(program.symbols)
        cdef dict indices = {}
        cdef list open_loops = []
        cdef bint loops = any([isinstance(step.kernel, actions.Loop) for step in program.steps])
        cdef StepForm form
        cdef Piece piece
        for position, step in enumerate(program.steps):
            form, action = program.step_forms[position], step.kernel
            node = program.nodes.index(step.node or program.node)
            on_host = program.nodes[node].host_memory
            piece = Piece(ACTION, position, position + 1, node, -1, -1, False, False)
            if isinstance(action, actions.Loop):
                piece.kind, piece.reverse = LOOP, action.reverse
                piece.native = on_host or (action.index is not None and not step.predicated)
                if action.index is not None:
                    piece.cell = self.first_symbol + program.symbols.index(action.index)
                    indices[action.index] = piece.cell
                open_loops.append(self.pieces.size())
            elif isinstance(action, actions.Next):
                piece.kind, piece.partner = NEXT, open_loops.pop()
                piece.native = on_host or self.pieces[piece.partner].cell >= 0
                self.pieces[piece.partner].partner = self.pieces.size()
            elif isinstance(action, actions.DefineSize):
                piece.cell = self.first_symbol + program.symbols.index(action.symbol)
            elif not isinstance(action, actions.Action):
                # Without a loop, each piece can see for itself whether to hand the GIL over.
                piece.kind, piece.native = KERNELS, loops and on_host and watcher is None
            if watcher is None and position and _continues(&self.pieces.back(), &piece):
                self.pieces[self.pieces.size() - 1].end = piece.end
            else:
                self.pieces.push_back(piece)
            self.starts.push_back(self.cells.size())
            for cell in step.slots:
                self.cells.push_back(cell)
            for cell, size in enumerate(step.sizes, self.first_size + form.sizes + 2):
                self.cells.push_back(indices.get(size, cell))
        _list_turnovers(self, program)
        _list_indices(self)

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


cdef bint _continues(const Piece* last, const Piece* piece) noexcept:
    return last.kind == KERNELS and piece.kind == KERNELS and last.node == piece.node


cdef inline bint _is_whole_body(const vector[Piece]& pieces, size_t at) noexcept nogil:
    if at + 1 == pieces.size() or pieces[at + 1].kind != NEXT:
        return False
    return pieces[at + 1].native and pieces[at + 1].partner + 1 == <int>at


cdef int _list_indices(Script script) except -1:
    cdef size_t at
    cdef int argument
    for at in range(script.pieces.size()):
        if script.pieces[at].kind == KERNELS and _is_whole_body(script.pieces, at):
            first, end = script.pieces[at].first, script.pieces[at].end
            for argument in range(script.starts[first], script.starts[end]):
                if script.cells[argument] == script.pieces[at - 1].cell:
                    script.turnovers[at].indices.push_back(argument)


cdef int _list_turnovers(Script script, Program program) except -1:
    cdef Piece* piece
    cdef Turnover* turnover
    cdef Buffer* life
    cdef size_t number
    cdef int slot
    script.turnovers.resize(script.pieces.size())
    for number in range(script.pieces.size()):
        piece, turnover = &script.pieces[number], &script.turnovers[number]
        used = {slot for step in program.steps[piece.first:piece.end] for slot in step.slots}
        for slot in sorted(used & program.dynamic_slots):
            life = program.lifetime(slot)
            alone = life != NULL and piece.first <= life.first and life.last < piece.end
            if alone and piece.kind == KERNELS and not guarded:
                turnover.local.push_back(slot)
            else:
                turnover.shared.push_back(slot)
            piece.native = False
    cdef list firsts = [each.first for each in script.pieces]
    for slot in sorted(program.dynamic_slots):
        life = program.lifetime(slot)
        # It goes at the start of a later piece, which the jump back in a loop does not reach.
        number = len(firsts) if life == NULL else bisect_right(firsts, life.last)
        if number < script.pieces.size():
            script.turnovers[number].freed.push_back(slot)


@cython.final
@cython.internal
cdef class Walker:
    """What one run has to itself."""

    cdef Script script            # this and the next two are None between runs
    cdef Plan plan
    cdef Program program
    cdef vector[External] externals
    cdef vector[int64_t] table
    cdef vector[int64_t] rounds   # how many each loop has made
    cdef vector[int64_t] offsets  # of the latest piece's own dynamic slots
    cdef vector[Step] steps
    cdef vector[int64_t] arguments
    cdef Status status
    cdef size_t at                # the next piece
    cdef int64_t window           # how many launches may be queued before it waits
    cdef int64_t queued           # since it last did, at the time `window_start`
    cdef double window_start
    cdef int64_t serial           # of the plan that `arenas` are for
    cdef list arenas
    cdef list storages            # by slot: the dynamic ones, and copies of host externals
    cdef dict launchers           # by piece
    cdef Walker below

    def __cinit__(self, Script script not None, Program program not None):
        self.storages, self.launchers = [None] * <int>program.homes.size(), {}
        self.table.resize(
            script.first_size + program.sizes.result_count + program.sizes.scratch_count
        )
        self.rounds.resize(script.pieces.size())
        self.arguments.resize(script.cells.size())
        cdef size_t position
        for position in range(program.step_forms.size()):
            self.steps.push_back(program.step_forms[position].step)
            self.steps.back().launch.arguments = self.arguments.data() + script.starts[position]

    cdef int lay_out(self, Plan plan) except -1:
        if self.serial == plan.serial:
            return 0
        cdef Program program = plan.program
        cdef int slot, first = program.first_temporary
        self.serial, self.arenas = 0, None  # first, so that the old and the new are never both live
        self.arenas = [plan.new_arena(number) for number in range(len(program.nodes))]
        for slot in range(program.external_count + 1, first):
            self.table[slot] = program.constant_at(slot)
        for slot in range(first, <int>program.homes.size()):
            arena = <Storage>self.arenas[program.homes[slot]]
            self.table[slot] = temporary_address(arena, slot - first, plan.offsets[slot - first])
        self.serial, self.window = plan.serial, FIRST_WINDOW

    cdef int begin(self, Script script, Plan plan, const External* externals) except -1:
        self.lay_out(plan)
        self.script, self.plan, self.program, self.at = script, plan, plan.program, 0
        self.queued = 0
        self.externals.assign(externals, externals + self.program.external_count)
        cdef size_t index
        for index in range(plan.symbols.size()):
            self.table[script.first_symbol + index] = plan.symbols[index]
        for index in range(plan.sizes.size()):
            self.table[script.first_size + index] = plan.sizes[index]
        for index in range(self.externals.size()):
            self.table[index] = externals[index].value
            if not script.on_host and self.is_staged(index):
                self.hold(index, externals[index].nbytes)
                if externals[index].access & READ:
                    self.home(index).upload(
                        <void*>self.table[index], <void*>externals[index].value,
                        externals[index].nbytes,
                    )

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
        results = self.finish()
        cdef bint small = self.plan.nbytes <= self.program.idle_arena_limit
        self.script = self.plan = self.program = None
        if small:
            _give_back(script, self)  # after an error it is dropped instead
        return results

    cdef int fetch_staged(self) except -1:
        cdef Program program = self.program
        cdef const External* external
        cdef size_t index
        cdef bint waits = len(program.nodes) > 1
        for index in range(self.externals.size()):
            waits |= self.is_staged(index)
        for node in program.nodes if waits else ():
            (<CompNode>node).wait()
        for index in range(self.externals.size()):
            external = &self.externals[index]
            if self.is_staged(index) and external.access & WRITE:
                self.home(index).download(
                    <void*>external.value, <void*>self.table[index], external.nbytes
                )

    cdef list finish(self):
        if not self.script.on_host:
            self.fetch_staged()
        cdef Program program = self.program
        cdef const ResultForm* form
        cdef size_t index
        cdef list results = []
        cdef int slot = program.external_count - program.result_forms.size()
        for index in range(program.result_forms.size()):
            form = &program.result_forms[index]
            if form.late:
                self.hold(slot + index, self.nbytes(slot + index))
                results.append(
                    self.tensor(slot + index, form.code, form.rank, self.sizes() + form.sizes + 1)
                )
        for slot in range(len(self.storages)):
            if self.storages[slot] is not None:
                self.storages[slot] = None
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
        if not _is_whole_body(self.script.pieces, self.at):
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
        cdef const int64_t* sizes = self.sizes() + self.program.step_forms[position].sizes
        cdef int index
        for index in range(step.launch.argument_count):
            step.launch.arguments[index] = table[cells[index]]
        step.launch.tasks, step.launch.work = max(sizes[0], 0), max(sizes[1], 0)
        return step

    cdef inline int64_t* sizes(self) noexcept nogil:
        return self.table.data() + self.script.first_size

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
        return self.sizes()[self.program.step_forms[loop.first].sizes + 2]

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
        cdef Storage block = self.place_locals(node)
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
        cdef int64_t* symbols = self.table.data() + self.script.first_symbol
        cdef int64_t* scratch = self.sizes() + self.program.sizes.result_count
        self.table[piece.cell] = value
        if not self.program.sizes.run(symbols, scratch, self.sizes()):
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

    # Memory

    cdef inline CompNode home(self, int slot):
        return <CompNode>self.program.nodes[self.program.homes[slot]]

    cdef bint is_staged(self, int slot) except -1:
        return self.externals[slot].on_host and not self.home(slot).host_memory

    cdef int64_t nbytes(self, int slot) noexcept:
        return max(self.sizes()[self.program.bytes_index(slot)], 0)

    cdef int hold(self, int slot, int64_t nbytes) except -1:
        """Give a slot memory of its own. It keeps its elements unless its size has changed."""
        cdef Storage storage = <Storage>self.storages[slot]
        if storage is None or storage.nbytes != nbytes:
            storage = self.storages[slot] = None
            try:
                storage = allocate(self.home(slot), nbytes)
            except OutOfMemoryError as error:
                raise self.program.blame(error, slot) from None
        self.storages[slot], self.table[slot] = storage, <int64_t>storage.address

    cdef Storage place_locals(self, CompNode node):
        """One block, planned as an arena is, for the dynamic slots of this piece alone."""
        cdef const vector[int]* slots = &self.script.turnovers[self.at].local
        if slots.empty():
            return None
        cdef vector[Buffer] buffers
        cdef size_t index
        cdef int64_t total = 0
        self.offsets.clear()
        for index in range(slots.size()):
            self.offsets.push_back(total)
            total += (min(self.nbytes(slots.at(index)), <int>UNPLANNED_BYTES) + 64) & -64
        if total > UNPLANNED_BYTES:
            for index in range(slots.size()):
                buffers.push_back(self.program.lifetime(slots.at(index))[0])
                buffers.back().nbytes = self.nbytes(slots.at(index))
            total = place(buffers, self.offsets).nbytes
        cdef Storage block = allocate(node, total)
        for index in range(slots.size()):
            self.table[slots.at(index)] = <int64_t>block.address + self.offsets[index]
        return block

    cdef int free_dead(self) except -1:
        cdef const vector[int]* freed = &self.script.turnovers[self.at].freed
        cdef size_t index
        for index in range(freed.size()):
            self.storages[freed.at(index)] = None

    cdef Tensor tensor(self, int slot, int code, int rank, const int64_t* extents):
        owner = self.storages[slot]
        if owner is None:
            owner = self.arenas[self.program.homes[slot]]
        return wrap(
            self.home(slot), owner, <char*>self.table[slot], code, rank, extents, NULL, True
        )

    def untouchable(self, int position) -> list[Tensor]:
        """Bytes that a step must leave alone: its other operands, and the rest of its arena."""
        cdef Program program = self.program
        step = program.steps[position]
        cdef int node = program.nodes.index(step.node or program.node), slot
        cdef Storage arena = self.arenas[node]
        cdef int64_t start = <int64_t>arena.address, end = start + arena.nbytes
        cdef list spans = []
        for slot in sorted(step.slots[:step.written], key=self.address):
            is_planned = slot >= program.first_temporary and slot not in program.dynamic_slots
            if is_planned and arena.owner is None:  # between guard pages it is not in the arena
                spans.append((start, self.table[slot] - start))
                start = self.table[slot] + self.nbytes(slot)
        spans.append((start, end - start))
        strided = [spec.strides is not None for spec in program.specs]
        strided += [not (<Tensor>tensor).contiguous for tensor in program.state]
        for slot in set(step.slots[step.written:]).difference(step.slots[:step.written]):
            if slot in program.dynamic_slots:
                spans.append((self.table[slot], self.nbytes(slot)))
            elif slot < program.external_count and not any(strided[slot:slot + 1]):
                spans.append((self.table[slot], self.externals[slot].nbytes))
        cdef list tensors = []
        cdef int64_t nbytes
        for start, nbytes in spans:
            if nbytes > 0:
                where = program.nodes[node]
                tensors.append(wrap(where, arena, <char*>start, UINT8, 1, &nbytes, NULL, False))
        return tensors

    def address(self, int slot) -> int:
        """Where a slot is now."""
        return self.table[slot]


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
