"""A product with few outputs, where the time goes in waiting for memory.

A group of lanes owns a small tile of outputs and splits its depth, so the whole device has loads
in flight at once. Constant weights are in registers before the kernel waits for the one before it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import NamedTuple

from mgrt._core.sizes import ceil_div, extent_of
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.expressions import all_of, value_type
from mgrt.backends.cuda.geometry import VECTOR, WARP, is_wide_load, span
from mgrt.backends.cuda.products import Axes, Factor, Product
from mgrt.backends.cuda.staging import Prologue
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import power_of_two, typical
from mgrt.kernel.loops import Nest

WARPS = 8  # in a block
TILES = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4), (4, 8))
TERMS = 12  # for each lane and output, where the depth allows
MOST_TERMS = 32
WEIGHT_BYTES = 384  # of each lane's registers
MOST_PASSES = 16
PAIRED_TILES = 2  # neighbouring groups take this many tiles of rows, and share their weights in L1


class Shape(NamedTuple):
    rows: int  # of a tile
    columns: int
    lanes: int  # in a group: a power of two, or whole warps
    width: int  # neighbouring terms that a lane takes
    steps: int  # times that it does so
    paired: int  # tiles of rows that neighbouring groups take
    passes: int = 1  # times that they do so, with the same weights

    @property
    def height(self) -> int:
        return self.rows * self.paired * self.passes

    @property
    def groups(self) -> int:
        """How many a block has."""
        return WARPS * WARP // self.lanes

    @property
    def threads(self) -> int:
        return self.groups * self.lanes

    def grid(self, product: Product) -> list[Dim]:
        rows, columns = span(product.rows), span(product.columns)
        tiles = [ceil_div(rows, self.height), ceil_div(columns, self.columns)]
        return [span(product.batch), *tiles, self.paired]

    @property
    def outputs(self) -> int:
        return self.rows * self.columns

    @property
    def lanes_in_warp(self) -> int:
        return min(self.lanes, WARP)

    @property
    def kept(self) -> int:
        """How many outputs a lane finishes."""
        return max(self.outputs // self.lanes_in_warp, 1)


def suits(product: Product) -> bool:
    depth = span(product.depth)
    if not isinstance(depth, int) or depth > WARPS * WARP * MOST_TERMS:
        return False
    # With one row nothing is reused, so reading the other side against its grain cannot pay.
    return bool(product.rows) or product.right.runs_along(product.depth, product.columns)


def choose(product: Product, processors: int) -> Shape:
    """The smallest tile, and then the most lanes, with which one wave of blocks does it all."""
    batch, rows, columns, depth = (
        typical(span(axes))
        for axes in (product.batch, product.rows, product.columns, product.depth)
    )
    width = VECTOR if extent_of(product.depth[-1]) % VECTOR == 0 else 1
    warps = min(ceil(depth / (WARP * TERMS)), WARPS)
    most_lanes = min(power_of_two(depth // width), WARP) if warps == 1 else warps * WARP
    fewer_lanes = [n for n in (16, 8, 4, 2, 1) if n < most_lanes and n * TERMS >= depth]
    options = [(tile, most_lanes) for tile in TILES] + [(TILES[-1], n) for n in fewer_lanes]
    for (height, breadth), lanes in options:
        steps = ceil(depth / (lanes * width))
        fitting = max(WEIGHT_BYTES // (steps * width * product.sum.dtype.itemsize), 1)
        breadth = min(breadth, power_of_two(columns), power_of_two(fitting + 1) // 2)
        height = min(height, power_of_two(rows))
        shape = Shape(height, breadth, lanes, width, steps, PAIRED_TILES if rows > height else 1)
        groups = batch * ceil(rows / shape.rows) * ceil(columns / shape.columns)
        if groups <= shape.groups * processors * 1.1:
            return shape
    # Fewer blocks that keep their weights are better than several waves that each load them.
    row_tiles = ceil(rows / shape.height)
    at_once = processors * shape.groups // ceil(groups / row_tiles)
    passes = ceil(row_tiles / max(at_once, 1))
    return shape._replace(passes=min(passes, MOST_PASSES))


def keeps_rows_together(product: Product, shape: Shape, processors: int) -> bool:
    """Whether all the groups of each block have the same rows, in about one wave of blocks."""
    batch, down, across, paired = shape.grid(product)
    blocks = typical(batch * down * across * paired) / shape.groups
    return across * paired % shape.groups == 0 and blocks <= 2 * processors and shape.passes == 1


def render(nest: Nest, product: Product, shape: Shape, first: Nest | None = None) -> Code:
    """`nest` is the product's own, or a chain in which `first` makes the rows of its left side."""
    out, grid, paired = KernelWriter(nest), shape.grid(product), shape.paired
    rows, columns = span(product.rows), span(product.columns)
    groups, per_block = grid[0] * grid[1] * grid[2] * paired, shape.groups

    lane = out.let("lane", f"threadIdx.x % {shape.lanes}")
    group = out.let("group", f"(Index){BLOCK} * {per_block} + threadIdx.x / {shape.lanes}")
    # Whatever lies past an edge repeats the last item, and stores nothing.
    batch, pair, column_tile, in_pair = out.digits(out.clamped(group, groups, per_block), grid)
    first_row = out.let("row", f"{pair} * {shape.height} + {in_pair} * {shape.rows}", "Index")
    first_column = out.let("column", f"{column_tile} * {shape.columns}")
    out.bind(product.batch, batch)
    slot = out.let("slot", f"{lane} % {WARP} * {shape.outputs} / {shape.lanes_in_warp}")
    copies = max(shape.lanes_in_warp // shape.outputs, 1)
    is_writer = all_of(
        [f"{lane} < {WARP} && {lane} % {copies} == 0", out.below(group, groups, per_block)]
    )

    def bind_output(turn: str) -> str:
        """Move to one of the lane's outputs, and say whether it is to be stored."""
        row = out.let("row", f"{first_row} + ({slot} + {turn}) / {shape.columns}")
        column = out.let("column", f"{first_column} + ({slot} + {turn}) % {shape.columns}")
        out.bind(product.rows, row)
        out.bind(product.columns, column)
        within = (
            out.below(row, rows, shape.height),
            out.below(column, columns, shape.columns),
        )
        return all_of([is_writer, *within])

    def fetch(side: Factor, axes: Axes, first: str, count: int, multiple: int) -> str:
        terms = out.array("terms", product.sum.dtype, shape.steps * shape.width, count)
        run = _run_of_items(side, axes, count)
        with out.unrolled(count // run) as turn:
            item = f"{turn} * {run}"
            out.bind(axes, out.clamped(f"{first} + {item}", span(axes), multiple, run))
            with (
                _lanes_terms(out, product, shape, side, lane) as term,
                out.across_vector(axes, [side.value], run) as within,
            ):
                out.line(f"{terms}[{term}][{item} + {within}] = {out.value(side.value)};")
        return terms

    early = bool(product.right.load.attribute.buffer.constant)
    top = f"{pair} * {shape.height}"
    prologue = first and Prologue(out, first, product, batch, top, shape.height, shape.threads)
    if not early:
        out.await_inputs()
    right = fetch(product.right, product.columns, first_column, shape.columns, shape.columns)
    if shape.kept == shape.passes == 1:
        _prefetch_epilogue(out, product, bind_output("0"), constants_only=True)
    if early:
        out.await_inputs()
    if prologue:
        prologue.run(is_keeper=f"{BLOCK} % {out.index(grid[2] * paired // per_block)} == 0")
    with out.loop("0", str(shape.passes)) if shape.passes > 1 else out.block(""):
        left = fetch(product.left, product.rows, first_row, shape.rows, shape.height)
        if shape.kept == 1:
            early_values = dict(out.known)
            is_stored = bind_output("0")
            out.known.update(early_values)
            _prefetch_epilogue(out, product, is_stored, constants_only=False)
        sums = _multiply(out, product, shape, left, right, lane)
        with (
            out.unrolled(shape.kept) as turn,
            out.when(is_stored if shape.kept == 1 else bind_output(turn)),
        ):
            out.known[product.sum] = f"{sums}[{turn}]"
            out.store_point(product.nest.stores)
        if shape.passes > 1:
            out.line(f"{first_row} += {shape.rows * paired};")
            if shape.lanes > WARP:
                out.line("__syncthreads();")
    return out.finish(ceil_div(groups, per_block), shape.threads)


def _run_of_items(side: Factor, axes: Axes, count: int) -> int:
    """How many of a tile's rows or columns one load brings, where they are neighbours in memory.

    Each lane is then on a cache line of its own, and a load takes a turn of the cache for each.
    """
    runs = (n for n in (VECTOR, 2) if n <= count and extent_of(axes[-1]) % n == 0)
    return next((n for n in runs if is_wide_load(side.load, axes[-1], n)), 1)


@contextmanager
def _lanes_terms(
    out: KernelWriter, product: Product, shape: Shape, side: Factor, lane: str
) -> Iterator[str]:
    """Each of a lane's terms, by its number."""
    with out.unrolled(shape.steps) as step:
        position = out.let("at", f"({step} * {shape.lanes} + {lane}) * {shape.width}")
        with out.when(out.below(position, span(product.depth), shape.lanes * shape.width)):
            out.bind(product.depth, position)
            with out.across_vector(product.depth, [side.value], shape.width) as within:
                yield f"{step} * {shape.width} + {within}"


def _prefetch_epilogue(
    out: KernelWriter, product: Product, is_stored: str, constants_only: bool
) -> None:
    """Load biases and residuals now, so that their latency passes with that of the factors."""
    values = (store.value for store in product.nest.stores)
    for node in scalar.walk(values, out.known, into_reductions=False):
        if (
            node.op != "load"
            or node.args
            or (constants_only and not node.attribute.buffer.constant)
        ):
            continue
        early = out.let("early", "0", value_type(node.dtype))
        with out.when(is_stored):
            out.line(f"{early} = {out.value(node)};")
        out.known[node] = early


def _multiply(
    out: KernelWriter, product: Product, shape: Shape, left: str, right: str, lane: str
) -> str:
    """An array that, in a group's first warp, starts with the lane's finished sums."""
    dtype = product.sum.dtype
    sums = out.array("sums", dtype, shape.outputs)
    with out.unrolled(shape.steps * shape.width) as term:
        out.line(f"add_outer_product({sums}, {left}[{term}], {right}[{term}]);")
    out.line(f"scatter_sums<{shape.lanes_in_warp}, {shape.outputs}>({sums});")
    if shape.lanes > WARP:
        partials = out.shared("partials", dtype, WARPS * WARP)
        out.line(f"{partials}[threadIdx.x] = {sums}[0];")
        out.line("__syncthreads();")
        with out.when(f"{lane} < {WARP}"), out.unrolled(shape.lanes // WARP - 1) as warp:
            out.line(f"{sums}[0] += {partials}[threadIdx.x + ({warp} + 1) * {WARP}];")
    return sums
