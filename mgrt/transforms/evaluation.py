"""Values before a graph is compiled: those of an eager graph, and those that sizes alone give."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.graph import Operator, Value, symbols_in
from mgrt._core.intake import as_tensor
from mgrt._core.node import CompNode
from mgrt._core.primitive import CONSTANT, INPUT, Kind
from mgrt._core.provenance import attach_origin, located
from mgrt._core.sizes import Expr, substitute
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import untraced
from mgrt._core.var import Var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.arguments import copied
from mgrt.ops.primitives.control import define_size
from mgrt.transforms.captures import CapturingGraph
from mgrt.transforms.replay import Replay

MAX_INFERRED_ELEMENTS = 64

Certainty = Literal["constant", "before_run", "dynamic"]


class Inference(NamedTuple):
    """When a var's shape and value are known, and what they are if that is known now."""

    shape_known: Certainty
    value_known: Certainty
    shape: tuple[int | None, ...]
    value: np.ndarray | None


def infer(value: Value, declared: set[Expr], sizes: dict[Expr, Dim]) -> Inference:
    """`declared` holds the symbols of the inputs, and `sizes` the values of any of them."""

    def certainty(symbols: set[Expr]) -> Certainty:
        return "constant" if not symbols else "before_run" if symbols <= declared else "dynamic"

    dims = [substitute(dim, sizes) for dim in value.dims]
    shape = tuple(dim if isinstance(dim, int) else None for dim in dims)
    shape_known = certainty(symbols_in(value.dims))
    operators = sources(value)
    if operators is None:
        return Inference(shape_known, "dynamic", shape, None)
    used, elements = symbols_in(operators), None
    small = None not in shape and math.prod(dims) <= MAX_INFERRED_ELEMENTS
    if small and used <= sizes.keys():
        with untraced():
            elements = np.asarray(run(operators, {}, sizes, [value], "cpu")[0])
    return Inference(shape_known, certainty(used), shape, elements)


def sources(value: Value) -> list[Operator] | None:
    """The operators that a value is computed by, in order, or None if it comes from outside."""
    found, pending = set(), [value]
    while pending:
        op = pending.pop().op
        if op.primitive is INPUT or op.primitive.kind is Kind.HOST:
            return None
        if op not in found:
            found.add(op)
            pending += op.inputs
    return sorted(found, key=lambda op: op.id)


def run(
    operators: Sequence[Operator],
    given: dict[Value, Tensor],
    sizes: dict[Expr, Dim],
    results: Sequence[Value],
    node: CompNode | str,
    effects: bool = False,
) -> tuple[Any, ...]:
    def function(*arguments: Var) -> list[Var]:
        graph = graph_of(arguments)
        assert graph is not None
        values = {value: var.value for value, var in zip(given, arguments, strict=True)}
        replay = Replay(graph, values, dict(sizes), effects=effects)
        replay.copy(operators)
        return [Var(replay.value(value)) for value in results]

    return Executable(function, node=node)(*given.values())


class Evaluation:
    """Runs each operator of an eager graph as it is inserted. One that fails is not inserted."""

    def __init__(self, graph: CapturingGraph) -> None:
        self.graph = graph
        self.tensors: dict[Value, Tensor] = {}
        self.sizes: dict[Expr, Dim] = {}

    def read(self, value: Value) -> np.ndarray:
        """A copy of the elements of a value."""
        if value.op.block is not None:
            raise GraphError(located(f"{value.name} is inside a branch or a loop; return it"))
        with untraced():
            return np.array(self._tensor(value).numpy())

    def __call__(self, op: Operator) -> None:
        if op.primitive.kind is Kind.LEAF:
            return
        try:
            with untraced():
                self._evaluate(op)
        except (GraphError, IndexError) as error:
            error.operator = None  # type: ignore[union-attr]  # not the copy that ran
            raise attach_origin(error, op) from None

    def _evaluate(self, op: Operator) -> None:
        given = {value: self._tensor(value) for value in op.inputs}
        if op.primitive is define_size:
            self.sizes[op.attributes[0]] = int(given[op.inputs[0]])
            return
        results = run([op], given, self.sizes, op.outputs, self._node, effects=True)
        for value, result in zip(op.outputs, results, strict=True):
            self.tensors[value] = as_tensor(result).to_device(self._node)
            for dim, extent in zip(value.dims, result.shape, strict=True):
                if isinstance(dim, Expr) and dim.symbols == {dim}:  # a branch may have defined it
                    self.sizes.setdefault(dim, extent)

    @property
    def _node(self) -> CompNode | str:
        node: CompNode | None = self.graph.device
        return node or "cpu"

    def _tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            if value.op.primitive is CONSTANT:
                source = value.op.attributes[0].tensor
            else:
                source = copied(next(s.tensor for s in self.graph.state if s.initial is value))
            self.tensors[value] = source.to_device(self._node)
        return self.tensors[value]
