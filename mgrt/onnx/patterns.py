"""Runs of nodes that exporters write for one operator, which is more accurate than they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mgrt.onnx.model import Node
from mgrt.onnx.registry import converters_of


def stabilized(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Log(ReduceSum(Exp(x))) = ReduceLogSumExp(x), which cannot overflow or lose small terms."""
    makers = {name: node for node in nodes for name in node.outputs}

    def source(node: Node, operator: str) -> Node | None:
        maker = makers.get(node.inputs[0])
        return maker if maker is not None and maker.operator == operator else None

    def rewritten(node: Node) -> Node:
        total = source(node, "ReduceSum") if node.operator == "Log" else None
        terms = total and source(total, "Exp")
        if total is None or terms is None:
            return node
        return replace(
            total,
            label=node.label,
            builder=converters_of("ReduceLogSumExp")[0],
            inputs=(terms.inputs[0], *total.inputs[1:]),
            outputs=node.outputs,
        )

    return tuple(map(rewritten, nodes))
