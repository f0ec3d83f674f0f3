"""The CUDA back end: a nest becomes CUDA C, which NVRTC compiles.

`writer` turns scalar expressions into statements. A schedule decides only which thread computes
what, and follows from the nest's structure:

| nest | schedule |
|---|---|
| no reduction, or short ones | `points`: a thread for each point |
| other reductions | `rows`: a group of threads for each row |
| a product with few outputs | `skinny`: a group's lanes split the sum of a small tile |
| a product with many | `tiled`: a block stages both operands in shared memory |
| those two of half types | `half_skinny` and `half_tiled`, on the tensor cores |
| sequential statements | `procedures`: a thread for each point |

A large product has cuBLASLt as an alternative, through `library`. `routines` has sorts, scans and
scatters that share a row among many threads.

Before that, `splitting` cuts up the nests that would leave most of the device idle. A chain
of nests is one kernel if they can run `side_by_side`, or if `inlining`, `prologues` or `attention`
has a plan for it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from mgrt._core import probing
from mgrt._core.cuda import blas, nvrtc
from mgrt._core.cuda.driver import Module
from mgrt._core.cuda.library import LibraryKernel
from mgrt._core.cuda.node import CudaNode
from mgrt._core.env import env
from mgrt._core.node import Kernel
from mgrt._core.sizes import Expr
from mgrt.backends.cuda import (
    attention,
    fragments,
    half_skinny,
    half_tiled,
    inlining,
    library,
    points,
    procedures,
    prologues,
    routines,
    rows,
    side_by_side,
    skinny,
    tiled,
)
from mgrt.backends.cuda.code import Code
from mgrt.backends.cuda.products import find_product, pack_weights
from mgrt.backends.cuda.splitting import split
from mgrt.kernel.chains import Chain, are_independent
from mgrt.kernel.loops import ENTRY, Nest, Rendered
from mgrt.kernel.normal_form import canonical
from mgrt.kernel.procedures import expand, statements

PRELUDE = Path(__file__).with_name("prelude.cuh").read_text()


class CudaBackend:
    copies_padding = False
    table_length = 0

    def __init__(self, node: CudaNode, hints: Mapping[Expr, int]) -> None:
        self.node, self.gpu, self.hints = node, node.gpu, hints
        self.processors, self.has_tensor_cores = self.gpu.multiprocessors, self.gpu.capability >= 80
        # A nest may be tried beside several others.
        self._canonical = cache(canonical)
        self._schedule = cache(partial(_schedule, self.processors, self.has_tensor_cores))
        settings = (self.gpu.capability, nvrtc.version(), nvrtc.options())
        self.fingerprint = f"cuda {settings}\n{nvrtc.INTRINSICS}{PRELUDE}"

    def prepare(self, nest: Nest) -> list[Nest]:
        steps = map(pack_weights, expand(nest, routines.BODIES))
        return [
            part
            for step in steps
            for part in self._for_library(step) or split(step, self.processors)
        ]

    def _for_library(self, nest: Nest) -> list[Nest] | None:
        parts = library.isolate(nest, self.hints)
        return parts if parts and _has_library() else None

    def can_render(self, chain: Chain) -> bool:
        if any(library.takes(stage, self.hints) for stage in chain.stages) and _has_library():
            return False
        if are_independent(chain.stages):
            has_statements = any(statements(stage) is not None for stage in chain.stages)
            return not has_statements and side_by_side.pays(self._parts(chain), self.processors)
        return self._plan_pipeline(chain) is not None

    def render(self, nest: Nest) -> Rendered:
        if isinstance(nest, Chain):
            return self._join(nest).as_kernel()
        code, matmul = self._schedule(nest, 0), library.describe(nest)
        return library.offer(code, nest, matmul) if matmul and _has_library() else code.as_kernel()

    def _join(self, chain: Chain) -> Code:
        if are_independent(chain.stages):
            return side_by_side.render(chain, self._parts(chain))
        render = self._plan_pipeline(chain)
        assert render is not None
        return render()

    def _parts(self, chain: Chain) -> list[side_by_side.Part]:
        forms = [self._canonical(stage) for stage in chain.stages]
        threads = max(self._schedule(form, 0).threads for form, _, _ in forms)
        return [side_by_side.Part(*form, self._schedule(form[0], threads)) for form in forms]

    def _plan_pipeline(self, chain: Chain) -> Callable[[], Code] | None:
        if (nest := inlining.inline(chain)) and (shared := rows.plan(nest, self.processors)):
            return partial(rows.render, chain, nest, shared)
        if len(chain.links) == 2:
            return prologues.plan(chain, self.processors, self.has_tensor_cores)
        plan = attention.plan(chain, self.has_tensor_cores)
        return plan and partial(attention.render, chain, plan)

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


def create(node: CudaNode, hints: Mapping[Expr, int]) -> CudaBackend:
    return CudaBackend(node, hints)


def _schedule(processors: int, has_tensor_cores: bool, nest: Nest, threads: int) -> Code:
    """`threads` is the size of the block that it is to share with other nests, or zero."""
    if (body := statements(nest)) is not None:
        return procedures.render(nest, body)
    if product := find_product(nest):
        if has_tensor_cores and fragments.suits(product):
            if tile := half_skinny.choose(product, processors):
                return half_skinny.render(nest, product, tile)
            return half_tiled.render(product, processors)
        if skinny.suits(product) and not tiled.fills(product, processors):
            return skinny.render(nest, product, skinny.choose(product, processors))
        if product.rows:
            return tiled.render(product, processors)
    if plan := rows.plan(nest, processors):
        if choices := rows.choices(nest, plan):
            codes = [(rows.render(nest, nest, each), factor) for each, factor in choices]
            return side_by_side.one_of(nest, codes)
        return rows.render(nest, nest, plan.widened(threads))
    return points.render(nest, processors)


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
