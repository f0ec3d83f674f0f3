"""A user's own CUDA C kernel."""

cimport cython
from cuda.bindings cimport cydriver as cu
from libcpp.vector cimport vector

from mgrt._core.cuda.driver cimport Module
from mgrt._core.cuda.node cimport CudaNode
from mgrt._core.node cimport as_node
from mgrt._core.tensor cimport Tensor

import operator
from collections.abc import Sequence

import numpy as np

from mgrt._core.cuda import nvrtc
from mgrt._core.errors import DeviceError


@cython.final
@cython.internal
cdef class Loaded:
    cdef Module module
    cdef cu.CUfunction function
    cdef list parameter_sizes


@cython.final
cdef class Kernel:
    """The `extern "C" __global__` function `name` in `source`, compiled for each GPU it meets."""

    cdef readonly str source
    cdef readonly str name
    cdef dict loaded

    def __cinit__(self, str source not None, str name not None):
        self.source, self.name, self.loaded = source, name, {}

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *arguments: object,
        device: object = None,
        shared_bytes: int = 0,
    ) -> None:
        """Queue it on the node of its Tensors, or on `device`. A Tensor is passed as a pointer."""
        cdef CudaNode node = _node_of(self.name, arguments, device)
        cdef Loaded loaded = self.loaded.get(node.gpu) or _load(self, node)
        cdef unsigned int[3] blocks = _dimensions(grid), threads = _dimensions(block)
        cdef unsigned int shared = shared_bytes
        if len(arguments) != len(loaded.parameter_sizes):
            expected = len(loaded.parameter_sizes)
            raise TypeError(f"{self.name} takes {expected} arguments, not {len(arguments)}")
        cdef list values = [
            _encoded(argument, size, f"argument {position} of {self.name}")
            for position, (argument, size) in enumerate(zip(arguments, loaded.parameter_sizes))
        ]
        cdef vector[void*] pointers
        for value in values:
            pointers.push_back(<char*><bytes>value)
        if blocks[0] == 0 or blocks[1] == 0 or blocks[2] == 0:
            return
        cdef cu.CUresult result
        cdef cu.CUcontext previous = node.stream.enter()
        with nogil:
            result = cu.cuLaunchKernel(
                loaded.function, blocks[0], blocks[1], blocks[2], threads[0], threads[1],
                threads[2], shared, node.stream.handle, pointers.data(), NULL,
            )
        node.gpu.leave(previous)
        node.gpu.check(result, f"launch {self.name}".encode())


cdef CudaNode _node_of(str name, tuple arguments, object device):
    nodes = {argument.device for argument in arguments if type(argument) is Tensor}
    if device is not None or not nodes:
        nodes.add(as_node(device or "gpu"))
    if len(nodes) > 1 or type(next(iter(nodes))) is not CudaNode:
        found = " and ".join(sorted(map(str, nodes)))
        raise DeviceError(f"{name} needs its Tensors on the one GPU node that runs it, not {found}")
    cdef CudaNode node = nodes.pop()
    node.check_open()
    return node


cdef Loaded _load(Kernel kernel, CudaNode node):
    cdef Loaded loaded = Loaded()
    loaded.module = Module(node.gpu, nvrtc.compile_cubin(kernel.source, node.gpu.capability, {}))
    try:
        loaded.function = loaded.module.function(kernel.name)
    except DeviceError as error:
        error.add_note(f'is {kernel.name} declared extern "C" __global__?')
        raise
    loaded.parameter_sizes = []
    cdef size_t offset = 0, size = 0
    cdef cu.CUcontext previous = node.gpu.enter()
    while not cu.cuFuncGetParamInfo(loaded.function, len(loaded.parameter_sizes), &offset, &size):
        loaded.parameter_sizes.append(size)
    node.gpu.leave(previous)
    return kernel.loaded.setdefault(node.gpu, loaded)


cdef list _dimensions(object given):
    sizes = [operator.index(size) for size in (given if isinstance(given, Sequence) else [given])]
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"a grid or a block has one to three sizes, not {given!r}")
    return sizes + [1] * (3 - len(sizes))


cdef bytes _encoded(object argument, int size, str label):
    """Python numbers take the parameter's width; anything else must have it."""
    if type(argument) is Tensor:
        argument = np.uint64(<size_t>(<Tensor>argument).data)
    elif type(argument) is float and size in (4, 8):
        argument = np.dtype(f"f{size}").type(argument)
    elif type(argument) in (int, bool):
        if not -(1 << 8 * <object>size - 1) <= argument < 1 << 8 * <object>size:
            raise OverflowError(f"{label} has {size} bytes, which cannot hold {argument}")
        return argument.to_bytes(size, "little", signed=argument < 0)
    if not isinstance(argument, np.generic):
        raise TypeError(f"{label} must be a Tensor or a number, not {type(argument).__name__}")
    if argument.nbytes != size:
        raise TypeError(f"{label} has {size} bytes, not the {argument.nbytes} that were given")
    return argument.tobytes()
