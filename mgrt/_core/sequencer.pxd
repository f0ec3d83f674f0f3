cimport cython
from libc.stdint cimport int64_t

from mgrt._core.node cimport External, Status
from mgrt._core.outline cimport Outline
from mgrt._core.pool cimport Pool
from mgrt._core.program cimport Plan


@cython.final
cdef class Script(Outline):
    # An outline that can run. Only its idle walkers ever change.
    cdef object watcher
    cdef object idle          # a stack of walkers, linked through `below`
    cdef int idle_count

    # Returns a Tensor for each late result, in order.
    cdef list run(self, Plan plan, const External* externals)


# What runs of one plan need, for `walk`; None if any of them would need the GIL.
cdef object native_walker(Plan plan)
# One whole run on the externals at `addresses`. It looks for no signals.
cdef const Status* walk(void* walker, Pool pool, const int64_t* addresses) noexcept nogil
