"""RNN, GRU and LSTM. Each is a cell, which `_run` drives over time in one or both directions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from mgrt import nn, ops
from mgrt._core.errors import GraphError, ModelError
from mgrt.nn.recurrent import Activation, State, gru_cell, lstm_cell, recur
from mgrt.onnx.converters import elementwise
from mgrt.onnx.registry import Floats, attributes_of, converter
from mgrt.ops.arguments import Array
from mgrt.ops.dtypes import widened

Direction = Literal["forward", "reverse", "bidirectional"]
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _affine(x: Array, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return alpha * x + beta


def _scaled_tanh(x: Array, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * ops.tanh(beta * x)


# The lambdas give native functions a signature, from which their parameters are read.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "affine": _affine,
    "elu": elementwise.elu,
    "hardsigmoid": elementwise.hard_sigmoid,
    "leakyrelu": elementwise.leaky_relu,
    "relu": lambda x: nn.relu(x),
    "scaledtanh": _scaled_tanh,
    "sigmoid": lambda x: nn.sigmoid(x),
    "softplus": lambda x: nn.softplus(x),
    "softsign": lambda x: nn.softsign(x),
    "tanh": lambda x: ops.tanh(x),
    "thresholdedrelu": elementwise.thresholded_relu,
}


class _Layer(NamedTuple):
    """What a cell is given for one direction."""

    direction: int
    weights: Array  # of the state, as (hidden, gates * hidden)
    bias: Array | None  # of the state, unless it was added to the input's
    activations: Sequence[Activation]


def _clipped(activation: Activation, limit: float, x: Array) -> Array:
    return activation(ops.clip(x, -limit, limit))


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """Each function takes from the lists only the parameters that it has."""
    unused = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"the activation {name!r} is not supported")
        function = _ACTIVATIONS[name.lower()]
        wanted = inspect.signature(function).parameters
        given = {key: values.pop(0) for key, values in unused.items() if key in wanted and values}
        functions.append(partial(function, **given))
    return functions


def _run(
    cell: Callable[[_Layer, State, Array], State],
    defaults: Sequence[str],
    operands: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    separate_biases: bool = False,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Array]:
    x, input_weights, state_weights, biases, lengths = operands
    reversals = _REVERSALS[direction]
    hidden = state_weights.shape[-1]
    if x.ndim != 3 or state_weights.shape[0] != len(reversals) or hidden_size not in (None, hidden):
        raise GraphError(f"the shapes {x.shape} and {state_weights.shape} do not suit the layer")
    names = activations or [*defaults] * len(reversals)
    if len(names) < len(defaults) * len(reversals):
        raise ModelError(f"the activations {names} are too few")
    functions = _activations(names, activation_alpha, activation_beta)

    def time_first(array: Array) -> Array:
        return widened(ops.moveaxis(array, 1, 0) if layout else array)

    dtype, x = x.dtype, time_first(x)
    zeros = ops.zeros((len(reversals), x.shape[1], hidden), dtype=x.dtype)
    states = [zeros if each is None else time_first(each) for each in initial]
    results = []
    for index, reverse in enumerate(reversals):
        # The input's share of every gate, for all steps in one product.
        projected, bias = x @ widened(input_weights[index]).T, None
        if biases is not None:
            first, bias = ops.split(widened(biases[index]), 2)
            projected, bias = (
                (projected + first, bias) if separate_biases else (projected + (first + bias), None)
            )
        own = functions[index * len(defaults) :][: len(defaults)]
        if clip is not None:  # a third is for an LSTM's output, which is not clipped
            own[:2] = (partial(_clipped, each, clip) for each in own[:2])
        layer = _Layer(index, widened(state_weights[index]).T, bias, own)
        start = tuple(state[index] for state in states)
        step = partial(cell, layer)
        results.append(recur(step, projected, start, lengths=lengths, reverse=reverse))
    outputs, *finals = zip(*results, strict=True)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
        finals = [tuple(ops.where(lengths[:, None] > 0, h, 0) for h in each) for each in finals]
    stacked = ops.stack(outputs, axis=1)
    joined = [ops.moveaxis(stacked, 2, 0) if layout else stacked]
    joined += [ops.stack(final, axis=layout) for final in finals]
    return [ops.astype(each, dtype, copy=False) for each in joined]


@converter("RNN", since=7, outputs=2)
@attributes_of(_run)
def rnn(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    **attributes: Any,
) -> list[Array]:
    def cell(layer: _Layer, state: State, given: Array) -> State:
        return (layer.activations[0](given + state[0] @ layer.weights),)

    return _run(cell, ["Tanh"], (x, w, r, b, lengths), [h], **attributes)


@converter("GRU", since=7, outputs=2)
@attributes_of(_run)
def gru(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Array]:
    def cell(layer: _Layer, state: State, given: Array) -> State:
        (old,), size = state, 2 * r.shape[-1]
        recurrent = old @ (layer.weights if linear_before_reset else layer.weights[:, :size])
        if layer.bias is not None:
            recurrent = recurrent + layer.bias
        update, reset = ops.split(given[:, :size] + recurrent[:, :size], 2, axis=1)

        def candidate(opened: Array) -> Array:
            if linear_before_reset:
                return given[:, size:] + opened * recurrent[:, size:]
            return given[:, size:] + (opened * old) @ layer.weights[:, size:]

        return gru_cell(old, reset, update, candidate, layer.activations)

    operands, separate = (x, w, r, b, lengths), bool(linear_before_reset)
    return _run(cell, ["Sigmoid", "Tanh"], operands, [h], separate, **attributes)


@converter("LSTM", since=7, outputs=3)
@attributes_of(_run)
def lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: bool = False,
    **attributes: Any,
) -> list[Array]:
    def cell(layer: _Layer, state: State, given: Array) -> State:
        i, o, f, candidate = ops.split(given + state[0] @ layer.weights, 4, axis=1)
        seeing: State = ()
        if peepholes is not None:
            from_i, from_o, from_f = ops.split(peepholes[layer.direction], 3)
            seeing = from_i, from_f, from_o
        return lstm_cell(state[1], (i, f, o), candidate, layer.activations, seeing, input_forget)

    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], **attributes)
