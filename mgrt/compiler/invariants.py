"""Moving work that is the same in every round of a loop to before the loop."""

from __future__ import annotations

from dataclasses import dataclass, field

from mgrt._core.actions import DefineSize, Loop, Next, Require
from mgrt._core.graph import symbols_in
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.sizes import Expr, product
from mgrt.compiler.flow import Flow, Node
from mgrt.kernel.estimates import typical

# None of these checks its operands, so it does no harm if the loop makes no round.
_MOVABLE = (Kind.ELEMENTWISE, Kind.VIEW, Kind.REDUCTION, Kind.CONTRACTION)


@dataclass
class _OpenLoop:
    start: Node
    varying: set[Node]
    symbols: set[Expr]  # sizes that change from round to round, or that only the body checks
    body: list[Node] = field(default_factory=list)

    def can_move(self, node: Node) -> bool:
        if node.primitive is CONSTANT:
            return True
        if node.kind not in _MOVABLE or node.predicate is not None:
            return False
        if not self.varying.isdisjoint(node.inputs):
            return False
        # A broadcast is cheaper to repeat where it is read than to store.
        largest = max((typical(product(x.dims)) for x in node.inputs), default=0)
        grows = node.kind == Kind.ELEMENTWISE and typical(product(node.dims)) > largest
        sizes = (node.dims, node.attributes, *(x.dims for x in node.inputs))
        return not grows and self.symbols.isdisjoint(symbols_in(sizes))


def drop_idle_carries(flow: Flow) -> None:
    """What a loop only hands on is its first value throughout. Exporters pass weights that way."""
    starts: list[Node] = []
    first_values: dict[Node, Node] = {}
    for node in (node for node in flow.nodes if node.kind == Kind.HOST):
        (cut,) = node.attributes
        if isinstance(cut.action, Loop):
            starts.append(node)
        elif isinstance(cut.action, Next):
            start, carries = starts.pop(), [*cut.carries]
            is_while = cut.index is None  # and its first carry is the condition
            for at in reversed(range(is_while, len(carries))):
                if node.inputs[len(cut.outputs) + at] is carries[at]:
                    del node.inputs[len(cut.outputs) + at]
                    first_values[carries.pop(at)] = start.inputs.pop(at)
            cut.carries = start.attributes[0].carries = carries

    def source(node: Node) -> Node:
        while node in first_values:
            node = first_values[node]
        return node

    if first_values:
        flow.replace(source)


def hoist_invariants(flow: Flow) -> None:
    nodes: list[Node] = []
    loops: list[_OpenLoop] = []

    def add(node: Node) -> None:
        for depth, loop in reversed([*enumerate(loops, 1)]):
            if not loop.can_move(node):
                loop.body.append(node)
                for enclosing in loops[:depth]:
                    enclosing.varying.add(node)
                return
            if node.primitive is not CONSTANT:
                node.predicate = loop.start.predicate
        nodes.append(node)

    for node in flow.nodes:
        cut = node.attributes[0] if node.kind == Kind.HOST else None
        match cut and cut.action:
            case Loop(index):
                assert cut is not None
                loops.append(_OpenLoop(node, {*cut.carries}, set(symbols_in(index))))
                continue
            case DefineSize(symbol):
                for loop in loops:
                    loop.symbols.add(symbol)
            case Require(_, symbols):
                for loop in loops:
                    loop.symbols.update(symbols)
        add(node)
        if cut is not None and isinstance(cut.action, Next):
            done = loops.pop()
            (loops[-1].body if loops else nodes).extend([done.start, *done.body])
    flow.nodes = nodes
