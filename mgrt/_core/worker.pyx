"""The thread behind an asynchronous CPU node. It needs the GIL only for host callbacks."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uintptr_t
from libcpp.atomic cimport atomic
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from mgrt._core.clock cimport nanoseconds
from mgrt._core.env cimport settings
from mgrt._core.node cimport Launch, Status, Step
from mgrt._core.pool cimport Pool, open_pool, run_steps

import os

from mgrt._core import forking
from mgrt._core.errors import DeviceError

cdef extern from "threads.h" namespace "mgrt" nogil:
    cdef cppclass Monitor:
        void lock()
        void unlock()
        void wait()
        void wait_for(int64_t nanoseconds)
        void notify_all()
        void reset()

    bint start_thread(void* (*main)(void*) noexcept nogil, void* argument)
    uintptr_t thread_identity()
    void yield_core()
    const int64_t SPIN_NANOSECONDS

cdef int64_t MOST_QUEUED = 1 << 14  # batches; a caller that gets further ahead waits
cdef int64_t NANOSECONDS_BETWEEN_SIGNALS = 20_000_000
cdef Status NO_FAILURE

cdef cppclass Batch:
    vector[Step] steps
    vector[int64_t] arguments
    const Status* status
    bint flush  # as `env.flush_denormals` was when it was queued

cdef cppclass Queue:
    Monitor monitor  # guards all but the counters, which may also be read without it
    deque[Batch*] waiting
    atomic[int64_t] submitted
    atomic[int64_t] finished
    bint lent        # whether a caller is running a batch in the worker's place
    bint started
    atomic[uintptr_t] thread
    Pool pool

cdef dict workers = {}


@cython.final
@cython.no_gc
cdef class Worker:
    cdef int submit(self, const Step* steps, int count, const Status* status) except -1:
        cdef Queue* queue = <Queue*>self.queue
        # First, so that an interrupted call has queued nothing.
        if not self.has_finished(self.latest() - MOST_QUEUED) and not _is_own_thread(queue):
            self.finish(self.latest() - MOST_QUEUED // 2)
        _push(self, steps, count, status, settings.flush_denormals)

    cdef int post(self, Action action, int64_t first, int64_t second=0, int64_t third=0) except -1:
        cdef int64_t[3] arguments = [first, second, third]
        cdef Step step = Step(Launch(<void*>action, 0, 3, &arguments[0], 1, 0), -1)
        _push(self, &step, 1, NULL, False)

    cdef int run(self, const Step* steps, int count, const Status* status) except -1:
        cdef Queue* queue = <Queue*>self.queue
        self.finish(self.latest())  # which may raise, so before anything is queued
        if not self.has_finished(self.latest()):  # another thread has queued more
            self.submit(steps, count, status)
            return self.finish_regardless()
        queue.monitor.lock()
        queue.lent = True
        queue.submitted.fetch_add(1)
        queue.monitor.unlock()
        with nogil:
            run_steps(queue.pool, steps, count, status, settings.flush_denormals)
            queue.monitor.lock()
            queue.lent = False
            queue.finished.fetch_add(1)
            queue.monitor.unlock()
            queue.monitor.notify_all()

    cdef int64_t latest(self) noexcept:
        return (<Queue*>self.queue).submitted.load()

    cdef bint has_finished(self, int64_t batch) noexcept:
        return (<Queue*>self.queue).finished.load() >= batch

    cdef int finish(self, int64_t batch) except -1:
        while not _await(self, batch):
            PyErr_CheckSignals()

    cdef int finish_regardless(self) except -1:
        cdef int64_t batch = self.latest()
        while not _await(self, batch):
            pass


cdef bint _await(Worker worker, int64_t batch) except -1:
    """Whether the batch has finished, after a short wait."""
    cdef Queue* queue = <Queue*>worker.queue
    if worker.has_finished(batch):
        return True
    if _is_own_thread(queue):
        raise DeviceError(f"a callback on {worker.name} cannot wait for {worker.name}")
    cdef int64_t deadline = nanoseconds() + NANOSECONDS_BETWEEN_SIGNALS
    with nogil:
        _spin_until(&queue.finished, batch)
        queue.monitor.lock()
        while queue.finished.load() < batch and nanoseconds() < deadline:
            queue.monitor.wait_for(NANOSECONDS_BETWEEN_SIGNALS)
        queue.monitor.unlock()
    return worker.has_finished(batch)


cdef inline bint _is_own_thread(Queue* queue) noexcept:
    return queue.thread.load() == thread_identity()


cdef int _push(
    Worker worker, const Step* steps, int count, const Status* status, bint flush
) except -1:
    cdef Queue* queue = <Queue*>worker.queue
    if not queue.started:
        queue.started = start_thread(_serve, queue)
        if not queue.started:
            raise DeviceError(f"the system refused a thread for {worker.name}")
    cdef Batch* batch = new Batch()
    cdef const Launch* launch
    cdef int index
    batch.status, batch.flush = status, flush
    if status == NULL:
        batch.status = &NO_FAILURE
    for index in range(count):
        launch = &steps[index].launch
        batch.steps.push_back(steps[index])
        batch.arguments.insert(
            batch.arguments.end(), launch.arguments, launch.arguments + launch.argument_count
        )
    cdef int64_t* arguments = batch.arguments.data()
    for index in range(count):
        batch.steps[index].launch.arguments = arguments
        arguments += steps[index].launch.argument_count
    queue.monitor.lock()
    queue.waiting.push_back(batch)
    queue.submitted.fetch_add(1)
    queue.monitor.unlock()
    queue.monitor.notify_all()


cdef void _spin_until(atomic[int64_t]* counter, int64_t value) noexcept nogil:
    if counter.load() >= value:
        return
    cdef int64_t deadline = nanoseconds() + SPIN_NANOSECONDS
    while counter.load() < value and nanoseconds() < deadline:
        yield_core()  # the other thread may be waiting for this very core


cdef void* _serve(void* argument) noexcept nogil:
    cdef Queue* queue = <Queue*>argument
    cdef Batch* batch
    queue.thread.store(thread_identity())
    while True:
        _spin_until(&queue.submitted, queue.finished.load() + 1)
        queue.monitor.lock()
        while queue.waiting.empty() or queue.lent:
            queue.monitor.wait()
        batch = queue.waiting.front()
        queue.waiting.pop_front()
        queue.monitor.unlock()
        run_steps(queue.pool, batch.steps.data(), batch.steps.size(), batch.status, batch.flush)
        del batch
        queue.monitor.lock()
        queue.finished.fetch_add(1)
        queue.monitor.unlock()
        queue.monitor.notify_all()


cdef Worker open_worker(str name, int threads):
    cdef Worker worker = workers.get(name)
    cdef Queue* queue
    if worker is None:
        queue = new Queue()
        _reset(queue)
        queue.pool = open_pool(threads)
        worker = workers[name] = Worker.__new__(Worker)
        worker.queue, worker.name = queue, name
    return worker


cdef void _reset(Queue* queue) noexcept:
    queue.monitor.reset()
    queue.waiting.clear()
    queue.finished.store(queue.submitted.load())
    queue.lent = queue.started = False
    queue.thread.store(0)


def _finish_all() -> None:
    """A child cannot take up a batch half-way, so a fork waits for the queues."""
    cdef Worker worker
    for worker in list(workers.values()):
        if not _is_own_thread(<Queue*>worker.queue):
            worker.finish_regardless()


def _forget_threads() -> None:
    for worker in workers.values():
        _reset(<Queue*>(<Worker>worker).queue)


os.register_at_fork(before=_finish_all)
forking.child_resets.append(_forget_threads)
