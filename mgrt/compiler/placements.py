"""Where the nodes are stored whose place is settled before any kernel is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mgrt._core.primitive import INPUT, Kind
from mgrt._core.sizes import product
from mgrt.compiler.flow import Flow, Node, Traced
from mgrt.kernel import Dim, Index
from mgrt.kernel.loops import dense_strides
from mgrt.kernel.scalar import Buffer


class Placement(NamedTuple):
    """Where a node's elements are."""

    buffer: Buffer
    strides: Index

    def position(self, index: Index) -> Dim:
        return sum(at * step for at, step in zip(index, self.strides, strict=True))


def new_placement(
    node: Node, order: Sequence[int] | None = None, aligned: bool = True
) -> Placement:
    buffer = Buffer(node.dtype, product(node.dims), aligned=aligned)
    return Placement(buffer, dense_strides(node.dims, order))


def place_inputs(flow: Flow, traced: Traced) -> dict[Node, Placement]:
    """The arguments and the state, as they lie."""
    layouts = [(spec.strides, spec.number) for spec in traced.specs]
    layouts += [(tensor.strides, False) for tensor in traced.state]
    return {
        node: Placement(
            Buffer(node.dtype, product(node.dims), immediate=number, aligned=False),
            dense_strides(node.dims) if strides is None else tuple(strides),
        )
        for node, (strides, number) in zip(flow.inputs, layouts, strict=True)
    }


def place_results(flow: Flow, placements: dict[Node, Placement], output_count: int) -> None:
    """Give each result a buffer of its own, and a copy to fill it if it has another already."""
    # A write is put back by the last kernels, so they have to be the ones that store it.
    is_cut = any(node.kind == Kind.HOST for node in flow.nodes)
    for number, node in enumerate(flow.results):
        is_variable = node.primitive is INPUT and node not in placements
        is_free = is_variable or _can_store_anywhere(node, None, placements)
        if not is_free or (is_cut and number >= output_count):
            node = flow.results[number] = node.copy(None)
            flow.nodes.append(node)
        placements[node] = new_placement(node, aligned=False)


def share_placements(flow: Flow, placements: dict[Node, Placement]) -> None:
    """Let branches store straight into their merged results, and producers into the branches'."""
    for node in reversed(flow.nodes):
        if node.kind == Kind.CONTROL:
            placement = placements.setdefault(node, new_placement(node))
            for number, copy in enumerate(node.inputs):
                if _can_store_anywhere(copy.inputs[0], copy.predicate, placements):
                    node.inputs[number] = copy.inputs[0]
                placements[node.inputs[number]] = placement
    flow.prune()


def _can_store_anywhere(
    node: Node, predicate: Node | None, placements: dict[Node, Placement]
) -> bool:
    """Whether a node is computed in the given branch, and has no place yet."""
    return node.kind != Kind.LEAF and node.predicate is predicate and node not in placements
