"""A parsed model, and running it over Vars."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from mgrt._core.errors import GraphError, ModelError
from mgrt._core.limits import check_extent, check_shape
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import current_graph
from mgrt._core.var import Var
from mgrt.onnx.known import Edge, as_var, describe

# How many nodes this trace has built. A loop builds its body many times.
_built = ContextVar("built", default=0)


class Builder(Protocol):
    """What builds a node: a `registry.Converter`, or the body of a function."""

    def __call__(
        self, inputs: Sequence[Edge | None], attributes: Mapping[str, Any]
    ) -> list[Edge]: ...

    def decides(self, position: int) -> bool:
        """Whether the elements of an input decide a shape, or what is compiled."""

    def reads_floats(self, position: int) -> bool:
        """Whether an input is floating-point, yet has to be known while tracing."""


@dataclass(frozen=True)
class Node:
    """One operator. An omitted input or output has the empty name."""

    operator: str
    label: str
    builder: Builder
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def bodies(self) -> list[Subgraph]:
        return [value for value in self.attributes.values() if isinstance(value, Subgraph)]

    def build(self, scope: ChainMap[str, Edge]) -> None:
        """Adds the node's results to the scope."""
        inputs = [scope[name] if name else None for name in self.inputs]
        attributes = {
            name: Body(value, scope) if isinstance(value, Subgraph) else value
            for name, value in self.attributes.items()
        }
        graph = current_graph()
        assert graph is not None
        # The tracker puts the label into every error, in this trace and in later runs.
        with graph.tracker(self.label):
            try:
                results = self.builder(inputs, attributes)
            except (GraphError, ModelError):
                raise  # A GraphError may only concern a branch that never runs.
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                given = ", ".join(map(describe, inputs))
                message = f"it cannot take ({given}) with its attributes: {error}"
                raise ModelError(message) from error
            if len(results) < len(self.outputs):
                raise ModelError(f"it has {len(self.outputs)} outputs, but makes {len(results)}")
            for result in results:
                if isinstance(result, Var):
                    check_shape(result.dims, result.dtype.itemsize)
        scope.update(zip(self.outputs, results, strict=False))


@dataclass(frozen=True)
class Subgraph:
    """The main graph of a model, or the body of a function or a control-flow node."""

    inputs: tuple[str, ...]
    weights: dict[str, Edge]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def build(self, outer: ChainMap[str, Edge], *arguments: Edge) -> list[Edge]:
        """Builds every node, in sight of the enclosing graphs' values."""
        if len(arguments) != len(self.inputs):
            raise ModelError(f"its body takes {len(self.inputs)} inputs, not {len(arguments)}")
        _built.set(_built.get() + len(self.nodes) + 1)
        check_extent(_built.get(), self.depth)
        scope = outer.new_child(self.weights | dict(zip(self.inputs, arguments, strict=True)))
        for node in self.nodes:
            node.build(scope)
        return [scope[name] for name in self.outputs]

    @cached_property
    def size(self) -> int:
        """The number of nodes, with those of every body."""
        return sum(1 + sum(body.size for body in node.bodies) for node in self.nodes)

    @cached_property
    def depth(self) -> int:
        """How many bodies lie one within another."""
        return max((1 + body.depth for node in self.nodes for body in node.bodies), default=0)

    def nested(self) -> Iterator[Subgraph]:
        """This graph and all those within it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.nested()

    @property
    def named_state(self) -> dict[str, Tensor]:
        """The trainable weights, for `Executable.state`. Sibling branches may repeat a name."""
        state: dict[str, Tensor] = {}
        for position, graph in enumerate(self.nested()):
            for name, weight in graph.weights.items():
                if isinstance(weight, Tensor):
                    state[f"{name}#{position}" if name in state else name] = weight
        return state

    def __call__(self, *arguments: Var) -> list[Var]:
        edges = [each if each.constant is None else each.constant for each in arguments]
        _built.set(0)
        return [as_var(edge) for edge in self.build(ChainMap(), *edges)]


@dataclass(frozen=True)
class Body:
    """A subgraph as a converter gets it: in sight of the values around its node."""

    graph: Subgraph
    outer: ChainMap[str, Edge]

    def __call__(self, *arguments: Edge) -> list[Edge]:
        return self.graph.build(self.outer, *arguments)
