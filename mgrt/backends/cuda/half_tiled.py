"""A product of half types with many outputs, on the tensor cores, with sums in float32.

A block loads each fragment once, and its warps share them through shared memory. The next stage of
the depth is loaded while this one is multiplied. A lane finishes the sums that it holds.
"""

from __future__ import annotations

from mgrt._core.sizes import extent_of
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.expressions import all_of
from mgrt.backends.cuda.finishing import Finish
from mgrt.backends.cuda.fragments import (
    RUN,
    SLAB,
    UNIT,
    Tile,
    add_products,
    fragment,
    has_whole_fragments,
)
from mgrt.backends.cuda.geometry import SHARED_BYTES, VECTOR, WARP, span
from mgrt.backends.cuda.products import Axes, Product
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import scalar

# These leave no registers for fragments that come in pieces.
LARGEST = (Tile(4, 4, 2, 2), Tile(4, 4, 4, 1))
TILES = (Tile(4, 2, 2, 2), Tile(2, 2, 2, 2), Tile(2, 2, 4, 1), Tile(2, 1, 4, 1))


def _choose(product: Product, processors: int) -> Tile:
    """The largest tile that fills the device."""
    is_whole = all(has_whole_fragments(x, product.depth) for x in (product.left, product.right))
    snug = [tile for tile in (*(LARGEST if is_whole else ()), *TILES) if tile.is_snug(product)]
    return next((tile for tile in snug if tile.count(product) >= 0.9 * processors), snug[-1])


def _slabs_in_a_stage(tile: Tile) -> int:
    """Two make whole cache lines, and halve the barriers. Two stages of halves must fit."""
    return 2 if 2 * (tile.height + tile.breadth) * 2 * SLAB * 2 <= SHARED_BYTES else 1


class _Side:
    """The path of one factor: from memory to a thread's registers, to shared memory, and back."""

    def __init__(
        self, out: KernelWriter, product: Product, tile: Tile, axes: Axes, first: str, size: int
    ) -> None:
        self.out, self.depth = out, product.depth
        self.axes, self.first, self.size = axes, first, size
        self.factor = product.left if axes == product.rows else product.right
        self.terms, self.threads = _slabs_in_a_stage(tile) * SLAB, tile.threads
        self.turns = size * self.terms // (RUN * tile.threads)
        self.fetched = out.fresh("fetched")
        out.line(f"Fragment {self.fetched}[{self.turns}];")
        self.stages = out.shared("stages", scalar.UINT16, 2, size * self.terms)

    def _place(self, turn: str) -> tuple[str, str]:
        """The item and the run of terms that a thread moves: its neighbours' are next in memory."""
        thread, runs = "(int)threadIdx.x", self.terms // RUN
        if self.factor.runs_along(self.depth, self.axes):
            return f"{turn} * {self.threads // runs} + {thread} / {runs}", f"{thread} % {runs}"
        flat = f"({turn} * {self.threads} + {thread})"
        return f"{flat} % {self.size}", f"{flat} / {self.size}"

    def _address(self, stage: str, item: str, run: str) -> str:
        return f"staged_fragment<{self.size}>({self.stages}[{stage}], {item}, {run})"

    def fetch(self, start: str) -> None:
        """Past an edge, items repeat and terms are zero."""
        out, length = self.out, span(self.depth)
        with out.unrolled(self.turns) as turn:
            item, run = self._place(turn)
            term = out.let("term", f"{start} + {run} * {RUN}")
            out.bind(self.axes, out.clamped(f"{self.first} + {item}", span(self.axes), self.size))
            value = fragment(out, self.factor, self.depth, term, self.terms)
            is_there = out.below(term, length, self.terms)
            out.line(f"{self.fetched}[{turn}] = {is_there} ? ({value}) : Fragment{{}};")

    def share(self, stage: str) -> None:
        with self.out.unrolled(self.turns) as turn:
            self.out.line(f"*{self._address(stage, *self._place(turn))} = {self.fetched}[{turn}];")

    def read(self, stage: str, slab: str, warp: str, units: int, place: str) -> str:
        out, fragments = self.out, self.out.fresh("fragments")
        out.line(f"Fragment {fragments}[{2 * units}];")
        with out.unrolled(2 * units) as which:
            item = f"({warp} * {units} + {which} / 2) * {UNIT} + {place}({which} % 2)"
            address = self._address(stage, item, f"{slab} * {SLAB // RUN} + threadIdx.x % 4")
            out.line(f"{fragments}[{which}] = *{address};")
        return fragments


def render(product: Product, processors: int) -> Code:
    out, tile = KernelWriter(product.nest), _choose(product, processors)
    grid, slabs = tile.grid(product), _slabs_in_a_stage(tile)
    batch, row_tile, column_tile = out.digits(BLOCK, grid)
    row = out.let("row", f"{row_tile} * {tile.height}")
    column = out.let("column", f"{column_tile} * {tile.breadth}")
    down, across = out.digits(f"(int)threadIdx.x / {WARP}", [tile.warps_down, tile.warps_across])
    out.bind(product.batch, batch)

    left = _Side(out, product, tile, product.rows, row, tile.height)
    right = _Side(out, product, tile, product.columns, column, tile.breadth)
    sums = out.array("sums", scalar.FLOAT32, 2 * tile.rows, tile.columns, VECTOR)
    depth, step = out.index(span(product.depth)), slabs * SLAB

    def fetch(start: str) -> None:
        with out.when(f"{start} < {depth}"):
            left.fetch(start)
            right.fetch(start)

    out.await_inputs()
    fetch("0")
    with out.loop("0", depth, step) as start:
        # With two stages in turn, one barrier keeps a stage's writers from its last readers too.
        stage = out.let("stage", f"{start} / {step} % 2", "const int")
        left.share(stage)
        right.share(stage)
        out.line("__syncthreads();")
        fetch(f"{start} + {step}")
        with out.unrolled(slabs) as slab:
            rows = left.read(stage, slab, down, tile.rows, "fragment_row")
            columns = right.read(stage, slab, across, tile.columns, "fragment_column")
            add_products(out, product, sums, rows, columns)
    # A unit of rows at a time, so that its residuals fit in registers before any of it is stored.
    with out.unrolled(tile.rows) as unit:
        top = f"{row} + ({down} * {tile.rows} + {unit}) * {UNIT}"
        start = f"{column} + {across} * {tile.columns * UNIT}"
        _finish(out, product, tile, f"({sums} + 2 * {unit})", top, start)
    return out.finish(grid[0] * grid[1] * grid[2], tile.threads)


def _finish(
    out: KernelWriter, product: Product, tile: Tile, sums: str, top: str, start: str
) -> None:
    """Store a lane's two rows of a warp's units, from a first row and column."""
    rows, columns, extents = span(product.rows), span(product.columns), [2, tile.columns, VECTOR]
    width = VECTOR if extent_of(product.columns[-1]) % VECTOR == 0 else 1

    def move(turn: str) -> str:
        which, unit, within = out.digits(f"{turn} * {width}", extents)
        row = out.let("row", f"{top} + fragment_row({which})")
        column = out.let("column", f"{start} + {unit} * {UNIT} + threadIdx.x % 4 * 4 + {within}")
        out.bind(product.rows, out.clamped(row, rows, tile.height))
        out.bind(product.columns, out.clamped(column, columns, tile.breadth, width))
        return all_of([out.below(row, rows, tile.height), out.below(column, columns, tile.breadth)])

    def sum_at(step: str) -> str:
        return sums + "".join(f"[{digit}]" for digit in out.digits(step, extents))

    count = 2 * tile.columns * VECTOR // width
    finish = Finish(out, product.nest.stores, product.columns, width, count, move)
    finish.store_sums(product.sum, sum_at)
