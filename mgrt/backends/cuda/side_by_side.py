"""Small nests that do not depend on one another, as one kernel with blocks for each.

Each keeps its own schedule, and its own wait for the kernel before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mgrt._core.sizes import Expr, substitute
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.geometry import RESIDENT_THREADS, SHARED_BYTES
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import Dim
from mgrt.kernel.estimates import length_of
from mgrt.kernel.loops import ENTRY, Nest
from mgrt.kernel.scalar import Buffer

WAVE = 1.1  # blocks for each multiprocessor
MOST_THREADS = 256  # in a larger block, a thread cannot have all the registers that it may want


class Part(NamedTuple):
    """A stage, and the code for its canonical form."""

    form: Nest
    buffers: tuple[Buffer, ...]
    sizes: tuple[Expr, ...]
    code: Code

    @property
    def blocks(self) -> Dim:
        return substitute(self.code.blocks, dict(zip(self.form.sizes, self.sizes, strict=True)))


def pays(parts: Sequence[Part], processors: int) -> bool:
    """Every block gets the threads, the registers and the shared memory of the greediest part."""
    if not any(part.form.reductions for part in parts):
        return all(length_of(*part.form.axes) < processors * RESIDENT_THREADS for part in parts)
    codes = [part.code for part in parts]
    threads = max(code.threads for code in codes)
    return (
        # Then the waves are no more than the kernels were, even if only one block fits at a time.
        all(isinstance(code.blocks, int) and code.blocks <= WAVE * processors for code in codes)
        and all(code.threads == threads for code in codes if code.shared_bytes)  # for its barriers
        and threads <= MOST_THREADS
        and sum(code.shared_bytes for code in codes) <= SHARED_BYTES
    )


def one_of(nest: Nest, choices: Sequence[tuple[Code, Dim]]) -> Code:
    """Schedules of one nest. At any sizes, one of their factors is 1 and the others are 0."""
    codes = (code._replace(blocks=code.blocks * factor) for code, factor in choices)
    return render(nest, [Part(nest, nest.buffers, nest.sizes, code) for code in codes])


def render(nest: Nest, parts: Sequence[Part]) -> Code:
    out, threads = KernelWriter(nest), max(part.code.threads for part in parts)
    names: dict[Code, str] = {}
    start: Dim = 0
    for part in parts:
        name = names.setdefault(part.code, f"{ENTRY}_part{len(names)}")
        first, start = out.index(start), start + part.blocks
        arguments = [f"{BLOCK} - {first}", *map(out.parameter_for, part.buffers)]
        arguments += map(out.index, part.sizes)
        is_needed = out.below("threadIdx.x", part.code.threads, threads)
        with out.when(f"{BLOCK} >= {first}", f"{BLOCK} < {out.index(start)}", is_needed):
            out.line(f"return {name}({', '.join(arguments)});")
    out.await_inputs()  # in the threads that a part has no use for
    functions = "".join(code.as_function(name) for code, name in names.items())
    return out.finish(start, threads)._replace(functions=functions)
