"""What a schedule writes: the work of a block, before it is made a kernel or a part of one."""

from __future__ import annotations

from typing import NamedTuple

from mgrt.kernel import Dim
from mgrt.kernel.loops import ENTRY, Rendered

BLOCK = "block"  # the variable with the number of the block


class Code(NamedTuple):
    functions: str  # that the body calls; their names start with `ENTRY`
    parameters: tuple[str, ...]
    body: str
    blocks: Dim
    threads: int
    shared_bytes: int

    def as_kernel(self) -> Rendered:
        # Without the second bound, the compiler saves registers by delaying loads.
        name = f'extern "C" __global__ void __launch_bounds__({self.threads}, 1) {ENTRY}'
        header = f"{name}({', '.join(self.parameters)}) {{\n    const u32 {BLOCK} = blockIdx.x;"
        return Rendered(f"{self.functions}{header}\n{self.body}}}\n", self.blocks, self.threads)

    def as_function(self, name: str) -> str:
        """Its first parameter is the number of the block. `name` must start with `ENTRY`."""
        header = f"DEVICE void {ENTRY}({', '.join([f'u32 {BLOCK}', *self.parameters])}) {{"
        return f"{self.functions}{header}\n{self.body}}}\n".replace(ENTRY, name)
