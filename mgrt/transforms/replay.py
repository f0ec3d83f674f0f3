"""Inserts the operators of one graph into another, with other sizes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Operator, Value, located
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.sizes import Expr, substitute
from mgrt._core.var import Var
from mgrt.kernel import Dim
from mgrt.transforms.control import cond


def needed_operators(outputs: Iterable[Value], block: Block | None = None) -> list[Operator]:
    """The operators of a block, or of the top level, that `outputs` depend on, in order."""
    needed: set[Operator] = set()
    pending = list(outputs)
    while pending:
        op = pending.pop().op
        if op.block is block and op not in needed:
            needed.add(op)
            pending += op.inputs
    return sorted(needed, key=lambda op: op.id)


class Replay:
    """Copies operators into `graph`. `values` starts with the inputs, and `sizes` the symbols."""

    def __init__(self, graph: Graph, values: dict[Value, Value], sizes: dict[Expr, Dim]) -> None:
        self.graph, self.values, self.sizes = graph, values, sizes

    def run(self, outputs: Iterable[Value], block: Block | None = None) -> list[Value]:
        """The copies of `outputs`."""
        outer = self.graph.replaying
        try:
            for op in needed_operators(outputs, block):
                if op.primitive.kind is not Kind.LEAF:
                    self.graph.replaying = op
                    self.values.update(zip(op.outputs, self._copy(op), strict=True))
                    self._check_assumptions(op)
        finally:
            self.graph.replaying = outer
        return [self._value(value) for value in outputs]

    def _value(self, value: Value) -> Value:
        if value.op.primitive is CONSTANT:
            return self.graph.add_constant(value.op.attributes[0])
        return self.values[value]

    def _copy(self, op: Operator) -> Iterable[Value]:
        if op.primitive.kind is Kind.CONTROL:
            branches = [partial(self._branch, block) for block in op.attributes]
            return [var.value for var in cond(Var(self._value(op.inputs[0])), *branches)]
        inputs = tuple(map(self._value, op.inputs))
        if op.primitive.kind is not Kind.COMPOSITE:
            return self.graph.insert(op.primitive, inputs, self._resized(op.attributes))
        *attributes, source = op.attributes
        block = self.graph.new_block()
        with self.graph.tracing(block):
            results = self.run(source.results, source)
        inputs += tuple(value for value in block.close(results) if value not in inputs)
        return self.graph.insert(op.primitive, inputs, self._resized((*attributes, block)))

    def _branch(self, block: Block) -> list[Var]:
        return [Var(value) for value in self.run(block.results, block)]

    def _resized(self, item: Any) -> Any:
        if isinstance(item, tuple):
            parts = map(self._resized, item)
            return tuple(parts) if type(item) is tuple else type(item)(*parts)
        return substitute(item, self.sizes)

    def _check_assumptions(self, op: Operator) -> None:
        for dim in op.assumptions:
            if not self.graph.sizes.require(substitute(dim, self.sizes)):
                now = {s: substitute(self.sizes[s], self.graph.sizes.hints) for s in dim.symbols}
                given = ", ".join(sorted(f"{name} = {size}" for name, size in now.items()))
                message = f"{op.primitive.name}: needs {dim} >= 0, but {given}"
                raise GraphError(located(message, op))
