"""What the tensor cores' schedules share: tiles of warps, and the fragments that lanes bring.

A warp owns units of 16 x 16 outputs. prelude.cuh says which terms and sums each lane has.
"""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.sizes import ceil_div, extent_of, symbols_of
from mgrt.backends.cuda.expressions import all_of
from mgrt.backends.cuda.geometry import WARP, is_wide_load, span
from mgrt.backends.cuda.products import Axes, Factor, Product
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import typical
from mgrt.kernel.loops import row_major

UNIT = 16  # rows and columns
SLAB = 32  # terms in a step
RUN = 8  # terms in a lane's fragment


class Tile(NamedTuple):
    rows: int  # units that a warp owns
    columns: int
    warps_down: int
    warps_across: int
    warps_deep: int = 1

    @property
    def height(self) -> int:
        return self.rows * self.warps_down * UNIT

    @property
    def breadth(self) -> int:
        return self.columns * self.warps_across * UNIT

    @property
    def threads(self) -> int:
        return self.warps_down * self.warps_across * self.warps_deep * WARP

    @property
    def shared_bytes(self) -> int:
        return self.warps_deep * self.height * self.breadth * 4

    def grid(self, product: Product) -> list[Dim]:
        rows, columns = span(product.rows), span(product.columns)
        return [span(product.batch), ceil_div(rows, self.height), ceil_div(columns, self.breadth)]

    def count(self, product: Product) -> int:
        batch, down, across = self.grid(product)
        return typical(batch * down * across)

    def is_snug(self, product: Product) -> bool:
        """Whether few of its columns lie past the edge."""
        columns = typical(span(product.columns))
        return -columns % self.breadth < max(UNIT, columns / 8)


def suits(product: Product) -> bool:
    sides, dtype = (product.left, product.right), product.left.load.dtype
    if not scalar.is_half(dtype) or any(s.load.dtype != dtype for s in sides):
        return False
    lengths = (typical(span(axes)) for axes in (product.rows, product.columns, product.depth))
    return min(lengths) >= RUN and all(side.value is scalar.widen(side.load) for side in sides)


def has_whole_fragments(side: Factor, depth: Axes) -> bool:
    return extent_of(depth[-1]) % RUN == 0 and is_wide_load(side.load, depth[-1], RUN)


def _start_of_run(side: Factor, depth: Axes) -> Dim | None:
    """The position of the first term, if the others follow it with no gap and no guard."""
    _, position, guards = side.load.attribute
    start: Dim = position - row_major(depth, [extent_of(axis) for axis in depth])
    return None if guards or not symbols_of(start).isdisjoint(depth) else start


def is_gathered(side: Factor, depth: Axes) -> bool:
    """Whether a fragment is read term by term."""
    return not has_whole_fragments(side, depth) and _start_of_run(side, depth) is None


def fragment(out: KernelWriter, side: Factor, depth: Axes, term: str, multiple: int) -> str:
    """An expression for the present row's or column's terms, from one that exists.

    The loop over terms runs to a `multiple` of something.
    """
    (buffer, position, guards), length = side.load.attribute, span(depth)
    if has_whole_fragments(side, depth):
        out.bind(depth, term)
        return out.wide_load(side.load, "load_fragment", "Fragment")
    if (start := _start_of_run(side, depth)) is not None:
        offset = f"{out.index(start)} + {term}"
        if buffer.padded:
            return f"load_fragment({out.vector_address(buffer, offset)})"
        return f"load_terms(&{out.element(buffer, offset)}, {out.index(length)} - {term})"
    terms = out.let("terms", "{}", f"Vector<u16, {RUN}>")
    with out.unrolled(RUN) as within:
        at = out.let("at", f"{term} + {within}")
        out.bind(depth, at)
        exists = all_of([out.below(at, length, multiple), out.holds(guards)])
        element = out.element(buffer, out.index(position))
        out.line(f"{terms}.at[{within}] = {exists} ? {element} : 0;")
    return f"bitcast<Fragment>({terms})"


def add_products(out: KernelWriter, product: Product, sums: str, left: str, right: str) -> None:
    is_bfloat = str(product.left.load.dtype != scalar.FLOAT16).lower()
    out.line(f"add_products<{is_bfloat}>({sums}, {left}, {right});")
