"""The CPU back end: LLVM IR with explicit vectors, for the host's width and register count.

One emitter serves every kernel. A `schedule.Schedule` says which axes lie across the lanes of a
vector and which are unrolled into a tile of registers; `products` finds it for matmuls and dense
convolutions and `sweeps` for everything else. `kernels` then writes the loops, `values` the
expressions in them, `reductions` the accumulators and `addressing` the loads and stores.
Before all that, `mirroring` and `toom_cook` replace some products by cheaper nests.
Sorts and the like call functions that are written with vectors directly; `routines` lists them.
LLVM only selects instructions and allocates registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from mgrt._core.node import CompNode, Kernel
from mgrt.backends.cpu import jit, mirroring, products, sweeps, toom_cook
from mgrt.backends.cpu.kernels import write_kernel
from mgrt.backends.cpu.routines import bodies_for
from mgrt.backends.cpu.target import Target, current_target
from mgrt.kernel.loops import Nest, Rendered
from mgrt.kernel.procedures import expand


class CpuBackend:
    copies_padding = True

    def __init__(self, target: Target) -> None:
        self.target = target
        self.table_length = target.lanes(4) if target.vector_bytes >= 32 else 0
        self.fingerprint = f"{jit.VERSION} {target}"

    def prepare(self, nest: Nest) -> list[Nest]:
        lanes = self.target.lanes(4)
        expanded = expand(nest, bodies_for(self.target))
        steps = (part for step in expanded for part in mirroring.transform(step))
        parts = (part for step in steps for part in toom_cook.transform(step, lanes))
        laid_out = (products.prepare(part, self.target) or sweeps.prepare(part) for part in parts)
        return [nest for nests in laid_out for nest in nests]

    def render(self, nest: Nest) -> Rendered:
        schedule = products.schedule(nest, self.target) or sweeps.schedule(nest, self.target)
        return write_kernel(nest, schedule, self.target)

    def build(self, kernels: Sequence[Rendered]) -> bytes:
        return jit.build([kernel.source for kernel in kernels], self.target)

    def load(self, image: bytes, kernels: Sequence[Rendered]) -> list[Kernel]:
        return jit.load(image, len(kernels))


def create(node: CompNode, hints: object) -> CpuBackend:
    return CpuBackend(current_target())
