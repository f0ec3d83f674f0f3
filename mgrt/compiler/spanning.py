"""Programs that span comp nodes: where each value is computed, and the copies between them.

A `transfer` takes a value to another node, and what is computed from it follows. So does what is
computed from a captured Tensor on a queue, which is read and written where it is. Arguments,
predicates, and the results of branches and loops stay on the program's own node.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mgrt._core.actions import Loop, Next
from mgrt._core.node import CompNode
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.tensor import Tensor
from mgrt.compiler.flow import Flow, Node, Traced, host_cut, variable
from mgrt.ops.primitives.control import transfer


def locate_state(flow: Flow, traced: Traced, home: CompNode) -> None:
    """Give captured Tensors their nodes. A run stages the dense ones in host memory by itself."""
    for node, tensor in zip(flow.inputs[len(traced.specs) :], traced.state, strict=True):
        if tensor.device is not home and not (tensor.device.host_memory and tensor._is_contiguous):
            node.device = tensor.device


def nodes_of(flow: Flow, home: CompNode) -> list[CompNode]:
    """The comp nodes that a flow names, after the program's own."""
    named = (node.attributes[0] for node in flow.nodes if node.primitive is transfer)
    return list(dict.fromkeys((home, *named, *(x.device for x in flow.inputs if x.device))))


def spread(flow: Flow, home: CompNode, traced: Traced) -> None:
    """Give each node its device, and copy every operand that is somewhere else."""
    nodes = nodes_of(flow, home)
    if len(nodes) == 1:
        return
    spreader = _Spreader()
    pinned = {source for node in flow.nodes if node.kind == Kind.CONTROL for source in node.inputs}
    pinned.update(node.predicate for node in flow.nodes if node.predicate)
    # A strided Tensor in host memory is read through a copy, as a dense one is.
    strided = {x for x in flow.inputs if x.device and x.device.host_memory}
    staged: dict[Node, Node] = {}
    for node in flow.nodes:
        node.inputs = [staged.get(x, x) for x in node.inputs]
        if node.primitive is transfer:
            node.device = None if node.attributes[0] is home else node.attributes[0]
        elif node not in pinned and node.kind not in (Kind.CONTROL, Kind.HOST, Kind.LEAF):
            node.device = next((x.device for x in node.inputs if x.device), None)
        spreader.add(node)
        if node in strided:
            staged[node] = spreader.on(None, node, None)
    flow.results = [staged.get(x, x) for x in flow.results]
    for place, written in enumerate(traced.updates, len(traced.outputs)):
        flow.results[place] = spreader.on(flow.inputs[written].device, flow.results[place], None)
    if traced.updates:  # a check that has failed on one node must stop the writes on the others
        spreader.nodes.append(wait_for(nodes))
    flow.nodes = spreader.nodes


def wait_for(nodes: Sequence[CompNode]) -> Node:
    """A cut that ends the run if one of its checks has failed on these nodes."""
    return host_cut(partial(_wait, nodes), [], [], "wait").node([], None, None)


def _copy(target: Tensor, source: Tensor) -> None:
    """Between queues, events order it after what made the source and before what reuses that."""
    target._assign(source)


def _wait(nodes: Sequence[CompNode]) -> None:
    for node in nodes:
        node._wait()


class _Spreader:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.anywhere: set[Node] = set()  # constants and their views, which every node can read
        self.copies: dict[tuple[CompNode | None, Node, Node | None], Node] = {}

    def add(self, node: Node) -> None:
        action = node.attributes[0].action if node.kind == Kind.HOST else None
        if node.primitive is CONSTANT or (
            node.kind == Kind.VIEW and self.anywhere.issuperset(node.inputs)
        ):
            self.anywhere.add(node)
        node.inputs = [self.on(node.device, x, node.predicate) for x in node.inputs]
        node.predicate = node.predicate and self.on(node.device, node.predicate, None)
        if isinstance(action, Loop | Next):
            self.copies.clear()  # the carries have changed, and a body may not have run
        self.nodes.append(node)

    def on(self, device: CompNode | None, source: Node, predicate: Node | None) -> Node:
        """`source`, or a copy of it that is on `device` if `predicate` holds."""
        if source.device is device or source in self.anywhere:
            return source
        if (device, source, predicate) not in self.copies:
            target = variable(source.dims, source.dtype, source.origin)
            target.device = device
            dense = source.copy(predicate and self.on(source.device, predicate, None))
            cut = host_cut(_copy, [target], [dense], "copy")
            self.nodes += target, dense, cut.node([dense], predicate, source.origin)
            self.copies[device, source, predicate] = target
        return self.copies[device, source, predicate]
