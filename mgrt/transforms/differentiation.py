"""`grad`, `value_and_grad` and `vjp`.

There is no tape. In a trace they add operators to its graph, and outside one they compile
themselves, once for each function.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from mgrt._core.dispatch import CompiledFunction
from mgrt._core.errors import GraphError
from mgrt._core.graph import Graph, Value
from mgrt._core.primitive import INPUT, Kind, cast
from mgrt._core.provenance import located
from mgrt._core.sizes import substitute, symbols_of
from mgrt._core.tensor import Tensor
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import as_array, copied
from mgrt.ops.primitives import movement
from mgrt.ops.primitives.control import needed_operators
from mgrt.transforms.compiled import Source, compile
from mgrt.transforms.keeping import exchanged
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.recalling import Recall
from mgrt.transforms.replay import Replay

Function = Callable[..., Any]
Positions = int | Sequence[int]

# By id, the live Tensors that are some model's weights.
_weights: set[int] = set()


def grad(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """The gradient of `fun`, which returns a 0-d float, with respect to the arguments `argnums`.

    A gradient has the nesting, shapes and dtypes of its argument. With `has_aux`, `fun` returns
    `(value, aux)` and the result is `(gradient, aux)`.
    """
    return _transformed(_grad, fun, argnums, has_aux)


def value_and_grad(fun: Function, argnums: Positions = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but gives `(value, gradient)`, or `((value, aux), gradient)`."""
    return _transformed(_value_and_grad, fun, argnums, has_aux)


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(fun(*primals), pullback)`, and then `aux` if `has_aux`.

    `pullback(cotangent)` takes the gradient of the result and gives a tuple with that of each
    primal, at the values that they and the captured Tensors had during this call.
    """
    positions = tuple(range(len(primals)))
    result, aux, pullback = _call(_vjp, fun, positions, has_aux, primals, {})
    if isinstance(pullback, dict):
        ((recipe, snapshots),) = pullback.items()
        pullback = functools.partial(recipe, snapshots)
    return (result, pullback, aux) if has_aux else (result, pullback)


def stop_gradient(x: Any) -> Any:
    """A copy of `x`, which may be nested, through which no gradient flows."""
    leaves: list[Any] = []
    structure = flatten(x, leaves)
    return unflatten(structure, tuple(map(_stopped, leaves)))


def _stopped(x: Any) -> Any:
    if isinstance(x, int | float):
        return x
    x = as_array(x)
    result = movement.stop_gradient.apply((x,))
    return Var(result.value, weak=True) if x.weak else result


def checkpoint(x: Any) -> Any:
    """Marks `x`, which may be nested, as a permitted cut for the sublinear strategy. Returns it."""
    leaves: list[Any] = []
    flatten(x, leaves)
    for value in (leaf.value for leaf in leaves if isinstance(leaf, Var)):
        # What a view or a composite stands for is what is stored.
        while True:
            op = value.op
            if op.primitive.kind is Kind.COMPOSITE:
                (value,) = op.attributes[-1].results
            elif op.primitive.kind is Kind.VIEW and op.inputs:
                value = op.inputs[0]
            else:
                break
        value.checkpoint = True
    return x


def declare_weights(tensors: Iterable[Tensor]) -> None:
    """Says that these belong to a model, which has no parameters through which to take them.

    When one of them is a differentiated argument, the model's reads of it count as reads of that.
    """
    for tensor in tensors:
        _weights.add(id(tensor))
        weakref.finalize(tensor, _weights.discard, id(tensor))


# In a trace


class _Forward:
    """One call of a function, whose differentiated arguments were given values of their own."""

    def __init__(self, graph: Graph, call: _Call) -> None:
        arguments, leaves = list(call.arguments), list[Any]()
        self.structure = flatten(tuple(arguments[place] for place in call.places), leaves)
        given = [as_var(leaf, graph) for leaf in leaves]
        for var in given:
            if not is_float(var.dtype):
                raise TypeError(located(f"only floats have gradients, got an array of {var.dtype}"))
        self.sources = [movement.alias.apply((var,), (_new_tag(graph),)).value for var in given]
        with _standing_in(given, self.sources, [id(leaf) in _weights for leaf in leaves]) as vars:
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

        leaves: list[Any] = []
        flatten(cotangent, leaves)
        if len(leaves) != len(self.results):
            count = len(self.results)
            raise GraphError(located(f"expected {count} cotangents, got {len(leaves)}"))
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
    unasked = [each for each in state if id(each.tensor) in _weights and each.initial not in values]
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


class _Call(NamedTuple):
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


def _value_and_grad(graph: Graph, call: _Call) -> tuple[Any, Any]:
    forward = _Forward(graph, call)
    value = forward.result
    if not isinstance(value, Var) or value.ndim or not is_float(value.dtype):
        got = f"{value.dtype} {value.dims}" if isinstance(value, Var) else type(value).__name__
        raise TypeError(located(f"grad needs a function that returns a 0-d float, got {got}"))
    grads = forward.pull_back(1.0)
    result = (value, forward.aux) if call.has_aux else value
    return result, grads[0] if isinstance(call.positions, int) else grads


def _grad(graph: Graph, call: _Call) -> Any:
    result, grads = _value_and_grad(graph, call)
    return (grads, result[1]) if call.has_aux else grads


def _vjp(graph: Graph, call: _Call) -> tuple[Any, Any, Any]:
    forward = _Forward(graph, call)
    if not call.is_eager:
        return forward.result, forward.aux, forward.pull_back
    # A key is the part of a compiled function's result that can be any object.
    recipe = _Recipe(graph, forward)
    return forward.result, forward.aux, {recipe: [*map(Var, recipe.inputs + recipe.exchanged)]}


# Outside a trace

Transform = Callable[[Graph, _Call], Any]


class _Recipe:
    """The pullback of an eager `vjp`: a finished trace's gradients, from copies of its inputs."""

    def __init__(self, graph: Graph, forward: _Forward) -> None:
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
        leaves: list[Any] = []
        flatten(cotangent, leaves)
        if len(leaves) != len(self.cotangents):
            count = len(self.cotangents)
            raise GraphError(located(f"expected {count} cotangents, got {len(leaves)}"))
        return self.compiled(snapshots, leaves)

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


def _transformed(
    transform: Transform, function: Function, argnums: Positions, has_aux: bool
) -> Function:
    if not callable(function):
        raise TypeError(f"expected a function to differentiate, got {type(function).__name__}")
    positions = (
        tuple(map(operator.index, argnums))
        if isinstance(argnums, Sequence)
        else operator.index(argnums)
    )
    return _Derivative(transform, function, positions, bool(has_aux))


class _Derivative:
    """What `grad` returns. Two that are made alike from one function share their traces."""

    def __init__(
        self, transform: Transform, function: Function, positions: Any, has_aux: bool
    ) -> None:
        self.settings = transform, positions, has_aux
        self.__wrapped__ = function
        self.__module__ = getattr(function, "__module__", __name__)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        transform, positions, has_aux = self.settings
        return _call(transform, self.__wrapped__, positions, has_aux, arguments, keywords)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def _call(
    transform: Transform,
    function: Function,
    positions: Any,
    has_aux: bool,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
) -> Any:
    leaves: list[Any] = []
    structure = flatten((arguments, keywords), leaves)
    graph = graph_of(leaves)
    if graph is not None:
        with graph.tracing():
            return transform(graph, _Call(function, positions, has_aux, arguments, keywords, False))
    # The traces belong to the longest-lived object behind the function, and die with it.
    owner: Any = function
    layers = [(transform, positions, has_aux)]
    while isinstance(owner, _Derivative):
        layers.insert(0, owner.settings)
        owner = owner.__wrapped__
    owner, method = (owner.__self__, owner.__func__) if type(owner) is MethodType else (owner, None)
    fixed = {number: leaf for number, leaf in enumerate(leaves) if not _is_run_time(leaf)}
    for number in fixed:
        leaves[number] = None
    return _evaluator(owner)(_Plan(method, tuple(layers), structure, fixed), leaves)


def _is_run_time(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return id(leaf) not in _weights
    if isinstance(leaf, int | float | np.generic):
        return not isinstance(leaf, bool)
    return hasattr(leaf, "__dlpack__")


class _Plan:
    """An eager call, but for the function's owner and the run-time values."""

    def __init__(self, method: Any, layers: Any, structure: Any, fixed: dict[int, Any]) -> None:
        self.method, self.layers, self.structure, self.fixed = method, layers, structure, fixed
        identities = [(n, item if type(item) is str else id(item)) for n, item in fixed.items()]
        self.key = method, layers, structure, *identities
        self.__wrapped__ = method, *fixed.values()  # where the scan for staleness looks

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Plan) and self.key == other.key

    def __call__(self, owner: Any, leaves: list[Any]) -> Any:
        function = owner if self.method is None else MethodType(self.method, owner)
        *inner, (transform, positions, has_aux) = self.layers
        for layer in inner:
            function = _Derivative(layer[0], function, *layer[1:])
        given = tuple(self.fixed.get(number, leaf) for number, leaf in enumerate(leaves))
        arguments, keywords = unflatten(self.structure, given)
        call = _Call(function, positions, has_aux, arguments, keywords, True)
        return transform(graph_of(()), call)


class _Evaluator(Source):
    """Compiles the plans of one owner, without keeping it alive."""

    def __init__(self, owner: Any) -> None:
        def evaluate(owner: Any, plan: _Plan, leaves: list[Any]) -> Any:
            return plan(owner, leaves)

        # The scan takes the function's own package for the user's code, even if it is installed.
        evaluate.__module__ = getattr(owner, "__module__", __name__)
        super().__init__(evaluate, None, frozenset(), GraphOptions())
        self.static_positions = (0,)
        self.owner: Callable[[], Any]
        try:
            self.owner = weakref.ref(owner, functools.partial(_evaluators.pop, id(owner)))
        except TypeError:
            self.owner = lambda: owner

    def leading(self) -> list[Any]:
        return [self.owner()]


_MAX_EVALUATORS = 256
_evaluators: dict[int, CompiledFunction] = {}


def _evaluator(owner: Any) -> CompiledFunction:
    found = _evaluators.get(id(owner))
    if found is None:
        for oldest in list(_evaluators)[: 1 - _MAX_EVALUATORS]:
            _evaluators.pop(oldest, None)
        found = _evaluators[id(owner)] = _Evaluator(owner).compiled()
    return found
