"""`grad`, `value_and_grad` and `vjp`.

There is no tape. In a trace they add operators to its graph, and outside one they compile
themselves, once for each function.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from mgrt._core.dispatch import CompiledFunction
from mgrt._core.graph import Graph
from mgrt._core.primitive import Kind
from mgrt._core.provenance import located
from mgrt._core.tensor import Tensor
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, graph_of
from mgrt.kernel.scalar import is_float
from mgrt.ops.arguments import as_array
from mgrt.ops.primitives import movement
from mgrt.transforms.compiled import Source
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.pullbacks import Call, Forward, Function, Recipe, is_weight

Transform = Callable[[Graph, Call], Any]
Positions = int | Sequence[int]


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


def _value_and_grad(graph: Graph, call: Call) -> tuple[Any, Any]:
    forward = Forward(graph, call)
    value = forward.result
    if not isinstance(value, Var) or value.ndim or not is_float(value.dtype):
        got = f"{value.dtype} {value.dims}" if isinstance(value, Var) else type(value).__name__
        raise TypeError(located(f"grad needs a function that returns a 0-d float, got {got}"))
    grads = forward.pull_back(1.0)
    result = (value, forward.aux) if call.has_aux else value
    return result, grads[0] if isinstance(call.positions, int) else grads


def _grad(graph: Graph, call: Call) -> Any:
    result, grads = _value_and_grad(graph, call)
    return (grads, result[1]) if call.has_aux else grads


def _vjp(graph: Graph, call: Call) -> tuple[Any, Any, Any]:
    forward = Forward(graph, call)
    if not call.is_eager:
        return forward.result, forward.aux, forward.pull_back
    # A key is the part of a compiled function's result that can be any object.
    recipe = Recipe(graph, forward)
    return forward.result, forward.aux, {recipe: [*map(Var, recipe.inputs + recipe.exchanged)]}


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
            return transform(graph, Call(function, positions, has_aux, arguments, keywords, False))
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
        return not is_weight(leaf)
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
        call = Call(function, positions, has_aux, arguments, keywords, True)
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
