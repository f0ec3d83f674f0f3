"""The compiler's working copy of a graph: a list of nodes, operands first, that passes may edit."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mgrt._core.actions import Action, DefineSize, HostCall, Loop, Next, Require
from mgrt._core.graph import Block, Graph, Operator, Value
from mgrt._core.node import CompNode
from mgrt._core.primitive import CONSTANT, INPUT, Kind, Primitive, cast
from mgrt._core.program import ArgumentSpec
from mgrt._core.provenance import attach_origin
from mgrt._core.sizes import Expr
from mgrt._core.stretching import explained
from mgrt._core.tensor import Tensor
from mgrt.compiler.speculation import is_worth_selecting
from mgrt.kernel import Index
from mgrt.kernel.bodies import ErrorMaker
from mgrt.kernel.scalar import BOOL, INT64, Scalar
from mgrt.ops.primitives import control
from mgrt.ops.primitives.elementwise import logical_and, logical_not, where
from mgrt.ops.primitives.ordering import needed_operators
from mgrt.ops.primitives.views import reshape, strided_slice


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
    """One value. A node of kind CONTROL is where the branches' results, its inputs, meet.

    One of kind HOST has no value, and a `Cut` as its attribute. A leaf that is neither a constant
    nor one of the flow's inputs is a variable, which cuts give their elements.
    """

    primitive: Primitive
    inputs: list[Node]
    attributes: tuple[Any, ...]
    dims: Index
    dtype: np.dtype
    # The bool that says whether the branch that it is in runs; None outside branches.
    predicate: Node | None = None
    origin: Operator | None = field(default=None, repr=False)
    device: CompNode | None = None  # None: the program's
    stage: int = 0  # see `cuts.number_stages`
    body: Callable[..., Scalar] | None = None  # an elementwise node's own, from the last rewrites

    @property
    def region(self) -> tuple[Node | None, int]:
        """Only views are fused from one region into another."""
        return self.predicate, self.stage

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
        dtype, origin = self.dtype, self.origin
        return Node(cast, [self], (dtype,), self.dims, dtype, predicate, origin, self.device)


def variable(dims: Index, dtype: np.dtype, origin: Operator | None) -> Node:
    return Node(INPUT, [], (), dims, dtype, None, origin)


@dataclass(eq=False)
class Cut:
    """A step between kernels. Its node's inputs are in memory when it runs.

    The inputs of a loop's start are the first values of the `carries`. Those of its end are slice
    `index` of each of the `outputs`, and then the next values of the carries.
    """

    action: Action
    sizes: Index = ()
    outputs: Sequence[Node] = ()  # the variables that it fills
    carries: Sequence[Node] = ()
    index: Expr | None = None
    offsets: Index = ()  # if it works in place, where each input goes in its one output

    def node(self, inputs: list[Node], predicate: Node | None, origin: Operator | None) -> Node:
        return Node(control.host_call, inputs, (self,), (), BOOL, predicate, origin)


def host_cut(function: Any, outputs: list[Node], inputs: list[Node], name: str) -> Cut:
    """The cut that calls `function` with Tensors for the outputs and then the inputs."""
    arrays = outputs + inputs
    action = HostCall(function, tuple((node.dtype, len(node.dims)) for node in arrays), name)
    return Cut(action, tuple(dim for node in arrays for dim in node.dims), outputs)


@dataclass
class Flow:
    nodes: list[Node]
    inputs: list[Node]
    results: list[Node]  # the outputs, then the last values of written inputs
    kept: list[Node] = field(default_factory=list)  # extra dependencies: stored, though unread

    def consumers(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, once for each time that they name it."""
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                found[operand].append(node)
        return found

    def replace(self, equal: Callable[[Node], Node]) -> None:
        """Have the readers of each node read its equal, which comes no later."""
        for node in self.nodes:
            node.inputs = [*map(equal, node.inputs)]
        self.results = [*map(equal, self.results)]
        self.kept = [*map(equal, self.kept)]

    def prune(self) -> None:
        """Drop the nodes that no result and no cut needs."""
        live = {*self.results, *self.inputs, *self.kept}
        for node in reversed(self.nodes):
            if node in live or node.kind == Kind.HOST:
                live.update(node.inputs, [node, node.predicate or node])
        self.nodes = [node for node in self.nodes if node in live]


def raised_by(op: Operator | None, error: ErrorMaker, value: int, limit: int) -> Exception:
    """The exception for a failed check, with the operator that made the check."""
    exception = error(value, limit)
    return exception if op is None else attach_origin(exception, op)


def flatten(traced: Traced, selects: bool) -> Flow:
    """The nodes behind a trace's outputs, updates and host calls, in the order to run in.

    With `selects`, tiny branches are both computed, so that they fuse with what is around them.
    """
    flattener = _Flattener(traced.graph, selects)
    inputs = [flattener.node_of(value) for value in traced.inputs]
    results = flattener.add_block(None, [*traced.outputs, *traced.updates.values()], None)
    return Flow(flattener.nodes, inputs, results, flattener.kept)


class _Flattener:
    def __init__(self, graph: Graph, selects: bool) -> None:
        self.graph, self.selects = graph, selects
        self.nodes: list[Node] = []
        self.kept: list[Node] = []
        self.found: dict[Value, Node] = {}

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def node_of(self, value: Value) -> Node:
        """The node of a value that has been added, or of a leaf."""
        if value not in self.found:
            op = value.op
            assert op.primitive in (INPUT, CONSTANT), f"{op} is read before it is computed"
            leaf = Node(op.primitive, [], op.attributes, value.dims, value.dtype, None, op)
            self.found[value] = self.add(leaf)
        return self.found[value]

    def add_block(
        self,
        block: Block | None,
        results: Sequence[Value],
        predicate: Node | None,
        unread: Container[int] = (),
    ) -> list[Node]:
        """Add the operators that `results` need. Only the nesting of blocks makes this recurse.

        Nothing will read the results at the positions `unread`, so a scan need not stack them.
        """
        operators = needed_operators(self.graph, block, results, effects=True)
        extra = [value for op in operators for value in op.dependencies]
        read = (value for at, value in enumerate(results) if at not in unread)
        wanted = {*read, *extra, *(value for op in operators for value in op.inputs)}
        for op in operators:
            for condition in op.assumptions:
                symbols = tuple(sorted(condition.symbols, key=repr))
                check = Require(condition, symbols, explained(condition, op))
                cut = Cut(check, (condition, *symbols))
                self.add(cut.node([], predicate, op))
            if op.primitive.kind != Kind.LEAF:
                nodes = self.expand(op, predicate, wanted)
                self.found.update(zip(op.outputs, nodes, strict=True))
        self.kept += map(self.node_of, extra)
        return [self.node_of(value) for value in results]

    def expand(self, op: Operator, predicate: Node | None, wanted: set[Value]) -> list[Node]:
        primitive, inputs = op.primitive, [self.node_of(value) for value in op.inputs]
        if primitive.kind == Kind.COMPOSITE:
            return self.add_block(op.attributes[-1], op.attributes[-1].results, predicate)
        if primitive is control.cond:
            if self.selects and is_worth_selecting(op):
                return self.expand_select(op, predicate)
            return self.expand_cond(op, predicate, wanted)
        if primitive.kind == Kind.CONTROL:
            return self.expand_loop(op, inputs, predicate, wanted)
        if primitive is control.define_size:
            count = self.add(Node(cast, inputs, (INT64,), (), INT64, predicate, op))
            self.add(Cut(DefineSize(*op.attributes)).node([count], predicate, op))
            return []
        if primitive.kind == Kind.HOST:
            outputs = [self.add(variable(value.dims, value.dtype, op)) for value in op.outputs]
            cut = host_cut(op.attributes[0], outputs, inputs, primitive.name)
            self.add(cut.node(inputs, predicate, op))
            return outputs
        (value,) = op.outputs
        return [
            self.add(Node(primitive, inputs, op.attributes, value.dims, value.dtype, predicate, op))
        ]

    def expand_loop(
        self, op: Operator, inputs: list[Node], predicate: Node | None, wanted: set[Value]
    ) -> list[Node]:
        """The body needs no predicate, as a loop in an untaken branch is skipped whole."""
        outputs = [self.add(variable(value.dims, value.dtype, op)) for value in op.outputs]
        sizes: Index
        if op.primitive is control.repeat:
            body, count, xs_count, loop, sizes = *op.attributes, len(outputs), 0, Loop(), ()
        else:
            body, count, xs_count, length, reverse = op.attributes
            loop, sizes = Loop(control.new_symbol(self.graph.sizes), reverse), (length,)
        carries = outputs[:count]
        stacked = [at for at in range(count, len(outputs)) if op.outputs[at] in wanted]
        stacks = [outputs[at] for at in stacked]
        self.add(Cut(loop, sizes, stacks, carries).node(inputs[:count], predicate, op))
        slices = [self.add_slice(x, loop.index, op) for x in inputs[count : count + xs_count]]
        self.found.update(zip(control.parameters(body), carries + slices, strict=True))
        results = self.add_block(body, [body.results[at] for at in (*stacked, *range(count))], None)
        self.add(Cut(Next(), (), stacks, carries, loop.index).node(results, None, op))
        return outputs

    def add_slice(self, x: Node, index: Expr | None, op: Operator) -> Node:
        rest = x.dims[1:]
        attributes = ((index,) + (0,) * len(rest), (1,) * len(x.dims), (1, *rest))
        row = self.add(Node(strided_slice, [x], attributes, (1, *rest), x.dtype, None, op))
        return self.add(row.derive(reshape, [row], (rest,), rest))

    def expand_select(self, op: Operator, outer: Node | None) -> list[Node]:
        condition = self.node_of(op.inputs[0])
        branches = [self.add_block(block, block.results, outer) for block in op.attributes]
        return [
            self.add(Node(where, [condition, *arms], (), value.dims, value.dtype, outer, op))
            for value, *arms in zip(op.outputs, *branches, strict=True)
        ]

    def expand_cond(self, op: Operator, outer: Node | None, wanted: set[Value]) -> list[Node]:
        # Predicates are computed outside every branch, so that an untaken one turns off its own.
        condition = self.node_of(op.inputs[0])
        taken = [condition.copy(None), Node(logical_not, [condition], (), (), BOOL, None, op)]
        if outer is not None:
            taken = [Node(logical_and, [outer, self.add(t)], (), (), BOOL, None, op) for t in taken]
        self.nodes += taken
        branches, unread = [], {at for at, value in enumerate(op.outputs) if value not in wanted}
        for block, predicate in zip(op.attributes, taken, strict=True):
            results = self.add_block(block, block.results, predicate, unread)
            branches.append([self.add(node.copy(predicate)) for node in results])
        return [
            self.add(Node(op.primitive, list(sources), (), value.dims, value.dtype, outer, op))
            for value, *sources in zip(op.outputs, *branches, strict=True)
        ]
