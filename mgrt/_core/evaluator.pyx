"""Sizes as straight-line code, so that a new shape costs no symbolic arithmetic."""

cimport cython
from libc.stdint cimport int64_t

from mgrt._core.sizes import Atom, Expr

cdef extern from *:
    bint add_overflows "__builtin_add_overflow" (int64_t, int64_t, int64_t*) nogil
    bint multiply_overflows "__builtin_mul_overflow" (int64_t, int64_t, int64_t*) nogil

cdef object FAR = 1 << 62  # beyond any size, with room to add one to it

cdef enum Operation:
    SYMBOL, CONSTANT, ADD, MULTIPLY, FLOOR_DIVIDE, MAXIMUM


@cython.final
cdef class Evaluator:
    """Computes `dims` from the values of `symbols`, without the GIL."""

    def __init__(self, symbols, dims):
        registers = {}
        for position, variable in enumerate(symbols):
            registers[variable.atom] = _emit(self, SYMBOL, position, 0, 0)
        self.symbol_count = self.code.size()
        for dim in dims:
            self.result_registers.push_back(_compile(self, dim, registers))
        self.result_count = self.result_registers.size()
        self.scratch_count = self.code.size()

    @cython.cdivision(True)
    cdef bint run(self, const int64_t* symbols, int64_t* scratch, int64_t* results) noexcept nogil:
        cdef const Instruction* step
        cdef int64_t left, right
        cdef int position
        for position in range(self.scratch_count):
            step = &self.code[position]
            if step.operation == SYMBOL:
                scratch[position] = symbols[step.left]
                continue
            if step.operation == CONSTANT:
                scratch[position] = step.constant
                continue
            left, right = scratch[step.left], scratch[step.right]
            if step.operation == ADD:
                if add_overflows(left, right, &scratch[position]):
                    return False
            elif step.operation == MAXIMUM:
                scratch[position] = max(left, right)
            elif step.operation == MULTIPLY or right == 0 or right == -1:  # divisors that trap
                if multiply_overflows(left, right, &scratch[position]):
                    return False
            else:
                scratch[position] = left // right - (left % right != 0 and (left ^ right) < 0)
        for position in range(self.result_count):
            results[position] = scratch[self.result_registers[position]]
        return True

    def evaluate(self, values) -> list[int]:
        """The value of each Dim."""
        cdef vector[int64_t] given = values
        cdef vector[int64_t] scratch = vector[int64_t](self.scratch_count)
        cdef vector[int64_t] results = vector[int64_t](self.result_count)
        if <int>given.size() != self.symbol_count:
            raise ValueError(f"expected {self.symbol_count} sizes, got {given.size()}")
        if not self.run(given.data(), scratch.data(), results.data()):
            raise OverflowError("a size does not fit in 64 bits")
        return results


def checkable(guards: list, symbols: tuple, hints: dict) -> list:
    """Guards that imply these, and whose arithmetic fits in 64 bits at the hinted sizes."""
    found, values = [], [hints.get(size, 0) for size in symbols]
    for guard in guards:
        nearer = guard - max(guard.constant - FAR, 0)
        if _passes(guard, symbols, values):
            found.append(guard)
        elif _passes(nearer, symbols, values):  # as for `n < 2**64`
            found.append(nearer)
        else:
            pinned = [size - hints[size] for size in guard.symbols if size in hints]
            found += pinned + [-difference for difference in pinned]
    return found


cdef bint _passes(object guard, tuple symbols, list values) except -1:
    try:
        return Evaluator(symbols, [guard]).evaluate(values)[0] >= 0
    except OverflowError:
        return False


cdef int _emit(Evaluator evaluator, int operation, int left, int right, int64_t constant) except -1:
    evaluator.code.push_back(Instruction(operation, left, right, constant))
    return evaluator.code.size() - 1


cdef int _compile(Evaluator evaluator, object item, dict registers) except -1:
    """The register that holds a Dim or an atom."""
    if item in registers:
        return registers[item]
    cdef int total = -1, term
    if type(item) is Atom:
        if item.kind == "symbol":
            raise ValueError(f"the size {item} does not come from any input")
        total = _emit(
            evaluator,
            MAXIMUM if item.kind == "max" else FLOOR_DIVIDE,
            _compile(evaluator, item.left, registers),
            _compile(evaluator, item.right, registers),
            0,
        )
    elif type(item) is Expr:
        for atoms, factor in (*item.terms, ((), item.constant)) if item.constant else item.terms:
            parts = atoms if factor == 1 and atoms else (*atoms, factor)
            term = _compile(evaluator, parts[0], registers)
            for part in parts[1:]:
                term = _emit(evaluator, MULTIPLY, term, _compile(evaluator, part, registers), 0)
            total = term if total < 0 else _emit(evaluator, ADD, total, term, 0)
    else:
        total = _emit(evaluator, CONSTANT, 0, 0, item)
    registers[item] = total
    return total
