# cython: boundscheck=False, wraparound=False
"""The memory of one of `sequencer`'s runs: its arenas, staged externals and dynamic slots."""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.dtypes cimport UINT8
from mgrt._core.guard_pages cimport temporary_address
from mgrt._core.memory cimport Storage, allocate
from mgrt._core.node cimport READ, WRITE, CompNode, External
from mgrt._core.outline cimport Outline
from mgrt._core.planner cimport Buffer, place
from mgrt._core.program cimport Plan, Program, ResultForm
from mgrt._core.tensor cimport Tensor, wrap

from mgrt._core.errors import OutOfMemoryError

cdef enum:
    UNPLANNED_BYTES = 1 << 12  # dynamic slots that fit in this many just lie end to end


cdef class Frame:
    """Every address and size of a run, in one table."""

    def __cinit__(self, Outline outline not None, Program program not None):
        self.storages, self.on_host = [None] * <int>program.homes.size(), outline.on_host
        self.table.resize(
            outline.first_size + program.sizes.result_count + program.sizes.scratch_count
        )
        self.symbols = self.table.data() + outline.first_symbol
        self.sizes = self.table.data() + outline.first_size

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
        self.serial = plan.serial

    cdef int enter(self, Plan plan, const External* externals) except -1:
        self.lay_out(plan)
        self.program = plan.program
        self.externals.assign(externals, externals + self.program.external_count)
        cdef size_t index
        for index in range(plan.symbols.size()):
            self.symbols[index] = plan.symbols[index]
        for index in range(plan.sizes.size()):
            self.sizes[index] = plan.sizes[index]
        for index in range(self.externals.size()):
            self.table[index] = externals[index].value
            if not self.on_host and self.is_staged(index):
                self.hold(index, externals[index].nbytes)
                if externals[index].access & READ:
                    self.home(index).upload(
                        <void*>self.table[index], <void*>externals[index].value,
                        externals[index].nbytes,
                    )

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

    cdef list leave(self):
        if not self.on_host:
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
                    self.tensor(slot + index, form.code, form.rank, self.sizes + form.sizes + 1)
                )
        for slot in range(len(self.storages)):
            if self.storages[slot] is not None:
                self.storages[slot] = None
        self.program = None
        return results

    cdef CompNode home(self, int slot):
        return <CompNode>self.program.nodes[self.program.homes[slot]]

    cdef bint is_staged(self, int slot) except -1:
        return self.externals[slot].on_host and not self.home(slot).host_memory

    cdef int64_t nbytes(self, int slot) noexcept:
        return max(self.sizes[self.program.bytes_index(slot)], 0)

    cdef int hold(self, int slot, int64_t nbytes) except -1:
        """Give a slot memory of its own. It keeps its elements unless its size has changed."""
        if self.storages[slot] is None or (<Storage>self.storages[slot]).nbytes != nbytes:
            self.storages[slot] = None
            try:
                self.storages[slot] = allocate(self.home(slot), nbytes)
            except OutOfMemoryError as error:
                raise self.program.blame(error, slot) from None
        self.table[slot] = <int64_t>(<Storage>self.storages[slot]).address

    cdef Storage place_together(self, const vector[int]* slots, CompNode node):
        """One block, planned as an arena is, for the dynamic slots of one piece alone."""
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
