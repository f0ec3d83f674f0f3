"""The CUDA back end: a nest becomes CUDA C, which NVRTC compiles.

`writer` turns scalar expressions into statements. A schedule decides only which thread computes
what, and follows from the nest's structure:

| nest | schedule |
|---|---|
| no reduction, or short ones | `points`: a thread for each point |
| other reductions | `rows`: a group of threads for each row |
| a product of half types | `tensor_cores`: a warp multiplies fragments |
| another product with few outputs | `skinny`: a group's lanes split the sum of a small tile |
| a product with many | `tiled`: a block stages both operands in shared memory |
| sequential statements | `procedures`: a thread for each point |

A large product has cuBLASLt as an alternative, through `library`. `routines` has sorts, scans and
scatters that share a row among many threads.

Before that, `splitting` cuts up the nests that would leave most of the device idle. A chain
of nests is one kernel if they are small and independent, or if `inlining`, `prologues` or
`attention` has a plan for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from mgrt._core import probing
from mgrt._core.cuda import blas, nvrtc
from mgrt._core.cuda.driver import Module
from mgrt._core.cuda.library import LibraryKernel
from mgrt._core.cuda.node import CudaNode
from mgrt._core.env import env
from mgrt._core.node import Kernel
from mgrt.backends.cuda import (
    attention,
    inlining,
    library,
    points,
    procedures,
    prologues,
    routines,
    rows,
    skinny,
    tensor_cores,
    tiled,
)
from mgrt.backends.cuda.products import find_product, pack_weights
from mgrt.backends.cuda.splitting import split
from mgrt.kernel.chains import Chain, are_independent
from mgrt.kernel.loops import ENTRY, Nest, Rendered
from mgrt.kernel.procedures import expand, statements

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()


class CudaBackend:
    copies_padding = False
    table_length = 0
    longest_chain = 6

    def __init__(self, node: CudaNode) -> None:
        self.node, self.gpu = node, node.gpu
        self.has_tensor_cores = self.gpu.capability >= 80
        settings = (self.gpu.capability, nvrtc.version(), nvrtc.options())
        self.fingerprint = f"cuda {settings}\n{nvrtc.INTRINSICS}{PRELUDE}"

    def prepare(self, nest: Nest) -> list[Nest]:
        steps = map(pack_weights, expand(nest, routines.BODIES))
        return [part for step in steps for part in self._for_library(step) or split(step)]

    def _for_library(self, nest: Nest) -> list[Nest] | None:
        parts = library.isolate(nest)
        return parts if parts and _has_library() else None

    def can_render(self, chain: Chain) -> bool:
        return self._plan(chain) is not None

    def _plan(self, chain: Chain) -> Callable[[], Rendered] | None:
        processors = self.gpu.multiprocessors
        if are_independent(chain.stages):
            are_small = all(points.is_small(stage, processors) for stage in chain.stages)
            return partial(points.side_by_side, chain) if are_small else None
        is_large = any(not stage.sizes and library.describe(stage) for stage in chain.stages)
        if len(chain.links) > 3 or (is_large and _has_library()):
            return None
        if (nest := inlining.inline(chain)) and (shared := rows.plan(nest, processors)):
            return partial(rows.render, chain, nest, shared)
        if len(chain.links) == 2:
            return prologues.plan(chain, processors, self.has_tensor_cores)
        plan = attention.plan(chain, self.has_tensor_cores)
        return plan and partial(attention.render, chain, plan)

    def render(self, nest: Nest) -> Rendered:
        if isinstance(nest, Chain):
            render = self._plan(nest)
            assert render is not None
            return render()
        generated, matmul = self._generate(nest), library.describe(nest)
        return library.offer(generated, nest, matmul) if matmul and _has_library() else generated

    def _generate(self, nest: Nest) -> Rendered:
        if (body := statements(nest)) is not None:
            return procedures.render(nest, body)
        processors = self.gpu.multiprocessors
        if product := find_product(nest):
            if self.has_tensor_cores and tensor_cores.suits(product):
                return tensor_cores.render(nest, product, tensor_cores.choose(product, processors))
            if skinny.suits(product) and not tiled.fills(product, processors):
                return skinny.render(nest, product, skinny.choose(product, processors))
            if product.rows:
                return tiled.render(product, processors)
        if plan := rows.plan(nest, processors):
            return rows.render(nest, nest, plan)
        return points.render(nest, processors)

    def build(self, kernels: Sequence[Rendered]) -> bytes:
        return compile_kernels(kernels, self.gpu.capability)

    def load(self, image: bytes, kernels: Sequence[Rendered]) -> list[Kernel]:
        module = Module(self.gpu, image)
        return [self._kernel(module, _name(n), kernel) for n, kernel in enumerate(kernels)]

    def _kernel(self, module: Module, name: str, rendered: Rendered) -> Kernel:
        kernel = module.kernel(name, rendered.block_threads)
        if rendered.library is None:
            return kernel
        matmul, sizes = rendered.library
        return LibraryKernel(
            kernel, self.gpu, blas.Caller(self.node.handle, matmul, sizes, env.tf32)
        )


def create(node: CudaNode) -> CudaBackend:
    return CudaBackend(node)


def compile_kernels(kernels: Sequence[Rendered], capability: int) -> bytes:
    """One cubin for them all, as starting NVRTC costs more than a small kernel does."""
    sources = [kernel.source.replace(ENTRY, _name(n)) for n, kernel in enumerate(kernels)]
    source = "\n".join(['#include "prelude.cuh"', *sources])
    return nvrtc.compile_cubin(source, capability, {"prelude.cuh": PRELUDE})


def _has_library() -> bool:
    """Loading it takes a while, so ask last. It has no way to flush denormals."""
    return env.helpers and not env.flush_denormals and probing.blas() is not None


def _name(number: int) -> str:
    return f"kernel{number}"
