"""Computes operators again for a gradient, with their collectives' results recalled."""

from __future__ import annotations

from collections.abc import Iterable

from mgrt._core.errors import GraphError
from mgrt._core.graph import Graph, Operator, Value
from mgrt._core.provenance import located
from mgrt._core.sizes import Expr
from mgrt._core.var import Var
from mgrt.kernel import Dim
from mgrt.ops.primitives import control
from mgrt.ops.primitives.movement import stop_gradient
from mgrt.transforms.keeping import is_exchange, kept_by, recalled
from mgrt.transforms.loops import scan
from mgrt.transforms.replay import Replay

Kept = dict[Value, Var]


def memories(op: Operator) -> Kept:
    """What an operator has kept. A gradient goes through `recalled`, and not through these."""
    return {inner: stop_gradient.apply((Var(outer),)) for inner, outer in kept_by(op).items()}


class Recall(Replay):
    """A replay without effects. `kept` has the elements of each exchanged value."""

    def __init__(
        self, graph: Graph, values: dict[Value, Value], sizes: dict[Expr, Dim], kept: Kept
    ) -> None:
        super().__init__(graph, values, sizes)
        self.kept = dict(kept)

    def _copy(self, op: Operator) -> Iterable[Value]:
        if is_exchange(op):
            return [self._recall(op)]
        inner = {value: self.kept[at] for value, at in kept_by(op).items() if at in self.kept}
        if inner and op.primitive is control.scan:
            return self._copy_scan(op, inner)
        self.kept.update(inner)
        return super()._copy(op)

    def _recall(self, op: Operator) -> Value:
        (x,), (y,), exchange = op.inputs, op.outputs, op.attributes[0]
        if y not in self.kept:
            problem = (
                f"this gradient would run {exchange.name} again, whose result cannot be kept in a "
                "while_loop or where the data decides its size; compute it outside the branch, "
                "the scan or the eager vjp"
            )
            raise GraphError(located(problem, op))
        result: Value = recalled.apply((Var(self.value(x)), self.kept[y]), (exchange,)).value
        return result

    def _copy_scan(self, op: Operator, stacks: Kept) -> list[Value]:
        body, count, xs_count, length, reverse = op.attributes
        operands = [Var(self.value(value)) for value in op.inputs[: count + xs_count]]

        def step(carries: list[Var], slices: list[Var]) -> tuple[list[Var], list[Var]]:
            self.kept.update(zip(stacks, slices[xs_count:], strict=True))
            results = self._call(body, carries + slices[:xs_count])
            return results[:count], results[count:]

        xs = [*operands[count:], *stacks.values()]
        rounds = self.graph.sizes.wrap(self.resized(length))
        carries, ys = scan(step, operands[:count], xs, rounds, reverse)
        return [var.value for var in carries + ys]
