"""Which of a graph's operators have to run, and in which order."""

from __future__ import annotations

import heapq
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from mgrt._core.graph import Block, Graph, Operator, Value, symbols_in
from mgrt._core.primitive import Kind
from mgrt._core.sizes import Expr
from mgrt.ops.primitives.control import Pause, define_size


def needed_operators(
    graph: Graph, block: Block | None, outputs: Iterable[Value], effects: bool = False
) -> list[Operator]:
    """The operators of a block, or of the top level, that `outputs` need, in the order to run in.

    That follows inputs, extra dependencies and dynamic sizes. `effects` adds every host call.
    """
    operators = (graph if block is None else block).operators
    pending = [value.op for value in outputs]
    definers: dict[Expr, list[Operator]] = {}
    for op in operators:
        for step in _host_steps(op) if op.attributes else ():
            if step.primitive is define_size:
                definers.setdefault(step.attributes[0], []).append(op)
            elif effects:
                pending.append(op)
    # What was assumed about a size may protect any later operator that uses it.
    checks: dict[Expr, list[Operator]] = {}
    for op in operators if definers else ():
        for size in definers.keys() & symbols_in(op.assumptions):
            checks.setdefault(size, []).append(op)

    before: dict[Operator, set[Operator]] = {}
    while pending:
        op = pending.pop()
        if op.block is block and op not in before:
            before[op] = {value.op for value in op.inputs}
            for size in definers.keys() & symbols_in(op) if definers else ():
                earlier = (*definers[size], *checks.get(size, ()))
                before[op].update(other for other in earlier if other.id < op.id)
            pending += before[op]
            pending += (value.op for value in op.dependencies)
    if any(op.priority for op in before):
        return _by_priority(before)
    return sorted(before, key=operator.attrgetter("id"))


def _host_steps(op: Operator) -> Iterator[Operator]:
    if op.primitive.kind is Kind.HOST:
        yield op
    for item in op.attributes:
        if isinstance(item, Block):
            for inner in item.operators:
                yield from _host_steps(inner)


def _by_priority(before: dict[Operator, set[Operator]]) -> list[Operator]:
    """Always the smallest priority among the operators that are ready, and then the oldest."""
    after: dict[Operator, list[Operator]] = {op: [] for op in before}
    for op in before:
        before[op] = {earlier for earlier in before[op] if earlier in before}
        for earlier in before[op]:
            after[earlier].append(op)

    pauses = sorted(op.id for op in before if op.attributes and isinstance(op.attributes[0], Pause))

    def entry(op: Operator) -> tuple[int, int, int, Operator]:
        # Nothing passes a pause. Leaves are there from the start, so they must hold nothing up.
        part = bisect_left(pauses, op.id) + bisect_right(pauses, op.id)
        return -1 if op.primitive.kind is Kind.LEAF else part, op.priority, op.id, op

    ready, order = sorted(entry(op) for op in before if not before[op]), []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for op in after[order[-1]]:
            before[op].remove(order[-1])
            if not before[op]:
                heapq.heappush(ready, entry(op))
    return order
