"""The built-in benchmark programs, each written once for any array namespace `xp`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mgrt
from mgrt.cli.timing import Contestant

Function = Callable[..., Any]
Shapes = list[tuple[int, ...]]


class ArrayProgram(NamedTuple):
    """`define(xp, *weights)` gives a function of the inputs. An eager one is not to be compiled."""

    name: str
    define: Callable[..., Function]
    weight_shapes: Shapes
    input_shapes: Shapes
    eager: bool = False

    def function(self, xp: Any, convert: Callable[[np.ndarray], Any] = np.asarray) -> Function:
        """The program over a namespace, into whose arrays `convert` turns the weights."""
        weights = _random_arrays(self.weight_shapes, seed=0)
        return self.define(xp, *(convert(each / math.sqrt(len(each))) for each in weights))

    def inputs(self) -> tuple[np.ndarray, ...]:
        return _random_arrays(self.input_shapes, seed=1)

    def in_numpy(self) -> Contestant:
        return Contestant(self.function(np), self.inputs())

    def in_mgrt(self, device: str) -> Contestant:
        """Compiled, it takes and gives NumPy arrays, so that its time includes every transfer."""
        if not self.eager:
            return Contestant(mgrt.compile(self.function(mgrt), device=device), self.inputs())
        tensors = tuple(mgrt.asarray(each, device=device) for each in self.inputs())
        return Contestant(self.function(mgrt), tensors, mgrt.CompNode(device).synchronize)


def _random_arrays(shapes: Shapes, seed: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(seed)
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


def _mlp(xp: Any, w1: Any, b1: Any, w2: Any, b2: Any, w3: Any, b3: Any) -> Function:
    return lambda x: xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3 + b3


def _layers(*widths: int) -> Shapes:
    return [shape for n, m in itertools.pairwise(widths) for shape in ((n, m), (m,))]


def _lstm_cell(xp: Any, input_weights: Any, hidden_weights: Any, bias: Any) -> Function:
    size = hidden_weights.shape[0]

    def sigmoid(x: Any) -> Any:
        return 1 / (1 + xp.exp(-x))

    def step(x: Any, hidden: Any, cell: Any) -> tuple[Any, Any]:
        gates = x @ input_weights + hidden @ hidden_weights + bias
        admit, keep, update, emit = (gates[:, k * size : (k + 1) * size] for k in range(4))
        cell = sigmoid(keep) * cell + sigmoid(admit) * xp.tanh(update)
        return sigmoid(emit) * xp.tanh(cell), cell

    return step


def _pendulums(xp: Any) -> Function:
    dt, gravity, damping = 0.01, 9.81, 0.1

    def slope(angle: Any, speed: Any) -> tuple[Any, Any]:
        return speed, -gravity * xp.sin(angle) - damping * speed

    def four_steps(angle: Any, speed: Any) -> tuple[Any, Any]:
        for _ in range(4):
            a1, s1 = slope(angle, speed)
            a2, s2 = slope(angle + dt / 2 * a1, speed + dt / 2 * s1)
            a3, s3 = slope(angle + dt / 2 * a2, speed + dt / 2 * s2)
            a4, s4 = slope(angle + dt * a3, speed + dt * s3)
            angle = angle + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
            speed = speed + dt / 6 * (s1 + 2 * s2 + 2 * s3 + s4)
        return angle, speed

    return four_steps


def _gated_gelu(xp: Any) -> Function:
    scale = math.sqrt(2 / math.pi)
    return lambda x, y: 0.5 * x * (1 + xp.tanh(scale * (x + 0.044715 * x * x * x))) * y


def _product(xp: Any, weights: Any) -> Function:
    return lambda x: x @ weights


PROGRAMS = (
    ArrayProgram("eager-add", lambda xp: xp.add, [], [(16,), (16,)], eager=True),
    ArrayProgram("mlp-32-64-64-8", _mlp, _layers(32, 64, 64, 8), [(1, 32)]),
    ArrayProgram("mlp-64-256-256-8", _mlp, _layers(64, 256, 256, 8), [(1, 64)]),
    ArrayProgram(
        "lstm-cell", _lstm_cell, [(64, 512), (128, 512), (512,)], [(1, 64), (1, 128), (1, 128)]
    ),
    ArrayProgram("rk4-pendulums", _pendulums, [], [(64,), (64,)]),
    ArrayProgram("gated-gelu", _gated_gelu, [], [(2**22,), (2**22,)]),
    ArrayProgram("matmul-16x384x1536", _product, [(384, 1536)], [(16, 384)]),
    ArrayProgram("matmul-1024", _product, [(1024, 1024)], [(1024, 1024)]),
)
