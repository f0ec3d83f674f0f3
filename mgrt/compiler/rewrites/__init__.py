"""Local rewrites. Each edits a node in place, and yields the new nodes that it then reads.

`arithmetic` has those of elementwise nodes and `products` those of one contraction. `merging` joins
several products. `compiler.simplifying` decides which apply, and in what order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mgrt.compiler.flow import Flow, Node

# Takes a node and the test of whether a node is needed by nothing but its one reader.
Rewrite = Callable[[Node, Callable[[Node], bool]], Iterator[Node]]


def apply_rewrites(flow: Flow, rewrites: list[Rewrite]) -> None:
    consumers, results = flow.consumers(), set(flow.results)

    def is_private(node: Node) -> bool:
        return len(consumers.get(node, ())) == 1 and node not in results

    nodes: list[Node] = []
    for node in flow.nodes:
        for rewrite in rewrites:
            nodes += rewrite(node, is_private)
        nodes.append(node)
    flow.nodes = nodes
    flow.prune()
