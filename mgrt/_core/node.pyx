"""Comp nodes: their interface, and all that they do alike.

A node's backlog pairs each thing that queued work needs with an event after that work. Whoever
next touches the node lets go of what has been passed, and finds the jobs among it that failed.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from mgrt._core.env cimport settings
from mgrt._core.vectorcall cimport positional_count

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import MethodType

from mgrt._core import naming, session
from mgrt._core.env import logger
from mgrt._core.errors import DeviceError
from mgrt._core.handle import Handle
from mgrt._core.profiling import profiler

cdef extern from *:
    """
    #define mgrt_set_constructor(type, function) \\
        (((PyTypeObject*)(type))->tp_vectorcall = (vectorcallfunc)(function))
    """
    void set_constructor "mgrt_set_constructor" (object cls, void* function)

cdef Py_ssize_t MOST_FAILURES = 1024  # that a caller who never waits can pile up

cdef dict nodes = {}       # by their own names
cdef dict by_name = {}     # by every spelling seen, except those of the default device
cdef object this_thread = threading.local()

# What `on_finalize` was given, oldest first: each gives its callback, or None if that has died.
dependents: dict = {}


@cython.no_gc_clear
cdef class Kernel:
    """Machine code at `address`, which stays loaded while `owner` lives."""

    def __init__(self, address: int, owner: object, block_threads: int = 0):
        self.function = <void*><size_t>address
        self.owner = owner
        self.block_threads = block_threads

    def __dealloc__(self):
        # A GPU's driver waits before it unloads code; a CPU queue has to be told.
        for node in list(nodes.values()):
            if (<CompNode>node).addressable:
                (<CompNode>node).hold(self.owner)


cdef class Event:
    """A point in a node's queue. `node.record_event()` makes one."""

    def __init__(self) -> None:
        raise TypeError("make an Event with node.record_event()")

    cdef bint reached(self) except -1:
        return True

    cdef int join(self) except -1:
        return 0

    cdef double seconds_since(self, Event start) except? -1:
        return (self.nanoseconds - start.nanoseconds) * 1e-9

    def query(self) -> bool:
        """Whether the work before it has ended. It does not wait."""
        self.node.check_open()
        return self.reached()

    def synchronize(self) -> None:
        """Wait for the work before it, and raise that work's errors."""
        self.node.check_open()
        self.join()
        _raise_failure(self.node, True)

    def elapsed_time(self, Event end not None) -> float:
        """The seconds from this event to `end`, after waiting for both."""
        if not (self.timing and end.timing):
            raise ValueError("both events must be recorded with timing=True")
        if (self.node.backend, self.node.device_index) != (end.node.backend, end.node.device_index):
            raise ValueError(f"{self.node} and {end.node} have different clocks")
        self.node.check_open()
        self.join()
        end.join()
        return end.seconds_since(self)

    def _join(self) -> None:
        self.join()


@cython.final
cdef class Job:
    cdef object failure(self):
        if self.error is None and self.status.code:
            self.error = self.program.error(self.status.code, self.status.value, self.status.limit)
        return self.error


cdef Job new_job(object program, object callback):
    cdef Job job = Job.__new__(Job)
    job.status, job.program, job.callback = &job.own_status, program, callback
    cdef Outcome outcome = getattr(this_thread, "outcome", None)
    if outcome is not None:
        job.outcome = weakref.ref(outcome)
        outcome.jobs.append(job)
    return job


cdef void call_back(void* job) noexcept nogil:
    with gil:
        try:
            (<Job>job).callback()
        except BaseException as error:
            (<Job>job).error = error


@cython.final
cdef class Outcome:
    """The end and the error of the work that one thread queues inside a `with` block."""

    cdef list jobs
    cdef list events
    cdef object outer
    cdef object __weakref__

    def __cinit__(self):
        self.jobs, self.events = [], []

    def __enter__(self) -> Outcome:
        self.outer, this_thread.outcome = getattr(this_thread, "outcome", None), self
        return self

    def __exit__(self, *exception: object) -> None:
        this_thread.outcome, self.outer = self.outer, None

    def watch(self, CompNode node not None) -> None:
        """Count what has been queued on `node` by now as part of the work."""
        self.events.append(node.record(False))

    def done(self) -> bool:
        """Whether the work has ended. It does not wait."""
        return all([(<Event>event).reached() for event in self.events])

    def wait(self) -> BaseException | None:
        """Wait for the work, and give its first error, which no node will raise after this."""
        for event in self.events:
            (<Event>event).join()
        cdef list failed = [job for job in self.jobs if (<Job>job).failure() is not None]
        for job in failed:
            (<Job>job).reported = True
        return (<Job>failed[0]).error if failed else None


cdef class Launcher:
    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1:
        self.steps, self.step_count = steps, step_count
        self.patches, self.patch_count = patches, patch_count
        self.checks.clear()
        cdef int step, position
        for step in range(0 if self.node.host_memory else step_count):
            for position in range(steps[step].launch.argument_count):
                if steps[step].launch.arguments[position] == <int64_t>self.status:
                    self.checks.push_back(Patch(step, -1, &steps[step].launch.arguments[position]))

    cdef int run(self, const External* externals, int external_count, object program) except -1:
        raise NotImplementedError

    cdef void report_to(self, Status* status) noexcept:
        for check in self.checks:
            check.argument[0] = <int64_t>status

    cdef int raise_failed_check(self, object program) except -1:
        cdef Status status = self.status[0]
        if status.code:
            self.status.code = 0
            raise program.error(status.code, status.value, status.limit)

    cdef int observe(self, Status* status, object program) except -1:
        cdef int index
        for index in range(self.step_count):
            name = program.steps[self.first_step + index].name
            if settings.profiling:
                with profiler.measure(name, self.node):
                    self.queue_step(&self.steps[index], status)
            else:
                self.queue_step(&self.steps[index], status)
            if settings.debug and status == self.status:
                try:
                    self.node.drain()
                    self.raise_failed_check(program)
                except Exception as error:
                    error.add_note(f"in step {self.first_step + index} ({name}) on {self.node}")
                    raise

    cdef int queue_step(self, const Step* step, Status* status) except -1:
        raise NotImplementedError


cdef class CompNode:
    """One in-order queue on one device. `CompNode(name)` gives the one object for that queue."""

    def __cinit__(self, *arguments: object):
        if type(self) is CompNode:
            raise TypeError("a comp node is found by its name: CompNode('cpu')")
        self.programs, self.backlog = weakref.WeakSet(), deque()
        self.failures, self.sources = [], set()

    cdef int upload(self, void* destination, const void* source, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int download(self, void* destination, const void* source, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int fetch(self, void* destination, CompNode peer, void* source, size_t nbytes) except -1:
        raise NotImplementedError

    cdef int launch(self, const Launch* launch) except -1:
        raise NotImplementedError

    cdef Launcher new_launcher(self):
        raise NotImplementedError

    cdef Event record(self, bint timing):
        raise NotImplementedError

    cdef int follow(self, Event event) except -1:
        if not event.reached():
            self.add_callback(event._join)

    cdef int queue_callback(self, Job job) except -1:
        raise NotImplementedError

    cdef int drain(self) except -1:
        raise NotImplementedError

    cdef int wait(self) except -1:
        _settle(self)
        # Inside an Outcome, the errors of earlier work would be taken for its own.
        if not (self.failures or self.sources):
            return 0
        outcome = getattr(this_thread, "outcome", None)
        if outcome is None:
            return _raise_failure(self, False)
        cdef Job job
        for job in self.failures:
            if not job.reported and job.outcome is not None and job.outcome() is outcome:
                job.reported = True
                raise job.error

    cpdef int hold(self, object needed) except -1:
        """Keep an object alive until the work that has been queued so far is done."""
        if self.host_memory or self.finalized:
            return 0
        self.held_count += 1
        self.backlog.append([self.held_count, None, needed])
        # Destructors call this, also where the driver may not be called. The entry then stays.
        try:
            _collect(self, 0)
        except DeviceError:  # not `suppress`, in whose Python code a destructor would lose Ctrl-C
            pass

    cdef int check_open(self) except -1:
        if self.finalized:
            raise finalized_error(self.name)

    def synchronize(self) -> None:
        """Wait for the queued work, and raise its errors."""
        _settle(self)
        _raise_failure(self, True)

    def _wait(self) -> None:
        """`synchronize` for a step of a run: it leaves the errors of other runs to them."""
        self.wait()

    def record_event(self, timing: bool = False) -> Event:
        """An event after the work that has been queued so far."""
        self.check_open()
        return self.record(timing)

    def wait_event(self, Event event not None) -> None:
        """Make work that is queued from now on wait for an event of any node."""
        self.check_open()
        event.node.check_open()
        if event.node is not self:
            self.follow(event)
            self.sources.add(event.node)

    def add_callback(self, callback: Callable[[], object]) -> None:
        """Call a function on the host when the queue gets here. Later work waits for it."""
        self.check_open()
        if not callable(callback):
            raise TypeError(f"a callback is a function of no arguments, not {callback!r}")
        if self.host_memory:
            callback()
        else:
            job = new_job(None, callback)
            self.queue_callback(job)
            self.hold(job)

    def memory_stats(self) -> dict[str, int]:
        """The bytes that are live, cached and reserved, their peaks, and the largest free block."""
        return self.allocator.stats()

    def reset_peak_stats(self) -> None:
        """Bring the peaks of `memory_stats` down to the present figures."""
        self.allocator.reset_peaks()

    def empty_cache(self) -> None:
        """Give the idle arenas and the cached blocks back to the system."""
        _drop_idle_arenas(self)
        self.allocator.trim()

    def _reclaim(self) -> None:
        """Free what it keeps for work that other libraries may have queued."""

    @property
    def handle(self) -> Handle:
        """The vendor library's handle and the operator instances, made on first use."""
        self.check_open()
        if self.library is None:
            handle = Handle(self)
            self.library = self.library or handle  # another thread may have been quicker
        return self.library

    def on_finalize(self, callback: Callable[[], object]) -> None:
        """Have `mgrt.finalize` call a function. A method does not keep its object alive."""
        self.check_open()
        key = object()
        if isinstance(callback, MethodType):
            dependents[key] = weakref.WeakMethod(callback, lambda _: dependents.pop(key, None))
        else:
            dependents[key] = lambda: callback

    def adopt(self, program: object) -> None:
        """Note a new program, whose idle arenas can then be dropped when memory is short."""
        self.check_open()
        session.engine.use()
        self.programs.add(program)
        logger.debug("compiled %d steps for %s", len(program.steps), self)

    def __reduce__(self):
        return CompNode, (self.name,)

    def __str__(self):
        return self.name

    def __repr__(self):
        return f"CompNode({self.name!r})"


# Queued work and its errors


cdef inline int _settle(CompNode node) except -1:
    node.check_open()
    cdef int64_t passed = node.held_count
    node.drain()
    if node.backlog:
        _collect(node, passed)


cdef int _collect(CompNode node, int64_t passed) except -1:
    """Let go of the entries up to number `passed`, and of later ones whose event was reached."""
    backlog = node.backlog
    if backlog and backlog[-1][0] > passed and backlog[-1][1] is None:
        entry = backlog[-1]
        entry[1] = node.record(False)
    while backlog:
        entry = backlog[0]
        if entry[0] > passed:
            if entry[1] is None:
                entry[1] = node.record(False)
            if not (<Event>entry[1]).reached():
                break
        if backlog and backlog[0] is entry:  # asking may have let another thread in
            needed = backlog.popleft()[2]
            if type(needed) is Job and (<Job>needed).failure() is not None:
                node.failures.append(needed)
                del node.failures[MOST_FAILURES:]


cdef int _raise_failure(CompNode node, bint every) except -1:
    """Raise the first error of ended work here or upstream, and forget the others.

    Unless `every`, an error is left to its Outcome while that lives.
    """
    cdef list upstream = [node], failed = []
    cdef CompNode source
    cdef Job job
    for source in upstream:
        upstream += [other for other in source.sources if other not in upstream]
        _collect(source, 0)
    for source in reversed(upstream):
        jobs, source.failures = source.failures, []
        for job in jobs:
            if not job.reported:
                owned = job.outcome is not None and job.outcome() is not None
                (source.failures if owned and not every else failed).append(job)
    node.sources = {source for source in upstream[1:] if source.backlog or source.failures}
    if failed:
        raise (<Job>failed[0]).error


cdef int _drop_idle_arenas(CompNode node) except -1:
    with suppress(DeviceError):  # a lost device must not stop the others from making room
        node._reclaim()
        _collect(node, 0)
    for reference in node.programs.data.copy():  # which, unlike iterating, is atomic
        if (program := reference()) is not None:
            program.drop_contexts()


def drop_idle_arenas() -> None:
    """Free the arenas that no run is using, on every node."""
    for node in list(nodes.values()):
        _drop_idle_arenas(node)


# Opening and closing


cpdef CompNode as_node(object device):
    """The node that `device` is, or names."""
    if isinstance(device, CompNode):
        return device
    if not isinstance(device, str):
        raise TypeError(f"a device is a CompNode or a name such as 'cpu' or 'gpu0', not {device!r}")
    return by_name.get(device) or _open(str(device))


cdef CompNode _open(str name):
    place = naming.parse(name)
    try:
        node = nodes.get(place.name) or register(place.open())
    except DeviceError:
        if not name.startswith("xpu"):
            raise
        node = as_node("cpu")
    if not place.is_default:
        by_name[name] = node
    return node


def register(CompNode node not None) -> CompNode:
    """Make a new node known by its name. Returns the one that has that name from now on."""
    global HOST
    node = by_name[node.name] = nodes.setdefault(node.name, node)
    if node.host_memory:
        HOST = node
    logger.debug("opened %s", node)
    return node


def open_nodes() -> list[CompNode]:
    """The nodes that have been opened, oldest first."""
    return list(nodes.values())


def finalized_error(name: str) -> BaseException:
    if session.is_outliving_the_process():
        return SystemExit()
    return DeviceError(
        f"this belongs to a node {name} that mgrt.finalize() has closed; make it again"
    )


def drop_operators(CompNode node not None) -> None:
    """Let go of a node's operator container and its handle."""
    node.operators = node.library = None


def close_nodes(bint closes_host) -> None:
    """From now on the open nodes refuse work, and their names give new ones."""
    cdef CompNode node
    closing = [node for node in open_nodes() if closes_host or node is not HOST]
    by_name.clear()
    for node in closing:
        node.finalized = True
        del nodes[node.name]
    for node in closing:
        with suppress(DeviceError):  # a lost device was reported by the last wait for it
            node.drain()  # what other threads have queued meanwhile
        node.allocator.close()
    as_node("cpu")


cdef object _construct(object cls, PyObject** arguments, size_t flags, PyObject* keywords):
    if positional_count(flags) != 1 or keywords != NULL:
        raise TypeError("CompNode takes one positional argument, the name")
    return as_node(<object>arguments[0])


# An extension type has no `__new__` that could return an existing object. Subclasses do not
# inherit this slot, so they are constructed as usual.
set_constructor(CompNode, <void*>_construct)
