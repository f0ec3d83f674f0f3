"""The node `cpu`: work runs on the calling thread, helped by the pool, and is done on return."""

cimport cython
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from posix.stdlib cimport posix_memalign

from mgrt._core.node cimport CompNode, External, Launch, Launcher, Patch, Status, Step
from mgrt._core.pool cimport run_kernel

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
    BRIEF_WORK = 100_000  # a few microseconds: not worth handing the GIL over
    HUGE_PAGE = 1 << 21


@cython.final
cdef class CpuLauncher(Launcher):
    cdef Status outcome
    cdef Step* steps
    cdef Patch* patches
    cdef int step_count
    cdef int patch_count
    cdef bint brief

    def __cinit__(self):
        self.status = &self.outcome

    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1:
        self.steps, self.step_count = steps, step_count
        self.patches, self.patch_count = patches, patch_count
        cdef double work = 0
        cdef int index
        for index in range(step_count):
            work += steps[index].launch.work
        self.brief = work < <int>BRIEF_WORK

    cdef int run(self, const External* externals, int external_count, object program) except -1:
        cdef int index
        for index in range(self.patch_count):
            self.patches[index].argument[0] = externals[self.patches[index].external].value
        self.outcome.code = 0
        if self.brief:
            self.run_steps()
        else:
            with nogil:
                self.run_steps()
        if self.outcome.code:
            raise program.error(self.outcome.code, self.outcome.value, self.outcome.limit)

    cdef void run_steps(self) noexcept nogil:
        cdef const Step* step = self.steps
        cdef const Step* end = step + self.step_count
        while step != end and not self.outcome.code:
            if step.predicate < 0 or (<const char*>step.launch.arguments[step.predicate])[0]:
                run_kernel(&step.launch)
            step += 1


@cython.final
cdef class CpuNode(CompNode):
    """The host."""

    def __cinit__(self):
        self.name = self.backend = "cpu"
        self.host_memory = True

    cdef void* raw_allocate(self, size_t nbytes) except? NULL:
        cdef void* address
        cdef bint huge = nbytes >= 2 * <size_t>HUGE_PAGE
        if posix_memalign(&address, <size_t>HUGE_PAGE if huge else 64, nbytes):
            return NULL
        if huge:
            ask_for_huge_pages(address, nbytes)
        return address

    cdef void raw_free(self, void* address) noexcept:
        free(address)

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
        return CpuLauncher()

    cdef int wait(self) except -1:
        return 0
