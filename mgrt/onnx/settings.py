"""Models that are fed their own axes, shapes or scales.

Such an input is a setting: its elements decide what is compiled. The model is compiled for each
value that it takes, as it is for a static argument of `mgrt.compile`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mgrt._core.call import convert
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.executable import Executable, Port
from mgrt._core.graph import Constant
from mgrt._core.program import Plan
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, graph_of
from mgrt.onnx import known
from mgrt.onnx.model import Subgraph

# The positions of the model's inputs whose elements reach a value.
Sources = frozenset[int]
# A setting's position, dtype, shape and bytes.
_Value = tuple[int, np.dtype, tuple[int, ...], bytes]

_MAX_VALUES = 32
# After this many values, settings are taken for data if the model can be compiled that way.
_PATIENCE = 3

# Operators that read the elements of only their first so many inputs.
_ELEMENTS_READ = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}


def find_settings(model: Subgraph, ports: Sequence[Port]) -> tuple[int, ...]:
    """The positions of the small inputs from which alone a deciding value is computed."""
    small = {position for position, port in enumerate(ports) if _is_small(port)}
    if not small:
        return ()
    demands: set[Sources] = set()
    _follow(model, ChainMap(), [frozenset([i]) for i in range(len(ports))], demands)
    return tuple(sorted({i for sources in demands if sources <= small for i in sources}))


def _is_small(port: Port) -> bool:
    if port.shape is None or (len(port.shape) == 1 and not isinstance(port.shape[0], int)):
        return bool(port.dtype == np.int64)
    return known.is_small(port.shape)  # type: ignore[arg-type]


def _follow(
    graph: Subgraph,
    outer: ChainMap[str, Sources],
    arguments: Sequence[Sources],
    demands: set[Sources],
) -> Sources:
    """Notes the sources of each deciding value in a graph. Returns those of its outputs."""
    nothing: Sources = frozenset()
    scope = outer.new_child(dict.fromkeys(graph.weights, nothing))
    scope.update(zip(graph.inputs, arguments, strict=False))
    for node in graph.nodes:
        given = [scope.get(name, nothing) for name in node.inputs]
        demands.update(each for i, each in enumerate(given) if node.builder.decides(i))
        merged = nothing.union(*given[: _ELEMENTS_READ.get(node.operator)])
        if node.operator == "Loop" and len(given) > 1:
            given[0] |= given[1]  # the number of a step is known only if the loop's end is
        for body in node.bodies:
            merged |= _follow(body, scope, given, demands)
        scope.update(dict.fromkeys(node.outputs, merged))
    return nothing.union(*(scope.get(name, nothing) for name in graph.outputs))


class Specializing(Executable):
    """An Executable that hands each call to another, compiled for the values of its settings."""

    def __init__(self, settings: Sequence[int], model: Subgraph, **keywords: Any) -> None:
        super().__init__(model, **keywords)
        self._settings = settings
        self._compiled_for = lru_cache(_MAX_VALUES)(partial(_specialize, model, keywords))
        self._general: Executable | None = Executable(model, **keywords)
        self._latest: Executable | None = None

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> tuple[Any, ...]:
        if graph_of((*arguments, *named.values())) is not None:
            return super().__call__(*arguments, out=out, **named)
        general = self._general
        if general is not None and self._compiled_for.cache_info().misses >= _PATIENCE:
            # It fails for axes, which must be known, and for a size that turns out negative.
            with suppress(GraphError, ModelError):
                self._latest = general
                return general(*arguments, out=out, **named)
            self._general = None
        return self._choose(arguments, named)(*arguments, out=out, **named)

    def prepare(self, /, *arguments: Any, **named: Any) -> Plan:
        return self._choose(arguments, named).prepare(*arguments, **named)

    def memory_plan(self, *shapes: Sequence[int] | float) -> Plan:
        return self._described().memory_plan(*shapes)

    @property
    def ops(self) -> tuple[str, ...]:
        return self._described().ops

    def clear_device_memory(self) -> None:
        self._compiled_for.cache_clear()
        for executable in filter(None, (self._general, self._latest)):
            executable.clear_device_memory()

    def _described(self) -> Executable:
        executable = self._latest or self._general
        assert executable is not None
        return executable

    def _choose(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Executable:
        values = []
        for position in self._settings:
            port = self.inputs[position]
            given = arguments[position] if position < len(arguments) else named.get(port.name)
            if given is not None:  # else the call fails, with the usual message
                array = _read(given, port)
                if known.is_small(array.shape):
                    values.append((position, array.dtype, array.shape, array.tobytes()))
        self._latest = chosen = self._compiled_for(tuple(values))
        return chosen


def _read(given: Any, port: Port) -> np.ndarray:
    if isinstance(given, Tensor):
        return given.numpy()
    plain = type(given) in (bool, int, float, list, tuple)
    return convert(given, port) if plain else np.asarray(given)


def _specialize(
    model: Subgraph, keywords: Mapping[str, Any], values: Sequence[_Value]
) -> Executable:
    def function(*arguments: Var) -> list[Var]:
        given = list(arguments)
        for position, dtype, shape, data in values:
            given[position] = known.as_var(Constant(np.frombuffer(data, dtype).reshape(shape)))
        return model(*given)

    return Executable(function, **keywords)
