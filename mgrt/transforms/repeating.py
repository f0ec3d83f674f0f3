"""Traces a function a second time, to learn whether its next call would compute the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from mgrt._core.constant import Constant
from mgrt._core.graph import Block, Value
from mgrt._core.guards import SizeContext, as_dim
from mgrt._core.keys import typed_key
from mgrt._core.primitive import CONSTANT, INPUT, Kind
from mgrt._core.program import Results
from mgrt._core.var import Var
from mgrt.ops.primitives.ordering import needed_operators
from mgrt.transforms.captures import CapturingGraph, digest, place_of


def repeats(
    call: Callable[..., Results], leaves: Sequence[Var], first: Results, graph: Any
) -> bool:
    """Whether `call`, which has just made `first` from `leaves`, does the same in a new graph."""
    other = CapturingGraph(
        SizeContext(graph.sizes.hints, trusting=graph.sizes.trusting), graph._spans
    )
    other.device = graph.device
    twins = [_twin(leaf, other) for leaf in leaves]
    try:
        with other.tracing():
            second = call(*twins)
    finally:
        other.finished = True
    numbers: dict[Any, int] = {}
    once, twice = _Outline(graph, numbers), _Outline(other, numbers)
    return first.structure == second.structure and once.of(leaves, first) == twice.of(twins, second)


def _twin(leaf: Var, graph: CapturingGraph) -> Var:
    twin = Var(graph.add_input(leaf.dims, leaf.dtype), weak=leaf.weak)
    twin._strides = leaf._strides
    twin._size = None if leaf._size is None else graph.sizes.wrap(as_dim(leaf))
    return twin


class _Outline:
    """Numbers values, so that two have one number if they are computed in the same way."""

    def __init__(self, graph: CapturingGraph, numbers: dict[Any, int]) -> None:
        self.graph, self.numbers = graph, numbers
        self.unrounded = graph._numbers()  # two readings of a clock may be one float32
        self.found: dict[Value, int] = {}
        self.places = {initial: place_of(tensor) for tensor, initial, _ in graph.state}

    def of(self, leaves: Sequence[Var], results: Results) -> Any:
        """All that a call does."""
        written = [each for each in self.graph.state if each.written]
        roots = [var.value for var in (*results.vars, *leaves, *(each.var for each in written))]
        return self._block(None, roots), [self.places[each.initial] for each in written]

    def _block(self, block: Block | None, roots: Sequence[Value]) -> tuple[Any, ...]:
        effects = []
        for op in needed_operators(self.graph, block, roots, effects=True):
            # A callback is a new object each time, so only what it is given counts.
            attributes = None if op.primitive.kind is Kind.HOST else self._attribute(op.attributes)
            key = (op.primitive, attributes, *map(self._number, op.inputs))
            if op.primitive is INPUT:
                key = (INPUT, self.places.get(op.outputs[0], op.id))
            number = self.numbers.setdefault(key, len(self.numbers))
            self.found.update(dict.fromkeys(op.outputs, number))
            effects += [] if op.outputs else [number]
        return *map(self._number, roots), *effects

    def _number(self, value: Value) -> Any:
        if value.op.primitive is CONSTANT:
            return self._attribute(value.op.attributes), self.unrounded.get(value)
        return self.found[value], value.index

    def _attribute(self, item: Any) -> Any:
        if isinstance(item, Block):
            return self._block(item, item.results)
        if isinstance(item, FunctionType | partial):
            return None
        if isinstance(item, Constant):
            return digest(item.array)
        return tuple(map(self._attribute, item)) if isinstance(item, tuple) else typed_key(item)
