"""A product with one row, computed inside the elementwise work that reads it.

Such a product reuses no weight, so it loses nothing if a group of lanes sums just the columns that
one point needs: the four gates of a unit of an LSTM, say. The chain then becomes a plain nest.
"""

from __future__ import annotations

from mgrt._core.sizes import extent_of
from mgrt.backends.cuda.geometry import digits_of, span
from mgrt.backends.cuda.products import find_product
from mgrt.kernel import Dim
from mgrt.kernel.chains import Chain
from mgrt.kernel.loops import Nest, row_major
from mgrt.kernel.scalar import Scalar

MOST_COLUMNS = 8  # for one point
MOST_REPEATED = 8  # operations of a first stage, which each term does again


def inline(chain: Chain) -> Nest | None:
    """The last stage with the others inside it, if they are a product and maybe its operand."""
    *firsts, middle, last = chain.stages
    product = find_product(middle)
    if not product or product.rows or not product.right.runs_along(product.depth, product.columns):
        return None
    if last.reductions or not all(link.is_private for link in chain.links[:-1]):
        return None
    columns = len(_loads_of(middle, last))
    if columns > MOST_COLUMNS or columns * span(last.axes) != span(middle.axes):
        return None
    if any(first.reductions or len(first.nodes) > MOST_REPEATED for first in firsts):
        return None
    for stage in (middle, *firsts):
        if (substituted := _substitute(stage, last)) is None:
            return None
        last = substituted
    return last


def _loads_of(producer: Nest, reader: Nest) -> list[Scalar]:
    loads = (node for node in reader.nodes if node.op == "load")
    return [load for load in loads if load.attribute.buffer in producer.written]


def _substitute(producer: Nest, reader: Nest) -> Nest | None:
    """The reader, computing what it loaded from a producer of one dense array."""
    (store, *others), axes, loads = producer.stores, producer.axes, _loads_of(producer, reader)
    if others or not axes or store.position != row_major(axes, [extent_of(a) for a in axes]):
        return None
    if any(load.args or load.attribute.guards for load in loads):
        return None
    if any(store.value.op == "procedure" for store in producer.stores + reader.stores):
        return None

    def element(position: Dim) -> Scalar:
        return producer.rewrite(digits_of(position, axes)).stores[0].value

    values = {load: element(load.attribute.position) for load in loads}
    return reader.rewrite(replace=lambda node: values.get(node, node))
