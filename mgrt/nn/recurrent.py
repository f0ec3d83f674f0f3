"""One recurrent layer in one direction, on the axes (time, batch, feature), as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mgrt._core.errors import GraphError
from mgrt.nn.layers import check_bias, linear
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    as_array,
    device_of,
    is_always,
    same_shape,
    same_size,
)
from mgrt.ops.creation import zeros
from mgrt.ops.dtypes import astype
from mgrt.ops.manipulation import expand_dims, split
from mgrt.ops.primitives.elementwise import sigmoid, tanh, where
from mgrt.ops.ranges import arange
from mgrt.transforms.compiled import compile
from mgrt.transforms.loops import scan

State = tuple[Array, ...]
Activation = Callable[[Array], Array]


def lstm(
    x: ArrayLike,
    input_weights: ArrayLike,
    hidden_weights: ArrayLike,
    bias: ArrayLike = None,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    lengths: ArrayLike = None,
    reverse: bool = False,
) -> tuple[Array, State]:
    """The output at each time, and the last state (h, c), which starts as zeros by default.

    The rows of the weights are the input, forget, cell and output gates. A sequence that is shorter
    than the rest by its entry in `lengths` has zeros for outputs after its end.
    """
    h, c = (None, None) if state is None else state
    arrays = _arrays(x, input_weights, hidden_weights, bias, h, c, lengths)
    outputs, h, c = _lstm(*arrays, reverse=bool(reverse))
    return outputs, (h, c)


def gru(
    x: ArrayLike,
    input_weights: ArrayLike,
    hidden_weights: ArrayLike,
    input_bias: ArrayLike = None,
    hidden_bias: ArrayLike = None,
    state: ArrayLike = None,
    *,
    lengths: ArrayLike = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """As `lstm`, with one array of state. The rows are the reset, update and new gates."""
    arrays = _arrays(x, input_weights, hidden_weights, input_bias, hidden_bias, state, lengths)
    outputs, h = _gru(*arrays, reverse=bool(reverse))
    return outputs, h


def _arrays(*given: ArrayLike) -> list[Array | None]:
    device = device_of(*given)
    return [None if each is None else as_array(each, device) for each in given]


@compile(static_argnames="reverse")
def _lstm(*arrays: Any, reverse: bool) -> State:
    x, input_weights, hidden_weights, bias, h, c, lengths = arrays
    inputs, state = _begin(x, input_weights, hidden_weights, bias, (h, c), gates=4)

    def step(state: State, projected: Array) -> State:
        h, c = state
        i, f, g, o = split(projected + astype(linear(h, hidden_weights), h.dtype), 4, axis=-1)
        return lstm_cell(c, (i, f, o), g)

    results = recur(step, inputs, state, lengths=lengths, reverse=reverse)
    return tuple(narrowed(each, x, input_weights) for each in results)


@compile(static_argnames="reverse")
def _gru(*arrays: Any, reverse: bool) -> State:
    x, input_weights, hidden_weights, input_bias, hidden_bias, h, lengths = arrays
    inputs, state = _begin(x, input_weights, hidden_weights, input_bias, (h,), gates=3)
    check_bias(hidden_bias, hidden_weights.shape[0])

    def step(state: State, projected: Array) -> State:
        (h,) = state
        given = split(projected, 3, axis=-1)
        own = split(astype(linear(h, hidden_weights, hidden_bias), h.dtype), 3, axis=-1)
        return gru_cell(h, given[0] + own[0], given[1] + own[1], lambda r: given[2] + r * own[2])

    results = recur(step, inputs, state, lengths=lengths, reverse=reverse)
    return tuple(narrowed(each, x, input_weights) for each in results)


def lstm_cell(
    memory: Array,
    gates: Sequence[Array],
    candidate: Array,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    peepholes: Sequence[Array] = (),
    coupled: bool = False,
) -> State:
    """The next (h, c), from the sums for the input, forget and output gates and the candidate.

    The activations are those of the gates, the candidate and the output. If the first two gates
    are `coupled`, what is forgotten is what is admitted.
    """

    def opening(gate: int, seen: Array) -> Array:
        return activations[0](gates[gate] + peepholes[gate] * seen if peepholes else gates[gate])

    admitted = opening(0, memory)
    retained = 1 - admitted if coupled else opening(1, memory)
    memory = retained * memory + admitted * activations[1](candidate)
    return opening(2, memory) * activations[2](memory), memory


def gru_cell(
    h: Array,
    reset: Array,
    update: Array,
    candidate: Callable[[Array], Array],
    activations: Sequence[Activation] = (sigmoid, tanh),
) -> State:
    """The next (h,), from the sums for two gates. The candidate's needs the open reset gate."""
    new = activations[1](candidate(activations[0](reset)))
    return (new + activations[0](update) * (h - new),)


def _begin(
    x: Array,
    input_weights: Array,
    hidden_weights: Array,
    bias: Array | None,
    state: tuple[Array | None, ...],
    gates: int,
) -> tuple[Array, State]:
    """What every time's input adds to the gates, which is one product, and the first state."""
    if (x.ndim, input_weights.ndim, hidden_weights.ndim) != (3, 2, 2) or not all(
        same_size(weights.shape[0], gates * hidden_weights.shape[1])
        for weights in (input_weights, hidden_weights)
    ):
        raise GraphError(
            f"expected (time, batch, features), ({gates} * hidden, features) and "
            f"({gates} * hidden, hidden), got {x.shape}, {input_weights.shape} and "
            f"{hidden_weights.shape}"
        )
    check_bias(bias, input_weights.shape[0])
    inputs = linear(to_working_float(x), input_weights, bias)
    shape = (x.shape[1], hidden_weights.shape[1])
    first = [zeros(shape) if each is None else each for each in state]
    for each in first:
        if not same_shape(each.shape, shape):
            raise GraphError(f"expected a state of the shape {shape}, got {each.shape}")
    return inputs, tuple(astype(each, inputs.dtype) for each in first)


def recur(
    step: Callable[[State, Array], State],
    inputs: Array,
    state: State,
    *,
    lengths: Array | None,
    reverse: bool,
) -> State:
    """The first array of the state after each `step(state, input)`, then the last state."""
    if lengths is not None and not same_shape(lengths.shape, inputs.shape[1:2]):
        raise GraphError(f"expected {inputs.shape[1]} lengths, got the shape {lengths.shape}")

    def advance(state: State, item: State) -> tuple[State, Array]:
        new = step(state, item[0])
        if lengths is None:
            return new, new[0]
        running = expand_dims(item[1] < lengths, 1)
        kept = tuple(where(running, a, b) for a, b in zip(new, state, strict=True))
        return kept, where(running, new[0], 0)

    items = (inputs,) if lengths is None else (inputs, arange(inputs.shape[0]))
    if is_always(inputs.shape[0], 1):  # a stream, for which a loop would only hinder fusion
        state, output = advance(state, tuple(each[0] for each in items))
        return expand_dims(output, 0), *state
    state, outputs = scan(advance, state, items, reverse=reverse)
    return outputs, *state
