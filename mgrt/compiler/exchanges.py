"""Packs all-reduces into few calls, and moves those of gradients up into the backward pass.

Exchanges that follow one another and do not depend on one another are a batch, if one call gave
them or if a gradient is among them. Nothing moves past any other cut. All is decided from the
traced graph and its actual sizes, before any pass that options affect, so every rank does the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import NamedTuple

from mgrt._core.actions import Exchange
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import INPUT, Kind
from mgrt._core.sizes import product, symbols_of
from mgrt.compiler.flow import Cut, Flow, Node, variable
from mgrt.kernel import Dim, Index
from mgrt.ops.primitives.views import reshape, strided_slice

SMALL_BYTES = 1 << 16  # up to here, a message's latency outweighs the wait for others to fill it
PACK_BYTES = 1 << 18  # a pack that has reached this is sent


class _Member(NamedTuple):
    node: Node
    number: int  # in its batch
    ready: int  # the position after which it can run


def arrange_exchanges(flow: Flow, sizes: SizeContext) -> None:
    """Give each exchange, or each pack of them, its own cut."""
    if any(map(_exchange, flow.nodes)):
        _Arranger(flow, sizes).run()


def _exchange(node: Node) -> Exchange | None:
    call = getattr(node.attributes[0].action, "function", None) if node.kind == Kind.HOST else None
    return call if isinstance(call, Exchange) else None


def _operands(node: Node) -> list[Node]:
    return [*node.inputs, node.predicate] if node.predicate else node.inputs


def _result(node: Node) -> Node:
    result: Node = node.attributes[0].outputs[0]
    return result


def _sizes(y: Node, operands: dict[int, Node]) -> Index:
    """The end of a `Call`. With the numbers in it, ranks that pack in another order disagree."""
    words = [word for number, x in operands.items() for word in (number, len(x.dims), *x.dims)]
    return product(y.dims), sum(product(x.dims) for x in operands.values()), len(words), *words


class _Arranger:
    def __init__(self, flow: Flow, sizes: SizeContext) -> None:
        self.flow, self.sizes = flow, sizes
        self.positions = {node: place for place, node in enumerate(flow.nodes)}
        # What follows each node: others that have moved up, and new ones.
        self.after: dict[int, list[Node]] = {}
        self.moved: set[Node] = set()
        # The backward pass stays as it is. What is computed from its gradients may move.
        self.ready: dict[Node, int] = {}
        self.from_gradients: set[Node] = set()
        for place, node in enumerate(flow.nodes):
            is_gradient = node.origin is not None and node.origin.forward is not None
            if is_gradient or not self.from_gradients.isdisjoint(node.inputs):
                self.from_gradients.add(node)
            stays = is_gradient or node.primitive is INPUT or node.kind == Kind.CONTROL
            earliest = max(map(self.ready.__getitem__, _operands(node)), default=0)
            self.ready[node] = place if stays and node.kind != Kind.HOST else earliest

    def run(self) -> None:
        for floor, calls in list(self.stretches()):
            everything = [node for call in calls for node in call]
            for batch in [everything] if any(map(self.has_gradient, everything)) else calls:
                self.arrange(batch, floor)
                floor = self.positions[batch[-1]]
        nodes: list[Node] = []
        for place, node in enumerate(self.flow.nodes):
            nodes += [] if node in self.moved else [node]
            nodes += self.after.get(place, ())
        self.flow.nodes = nodes

    def has_gradient(self, node: Node) -> bool:
        return node.inputs[0] in self.from_gradients

    def start(self, node: Node) -> int:
        return self.positions[_result(node)]

    def calls(self) -> list[list[Node]]:
        """All cuts. The exchanges that were given together share a list."""
        calls: list[list[Node]] = []
        for node in self.flow.nodes:
            if (call := _exchange(node)) and call.follows and self.can_join(node, calls[-1][0]):
                calls[-1].append(node)
            elif node.kind == Kind.HOST:
                calls.append([node])
        return calls

    def stretches(self) -> Iterator[tuple[int, list[list[Node]]]]:
        """Calls that could all run where the first does, with the position of the cut before."""
        stretch: list[list[Node]] = []
        floor = previous = 0
        for call in self.calls():
            if stretch and not all(self.can_join(node, stretch[0][0]) for node in call):
                yield floor, stretch
                stretch = []
            if _exchange(call[0]):
                floor = floor if stretch else previous
                stretch.append(call)
            previous = self.positions[call[-1]]
        if stretch:
            yield floor, stretch

    def can_join(self, node: Node, first: Node) -> bool:
        calls = _exchange(node), _exchange(first)
        if not all(call and call.packing_key is not None for call in calls):
            return False
        return node.predicate is first.predicate and self.ready[node] < self.start(first)

    def arrange(self, batch: list[Node], floor: int) -> None:
        first = batch[0]
        if (call := _exchange(first)) and call.packing_key is None:
            y = _result(first)
            first.attributes = (Cut(call, _sizes(y, {0: first.inputs[0]}), [y]),)
            return
        latest = self.start(first) - 1
        members = [
            _Member(
                node, number, max(self.ready[node], floor) if self.has_gradient(node) else latest
            )
            for number, node in enumerate(batch)
        ]
        packs = self.packs(sorted(members, key=lambda member: member.ready))
        for pack in sorted(packs, key=lambda pack: pack[-1].ready):
            self.send(pack)

    def packs(self, members: list[_Member]) -> Iterator[list[_Member]]:
        open_packs: dict[Hashable, list[_Member]] = {}
        totals: dict[Hashable, Dim] = {}
        for member in members:
            x, call = member.node.inputs[0], _exchange(member.node)
            assert call is not None
            nbytes, key = product(x.dims) * x.dtype.itemsize, call.packing_key
            is_known = symbols_of(nbytes) <= self.sizes.hints.keys()
            if len(members) == 1 or not (is_known and self.sizes.holds(SMALL_BYTES - nbytes)):
                yield [member]
                continue
            open_packs.setdefault(key, []).append(member)
            totals[key] = totals.get(key, 0) + nbytes
            if self.sizes.holds(totals[key] - PACK_BYTES):
                yield open_packs.pop(key)
                del totals[key]
        yield from open_packs.values()

    def send(self, pack: list[_Member]) -> None:
        """Replace some exchanges by one, into whose buffer their operands are stored."""
        last, place = pack[-1].node, pack[-1].ready
        operands = {member.number: member.node.inputs[0] for member in pack}
        *offsets, total = accumulate((product(x.dims) for x in operands.values()), initial=0)
        y = _result(last)
        if len(pack) == 1:
            self.moved.add(y)
        else:
            y = variable((total,), y.dtype, y.origin)
            for member, offset in zip(pack, offsets, strict=True):
                self.unpack(_result(member.node), y, offset)
        call = _exchange(last)
        assert call is not None
        cut = Cut(call, _sizes(y, operands), [y], offsets=tuple(offsets))
        node = cut.node(list(operands.values()), last.predicate, last.origin)
        self.moved.update(member.node for member in pack)
        self.after.setdefault(place, []).extend([*self.pull_up(node, place), y, node])

    def unpack(self, result: Node, pack: Node, offset: Dim) -> None:
        """Turn a result into a view of its part of a pack. It stays where it is in the flow."""
        flat = (product(result.dims),)
        part = pack.derive(strided_slice, [pack], ((offset,), (1,), flat), flat)
        self.after.setdefault(self.positions[result], []).extend([part, result])
        self.moved.add(result)
        result.primitive, result.inputs, result.attributes = reshape, [part], (result.dims,)

    def pull_up(self, node: Node, place: int) -> list[Node]:
        """Take out what a node needs from after a position."""
        found: list[Node] = []
        pending = list(_operands(node))
        while pending:
            needed = pending.pop()
            if self.positions[needed] > place and needed not in self.moved:
                self.moved.add(needed)
                found.append(needed)
                pending += _operands(needed)
        return sorted(found, key=self.positions.__getitem__)
