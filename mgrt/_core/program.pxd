cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.evaluator cimport Evaluator
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode, External, Launcher, Patch, Step
from mgrt._core.planner cimport Arena, Buffer

cdef class Plan
cdef class Context


cdef struct ResultForm:
    int code
    int rank
    int sizes  # where its bytes, and then its extents, are among the evaluated sizes
    bint late  # the run allocates it: its size is dynamic, or it is on another node


cdef struct StepForm:
    Step step    # with no arguments or sizes yet
    int slots    # where its slots are in `Program.slots`
    int slot_count
    int sizes    # where its tasks, its work and then its size arguments are among the sizes


@cython.final
cdef class Program:
    # Compiled steps for any sizes that pass the guards. Only its idle contexts ever change.
    cdef readonly CompNode node      # where its externals are
    cdef readonly tuple nodes        # that one first, and then any others that it runs on
    cdef readonly tuple symbols
    cdef readonly dict hints         # the sizes that it was traced with
    cdef readonly frozenset used_symbols
    cdef readonly frozenset dynamic_symbols  # those that only a run knows; a plan takes them as 0
    cdef readonly frozenset dynamic_slots    # those that a run allocates as it reaches them
    cdef readonly tuple specs
    cdef readonly tuple state
    cdef readonly tuple written
    cdef readonly tuple results
    cdef readonly tuple constants
    cdef readonly tuple steps
    cdef readonly tuple errors
    cdef readonly object structure

    cdef Evaluator guards
    cdef Evaluator sizes            # first come the temporaries' bytes
    cdef vector[ResultForm] result_forms
    cdef vector[StepForm] step_forms
    cdef vector[int] slots
    cdef vector[Buffer] temporaries  # their lifetimes
    cdef vector[char] writes         # for each argument and state tensor
    cdef vector[int] homes           # each slot's place in `nodes`
    cdef readonly int external_count  # which is also the slot of the status
    cdef readonly int first_temporary

    cdef public object script        # a `sequencer.Script`; None for kernels on one node
    cdef public object first_script  # if not None, it serves until one run has succeeded
    cdef object __weakref__

    cdef Context idle                # a stack, linked through `Context.below`
    cdef int idle_count
    cdef int64_t idle_arena_limit    # a larger arena goes back to the allocator after each run

    # False if a guard fails. `values` gets the evaluated sizes, and is scratch space after them.
    cdef bint evaluate(self, const int64_t* symbols, vector[int64_t]& values) except -1
    # None if a guard fails.
    cdef Plan plan(self, const int64_t* symbols)
    cdef int run(self, Plan plan, const External* externals) except -1
    # The address of a constant.
    cdef int64_t constant_at(self, int slot) noexcept
    # NULL unless the slot is a temporary.
    cdef Buffer* lifetime(self, int slot) noexcept
    # Where the bytes of a temporary or a result are among the evaluated sizes.
    cdef int bytes_index(self, int slot) noexcept


@cython.final
cdef class Plan:
    # A program's sizes and arena layout for one set of argument sizes. Immutable.
    cdef readonly Program program
    cdef readonly int64_t nbytes
    cdef readonly int64_t lower_bound
    cdef int64_t serial
    cdef vector[int64_t] symbols
    cdef vector[int64_t] sizes
    cdef vector[int64_t] offsets
    cdef vector[Arena] totals  # for each of the program's nodes

    cdef Storage new_arena(self, int node)


@cython.final
cdef class Context:
    # What one run has to itself. It stays bound to the last plan that it served.
    cdef int64_t serial  # that plan's; zero for none
    cdef Launcher launcher
    cdef Storage arena
    cdef vector[Step] steps
    cdef vector[int64_t] arguments
    cdef vector[Patch] patches
    cdef Context below
