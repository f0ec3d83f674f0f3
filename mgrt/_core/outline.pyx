# cython: boundscheck=False, wraparound=False
"""Cuts a program's steps into pieces, and works out once what `sequencer` needs at each."""

from mgrt._core.guard_pages cimport guarded
from mgrt._core.planner cimport Buffer
from mgrt._core.program cimport Program, StepForm

from bisect import bisect_right

from mgrt._core import actions


cdef class Outline:
    """With `one_by_one`, each kernel is a piece, and runs with the GIL."""

    def __init__(self, Program program not None, bint one_by_one) -> None:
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
                piece.kind, piece.native = KERNELS, loops and on_host and not one_by_one
            if not one_by_one and position and _continues(&self.pieces.back(), &piece):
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


cdef bint _continues(const Piece* last, const Piece* piece) noexcept:
    return last.kind == KERNELS and piece.kind == KERNELS and last.node == piece.node


cdef int _list_indices(Outline outline) except -1:
    cdef size_t at
    cdef int argument
    for at in range(outline.pieces.size()):
        if outline.pieces[at].kind == KERNELS and is_whole_body(outline.pieces, at):
            first, end = outline.pieces[at].first, outline.pieces[at].end
            for argument in range(outline.starts[first], outline.starts[end]):
                if outline.cells[argument] == outline.pieces[at - 1].cell:
                    outline.turnovers[at].indices.push_back(argument)


cdef int _list_turnovers(Outline outline, Program program) except -1:
    cdef Piece* piece
    cdef Turnover* turnover
    cdef Buffer* life
    cdef size_t number
    cdef int slot
    outline.turnovers.resize(outline.pieces.size())
    for number in range(outline.pieces.size()):
        piece, turnover = &outline.pieces[number], &outline.turnovers[number]
        used = {slot for step in program.steps[piece.first:piece.end] for slot in step.slots}
        for slot in sorted(used & program.dynamic_slots):
            life = program.lifetime(slot)
            alone = life != NULL and piece.first <= life.first and life.last < piece.end
            if alone and piece.kind == KERNELS and not guarded:
                turnover.local.push_back(slot)
            else:
                turnover.shared.push_back(slot)
            piece.native = False
    cdef list firsts = [each.first for each in outline.pieces]
    for slot in sorted(program.dynamic_slots):
        life = program.lifetime(slot)
        # It goes at the start of a later piece, which the jump back in a loop does not reach.
        number = len(firsts) if life == NULL else bisect_right(firsts, life.last)
        if number < outline.pieces.size():
            outline.turnovers[number].freed.push_back(slot)
