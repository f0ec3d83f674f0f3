"""Runs a program's steps as one CUDA graph launch."""

cimport cython
from cuda.bindings.cydriver cimport CUcontext
from libcpp.vector cimport vector

from mgrt._core.cuda.driver cimport Device
from mgrt._core.cuda.graph cimport KernelChain, copy_call, launch_kernel, new_chain
from mgrt._core.cuda.library cimport LibraryKernel
from mgrt._core.cuda.pinned cimport pin
from mgrt._core.cuda.staging cimport Staging
from mgrt._core.cuda.stream cimport Stream
from mgrt._core.env cimport settings
from mgrt._core.memory cimport Storage
from mgrt._core.node cimport CompNode, External, Job, Launch, Launcher, Patch, Status, Step, new_job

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
    cdef list chains                # by shape; None until needed
    cdef bint[SHAPE_COUNT] rebound  # whether a chain has yet to see the last `bind`
    cdef vector[int] uses           # of each external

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
        cdef CUcontext previous = self.stream.enter()
        try:
            if staged:
                self._run_staged(externals, external_count, program)
            else:
                for position in range(self.patch_count):
                    patch = &self.patches[position]
                    patch.argument[0] = externals[patch.external].value
                self._queue(program)
        finally:
            self.device.leave(previous)
        return 0

    cdef int _queue(self, object program) except -1:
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
        self._launch(shape, self.status, program)
        try:
            self.node.wait()
        finally:
            self.raise_failed_check(program)
        return self.staging.receive(externals)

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
        cdef LibraryKernel library = self._library(step - self.steps)
        if library is None or not library.queue(&step.launch, self.stream.handle):
            self.node.launch(&step.launch)

    cdef LibraryKernel _library(self, int step):
        kernel = self.code[self.first_step + step].kernel
        return kernel if type(kernel) is LibraryKernel else None

    cdef int _launch(self, int shape, Status* status, object program) except -1:
        if settings.observing:
            return self._launch_singly(shape, status, program)
        cdef KernelChain chain = self.chains[shape]
        if chain is None or not self._update(chain, shape):
            self.chains[shape] = None  # as a part of it may have been updated
            chain = self.chains[shape] = self._build(shape, program.steps)
        self.rebound[shape] = False
        return chain.launch(self.stream.handle)

    cdef KernelChain _build(self, int shape, object code_owner):
        cdef KernelChain chain = new_chain(self.device, code_owner)
        cdef Launch copy
        cdef int step
        if shape & COPIES_IN:
            copy = copy_call(self.device, self.staging.copy_in)
            chain.append(&copy, None)
        for step in range(self.step_count):
            chain.append(&self.steps[step].launch, self._library(step))
        if shape & COPIES_OUT:
            copy = copy_call(self.device, self.staging.copy_out)
            chain.append(&copy, None)
        chain.instantiate()
        return chain

    cdef bint _update(self, KernelChain chain, int shape) except -1:
        cdef bint updated = True
        cdef Launch copy
        cdef int position, step, first = 0
        if shape & COPIES_IN:
            copy = copy_call(self.device, self.staging.copy_in)
            chain.update(0, &copy)
            first = 1
        if self.rebound[shape]:
            for step in range(self.step_count):
                updated = updated and chain.update(first + step, &self.steps[step].launch)
        else:
            for position in range(self.patch_count):
                step = self.patches[position].step
                updated = updated and chain.update(first + step, &self.steps[step].launch)
            for check in self.checks:
                chain.update(first + check.step, &self.steps[check.step].launch)
        if shape & COPIES_OUT:
            copy = copy_call(self.device, self.staging.copy_out)
            chain.update(first + self.step_count, &copy)
        return updated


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
