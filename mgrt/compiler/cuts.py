"""Cuts: the steps between kernels, and the memory through which they meet them."""

from __future__ import annotations

from collections.abc import Iterator

from mgrt._core.actions import Loop, Next
from mgrt._core.primitive import Kind
from mgrt._core.program import StepSpec
from mgrt.compiler.flow import Cut, Flow, Node
from mgrt.compiler.fusion import Group
from mgrt.compiler.placements import Placement, new_placement
from mgrt.compiler.updates import Update
from mgrt.kernel import Dim, Index
from mgrt.kernel.loops import dense_strides
from mgrt.kernel.scalar import Buffer

Placements = dict[Node, Placement]


class _Slice(Placement):
    """A part of a buffer: one slice of what a scan stacks, or one array of a pack."""

    offset: Dim

    def position(self, index: Index) -> Dim:
        return self.offset + super().position(index)


def place_operands(flow: Flow, placements: Placements) -> None:
    """Place the variables and the extra dependencies, and copy each cut's inputs where it wants.

    Such a copy seldom costs a kernel, as its operand is fused into it.
    """
    nodes: list[Node] = []
    for node in flow.nodes:
        if node.kind == Kind.HOST:
            (cut,) = node.attributes
            for carry in cut.carries:
                placements.setdefault(carry, new_placement(carry))
            for output in cut.outputs:
                placements.setdefault(output, new_placement(output, aligned=False))
            if node.predicate is not None:
                placements.setdefault(node.predicate, new_placement(node.predicate))
            copies: dict[Node, Node] = {}
            for position, source in enumerate(node.inputs):
                target = _target(cut, position, source, placements)
                if target is None:
                    continue
                if source.device is None:  # else `spanning` has just made the copy
                    # A second copy reads the first, so that a product can store straight to that.
                    copies[source] = copies.get(source, source).copy(node.predicate)
                    node.inputs[position] = copies[source]
                    nodes.append(copies[source])
                placements[node.inputs[position]] = target
        nodes.append(node)
    flow.nodes = nodes
    for node in flow.kept:
        if node.kind != Kind.LEAF:
            placements.setdefault(node, new_placement(node))


def _target(cut: Cut, position: int, source: Node, placements: Placements) -> Placement | None:
    """Where an input of a cut has to go; None if it is there."""
    if cut.offsets:
        target = _Slice(placements[cut.outputs[0]].buffer, dense_strides(source.dims))
        target.offset = cut.offsets[position]
        return target
    if isinstance(cut.action, Loop):
        return placements[cut.carries[position]]
    if isinstance(cut.action, Next):
        if cut.index is not None and position < len(cut.outputs):
            buffer, (step, *strides) = placements[cut.outputs[position]]
            target = _Slice(buffer, tuple(strides))
            target.offset = step * cut.index
            return target
        if source is cut.carries[position - len(cut.outputs)]:
            return None
    return new_placement(source)


def number_stages(flow: Flow) -> None:
    """Start a stage after each cut, and wherever the comp node or the priority changes."""
    stage, setting = 0, None
    for node in flow.nodes:
        if node.kind not in (Kind.LEAF, Kind.VIEW):
            new = (node.device, 0 if node.origin is None else node.origin.priority)
            stage, setting = stage + (new != setting), new
        node.stage = stage
        stage += node.kind == Kind.HOST


def segments(flow: Flow, groups: list[Group]) -> Iterator[tuple[list[Group], Node | None]]:
    """The kernels before each cut, with its node; and last those after all cuts, with None."""
    start = 0
    for position, node in enumerate(flow.nodes):
        if node.kind == Kind.HOST:
            end = start
            while end < len(groups) and groups[end].position < position:
                end += 1
            yield groups[start:end], node
            start = end
    yield groups[start:], None


def updates(node: Node, placements: Placements) -> list[Update]:
    """The carries that the kernels before a cut have to replace."""
    (cut,) = node.attributes
    if not isinstance(cut.action, Next):
        return []
    pairs = zip(node.inputs[len(cut.outputs) :], cut.carries, strict=True)
    return [(placements[new], placements[old], old.dims) for new, old in pairs if new is not old]


def step(node: Node, placements: Placements) -> tuple[StepSpec, tuple[Buffer, ...]]:
    """A cut's step, and the buffers that will be its slots."""
    (cut,) = node.attributes
    if isinstance(cut.action, Loop | Next):
        # Naming them at the start keeps them live throughout.
        arrays = [*cut.carries, *cut.outputs] if isinstance(cut.action, Loop) else []
        written = len(arrays)
    else:
        arrays, written = [*cut.outputs, *node.inputs], len(cut.outputs)
    arrays += [node.predicate] if node.predicate else []
    operators = () if node.origin is None else (node.origin,)
    predicated = node.predicate is not None
    spec = StepSpec(
        cut.action.name, cut.action, (), cut.sizes, 0, 0, predicated, written, operators
    )
    return spec, tuple(placements[array].buffer for array in arrays)
