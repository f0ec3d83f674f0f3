"""Keeps what the collectives in a branch or a scan have given, as further outputs of that operator.

A gradient computes such a block again, but a collective must never run twice. Outputs that no
gradient reads are dropped by the compiler.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mgrt._core.actions import Exchange
from mgrt._core.graph import Block, Graph, Operator, Value
from mgrt._core.primitive import Composite, Kind
from mgrt._core.sizes import Expr, symbols_of
from mgrt._core.var import Var
from mgrt.ops.primitives import control
from mgrt.ops.primitives.rules import zeros

# recalled(x, kept; exchange): stands for `exchange` of x, which gave `kept`, and has its gradient.
recalled = Composite(
    "recalled",
    lambda x, kept, exchange: kept,
    vjp=lambda grad, x, kept, y, exchange: exchange.gradient(grad, x, y),
)


def is_exchange(op: Operator) -> bool:
    return op.primitive.kind is Kind.HOST and isinstance(op.attributes[0], Exchange)


def exchanged(operators: Sequence[Operator]) -> list[Value]:
    """The outputs of these that hold an exchange's result, unless they also decide its size."""
    found: list[Value] = []
    for op in operators:
        found += op.outputs if is_exchange(op) else kept_by(op).values()
    inner_sizes = set(_defined_sizes(operators)) if found else set()
    return [
        value
        for value in dict.fromkeys(found)
        if not any(symbols_of(dim) & inner_sizes for dim in value.dims)
    ]


def kept_by(op: Operator) -> dict[Value, Value]:
    """For each exchanged value of an operator's blocks, the output that keeps it."""
    if op.primitive not in (control.cond, control.scan):
        return {}
    first = op.attributes[1] if op.primitive is control.scan else 0  # a carry keeps only the last
    return {
        value: op.outputs[block.results.index(value, first)]
        for block in _blocks(op)
        for value in exchanged(block.operators)
        if value in block.results[first:]
    }


def unkept(block: Block, results: Sequence[Value]) -> list[Value]:
    """The results that a block needs besides these."""
    return [value for value in exchanged(block.operators) if value not in results]


def keep_in_branches(graph: Graph, results: dict[Block, list[Value]]) -> None:
    """Extends each branch's results by what any of them keeps, with zeros for that of the other."""
    extras = [(block, value) for block in results for value in unkept(block, results[block])]
    for owner, value in extras:
        for block, values in results.items():
            with graph.tracing(block):
                values.append(value if block is owner else zeros(Var(value)).value)


def _blocks(op: Operator) -> list[Block]:
    return [item for item in op.attributes if isinstance(item, Block)]


def _defined_sizes(operators: Sequence[Operator]) -> Iterator[Expr]:
    for op in operators:
        if op.primitive is control.define_size:
            yield op.attributes[0]
        for block in _blocks(op):
            yield from _defined_sizes(block.operators)
