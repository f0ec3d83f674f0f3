"""`cpuN:S` and `multithreadT`: CPU nodes whose work is queued, and which behave as a GPU does.

Copies, frees, clock readings and callbacks are queued as kernels of one task.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from mgrt._core.accounts cimport open_account
from mgrt._core.clock cimport nanoseconds
from mgrt._core.cpu cimport HostHeap
from mgrt._core.env cimport settings
from mgrt._core.guard_pages cimport guarded, unmap_block
from mgrt._core.memory cimport Allocator, Storage, allocate
from mgrt._core.node cimport (
    HOST,
    CompNode,
    Event,
    External,
    Job,
    Launch,
    Launcher,
    Status,
    Step,
    call_back,
    new_job,
)
from mgrt._core.worker cimport Worker, open_worker


cdef void _copy(const int64_t* arguments, int64_t first, int64_t last) noexcept nogil:
    memcpy(<void*>arguments[0], <void*>arguments[1], arguments[2])


cdef void _free(const int64_t* arguments, int64_t first, int64_t last) noexcept nogil:
    if guarded:
        unmap_block(<void*>arguments[0])
    else:
        free(<void*>arguments[0])


cdef void _read_clock(const int64_t* arguments, int64_t first, int64_t last) noexcept nogil:
    (<int64_t*>arguments[0])[0] = nanoseconds()


cdef void _call_back(const int64_t* arguments, int64_t first, int64_t last) noexcept nogil:
    call_back(<void*>arguments[0])


@cython.final
@cython.no_gc
cdef class QueueHeap(HostHeap):
    cdef Worker worker

    cdef void give(self, void* address, int64_t nbytes) noexcept:
        if self.worker.has_finished(self.worker.latest()):
            HostHeap.give(self, address, nbytes)
        else:
            self.count(-nbytes)
            self.worker.post(_free, <int64_t>address)


@cython.final
cdef class QueueEvent(Event):
    cdef Worker worker
    cdef int64_t batch

    cdef bint reached(self) except -1:
        return self.worker.has_finished(self.batch)

    cdef int join(self) except -1:
        return self.worker.finish(self.batch)


@cython.final
cdef class QueueLauncher(Launcher):
    """A run with host arrays waits for its end; one without returns once it is queued."""

    cdef Worker worker
    cdef Status outcome

    def __cinit__(self, QueueNode node not None):
        self.node, self.worker, self.status = node, node.worker, &self.outcome

    cdef int run(self, const External* externals, int external_count, object program) except -1:
        self.node.check_open()
        cdef bint waited = settings.debug
        cdef int index
        for index in range(external_count):
            waited |= externals[index].on_host
        for index in range(self.patch_count):
            self.patches[index].argument[0] = externals[self.patches[index].external].value
        if waited:
            return self.run_to_end(program)
        if self.checks.empty():
            return self.submit(NULL, program)
        cdef Job job = new_job(program, None)
        self.report_to(job.status)
        try:
            self.submit(job.status, program)
        finally:
            self.report_to(self.status)
            self.node.hold(job)

    cdef int run_to_end(self, object program) except -1:
        if settings.observing:
            self.node.drain()  # in a callback this raises, before any step is queued
            try:
                self.observe(self.status, program)
            finally:
                self.worker.finish_regardless()
        else:
            self.worker.run(self.steps, self.step_count, self.status)
        self.raise_failed_check(program)
        if self.node.backlog or self.node.failures or self.node.sources:
            self.node.wait()

    cdef int submit(self, Status* status, object program) except -1:
        if settings.observing:
            return self.observe(status, program)
        return self.worker.submit(self.steps, self.step_count, status)

    cdef int queue_step(self, const Step* step, Status* status) except -1:
        return self.worker.submit(step, 1, status)


@cython.final
cdef class QueueNode(CompNode):
    """A queue with a thread of its own. `threads` is the size of its pool, or zero to share one."""

    cdef Worker worker

    def __cinit__(self, str name not None, str device not None, int threads):
        self.name, self.backend, self.addressable = name, "cpu", True
        self.worker = open_worker(name, threads)
        cdef QueueHeap heap = QueueHeap()
        heap.worker = self.worker
        self.allocator = Allocator(name, heap, open_account(device, "host"))

    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1:
        if self.worker.has_finished(self.worker.latest()):
            with nogil:
                memcpy(destination, source, nbytes)
            return 0
        cdef Storage staged = allocate(HOST, nbytes)
        with nogil:
            memcpy(staged.address, source, nbytes)
        self.fetch(destination, HOST, staged.address, nbytes)
        self.hold(staged)

    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1:
        self.drain()
        with nogil:
            memcpy(destination, source, nbytes)

    cdef int fetch(self, void* destination, CompNode peer, void* source, size_t nbytes) except -1:
        return self.worker.post(_copy, <int64_t>destination, <int64_t>source, nbytes)

    cdef int launch(self, const Launch* launch) except -1:
        cdef Step step = Step(launch[0], -1)
        return self.worker.submit(&step, 1, NULL)

    cdef Launcher new_launcher(self):
        return QueueLauncher(self)

    cdef Event record(self, bint timing):
        cdef QueueEvent event = QueueEvent.__new__(QueueEvent)
        event.node, event.timing, event.worker = self, timing, self.worker
        if timing:
            self.worker.post(_read_clock, <int64_t>&event.nanoseconds)
        event.batch = self.worker.latest()
        if timing:
            self.hold(event)
        return event

    cdef int queue_callback(self, Job job) except -1:
        return self.worker.post(_call_back, <int64_t><void*>job)

    cdef int drain(self) except -1:
        return self.worker.finish(self.worker.latest())
