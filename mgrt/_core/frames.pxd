from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode, External
from mgrt._core.program cimport Plan, Program
from mgrt._core.tensor cimport Tensor


cdef class Frame:
    # What one run has to itself. It keeps the arenas of the last plan that it served.
    cdef Program program          # None between runs
    cdef bint on_host             # whether all its steps are
    cdef vector[External] externals
    cdef vector[int64_t] table    # the slots' addresses, and then the next two
    cdef int64_t* symbols
    cdef int64_t* sizes
    cdef int64_t serial           # of the plan that `arenas` are for
    cdef list arenas
    cdef list storages            # by slot: the dynamic ones, and copies of host externals
    cdef vector[int64_t] offsets  # scratch for `place_together`

    cdef int lay_out(self, Plan plan) except -1
    cdef int enter(self, Plan plan, const External* externals) except -1
    # Returns a Tensor for each late result, in order.
    cdef list leave(self)
    cdef int fetch_staged(self) except -1

    cdef CompNode home(self, int slot)
    cdef bint is_staged(self, int slot) except -1
    cdef int64_t nbytes(self, int slot) noexcept
    cdef int hold(self, int slot, int64_t nbytes) except -1
    cdef Storage place_together(self, const vector[int]* slots, CompNode node)
    cdef Tensor tensor(self, int slot, int code, int rank, const int64_t* extents)
