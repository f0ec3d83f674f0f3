"""A product with many outputs, where the time goes in arithmetic.

A block owns a tile of outputs, and each thread a part of it in registers. The factors pass through
shared memory a slab of depth at a time, and the next slab is loaded while this one is multiplied.
"""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.sizes import ceil_div
from mgrt.backends.cuda.products import Axes, Factor, Product
from mgrt.backends.cuda.writer import VECTOR, KernelWriter, span
from mgrt.kernel.loops import Rendered, typical

THREADS = 256
SLAB = 16
SUM_BLOCK = 512  # terms after which the running sums are moved into totals
MOST_UNROLLED_OUTPUTS = 16


class Tile(NamedTuple):
    rows: int
    columns: int
    thread_rows: int
    thread_columns: int

    def count(self, product: Product) -> int:
        rows, columns = typical(span(product.rows)), typical(span(product.columns))
        across = ceil_div(rows, self.rows) * ceil_div(columns, self.columns)
        return typical(span(product.batch) * across)

    def fills(self, product: Product, processors: int) -> bool:
        """Whether such tiles occupy most of the device, with little of each past an edge."""
        count = self.count(product)
        useful = typical(span(product.nest.axes)) / max(count * self.rows * self.columns, 1)
        return count >= 0.7 * processors and useful >= 0.7


LARGE, SMALL = Tile(128, 128, 8, 8), Tile(32, 32, 2, 2)
MEDIUM = (Tile(64, 64, 4, 4), Tile(128, 32, 4, 4))


def fills(product: Product, processors: int) -> bool:
    return any(tile.fills(product, processors) for tile in MEDIUM)


def _choose(product: Product, processors: int) -> Tile:
    tiles = (LARGE, *MEDIUM) if product.sum.dtype.itemsize <= 4 else MEDIUM
    # Sizes that are not known may be far above the typical ones, where small tiles cost most.
    unknown = not any(isinstance(span(axes), int) for axes in (product.rows, product.columns))
    fallback = MEDIUM[0] if unknown else SMALL
    return next((tile for tile in tiles if tile.fills(product, processors)), fallback)


class _Side:
    """The path of one factor: from memory to a thread's registers, to shared memory, and back."""

    def __init__(
        self, out: KernelWriter, product: Product, factor: Factor, axes: Axes, first: str, size: int
    ) -> None:
        self.out, self.depth, self.factor = out, product.depth, factor
        self.axes, self.first, self.size = axes, first, size
        self.turns = size * SLAB // THREADS
        self.fetched = out.array("fetched", product.sum.dtype, self.turns)
        # The padding spreads a column over the banks, and keeps the rows aligned.
        self.slab = out.array("slab", product.sum.dtype, SLAB, size + VECTOR, shared=True)

    def _place(self, turn: str) -> tuple[str, str]:
        """The term and the item that a thread moves; neighbours take what is adjacent in memory."""
        flat = f"({turn} * {THREADS} + (int)threadIdx.x)"
        if self.factor.runs_along(self.depth, self.axes):
            return f"{flat} % {SLAB}", f"{flat} / {SLAB}"
        return f"{flat} / {self.size}", f"{flat} % {self.size}"

    def fetch(self, start: str) -> None:
        out, depth = self.out, span(self.depth)
        with out.unrolled(self.turns) as turn:
            term, item = self._place(turn)
            position = out.let("at", f"{start} + {term}")
            out.bind(self.axes, out.clamped(f"{self.first} + {item}", span(self.axes), self.size))
            out.line(f"{self.fetched}[{turn}] = 0;")
            with out.when(f"{position} < {out.index(depth)}"):
                out.bind(self.depth, position)
                out.line(f"{self.fetched}[{turn}] = {out.value(self.factor.value)};")

    def share(self) -> None:
        with self.out.unrolled(self.turns) as turn:
            term, item = self._place(turn)
            self.out.line(f"{self.slab}[{term}][{item}] = {self.fetched}[{turn}];")

    def read(self, term: str, thread: str, count: int) -> str:
        items = self.out.array("items", self.factor.value.dtype, count)
        self.out.line(f"read_tile<{self.size}>({items}, {self.slab}[{term}], {thread});")
        return items


def render(product: Product, processors: int) -> Rendered:
    out, tile = KernelWriter(product.nest), _choose(product, processors)
    rows, columns, depth = span(product.rows), span(product.columns), span(product.depth)
    grid = [span(product.batch), ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)]
    batch, row_tile, column_tile = out.digits("blockIdx.x", grid)
    first_row = out.let("row", f"{row_tile} * {tile.rows}")
    first_column = out.let("column", f"{column_tile} * {tile.columns}")
    across = tile.columns // tile.thread_columns
    y, x = f"threadIdx.x / {across}", f"threadIdx.x % {across}"
    out.bind(product.batch, batch)

    left = _Side(out, product, product.left, product.rows, first_row, tile.rows)
    right = _Side(out, product, product.right, product.columns, first_column, tile.columns)
    outputs = tile.thread_rows * tile.thread_columns
    sums = totals = out.array("sums", product.sum.dtype, outputs)
    if not isinstance(depth, int) or depth > 2 * SUM_BLOCK:
        totals = out.array("totals", product.sum.dtype, outputs)
    out.await_inputs()
    left.fetch("0")
    right.fetch("0")
    with out.loop("0", out.index(depth), SLAB) as start:
        left.share()
        right.share()
        out.line("__syncthreads();")
        left.fetch(f"{start} + {SLAB}")
        right.fetch(f"{start} + {SLAB}")
        with out.unrolled(SLAB) as term:
            items = left.read(term, y, tile.thread_rows), right.read(term, x, tile.thread_columns)
            out.line(f"add_outer_product({sums}, {', '.join(items)});")
        out.line("__syncthreads();")
        if totals != sums:
            end = f"{start} + {SLAB}"
            with out.when(f"({end}) % {SUM_BLOCK} == 0 || {end} >= {out.index(depth)}"):
                out.line(f"move_sums({totals}, {sums});")

    if outputs > MOST_UNROLLED_OUTPUTS:
        # An array that a loop indexes lives in memory, so it must not be the one that accumulates.
        finished = out.array("finished", product.sum.dtype, outputs)
        out.line(f"move_sums({finished}, {totals});")
        totals, outer = finished, out.loop("0", str(tile.thread_rows))
    else:
        outer = out.unrolled(tile.thread_rows)
    with outer as i, out.unrolled(tile.thread_columns) as j:
        row = f"{first_row} + tile_offset<{tile.thread_rows}, {tile.rows}>({y}, {i})"
        column = f"{first_column} + tile_offset<{tile.thread_columns}, {tile.columns}>({x}, {j})"
        with out.when(out.below(row, rows, tile.rows), out.below(column, columns, tile.columns)):
            out.bind(product.rows, row)
            out.bind(product.columns, column)
            out.known[product.sum] = f"{totals}[{i} * {tile.thread_columns} + {j}]"
            out.store_point()
    return out.finish(grid[0] * grid[1] * grid[2], THREADS)
