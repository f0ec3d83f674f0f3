"""A product, work along its rows, and a product that sums over those rows, as one kernel.

This is attention, whatever the mask and the scale. A block takes a few queries of one head through
all three stages, and the scores stay in its shared memory.
"""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from mgrt._core.sizes import ceil_div
from mgrt.backends.cuda import fragments
from mgrt.backends.cuda.code import BLOCK, Code
from mgrt.backends.cuda.fragments import UNIT, Tile
from mgrt.backends.cuda.geometry import SHARED_BYTES, WARP, span
from mgrt.backends.cuda.half_skinny import Block
from mgrt.backends.cuda.products import Axes, Product, find_product
from mgrt.backends.cuda.rows import Row
from mgrt.backends.cuda.staging import Stretch, made_rows, reads_by_row
from mgrt.backends.cuda.writer import KernelWriter
from mgrt.kernel.chains import Chain
from mgrt.kernel.estimates import length_of, power_of_two

WARPS = 8
MOST_UNITS = 4  # across a warp's tile
PLAIN_ROWS = 4  # in a block without tensor cores, where a warp takes a row
MOST_PLAIN_TERMS = 2048  # in a row's product; there each row reads the other side for itself


class Plan(NamedTuple):
    scores: Product
    middle_axes: Axes
    mixing: Product
    tiles: tuple[Tile | None, Tile | None]  # of the products that are on the tensor cores


def plan(chain: Chain, has_tensor_cores: bool) -> Plan | None:
    first, middle, last = chain.stages
    scores, mixing = find_product(first), find_product(last)
    if not (scores and mixing and all(link.is_private for link in chain.links[:2])):
        return None
    sides = scores.columns, scores.depth, mixing.columns
    if not all(isinstance(span(axes), int) for axes in sides):
        return None
    length, depth, breadth = (length_of(*axes) for axes in sides)
    axes, weights = made_rows(middle, length), middle.stores[0].buffer
    if not (
        axes is not None
        and made_rows(first, length) == scores.batch + scores.rows
        and reads_by_row(middle, first.stores[0].buffer, axes, length)
        and reads_by_row(last, weights, mixing.batch + mixing.rows, length)
        and mixing.left.load.attribute.buffer is weights
        and first.stores[0].buffer not in last.buffers
        and all(node.axes.issubset(axes) for node in middle.reductions)
        and (span(scores.batch), span(scores.rows)) == (span(mixing.batch), span(mixing.rows))
        and span(axes) == span(scores.batch + scores.rows)
        and scores.batch  # with one matrix, a few blocks would each read all of its weights
    ):
        return None
    if has_tensor_cores and fragments.suits(scores):
        tiles = _tile(scores), _tile(mixing) if fragments.suits(mixing) else None
        used = sum(UNIT * length * each.stores[0].buffer.dtype.itemsize for each in (first, middle))
        used += sum(tile.shared_bytes for tile in tiles if tile)
        is_light = tiles[1] or length * breadth <= 4 * MOST_PLAIN_TERMS
        if is_light and used <= SHARED_BYTES and all(t.columns <= MOST_UNITS for t in tiles if t):
            return Plan(scores, axes, mixing, tiles)
    is_small = length * max(depth, breadth) <= MOST_PLAIN_TERMS and max(length, breadth) <= 8 * WARP
    return Plan(scores, axes, mixing, (None, None)) if is_small else None


def _tile(product: Product) -> Tile:
    """All the columns; the warps that are left over split the depth."""
    units = ceil(length_of(*product.columns) / UNIT)
    across = min(power_of_two(units), WARPS)
    return Tile(1, ceil(units / across), 1, across, WARPS // across)


def render(chain: Chain, plan: Plan) -> Code:
    out, (first, middle, _) = KernelWriter(chain), chain.stages
    height, threads = (UNIT, WARPS * WARP) if plan.tiles[0] else (PLAIN_ROWS, PLAIN_ROWS * WARP)
    count, length = span(plan.scores.rows), length_of(*plan.scores.columns)
    grid = [span(plan.scores.batch), ceil_div(count, height)]
    batch, row_tile = out.digits(BLOCK, grid)
    row = out.let("row", f"{row_tile} * {height}")
    stretch = Stretch(out, batch, count, row, height)
    for stage in (first, middle):
        stretch.hold(stage.stores[0].buffer, length)
    out.await_inputs()

    def start(product: Product, tile: Tile | None) -> Block | Row:
        if tile is None:
            return stretch.share(product.nest, product.batch + product.rows, threads)
        block = Block(out, product, tile, batch, row, "0")
        block.hold_right()
        return block

    scoring, mixing = start(plan.scores, plan.tiles[0]), start(plan.mixing, plan.tiles[1])
    scoring.run()
    for work in (stretch.share(middle, plan.middle_axes, threads), mixing):
        out.line("__syncthreads();")
        work.run()
    return out.finish(grid[0] * grid[1], threads)
