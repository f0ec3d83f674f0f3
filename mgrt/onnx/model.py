"""A parsed model, and running it over Vars."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mgrt._core.errors import GraphError, ModelError
from mgrt._core.graph import Constant
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var
from mgrt.onnx.known import Edge, as_var
from mgrt.onnx.registry import Converter


@dataclass(frozen=True)
class Node:
    """One operator. An omitted input or output has the empty name."""

    label: str
    converter: Converter
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    type_variables: tuple[str | None, ...]  # inputs with the same one must have the same dtype

    def build(self, scope: ChainMap[str, Edge]) -> None:
        """Adds the node's results to the scope."""
        inputs = [scope[name] if name else None for name in self.inputs]
        attributes = {
            name: partial(value.build, scope) if isinstance(value, Subgraph) else value
            for name, value in self.attributes.items()
        }
        try:
            self._check_dtypes(inputs)
            results = self.converter(inputs, attributes)
            if len(results) < len(self.outputs):
                raise ModelError(f"it has {len(self.outputs)} outputs, but makes {len(results)}")
        except GraphError as error:
            # The type is kept, since these shapes may only be wrong for a branch that never runs.
            raise type(error)(f"{self.label}: {error}") from error
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ModelError(f"{self.label}: {error}") from error
        scope.update(zip(self.outputs, results, strict=False))

    def _check_dtypes(self, inputs: Sequence[Edge | None]) -> None:
        """ONNX never promotes, whereas the functions that converters call would."""
        seen: dict[str, Any] = {}
        for variable, edge in zip(self.type_variables, inputs, strict=True):
            if variable is not None and edge is not None:
                dtype = edge.array.dtype if isinstance(edge, Constant) else edge.dtype
                if seen.setdefault(variable, dtype) != dtype:
                    raise ModelError(f"expected inputs of one dtype, got {seen[variable]}, {dtype}")


@dataclass(frozen=True)
class Subgraph:
    """The main graph of a model, or the body of a control-flow node."""

    inputs: tuple[str, ...]
    weights: dict[str, Edge]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]

    def build(self, outer: ChainMap[str, Edge], *arguments: Edge) -> list[Edge]:
        """Builds every node, in sight of the enclosing graphs' values."""
        scope = outer.new_child(self.weights | dict(zip(self.inputs, arguments, strict=True)))
        for node in self.nodes:
            node.build(scope)
        return [scope[name] for name in self.outputs]

    def nested(self) -> Iterator[Subgraph]:
        """This graph and all those within it."""
        yield self
        for node in self.nodes:
            for attribute in node.attributes.values():
                if isinstance(attribute, Subgraph):
                    yield from attribute.nested()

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
        return [as_var(edge) for edge in self.build(ChainMap(), *arguments)]
