"""Runs a program's steps as one CUDA graph launch.

A kernel with no threads is a `HostFunction`, for work that a graph cannot hold. It is called at
each run, between the graph of the steps before it and the graph of those after.
"""

cimport cython
from cuda.bindings.cydriver cimport CUcontext, CUstream
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.cuda.driver cimport Device, relax_capture
from mgrt._core.cuda.graph cimport KernelChain, copy_call, launch_kernel, new_chain
from mgrt._core.cuda.library cimport LibraryKernel
from mgrt._core.cuda.pinned cimport pin
from mgrt._core.cuda.staging cimport Staging
from mgrt._core.cuda.stream cimport Stream
from mgrt._core.env cimport settings
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode, External, Job, Launch, Launcher, Patch, Status, Step, new_job

# It queues its work on the stream, whose context is current. If it raises, the run ends there.
ctypedef int (*HostFunction)(const int64_t* arguments, CUstream stream) except -1

# The copy kernels that a run needs round its steps. Each combination has a graph of its own.
cdef enum:
    COPIES_IN = 1
    COPIES_OUT = 2
    SHAPE_COUNT = 4


@cython.final
@cython.no_gc_clear
cdef class GraphLauncher(Launcher):
    """A run with host arrays waits for its end; one without returns once it is queued."""

    cdef Device device
    cdef Stream stream
    cdef Staging staging
    cdef Storage status_block
    cdef object code                # what keeps the kernels of its latest run loaded
    cdef list chains                # by shape, a list of the graphs; None until needed
    cdef vector[int] breaks         # the steps that are host functions
    cdef vector[int] legs           # for each step, how many of those come before it
    cdef bint[SHAPE_COUNT] rebound  # whether a chain has yet to see the last `bind`
    cdef vector[int] uses           # of each external
    cdef bint is_plain              # whether Tensors have a graph, and all steps are our kernels

    def __dealloc__(self):
        if self.code is not None:
            self.node.hold(self.code)  # a run may still be queued

    cdef int bind(self, Step* steps, int step_count, Patch* patches, int patch_count) except -1:
        Launcher.bind(self, steps, step_count, patches, patch_count)
        self.rebound = [True, True, True, True]
        self.uses.clear()
        return 0

    cdef int run(self, const External* externals, int external_count, object program) except -1:
        self.node.check_open()
        self.code = program.steps
        cdef bint staged = False
        cdef int position
        for position in range(external_count):
            staged |= externals[position].on_host
        cdef bint may_wait = staged or settings.observing or not self.is_plain
        cdef CUcontext previous = self.stream.make_current()
        if may_wait:
            relax_capture(1)
        try:
            if staged:
                self._run_staged(externals, external_count, program)
            else:
                self._queue(externals, program)
        finally:
            if may_wait:
                relax_capture(-1)
            self.device.restore(previous)
        return 0

    cdef int _queue(self, const External* externals, object program) except -1:
        cdef int position
        for position in range(self.patch_count):
            patch = &self.patches[position]
            patch.argument[0] = externals[patch.external].value
        if self.checks.empty() or settings.debug:
            return self._launch(0, self.status, program)
        cdef Storage memory = _new_status(self.device)
        cdef Job job = new_job(program, None)
        job.memory, job.status = memory, <Status*>memory.address
        self.report_to(job.status)
        try:
            self._launch(0, job.status, program)
        finally:
            self.report_to(self.status)
            self.node.hold(job)

    cdef int _run_staged(self, const External* externals, int count, object program) except -1:
        cdef int position
        if self.uses.empty():
            self.uses.resize(count)
            for position in range(self.patch_count):
                self.uses[self.patches[position].external] += 1
        self.staging.arrange(externals, count, self.uses.data())
        for position in range(self.patch_count):
            patch = &self.patches[position]
            patch.argument[0] = self.staging.places[patch.external].value
        self.staging.send(externals)
        cdef int shape = COPIES_IN if self.staging.copy_in[2] else 0
        shape |= COPIES_OUT if self.staging.copy_out[2] else 0
        try:
            self._launch(shape, self.status, program)
        finally:
            self._finish(program)  # even after a host function's error, as the staging is in use
        return self.staging.receive(externals)

    cdef int _finish(self, object program) except -1:
        try:
            self.node.wait()
        finally:
            self.raise_failed_check(program)

    cdef int _launch_singly(self, int shape, Status* status, object program) except -1:
        cdef Launch copy
        if shape & COPIES_IN:
            copy = copy_call(self.device, self.staging.copy_in)
            launch_kernel(self.device, self.stream.handle, &copy)
        self.observe(status, program)
        if shape & COPIES_OUT:
            copy = copy_call(self.device, self.staging.copy_out)
            launch_kernel(self.device, self.stream.handle, &copy)

    cdef int queue_step(self, const Step* step, Status* status) except -1:
        if _is_host_function(step):
            return (<HostFunction>step.launch.function)(step.launch.arguments, self.stream.handle)
        cdef LibraryKernel library = self._library(step - self.steps)
        if library is None or not library.queue(&step.launch, self.stream.handle):
            self.node.launch(&step.launch)

    cdef LibraryKernel _library(self, int step):
        kernel = self.code[self.first_step + step].kernel
        return kernel if type(kernel) is LibraryKernel else None

    cdef int _launch(self, int shape, Status* status, object program) except -1:
        if settings.observing:
            return self._launch_singly(shape, status, program)
        cdef list chains = self.chains[shape]
        if chains is None or not self._update(chains, shape):
            self.chains[shape] = None  # as a part of it may have been updated
            chains = self.chains[shape] = self._build(shape, program.steps)
        self.rebound[shape] = False
        cdef KernelChain chain
        cdef size_t leg = 0
        for chain in chains:
            if not chain.nodes.empty():
                chain.launch(self.stream.handle)
            if leg < self.breaks.size():
                self.queue_step(&self.steps[self.breaks[leg]], status)
            leg += 1

    cdef list _build(self, int shape, object code_owner):
        cdef KernelChain chain = new_chain(self.device, code_owner)
        cdef list chains = [chain]
        cdef Launch copy
        cdef int step
        self.breaks.clear()
        self.legs.clear()
        if shape & COPIES_IN:
            copy = copy_call(self.device, self.staging.copy_in)
            chain.append(&copy, None)
        for step in range(self.step_count):
            self.legs.push_back(self.breaks.size())
            if _is_host_function(&self.steps[step]):
                self.breaks.push_back(step)
                chain = new_chain(self.device, code_owner)
                chains.append(chain)
            else:
                chain.append(&self.steps[step].launch, self._library(step))
        if shape & COPIES_OUT:
            copy = copy_call(self.device, self.staging.copy_out)
            chain.append(&copy, None)
        for chain in chains:
            if not chain.nodes.empty():
                chain.instantiate()
        if shape == 0:
            self.is_plain = self.breaks.empty() and not any(chain.libraries)
        return chains

    cdef bint _update(self, list chains, int shape) except -1:
        cdef bint updated = True
        cdef KernelChain last = chains[len(chains) - 1]
        cdef Launch copy
        cdef int position, step
        if shape & COPIES_IN:
            copy = copy_call(self.device, self.staging.copy_in)
            (<KernelChain>chains[0]).update(0, &copy)
        if self.rebound[shape]:
            for step in range(self.step_count):
                updated = updated and self._update_step(chains, shape, step)
        else:
            for position in range(self.patch_count):
                updated = updated and self._update_step(chains, shape, self.patches[position].step)
            for check in self.checks:
                self._update_step(chains, shape, check.step)
        if shape & COPIES_OUT:
            copy = copy_call(self.device, self.staging.copy_out)
            last.update(last.nodes.size() - 1, &copy)
        return updated

    cdef inline bint _update_step(self, list chains, int shape, int step) except -1:
        if _is_host_function(&self.steps[step]):
            return True
        cdef int leg = self.legs[step]
        cdef int position = step - self.breaks[leg - 1] - 1 if leg else step + (shape & COPIES_IN)
        return (<KernelChain>chains[leg]).update(position, &self.steps[step].launch)


cdef inline bint _is_host_function(const Step* step) noexcept:
    return step.launch.block_threads == 0


cdef Storage _new_status(Device device):
    cdef Storage memory = pin(device, sizeof(Status))
    (<Status*>memory.address).code = 0
    return memory


cdef Launcher new_graph_launcher(CompNode node, Stream stream):
    cdef GraphLauncher launcher = GraphLauncher.__new__(GraphLauncher)
    launcher.node = node
    launcher.device = stream.device
    launcher.stream = stream
    launcher.staging = Staging(node, stream)
    launcher.chains = [None] * SHAPE_COUNT
    launcher.status_block = _new_status(stream.device)
    launcher.status = <Status*>launcher.status_block.address
    return launcher
