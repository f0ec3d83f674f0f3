"""A costly term that both a row's reduction and its results need, such as a softmax's exponential.

The reduction leaves each term in the place of its result, from where the last pass takes it.
"""

from __future__ import annotations

from typing import NamedTuple

from mgrt._core.sizes import extent_of, substitute
from mgrt.backends.cpu.ir import Value
from mgrt.backends.cpu.reductions import Accumulator
from mgrt.backends.cpu.schedule import Accumulation
from mgrt.backends.cpu.values import Point, Tile, Values
from mgrt.kernel import scalar
from mgrt.kernel.estimates import operations
from mgrt.kernel.loops import Nest, Store, rewritten
from mgrt.kernel.scalar import Scalar

LEAST_OPERATIONS = 12  # fewer are repeated as fast as they are stored and loaded


class Kept(NamedTuple):
    reduction: Scalar
    term: Store  # what the reduction stores
    again: Scalar  # the same value among the results
    load: Scalar  # and what stands in for it there


def find_kept(nest: Nest) -> Kept | None:
    buffer, position, value = nest.stores[0]
    if any(node.op == "load" and node.attribute.buffer is buffer for node in nest.nodes):
        return None
    for reduction in nest.reductions:
        (term,), (_, axes, guards) = reduction.args, reduction.attribute
        along = [axis for axis in nest.axes if axis not in reduction.axes]
        if guards or term.dtype != buffer.dtype or len(axes) != 1 or len(along) != 1:
            continue
        if any(along[0] in other.axes for other in nest.reductions):
            continue  # then tasks would share the row, and each would store all its terms
        is_costly = operations([term]) >= LEAST_OPERATIONS
        if not is_costly or extent_of(axes[0]) != extent_of(along[0]) or axes[0] not in term.axes:
            continue
        again = rewritten(term, {axes[0]: along[0]})
        if again in scalar.walk([value], into_reductions=False):
            stored = Store(buffer, substitute(position, {along[0]: axes[0]}), term)
            return Kept(reduction, stored, again, scalar.load(buffer, position))
    return None


class KeepingAccumulator(Accumulator):
    def __init__(self, values: Values, kept: Kept, plan: Accumulation) -> None:
        super().__init__(values, kept.reduction, plan)
        self.kept = kept.term
        # The whole term, where a plain sum would fuse its last multiplication.
        self.terms, self.update = (self.kept.value,), self.merge
        self.needed = scalar.walk(self.terms, into_reductions=False)

    def add_term(self, tile: Tile, point: Point, total: Value) -> Value:
        total = super().add_term(tile, point, total)
        self.values.store(self.kept, tile, point)
        return total
