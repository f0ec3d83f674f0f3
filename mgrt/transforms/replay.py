"""Inserts the operators of one graph into another, with other sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Operator, Value
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.provenance import attach_origin
from mgrt._core.sizes import Expr, substitute
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.primitives.control import parameters
from mgrt.ops.primitives.ordering import needed_operators
from mgrt.transforms.loops import reapply


class Replay:
    """Copies operators into `graph`. `values` starts with the inputs, and `sizes` the symbols.

    A value of `graph` itself that has no copy stands for itself. With `effects`, the callbacks in
    branches and loops are copied too.
    """

    def __init__(
        self,
        graph: Graph,
        values: dict[Value, Value],
        sizes: dict[Expr, Dim],
        *,
        effects: bool = False,
    ) -> None:
        self.graph, self.values, self.sizes, self.effects = graph, values, sizes, effects

    def run(self, outputs: Iterable[Value], block: Block | None = None) -> list[Value]:
        """The copies of `outputs`, made from the operators of one block or of the top level."""
        outputs = list(outputs)
        known = [value.op for value in outputs] if block is None else block.operators
        if known:
            effects = self.effects and block is not None
            self.copy(needed_operators(known[0].graph, block, outputs, effects=effects))
        return [self.value(value) for value in outputs]

    def copy(self, operators: Sequence[Operator]) -> None:
        """Copies operators that each come after their inputs."""
        outer = self.graph.replaying
        try:
            for op in operators:
                if op.primitive.kind is not Kind.LEAF:
                    self.graph.replaying = op
                    self._copy_checked(op)
        finally:
            self.graph.replaying = outer
        for op in operators:
            for needed in op.dependencies:
                # One that has no copy was added after these operators were chosen.
                if needed in self.values:
                    self.graph.add_dependency(self.value(op.outputs[0]), self.values[needed])

    def value(self, value: Value) -> Value:
        """The copy of a value."""
        if value.op.primitive is CONSTANT:
            return self.graph.add_constant(value.op.attributes[0])
        return self.values.get(value, value) if value.op.graph is self.graph else self.values[value]

    def resized(self, item: Any) -> Any:
        """Dims or attributes, in the sizes of the copy."""
        if isinstance(item, tuple):
            parts = map(self.resized, item)
            return tuple(parts) if type(item) is tuple else type(item)(*parts)
        return substitute(item, self.sizes)

    def _copy_checked(self, op: Operator) -> None:
        # What is still unknown passes to the copy. If that fails, its shape rule says why best.
        sizes = self.graph.sizes
        unmet = [dim for dim in op.assumptions if not sizes.require(self.resized(dim))]
        for old, new in zip(op.outputs, self._copy(op), strict=True):
            self.values[old] = new
            if old.checkpoint:
                new.checkpoint = True
            if old.given_name is not None and new.given_name is None:
                new.name = old.given_name
        for dim in unmet:
            now = {name: substitute(self.resized(name), sizes.hints) for name in dim.symbols}
            given = ", ".join(sorted(f"{name} = {size}" for name, size in now.items()))
            message = f"{op.primitive.name}: needs {dim} >= 0, but {given}"
            raise attach_origin(GraphError(message), op)

    def _copy(self, op: Operator) -> Iterable[Value]:
        inputs = tuple(map(self.value, op.inputs))
        if op.primitive.kind in (Kind.CONTROL, Kind.HOST):
            return [
                var.value for var in reapply(op, list(map(Var, inputs)), self._call, self.sizes)
            ]
        if op.primitive.kind is not Kind.COMPOSITE:
            return self.graph.insert(op.primitive, inputs, self.resized(op.attributes))
        *attributes, source = op.attributes
        block = self.graph.new_block()
        with self.graph.tracing(block):
            results = self.run(source.results, source)
        inputs += tuple(value for value in block.close(results) if value not in inputs)
        return self.graph.insert(op.primitive, inputs, self.resized((*attributes, block)))

    def _call(self, block: Block, arguments: Sequence[Var]) -> list[Var]:
        self.values.update(zip(parameters(block), (var.value for var in arguments), strict=True))
        return [Var(value) for value in self.run(block.results, block)]


class Recording:
    """What a graph does with some of its inputs and its live Tensors, as of now."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Value],
        state: dict[Value, Tensor],
        results: Sequence[Value],
        updates: dict[Value, Value],
    ) -> None:
        self.inputs, self.state, self.results, self.updates = inputs, state, results, updates
        roots = [*results, *updates, *updates.values()]
        self.operators = needed_operators(graph, None, roots, effects=True)

    def replay(
        self, arguments: Sequence[Any], sizes: dict[Expr, Dim], kind: type[Replay] = Replay
    ) -> list[Var]:
        """Does the same, writes included, in the graph that is being traced."""
        graph = graph_of(arguments)
        assert graph is not None
        given = (*zip(self.inputs, arguments, strict=True), *self.state.items())
        roots = {value: as_var(each, graph) for value, each in given}
        replay = kind(graph, {v: var.value for v, var in roots.items()}, sizes, effects=True)
        with graph.tracing():
            self.copy_operators(replay)
            for written, final in self.updates.items():
                roots[written]._assign(Var(replay.value(final)))
            return [Var(replay.value(value)) for value in self.results]

    def copy_operators(self, replay: Replay) -> None:
        replay.copy(self.operators)
