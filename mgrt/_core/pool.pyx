# cython: cdivision=True
"""The threads that help a caller with a CPU kernel.

Thread i starts on the i-th share of the tasks, so successive kernels find their data in the same
core's cache, and then steals from the other shares. The caller offers the job to each worker, and
takes back the offers that are still open when it runs out of tasks: it never waits for a worker to
wake up. One caller has the pool at a time; any other runs its kernel alone.
"""

from libc.stdint cimport int64_t
from libcpp.atomic cimport atomic, memory_order_acquire, memory_order_relaxed, memory_order_release

from mgrt._core.node cimport Launch

from mgrt._core import forking

cdef extern from "threads.h" namespace "mgrt" nogil:
    cdef cppclass Doorbell:
        void wait_while(const atomic[int]& state, int value)
        void ring()
        void reset()

    cdef cppclass Padded[T]:
        T value

    bint start_thread(void* (*main)(void*) noexcept nogil, void* argument)
    void relax()
    void yield_core()
    int64_t nanoseconds()

ctypedef void (*KernelFunction)(const int64_t*, int64_t, int64_t) noexcept nogil

cdef enum:
    MAX_THREADS = 256
    WORK_PER_THREAD = 100_000  # a few microseconds; less does not pay for the hand-over
    CHUNKS_PER_THREAD = 8
    SPIN_NANOSECONDS = 50_000
    SPINS_PER_CHECK = 32

cdef enum State:
    IDLE, ASLEEP, OFFERED, WORKING

cdef cppclass Worker:
    atomic[int] state
    Doorbell doorbell

cdef cppclass Share:
    atomic[int64_t] first  # the next task that nobody has taken
    int64_t last

cdef struct Job:
    KernelFunction function
    const int64_t* arguments
    int64_t chunk
    int threads

# Index 0 stands for the caller. `job` and `started` belong to whoever set `busy`.
cdef Padded[Worker] workers[MAX_THREADS]
cdef Padded[Share] shares[MAX_THREADS]
cdef Padded[Job] job
cdef Padded[atomic[int]] busy
cdef int started = 1
cdef atomic[int] thread_limit


cdef void run_kernel(const Launch* launch) noexcept nogil:
    cdef KernelFunction function = <KernelFunction>launch.function
    cdef int64_t threads = 1
    if launch.work >= 2 * WORK_PER_THREAD:
        threads = min(launch.work // WORK_PER_THREAD, launch.tasks)
        threads = min(threads, thread_limit.load(memory_order_relaxed))
    if threads > 1 and not busy.value.exchange(1, memory_order_acquire):
        _share_out(launch, _start_workers(threads))
        busy.value.store(0, memory_order_release)
    elif launch.tasks > 0:
        function(launch.arguments, 0, launch.tasks)


cdef int _start_workers(int threads) noexcept nogil:
    """Returns how many threads there are to use: fewer, if the system refuses more."""
    global started
    while started < threads and start_thread(_serve, <void*><size_t>started):
        started += 1
    return min(started, threads)


cdef void _share_out(const Launch* launch, int threads) noexcept nogil:
    cdef int64_t chunks = min(launch.work // WORK_PER_THREAD * 2, threads * CHUNKS_PER_THREAD)
    cdef int index
    job.value.function = <KernelFunction>launch.function
    job.value.arguments = launch.arguments
    job.value.chunk = (launch.tasks + chunks - 1) // chunks
    job.value.threads = threads
    for index in range(threads):
        shares[index].value.first.store(launch.tasks * index // threads, memory_order_relaxed)
        shares[index].value.last = launch.tasks * (index + 1) // threads
    for index in range(1, threads):
        if workers[index].value.state.exchange(OFFERED) == ASLEEP:
            workers[index].value.doorbell.ring()
    _work(0)
    for index in range(1, threads):
        _dismiss(&workers[index].value)


cdef void _work(int index) noexcept nogil:
    cdef int64_t first, chunk = job.value.chunk
    cdef Share* share
    cdef int distance
    for distance in range(job.value.threads):
        share = &shares[(index + distance) % job.value.threads].value
        while share.first.load(memory_order_relaxed) < share.last:
            first = share.first.fetch_add(chunk, memory_order_relaxed)
            if first < share.last:
                job.value.function(job.value.arguments, first, min(first + chunk, share.last))


cdef void _dismiss(Worker* worker) noexcept nogil:
    """Take the offer back, or wait for the worker's last chunk."""
    cdef int expected = OFFERED
    cdef int64_t spins = 0
    if worker.state.compare_exchange_strong(expected, IDLE):
        return
    while worker.state.load(memory_order_acquire) == WORKING:
        spins += 1
        if spins < 1000:
            relax()
        else:
            yield_core()  # the worker may be waiting for this very core


cdef void* _serve(void* argument) noexcept nogil:
    cdef int index = <size_t>argument, expected
    cdef Worker* worker = &workers[index].value
    while True:
        _await_offer(worker)
        expected = OFFERED
        if worker.state.compare_exchange_strong(expected, WORKING):
            _work(index)
            worker.state.store(IDLE, memory_order_release)


cdef void _await_offer(Worker* worker) noexcept nogil:
    cdef int64_t deadline = nanoseconds() + SPIN_NANOSECONDS
    cdef int expected = IDLE
    while nanoseconds() < deadline:
        for _ in range(SPINS_PER_CHECK):
            if worker.state.load(memory_order_relaxed) == OFFERED:
                return
            relax()
    if worker.state.compare_exchange_strong(expected, ASLEEP):
        worker.doorbell.wait_while(worker.state, ASLEEP)


def set_thread_limit(count: int) -> None:
    """Let at most `count` threads work on a kernel."""
    thread_limit.store(min(count, <int>MAX_THREADS))


def worker_count() -> int:
    """How many workers have been started."""
    return started - 1


def _forget_workers() -> None:
    global started
    cdef int index
    for index in range(<int>MAX_THREADS):
        workers[index].value.state.store(IDLE)
        workers[index].value.doorbell.reset()
    started = 1
    busy.value.store(0)


forking.child_resets.append(_forget_workers)
