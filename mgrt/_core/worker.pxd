cimport cython
from libc.stdint cimport int64_t

from mgrt._core.node cimport Status, Step

ctypedef void (*Action)(const int64_t* arguments, int64_t first, int64_t last) noexcept nogil


@cython.final
cdef class Worker:
    # A thread that runs batches of steps in order. Batches are numbered from one. It lives as long
    # as the process, and is only called with the GIL.
    cdef void* queue
    cdef str name

    # Copies the steps and their arguments. `status` is NULL if they make no checks.
    cdef int submit(self, const Step* steps, int count, const Status* status) except -1
    # Queues a function with the signature of a kernel. It never waits, so destructors may call it.
    cdef int post(self, Action action, int64_t first, int64_t second=*, int64_t third=*) except -1
    # Returns when the steps have run: on the calling thread, if the worker has nothing to do.
    cdef int run(self, const Step* steps, int count, const Status* status) except -1

    cdef int64_t latest(self) noexcept
    cdef bint has_finished(self, int64_t batch) noexcept
    # A signal's handler may end the wait with an exception; the work goes on.
    cdef int finish(self, int64_t batch) except -1
    # Waits for all, whatever happens: for work that uses memory which only the caller keeps alive.
    cdef int finish_regardless(self) except -1


# The one worker with this name. With zero `threads` the shared pool helps it, else its own.
cdef Worker open_worker(str name, int threads)
