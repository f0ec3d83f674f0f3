"""A call of a function in a trace, and the way back from its results to its arguments."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from mgrt._core.errors import GraphError
from mgrt._core.graph import Graph, Value
from mgrt._core.primitive import INPUT, cast
from mgrt._core.provenance import located
from mgrt._core.sizes import substitute, symbols_of
from mgrt._core.tensor import Tensor
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import copied
from mgrt.ops.primitives import movement
from mgrt.ops.primitives.ordering import needed_operators
from mgrt.transforms.compiled import compile
from mgrt.transforms.keeping import exchanged
from mgrt.transforms.recalling import Recall
from mgrt.transforms.replay import Replay

Function = Callable[..., Any]

# By id, the live Tensors that are some model's weights.
_weights: set[int] = set()


def declare_weights(tensors: Iterable[Tensor]) -> None:
    """Says that these belong to a model, which has no parameters through which to take them.

    When one of them is a differentiated argument, the model's reads of it count as reads of that.
    """
    for tensor in tensors:
        _weights.add(id(tensor))
        weakref.finalize(tensor, _weights.discard, id(tensor))


def is_weight(leaf: Any) -> bool:
    return id(leaf) in _weights


class Call(NamedTuple):
    """What to differentiate, and with respect to which arguments."""

    function: Function
    positions: int | tuple[int, ...]
    has_aux: bool
    arguments: Sequence[Any]
    keywords: dict[str, Any]
    is_eager: bool

    @property
    def places(self) -> list[int]:
        count = len(self.arguments)
        positions = (self.positions,) if isinstance(self.positions, int) else self.positions
        if not all(-count <= position < count for position in positions):
            raise TypeError(f"argnums is {self.positions}, but {count} arguments came by position")
        places = [position % count for position in positions]
        if len(set(places)) < len(places):
            raise TypeError(f"argnums {self.positions} names one argument twice")
        return places


class Forward:
    """One call of a function, whose differentiated arguments were given values of their own."""

    def __init__(self, graph: Graph, call: Call) -> None:
        arguments, leaves = list(call.arguments), list[Any]()
        self.structure = flatten(tuple(arguments[place] for place in call.places), leaves)
        given = [as_var(leaf, graph) for leaf in leaves]
        for var in given:
            if not is_float(var.dtype):
                raise TypeError(located(f"only floats have gradients, got an array of {var.dtype}"))
        self.sources = [movement.alias.apply((var,), (_new_tag(graph),)).value for var in given]
        with _standing_in(given, self.sources, [*map(is_weight, leaves)]) as vars:
            for place, tree in zip(call.places, unflatten(self.structure, vars), strict=True):
                arguments[place] = tree
            returned = call.function(*arguments, **call.keywords)
            if call.has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
                raise TypeError(located("with has_aux, the function must return (value, aux)"))
            result = returned[0] if call.has_aux else returned
            self.aux: Any = returned[1] if call.has_aux else None
            results: list[Any] = []
            self.result_structure = flatten(result, results)
            self.results = [as_var(each, graph).value for each in results]
        _refuse_passed_weights(graph, given)

    @property
    def result(self) -> Any:
        return unflatten(self.result_structure, tuple(map(Var, self.results)))

    def pull_back(self, cotangent: Any) -> tuple[Any, ...]:
        # Imported here, as it is slow to import and many programs never differentiate.
        from mgrt.transforms.backward import gradients

        leaves = _cotangents(cotangent, len(self.results))
        if not self.sources:
            return tuple(unflatten(self.structure, ()))
        with self.sources[0].op.graph.tracing():
            seeds = [(y, _seed(y, leaf)) for y, leaf in zip(self.results, leaves, strict=True)]
            grads = tuple(map(copied, gradients(seeds, self.sources)))
        return tuple(unflatten(self.structure, grads))


def _refuse_passed_weights(graph: Graph, given: list[Var]) -> None:
    """A trace cannot see that an argument is a model's weight, whose reads it would then miss."""
    state = getattr(graph, "state", ())
    captured = {each.initial for each in state}
    values = {var.value for var in given}
    unasked = [each for each in state if is_weight(each.tensor) and each.initial not in values]
    passed = [(v.dtype, v.dims) for v in values - captured if v.op.primitive is INPUT]
    forms = [(each.initial.dtype, each.initial.dims) for each in unasked]
    if passed and not Counter(passed) - Counter(forms):
        raise GraphError(
            located(
                "these arguments look like a model's weights, but the model reads its own; "
                "let the compiled function capture `model.state` instead of passing it in"
            )
        )


def _new_tag(graph: Graph) -> int:
    """How many operators are in sight: new among those, yet the same if the trace is repeated."""
    count, block = len(graph.operators), graph.block
    while block is not None:
        count, block = count + len(block.operators), block.parent
    return count


@contextmanager
def _standing_in(
    given: list[Var], sources: list[Value], shared: list[bool]
) -> Iterator[tuple[Var, ...]]:
    """Vars that hold the sources, and whose writes reach the given ones in the end.

    A `shared` Var stands in for itself, so that all who have captured it see the source.
    """
    earlier = [var.value for var in given]
    stand_ins = []
    for var, source, is_shared in zip(given, sources, shared, strict=True):
        stand_ins.append(var if is_shared else Var(source, weak=var.weak))
        stand_ins[-1]._restore(source)
    try:
        yield tuple(stand_ins)
    finally:
        for var, stand_in, source, value in zip(given, stand_ins, sources, earlier, strict=True):
            if stand_in.value is not source:
                var._assign(stand_in)
            elif stand_in is var:
                var._restore(value)


def _cotangents(tree: Any, count: int) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    if len(leaves) != count:
        raise GraphError(located(f"expected {count} cotangents, got {len(leaves)}"))
    return leaves


def _seed(result: Value, cotangent: Any) -> Var | None:
    if not is_float(result.dtype):
        return None
    graph = result.op.graph
    seed = as_var(cotangent, graph)
    same_rank = seed.ndim == len(result.dims)
    if not (same_rank and all(map(graph.sizes.require_equal, seed.dims, result.dims))):
        wanted, got = ([substitute(d, graph.sizes.hints) for d in x.dims] for x in (result, seed))
        raise GraphError(located(f"expected a cotangent of shape {(*wanted,)}, got {(*got,)}"))
    converted: Var = cast.apply((seed,), (result.dtype,))
    return converted


class Recipe:
    """The pullback of an eager `vjp`: a finished trace's gradients, from copies of its inputs."""

    def __init__(self, graph: Graph, forward: Forward) -> None:
        self.cotangents = [graph.add_input(value.dims, value.dtype) for value in forward.results]
        grads: list[Var] = []
        self.backward = graph.new_block()  # which is never inserted, so its collectives do not run
        with graph.tracing(self.backward):
            self.structure = flatten(forward.pull_back([Var(v) for v in self.cotangents]), grads)
        self.reads = self.backward.close([var.value for var in grads])
        # It reads sizes too. These bring along the operators that define them.
        values = (v for op in needed_operators(graph, None, forward.results) for v in op.outputs)
        hinted = graph.sizes.hints.keys()
        self.sized = [v for v in values if not all(symbols_of(dim) <= hinted for dim in v.dims)]
        leaves = (op.outputs[0] for op in graph.operators if op.primitive is INPUT)
        self.inputs = [value for value in leaves if value not in self.cotangents]
        self.exchanged = exchanged(graph.operators)
        self.sizes = {each: graph.sizes.specialize(each) for each in list(graph.sizes.hints)}
        self.compiled = compile(self._replay)

    def __call__(self, snapshots: list[Any], cotangent: Any) -> Any:
        return self.compiled(snapshots, _cotangents(cotangent, len(self.cotangents)))

    def _replay(self, snapshots: list[Any], cotangents: list[Any]) -> Any:
        graph = graph_of(())
        assert graph is not None
        given = [as_var(each, graph) for each in snapshots]
        values = {value: var.value for value, var in zip(self.inputs, given, strict=False)}
        kept = dict(zip(self.exchanged, given[len(self.inputs) :], strict=True))
        replay = Recall(graph, values, self.sizes, kept)
        for value, cotangent in zip(self.cotangents, cotangents, strict=True):
            seed = _seed(graph.add_input(replay.resized(value.dims), value.dtype), cotangent)
            if seed is not None:
                replay.values[value] = seed.value
        replay.run([*self.reads, *self.sized])
        backward = Replay(graph, values, self.sizes, effects=True)
        grads = backward.run(self.backward.results, self.backward)
        return unflatten(self.structure, tuple(map(Var, grads)))
