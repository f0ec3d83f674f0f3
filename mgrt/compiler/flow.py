"""The compiler's working copy of a graph: a list of nodes, operands first, that passes may edit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mgrt._core.graph import Graph, Operator, Value
from mgrt._core.primitive import Kind, Primitive, cast
from mgrt._core.program import ArgumentSpec
from mgrt._core.tensor import Tensor
from mgrt.kernel import Index
from mgrt.kernel.scalar import BOOL
from mgrt.ops.primitives.elementwise import logical_and, logical_not


@dataclass
class Traced:
    """What a function did to its inputs."""

    graph: Graph
    inputs: list[Value]  # the arguments, then the live state
    specs: Sequence[ArgumentSpec]
    state: list[Tensor]
    outputs: list[Value]
    updates: dict[int, Value]  # the last value of each input that was written
    structure: Any = None


@dataclass(eq=False)
class Node:
    """One value. A node of kind CONTROL is where the branches' results, its inputs, meet."""

    primitive: Primitive
    inputs: list[Node]
    attributes: tuple[Any, ...]
    dims: Index
    dtype: np.dtype
    # The bool that says whether the branch that it is in runs; None outside branches.
    predicate: Node | None = None
    origin: Operator | None = field(default=None, repr=False)

    @property
    def kind(self) -> Kind:
        return self.primitive.kind

    def derive(
        self,
        primitive: Primitive,
        inputs: list[Node],
        attributes: tuple[Any, ...] = (),
        dims: Index | None = None,
    ) -> Node:
        """A new node in the same branch, with the same origin and dtype."""
        dims = self.dims if dims is None else dims
        return Node(primitive, inputs, attributes, dims, self.dtype, self.predicate, self.origin)

    def copy(self, predicate: Node | None) -> Node:
        """A node with the same elements, to be stored somewhere else."""
        return Node(cast, [self], (self.dtype,), self.dims, self.dtype, predicate, self.origin)


@dataclass
class Flow:
    nodes: list[Node]
    inputs: list[Node]
    results: list[Node]  # the outputs, then the last values of written inputs

    def consumers(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, once for each time that they name it."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                found[operand].append(node)
        return found

    def prune(self) -> None:
        """Drop the nodes that no result needs."""
        live = {*self.results, *self.inputs}
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.inputs, [node.predicate] if node.predicate else ())
        self.nodes = [node for node in self.nodes if node in live]


def flatten(traced: Traced) -> Flow:
    """The nodes behind a trace's outputs and updates."""
    flattener = _Flattener()
    roots = [*traced.outputs, *traced.updates.values()]
    flattener.add_block([*traced.inputs, *roots], None)
    found = flattener.found
    return Flow(flattener.nodes, [found[v] for v in traced.inputs], [found[v] for v in roots])


class _Flattener:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.found: dict[Value, Node] = {}

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def add_block(self, roots: Iterable[Value], predicate: Node | None) -> None:
        """Add the operators that `roots` need. Only the nesting of blocks makes this recurse."""
        operators: set[Operator] = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value not in self.found and value.op not in operators:
                operators.add(value.op)
                pending += value.op.inputs
        for op in sorted(operators, key=lambda op: op.id):
            if op.outputs[0] not in self.found:
                self.found.update(zip(op.outputs, self.expand(op, predicate), strict=True))

    def expand(self, op: Operator, predicate: Node | None) -> list[Node]:
        kind = op.primitive.kind
        if kind == Kind.COMPOSITE:
            body = op.attributes[-1]
            self.add_block(body.results, predicate)
            return [self.found[value] for value in body.results]
        if kind == Kind.CONTROL:
            return self.expand_cond(op, predicate)
        (value,) = op.outputs
        inputs = [self.found[operand] for operand in op.inputs]
        scope = None if kind == Kind.LEAF else predicate
        return [
            self.add(Node(op.primitive, inputs, op.attributes, value.dims, value.dtype, scope, op))
        ]

    def expand_cond(self, op: Operator, outer: Node | None) -> list[Node]:
        # Predicates are computed outside every branch, so that an untaken one turns off its own.
        condition = self.found[op.inputs[0]]
        taken = [condition.copy(None), Node(logical_not, [condition], (), (), BOOL, None, op)]
        if outer is not None:
            taken = [Node(logical_and, [outer, self.add(t)], (), (), BOOL, None, op) for t in taken]
        self.nodes += taken
        branches = []
        for block, predicate in zip(op.attributes, taken, strict=True):
            self.add_block(block.results, predicate)
            branches.append([self.add(self.found[v].copy(predicate)) for v in block.results])
        return [
            self.add(Node(op.primitive, list(sources), (), value.dims, value.dtype, outer, op))
            for value, *sources in zip(op.outputs, *branches, strict=True)
        ]
