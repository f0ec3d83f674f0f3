# cython: cdivision=True
"""The threads that help a caller with a CPU kernel.

Thread i starts on the i-th share of the tasks, so successive kernels find their data in the same
core's cache, and then steals from the other shares. The caller offers the job to each worker, and
takes back the offers that are still open when it runs out of tasks: it never waits for a worker to
wake up. One caller has a pool at a time; any other runs its kernel alone.
"""

from libc.stdint cimport int64_t, uint64_t
from libcpp.atomic cimport atomic, memory_order_acquire, memory_order_relaxed, memory_order_release
from libcpp.vector cimport vector

from mgrt._core.clock cimport nanoseconds
from mgrt._core.env cimport MAX_THREADS, settings
from mgrt._core.node cimport Launch, Status, Step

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
    uint64_t float_mode()
    void set_float_mode(uint64_t mode)
    const uint64_t FLUSH_DENORMALS
    const int64_t SPIN_NANOSECONDS

ctypedef void (*KernelFunction)(const int64_t*, int64_t, int64_t) noexcept nogil

cdef enum:
    CHUNKS_PER_THREAD = 8
    SPINS_PER_CHECK = 32

cdef enum State:
    IDLE, ASLEEP, OFFERED, WORKING

cdef cppclass Worker:
    atomic[int] state
    Doorbell doorbell
    Pool pool
    int index

cdef cppclass Share:
    atomic[int64_t] first  # the next task that nobody has taken
    int64_t last

cdef struct Job:
    KernelFunction function
    const int64_t* arguments
    int64_t chunk
    int threads
    uint64_t float_mode  # the caller's, so that it does not matter which thread takes a task

cdef cppclass Team:
    # Index 0 stands for the caller. `job` and `started` belong to whoever set `busy`.
    Padded[Worker] workers[MAX_THREADS]
    Padded[Share] shares[MAX_THREADS]
    Padded[Job] job
    Padded[atomic[int]] busy
    int started
    int size  # zero: `env.max_threads`

cdef vector[Team*] teams
cdef Team* shared = _new_team(0)


cdef Pool open_pool(int threads) except NULL:
    return _new_team(threads) if threads else shared


cdef Team* _new_team(int size) except NULL:
    cdef Team* team = new Team()
    team.size = size
    _reset(team)
    teams.push_back(team)
    return team


cdef void _reset(Team* team) noexcept:
    cdef int index
    for index in range(<int>MAX_THREADS):
        team.workers[index].value.state.store(IDLE)
        team.workers[index].value.doorbell.reset()
        team.workers[index].value.pool = team
        team.workers[index].value.index = index
    team.started = 1
    team.busy.value.store(0)


cdef void run_kernel(const Launch* launch) noexcept nogil:
    cdef uint64_t mode
    if settings.flush_denormals:
        mode = _start_flushing()
        _run(shared, launch)
        set_float_mode(mode)
    else:
        _run(shared, launch)


cdef void run_steps(
    Pool pool, const Step* steps, int count, const Status* status, bint flush
) noexcept nogil:
    cdef uint64_t mode = _start_flushing() if flush else 0
    cdef const Step* end = steps + count
    while steps != end and not status.code:
        if steps.predicate < 0 or (<const char*>steps.launch.arguments[steps.predicate])[0]:
            _run(<Team*>pool, &steps.launch)
        steps += 1
    if flush:
        set_float_mode(mode)


cdef inline uint64_t _start_flushing() noexcept nogil:
    cdef uint64_t mode = float_mode()
    set_float_mode(mode | FLUSH_DENORMALS)
    return mode


cdef inline void _run(Team* team, const Launch* launch) noexcept nogil:
    if launch.work >= settings.elementwise_threshold and _share_out(team, launch):
        return
    if launch.tasks > 0:
        (<KernelFunction>launch.function)(launch.arguments, 0, launch.tasks)


cdef int _start_workers(Team* team, int threads) noexcept nogil:
    """Returns how many threads there are to use: fewer, if the system refuses more."""
    while team.started < threads and start_thread(_serve, &team.workers[team.started].value):
        team.started += 1
    return min(team.started, threads)


cdef bint _share_out(Team* team, const Launch* launch) noexcept nogil:
    """Run the kernel on several threads, or return false."""
    # At the threshold there is work for two threads; less does not pay for the hand-over.
    cdef int64_t portions = launch.work // max(settings.elementwise_threshold // 2, 1)
    cdef int64_t threads = min(portions, launch.tasks)
    threads = min(threads, min(team.size or settings.max_threads, settings.max_op_threads))
    if threads < 2 or launch.tasks < settings.subarray_threshold:
        return False
    if team.busy.value.exchange(1, memory_order_acquire):
        return False
    threads = _start_workers(team, threads)
    cdef int64_t chunks = min(portions * 2, threads * CHUNKS_PER_THREAD)
    cdef int index
    team.job.value = Job(
        <KernelFunction>launch.function, launch.arguments, (launch.tasks + chunks - 1) // chunks,
        threads, float_mode(),
    )
    for index in range(threads):
        team.shares[index].value.first.store(launch.tasks * index // threads, memory_order_relaxed)
        team.shares[index].value.last = launch.tasks * (index + 1) // threads
    for index in range(1, threads):
        if team.workers[index].value.state.exchange(OFFERED) == ASLEEP:
            team.workers[index].value.doorbell.ring()
    _work(team, 0)
    for index in range(1, threads):
        _dismiss(&team.workers[index].value)
    team.busy.value.store(0, memory_order_release)
    return True


cdef void _work(Team* team, int index) noexcept nogil:
    cdef const Job* job = &team.job.value
    cdef int64_t first, chunk = job.chunk
    cdef Share* share
    cdef int distance
    for distance in range(job.threads):
        share = &team.shares[(index + distance) % job.threads].value
        while share.first.load(memory_order_relaxed) < share.last:
            first = share.first.fetch_add(chunk, memory_order_relaxed)
            if first < share.last:
                job.function(job.arguments, first, min(first + chunk, share.last))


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
    cdef Worker* worker = <Worker*>argument
    cdef Team* team = <Team*>worker.pool
    cdef int expected
    while True:
        _await_offer(worker)
        expected = OFFERED
        if worker.state.compare_exchange_strong(expected, WORKING):
            if float_mode() != team.job.value.float_mode:
                set_float_mode(team.job.value.float_mode)
            _work(team, worker.index)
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


def worker_count() -> int:
    """How many workers have been started, in all pools."""
    return sum([team.started - 1 for team in teams])


def _forget_workers() -> None:
    for team in teams:
        _reset(team)


forking.child_resets.append(_forget_workers)
