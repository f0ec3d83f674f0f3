"""A product with many outputs, where the time goes in arithmetic.

A block owns a tile of outputs, and each thread a part of it in registers. The factors pass through
shared memory a slab of depth at a time, and the next slab is loaded while this one is multiplied.
"""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.sizes import ceil_div, extent_of
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.expressions import all_of
from mgrt.backends.cuda.finishing import Finish
from mgrt.backends.cuda.geometry import VECTOR, is_wide_load, span
from mgrt.backends.cuda.products import Axes, Factor, Product
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel.estimates import typical

THREADS = 256
SLAB = 16
SUM_BLOCK = 512  # terms after which the running sums are moved into totals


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


LARGE, SMALL = (Tile(128, 128, 8, 8), Tile(128, 64, 8, 4)), Tile(32, 32, 2, 2)
MEDIUM = (Tile(64, 64, 4, 4), Tile(128, 32, 4, 4))


def fills(product: Product, processors: int) -> bool:
    return any(tile.fills(product, processors) for tile in MEDIUM)


def _choose(product: Product, processors: int) -> Tile:
    tiles = (*LARGE, *MEDIUM) if product.sum.dtype.itemsize <= 4 else MEDIUM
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
        self.by_depth = factor.runs_along(self.depth, axes)
        # Neighbouring threads, and the elements of one access, take what is adjacent in memory.
        self.inner = self.depth if self.by_depth else axes
        is_wide = extent_of(self.inner[-1]) % VECTOR == 0 and is_wide_load(
            factor.load, self.inner[-1]
        )
        self.width = VECTOR if is_wide and size * SLAB >= THREADS * VECTOR else 1
        self.turns = size * SLAB // (THREADS * self.width)
        dtype = product.sum.dtype
        self.fetched = out.array("fetched", dtype, self.turns, self.width)
        # The padding spreads a column over the banks, and keeps the rows aligned.
        self.slabs = out.shared("slabs", dtype, 2, SLAB, size + VECTOR)

    def _place(self, turn: str) -> tuple[str, str]:
        """The first term and the first item that a thread moves."""
        flat = f"({turn} * {THREADS} + (int)threadIdx.x) * {self.width}"
        if self.by_depth:
            return f"{flat} % {SLAB}", f"{flat} / {SLAB}"
        return f"{flat} / {self.size}", f"{flat} % {self.size}"

    def fetch(self, start: str) -> None:
        out, depth, value = self.out, span(self.depth), self.factor.value
        with out.unrolled(self.turns) as turn:
            term, item = self._place(turn)
            position = out.let("at", f"{start} + {term}")
            items = 1 if self.by_depth else self.width
            last = span(self.axes)
            out.bind(self.axes, out.clamped(f"{self.first} + {item}", last, self.size, items))
            with out.unrolled(self.width) as step:
                out.line(f"{self.fetched}[{turn}][{step}] = 0;")
            is_static = isinstance(depth, int)
            inside = (
                out.below(position, depth, SLAB)
                if is_static
                else f"{position} < {out.index(depth)}"
            )
            with out.when(inside):
                out.bind(self.depth, position)
                with out.across_vector(self.inner, [value], self.width) as step:
                    out.line(f"{self.fetched}[{turn}][{step}] = {out.value(value)};")

    def share(self, slab: str) -> None:
        with self.out.unrolled(self.turns) as turn, self.out.unrolled(self.width) as step:
            term, item = self._place(turn)
            place = f"[{term} + {step}][{item}]" if self.by_depth else f"[{term}][{item} + {step}]"
            self.out.line(f"{self.slabs}[{slab}]{place} = {self.fetched}[{turn}][{step}];")

    def read(self, slab: str, term: str, thread: str, count: int) -> str:
        items = self.out.array("items", self.factor.value.dtype, count)
        self.out.line(f"read_tile<{self.size}>({items}, {self.slabs}[{slab}][{term}], {thread});")
        return items


def render(product: Product, processors: int) -> Code:
    out, tile = KernelWriter(product.nest), _choose(product, processors)
    rows, columns, depth = span(product.rows), span(product.columns), span(product.depth)
    grid = [span(product.batch), ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)]
    batch, row_tile, column_tile = out.digits(BLOCK, grid)
    first_row = out.let("row", f"{row_tile} * {tile.rows}")
    first_column = out.let("column", f"{column_tile} * {tile.columns}")
    across = tile.columns // tile.thread_columns
    # A warp is 4 threads by 8, so that it reads few different vectors from shared memory.
    band, part, down, along = out.digits("threadIdx.x", [THREADS // across // 4, across // 8, 4, 8])
    y, x = f"{band} * 4 + {down}", f"{part} * 8 + {along}"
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
        # With two slabs in turn, one barrier keeps a slab's writers from its last readers too.
        slab = out.let("slab", f"{start} / {SLAB} % 2", "const int")
        left.share(slab)
        right.share(slab)
        out.line("__syncthreads();")
        with out.when(f"{start} + {SLAB} < {out.index(depth)}"):
            left.fetch(f"{start} + {SLAB}")
            right.fetch(f"{start} + {SLAB}")
        with out.unrolled(SLAB) as term:
            items = left.read(slab, term, y, tile.thread_rows)
            others = right.read(slab, term, x, tile.thread_columns)
            out.line(f"add_outer_product({sums}, {items}, {others});")
        if totals != sums:
            end = f"{start} + {SLAB}"
            with out.when(f"({end}) % {SUM_BLOCK} == 0 || {end} >= {out.index(depth)}"):
                out.line(f"move_sums({totals}, {sums});")

    width = min(tile.thread_columns, VECTOR)
    width = width if extent_of(product.columns[-1]) % width == 0 else 1

    def move(turn: str) -> str:
        i, j = (f"{turn} * {width} {operator} {tile.thread_columns}" for operator in "/%")
        row = f"{first_row} + tile_offset<{tile.thread_rows}, {tile.rows}>({y}, {i})"
        column = f"{first_column} + tile_offset<{tile.thread_columns}, {tile.columns}>({x}, {j})"
        out.bind(product.rows, out.clamped(row, rows, tile.rows))
        out.bind(product.columns, out.clamped(column, columns, tile.columns, width))
        return all_of([out.below(row, rows, tile.rows), out.below(column, columns, tile.columns)])

    finish = Finish(out, product.nest.stores, product.columns, width, outputs // width, move)
    finish.store_sums(product.sum, lambda step: f"{totals}[{step}]")
    return out.finish(grid[0] * grid[1] * grid[2], THREADS)
