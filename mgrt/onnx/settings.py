"""Models that are fed their own axes, shapes or scales.

Such an input is a setting: its elements decide what is compiled. The model is compiled for each
value that it takes, as it is for a static argument of `mgrt.compile`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.executable import Executable
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.ports import Port, convert
from mgrt._core.program import Plan
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, graph_of
from mgrt.onnx import known
from mgrt.onnx.model import Subgraph

# The positions of the model's inputs whose elements reach a value.
Sources = frozenset[int]
# A setting's position, dtype, shape and bytes.
_Value = tuple[int, np.dtype, tuple[int, ...], bytes]

T = TypeVar("T")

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
        self._settings, self._runs = settings, 0
        self._compiled_for = lru_cache(_MAX_VALUES)(partial(_specialize, model, keywords))
        self._latest = self._general = Executable(model, **keywords)
        self._may_be_data = True

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> tuple[Any, ...]:
        if graph_of((*arguments, *named.values())) is not None:
            return super().__call__(*arguments, out=out, **named)
        self._runs += 1
        return self._serve(lambda each: each(*arguments, out=out, **named), arguments, named)

    def prepare(self, /, *arguments: Any, **named: Any) -> Plan:
        return self._serve(lambda each: each.prepare(*arguments, **named), arguments, named)

    def memory_plan(self, *shapes: Sequence[int] | float) -> Plan:
        return self._latest.memory_plan(*shapes)

    def wait(self) -> Executable:
        super().wait()
        self._latest.wait()
        return self

    @property
    def ops(self) -> tuple[str, ...]:
        return self._latest.ops

    @property  # type: ignore[misc]
    def run_id(self) -> int:
        return self._runs

    @property
    def prev_exec_time(self) -> float | None:
        return self._latest.prev_exec_time

    @property
    def static_sources(self) -> tuple[Any, ...]:
        settings = (self.inputs[position].name for position in self._settings)
        return tuple(dict.fromkeys([*super().static_sources, *settings]))

    def clear_device_memory(self) -> None:
        self._compiled_for.cache_clear()
        self._general.clear_device_memory()
        self._latest.clear_device_memory()

    def _serve(
        self, use: Callable[[Executable], T], arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> T:
        as_data = self._may_be_data and self._compiled_for.cache_info().misses >= _PATIENCE
        if as_data:
            # It fails for axes, which must be known, and for a size that turns out negative.
            with suppress(GraphError, ModelError):
                self._latest = self._general
                return use(self._general)
        self._latest = chosen = self._compiled_for(tuple(self._values(arguments, named)))
        result = use(chosen)
        if as_data:  # only now, since the call itself may have been at fault
            self._may_be_data = False
        return result

    def _values(self, arguments: Sequence[Any], named: Mapping[str, Any]) -> Iterator[_Value]:
        for position in self._settings:
            port = self.inputs[position]
            given = arguments[position] if position < len(arguments) else named.get(port.name)
            if given is not None:  # else the call fails, with the usual message
                array = _read(given, port)
                if known.is_small(array.shape):
                    yield position, array.dtype, array.shape, array.tobytes()


def _read(given: Any, port: Port) -> np.ndarray:
    if isinstance(given, Tensor):
        return given.numpy()
    check_unmasked(given)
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
