"""The node `cpu`: work runs on the calling thread, helped by the pool, and is done on return."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.stdlib cimport posix_memalign

from mgrt._core.accounts cimport open_account
from mgrt._core.clock cimport nanoseconds
from mgrt._core.env cimport settings
from mgrt._core.guard_pages cimport guarded, map_block, unmap_block
from mgrt._core.memory cimport Allocator, Heap
from mgrt._core.node cimport CompNode, Event, External, Launch, Launcher, Patch, Status, Step
from mgrt._core.pacing cimport Pace
from mgrt._core.pool cimport Pool, open_pool, run_kernel, run_steps

cdef extern from *:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define mgrt_ask_for_huge_pages(address, nbytes) madvise(address, nbytes, MADV_HUGEPAGE)
    #else
    #define mgrt_ask_for_huge_pages(address, nbytes)
    #endif
    """
    void ask_for_huge_pages "mgrt_ask_for_huge_pages" (void* address, size_t nbytes)

cdef enum:
    HUGE_PAGE = 1 << 21
    CACHE_BYTES = 1 << 28
    SMALL_KERNEL = 8  # times the threshold for threads; a program with a larger one always has them

cdef Pool shared_pool = open_pool(0), caller_alone = open_pool(1)


@cython.no_gc
cdef class HostHeap(Heap):
    def __cinit__(self):
        self.cache_limit = self.largest_cached = -1 if guarded else <int>CACHE_BYTES

    cdef void* take(self, int64_t nbytes) except? NULL:
        cdef void* address = map_block(nbytes) if guarded else _aligned_block(nbytes)
        if address != NULL:
            self.count(nbytes)
        return address

    cdef void give(self, void* address, int64_t nbytes) noexcept:
        self.count(-nbytes)
        if guarded:
            unmap_block(address)
        else:
            free(address)


cdef void* _aligned_block(int64_t nbytes) noexcept:
    cdef void* address
    cdef bint huge = nbytes >= HUGE_PAGE
    if posix_memalign(&address, <size_t>HUGE_PAGE if huge else 64, nbytes):
        return NULL
    if huge:
        ask_for_huge_pages(address, nbytes)
    return address


@cython.final
cdef class CpuLauncher(Launcher):
    cdef Status outcome
    cdef bint brief
    cdef int64_t heaviest  # the most work in one step
    cdef Pace pace

    def __cinit__(self, CompNode node not None):
        self.node, self.status = node, &self.outcome
        self.pace = Pace()

    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1:
        Launcher.bind(self, steps, step_count, patches, patch_count)
        cdef double work = 0
        cdef int index
        self.heaviest = 0
        for index in range(step_count):
            work += steps[index].launch.work
            self.heaviest = max(self.heaviest, steps[index].launch.work)
        self.brief = work < <int>BRIEF_WORK

    cdef int run(self, const External* externals, int external_count, object program) except -1:
        cdef int index
        for index in range(self.patch_count):
            self.patches[index].argument[0] = externals[self.patches[index].external].value
        self.outcome.code = 0
        if settings.observing or self.node.finalized:
            self.node.check_open()
            self.observe(self.status, program)
        elif self.brief:
            self.run_now(shared_pool, self.steps, self.step_count)
        elif self.heaviest // SMALL_KERNEL < settings.elementwise_threshold <= self.heaviest:
            self.run_paced()
        else:
            with nogil:
                self.run_now(shared_pool, self.steps, self.step_count)
        if self.outcome.code:
            self.raise_failed_check(program)

    cdef int queue_step(self, const Step* step, Status* status) except -1:
        with nogil:
            self.run_now(shared_pool, step, 1)

    cdef void run_paced(self) noexcept:
        cdef Pool pool = caller_alone if self.pace.alone else shared_pool
        cdef int64_t start, elapsed
        with nogil:
            start = nanoseconds()
            self.run_now(pool, self.steps, self.step_count)
            elapsed = nanoseconds() - start
        self.pace.record(elapsed)

    cdef inline void run_now(self, Pool pool, const Step* steps, int count) noexcept nogil:
        run_steps(pool, steps, count, &self.outcome, settings.flush_denormals)


@cython.final
cdef class CpuNode(CompNode):
    """The host."""

    def __cinit__(self):
        self.name = self.backend = "cpu"
        self.host_memory = self.addressable = True
        self.allocator = Allocator("cpu", HostHeap(), open_account("cpu", "host"))

    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1:
        memcpy(destination, source, nbytes)

    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1:
        memcpy(destination, source, nbytes)

    cdef int launch(self, const Launch* launch) except -1:
        if launch.work < <int64_t>BRIEF_WORK:
            run_kernel(launch)
        else:
            with nogil:
                run_kernel(launch)

    cdef Launcher new_launcher(self):
        self.check_open()
        return CpuLauncher(self)

    cdef Event record(self, bint timing):
        cdef Event event = Event.__new__(Event)
        event.node, event.timing, event.nanoseconds = self, timing, nanoseconds() if timing else 0
        return event

    cdef int drain(self) except -1:
        return 0
