"""A product of half types with few outputs, on the tensor cores, with sums in float32.

Lanes load their fragments straight from memory. A block's warps split the depth, and constant
weights are in registers before the wait. The sums meet in shared memory, where each thread takes
four to finish.
"""

from __future__ import annotations

from math import ceil

from mgrt._core.sizes import ceil_div, extent_of
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.expressions import all_of
from mgrt.backends.cuda.finishing import Finish
from mgrt.backends.cuda.fragments import RUN, SLAB, UNIT, Tile, add_products, fragment, is_gathered
from mgrt.backends.cuda.geometry import SHARED_BYTES, VECTOR, WARP, span
from mgrt.backends.cuda.products import Axes, Factor, Product
from mgrt.backends.cuda.staging import Prologue
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import scalar
from mgrt.kernel.estimates import typical
from mgrt.kernel.loops import Nest

LEAST_WARPS, MOST_WARPS = 6, 12
STAGING_WARPS = 8  # the least in a block that makes its own rows
MOST_HELD = 12  # units times steps of weights in a warp's registers; each takes 8 of a lane's
# Units down and across a block whose warps split the depth, by size.
SMALL_BLOCKS = ((1, 1), (1, 2), (1, 3), (1, 4), (1, 6), (1, 8), (2, 4), (2, 6), (2, 8))
GATHERING = Tile(1, 4, 2, 1, 1)  # for rows that are read term by term: no two warps read the same


def choose(product: Product, processors: int, staged_row_bytes: int = 0) -> Tile | None:
    """The smallest block with which one wave does it all. None if `half_tiled` is better."""
    slabs = ceil(typical(span(product.depth)) / SLAB)
    for down, across in SMALL_BLOCKS:
        warps_across = 1 if across <= 4 else 2
        tile = Tile(down, across // warps_across, 1, warps_across, 1)
        room = (SHARED_BYTES - tile.height * staged_row_bytes) // tile.shared_bytes
        if tile.is_snug(product) and tile.count(product) <= processors and room > 0:
            most = min(MOST_WARPS // warps_across, room, slabs)
            warps = STAGING_WARPS if staged_row_bytes else LEAST_WARPS
            wanted = max(warps // warps_across, ceil(tile.columns * slabs / MOST_HELD))
            even = (n for n in range(wanted, most + 1) if slabs % n == 0)
            return tile._replace(warps_deep=next(even, ceil(slabs / ceil(slabs / most))))
    gathers = is_gathered(product.left, product.depth) and GATHERING.is_snug(product)
    return GATHERING if gathers else None


def render(nest: Nest, product: Product, tile: Tile, first: Nest | None = None) -> Code:
    """`nest` is the product's own, or a chain in which `first` makes the rows of its left side."""
    out, grid = KernelWriter(nest), tile.grid(product)
    batch, row_tile, column_tile = out.digits(BLOCK, grid)
    row = out.let("row", f"{row_tile} * {tile.height}")
    block = Block(out, product, tile, batch, row, f"{column_tile} * {tile.breadth}")
    is_early = bool(product.right.load.attribute.buffer.constant)
    if is_early:
        block.hold_right()
    prologue = first and Prologue(out, first, product, batch, row, tile.height, tile.threads)
    out.await_inputs()
    if not is_early:
        block.hold_right()
    if prologue:
        prologue.run(is_keeper=f"{column_tile} == 0")
    block.run()
    return out.finish(grid[0] * grid[1] * grid[2], tile.threads)


class Block:
    """A block's tile, from a first row and column. Making it loads the epilogue's constants."""

    def __init__(
        self, out: KernelWriter, product: Product, tile: Tile, batch: str, row: str, column: str
    ) -> None:
        self.out, self.product, self.tile = out, product, tile
        self.batch, self.row, self.column = batch, row, column
        warp = f"(int)threadIdx.x / {WARP}"
        extents = [tile.warps_down, tile.warps_across, tile.warps_deep]
        self.down, self.across, self.deep = out.digits(warp, extents)
        self.steps = ceil_div(span(product.depth), SLAB * tile.warps_deep)
        self.held: str | None = None
        self.quads = tile.height * tile.breadth // VECTOR
        self.width = VECTOR if extent_of(product.columns[-1]) % VECTOR == 0 else 1
        turns = ceil(self.quads * VECTOR / (self.width * tile.threads))
        stores = product.nest.stores
        self.finish = Finish(out, stores, product.columns, self.width, turns, self._move)

    def hold_right(self) -> None:
        """Load all of a warp's right side now, if it fits in registers."""
        out, steps = self.out, self.steps
        if isinstance(steps, int) and steps * self.tile.columns <= MOST_HELD:
            self.held = out.fresh("held")
            out.line(f"Fragment {self.held}[{steps}][{2 * self.tile.columns}];")
            with out.unrolled(steps) as step:
                self._fetch_right(f"{self.held}[{step}]", step)

    def run(self) -> None:
        out, tile, product = self.out, self.tile, self.product
        self.finish.load_inputs()
        sums = out.array("sums", scalar.FLOAT32, 2 * tile.rows, tile.columns, VECTOR)
        steps = (
            out.unrolled(self.steps) if self.held else out.loop("0", out.index(self.steps), 1, 2)
        )
        with steps as step:
            left, right = out.fresh("left"), f"{self.held}[{step}]"
            out.line(f"Fragment {left}[{2 * tile.rows}];")
            first = f"{self.row} + {self.down} * {tile.rows * UNIT}"
            self._fetch(left, step, product.left, product.rows, first)
            if not self.held:
                right = out.fresh("right")
                out.line(f"Fragment {right}[{2 * tile.columns}];")
                self._fetch_right(right, step)
            add_products(out, product, sums, left, right)
        self._finish(sums)

    def _fetch_right(self, target: str, step: str) -> None:
        first = f"{self.column} + {self.across} * {self.tile.columns * UNIT}"
        self._fetch(target, step, self.product.right, self.product.columns, first)

    def _fetch(self, target: str, step: str, side: Factor, axes: Axes, first: str) -> None:
        """Load a lane's fragments of one step. Past an edge, items repeat and terms are zero."""
        out, tile, depth = self.out, self.tile, self.product.depth
        units, size, place = (
            (tile.rows, tile.height, "fragment_row")
            if axes == self.product.rows
            else (tile.columns, tile.breadth, "fragment_column")
        )
        slab = f"{self.deep} * {out.index(self.steps)} + {step}"
        term = out.let("term", f"({slab}) * {SLAB} + threadIdx.x % 4 * {RUN}")
        length, whole = span(depth), SLAB * tile.warps_deep
        with out.unrolled(2 * units) as item:
            out.bind(self.product.batch, self.batch)
            at = f"{first} + {item} / 2 * {UNIT} + {place}({item} % 2)"
            out.bind(axes, out.clamped(at, span(axes), size))
            value = fragment(out, side, depth, term, whole)
            is_there = out.below(term, length, whole)
            out.line(f"{target}[{item}] = {is_there} ? ({value}) : Fragment{{}};")

    def _sum_index(self, turn: str) -> str:
        return f"({turn} * {self.tile.threads} + (int)threadIdx.x) * {self.width}"

    def _move(self, turn: str) -> str:
        """The sums lie as the lanes hold them: [rows / 8][columns / 16][row][column]."""
        out, tile, product = self.out, self.tile, self.product
        rows, columns, total = span(product.rows), span(product.columns), self.quads * VECTOR
        at, step = out.let("at", self._sum_index(turn)), self.width * tile.threads
        extents = [tile.height // 8, tile.breadth // UNIT, 8, UNIT]
        band, unit, row, column = out.digits(out.clamped(at, total, step, self.width), extents)
        row = out.let("row", f"{self.row} + {band} * 8 + {row}")
        column = out.let("column", f"{self.column} + {unit} * {UNIT} + {column}")
        out.bind(product.batch, self.batch)
        out.bind(product.rows, out.clamped(row, rows, tile.height))
        out.bind(product.columns, out.clamped(column, columns, tile.breadth, self.width))
        within = out.below(row, rows, tile.height), out.below(column, columns, tile.breadth)
        return all_of([out.below(at, total, step), *within])

    def _finish(self, sums: str) -> None:
        out, tile, width = self.out, self.tile, self.width
        parts = out.shared("parts", scalar.FLOAT32, tile.warps_deep, self.quads * 4)
        with out.unrolled(2 * tile.rows) as i, out.unrolled(tile.columns) as j:
            band = f"{self.down} * {2 * tile.rows} + {i}"
            unit = f"({band}) * {tile.breadth // UNIT} + {self.across} * {tile.columns} + {j}"
            address = f"&{parts}[{self.deep}][(({unit}) * {WARP} + threadIdx.x % {WARP}) * 4]"
            out.line(f"store_vector(load_vector<4>({sums}[{i}][{j}], false), {address}, true);")
        out.line("__syncthreads();")
        with self.finish.turns() as turn:
            total = out.array("total", scalar.FLOAT32, width)
            with out.unrolled(tile.warps_deep) as part:
                address = f"&{parts}[{part}][{self._sum_index(turn)}]"
                out.line(f"add_vector({total}, load_vector<{width}>({address}, true));")
            self.finish.store(turn, {self.product.sum: total})
