"""Putting a graph's nodes in order. ONNX asks that of a file, but tools that add nodes forget."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from mgrt.onnx.protos import AttributeProto, GraphProto, NodeProto


def in_order(nodes: Sequence[NodeProto]) -> Sequence[int]:
    """The nodes' positions, each after those that it reads, and otherwise as in the file.

    Nodes that form a cycle stay as they are, for the parser to say which reads what is not there.
    """
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = [[makers[name] for name in _reads(node) if name in makers] for node in nodes]
    if all(maker < position for position, needed in enumerate(needs) for maker in needed):
        return range(len(nodes))
    sorter = TopologicalSorter(dict(enumerate(needs)))
    try:
        sorter.prepare()
    except CycleError:
        return range(len(nodes))
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield from _outer_names(attribute.g)


def _outer_names(graph: GraphProto) -> set[str]:
    read, own = {info.name for info in graph.output}, {info.name for info in graph.input}
    for node in graph.node:
        read.update(_reads(node))
        own.update(node.output)
    return read - own - {tensor.name for tensor in graph.initializer}
