"""Whether a product's blocks should make their own rows, as after a layer norm.

Every block across the product repeats that work, which pays only where it is less than a launch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mgrt.backends.cuda import fragments, half_skinny, skinny, tiled
from mgrt.backends.cuda.code import Code
from mgrt.backends.cuda.geometry import SHARED_BYTES, span
from mgrt.backends.cuda.products import Product, find_product
from mgrt.backends.cuda.staging import lanes_for, made_rows, reads_by_row
from mgrt.kernel.chains import Chain
from mgrt.kernel.estimates import length_of
from mgrt.kernel.loops import Nest

MOST_ELEMENTS = 32  # that a thread makes
MOST_OPERATIONS = 1536  # that it does for them


def plan(chain: Chain, processors: int, has_tensor_cores: bool) -> Callable[[], Code] | None:
    first, last = chain.stages
    product = find_product(last)
    if product is None or not _makes_left_rows(first, product):
        return None
    length = length_of(*product.depth)
    row_bytes = length * first.stores[0].buffer.dtype.itemsize
    if has_tensor_cores and fragments.suits(product):
        if (tile := half_skinny.choose(product, processors, row_bytes)) is None:
            return None
        height, threads, used = tile.height, tile.threads, tile.shared_bytes
        is_possible = tile.count(product) <= processors
        render = partial(half_skinny.render, chain, product, tile, first)
    elif skinny.suits(product) and not tiled.fills(product, processors):
        shape = skinny.choose(product, processors)
        height, threads, used = shape.height, shape.threads, shape.threads * 8
        is_possible = skinny.keeps_rows_together(product, shape, processors)
        render = partial(skinny.render, chain, product, shape, first)
    else:
        return None
    if not is_possible or height > threads:
        return None
    elements = length / lanes_for(height, threads)
    is_light = elements <= MOST_ELEMENTS and elements * len(first.nodes) <= MOST_OPERATIONS
    return render if is_light and used + height * row_bytes <= SHARED_BYTES else None


def _makes_left_rows(first: Nest, product: Product) -> bool:
    length, buffer = length_of(*product.depth), first.stores[0].buffer
    axes = made_rows(first, length) if length == span(product.depth) else None
    return (
        axes is not None
        and product.left.load.attribute.buffer is buffer
        and product.right.load.attribute.buffer is not buffer
        and reads_by_row(product.nest, buffer, product.batch + product.rows, length)
        and span(axes) == span(product.batch + product.rows)
        and all(node.axes.issubset(axes) for node in first.reductions)
    )
