cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector


cdef struct Instruction:
    int operation
    int left
    int right
    int64_t constant


@cython.final
cdef class Evaluator:
    # Straight-line code that computes many expressions from the values of their symbols.
    cdef vector[Instruction] code
    cdef vector[int] result_registers
    cdef readonly int symbol_count
    cdef readonly int result_count
    cdef readonly int scratch_count  # the length that `scratch` must have

    # Returns false if a value does not fit in 64 bits.
    cdef bint run(self, const int64_t* symbols, int64_t* scratch, int64_t* results) noexcept nogil
