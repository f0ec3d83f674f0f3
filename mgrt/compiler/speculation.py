"""Which branches are cheaper to compute always, and select from, than to skip."""

from __future__ import annotations

from math import ceil, inf, prod

from mgrt._core.graph import Block, Operator, symbols_in
from mgrt._core.primitive import Kind
from mgrt.ops.primitives import control

LANES = 16
# About what the steps of a real branch cost: its predicates, the skipped kernels and the copies.
MAX_VECTORS = 16
# These can neither fail nor be observed.
_HARMLESS = (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION, Kind.COMPOSITE)


def is_worth_selecting(cond: Operator) -> bool:
    """Whether nothing but the time could show that both branches of a `cond` ran."""
    return _vectors(cond) <= MAX_VECTORS


def _vectors(op: Operator) -> float:
    """Roughly how many vector operations it takes; infinite if it may run only when it is meant."""
    shapes = [value.dims for value in op.outputs]
    shapes += [value.dims for value in op.inputs if op.primitive.kind is Kind.REDUCTION]
    if symbols_in(shapes):
        return inf
    blocks = [item for item in op.attributes if isinstance(item, Block)]
    total: float = 0 if op.primitive.kind is Kind.VIEW else sum(map(_vectors_of, shapes))
    for inner in (inner for block in blocks for inner in block.operators):
        is_harmless = inner.primitive.kind in _HARMLESS or inner.primitive is control.cond
        if total > MAX_VECTORS or not is_harmless or inner.assumptions or inner.dependencies:
            return inf
        total += _vectors(inner)
    return total


def _vectors_of(dims: tuple[int, ...]) -> int:
    return ceil(prod(dims) / LANES)
