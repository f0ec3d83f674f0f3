"""Deep stacks of blocks for `bench.training`, each written once for mgrt and PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.checkpoint
from torch.nn import functional

import mgrt
from mgrt import nn

Function = Callable[..., Any]


def normal(rng: np.random.Generator, shape: Sequence[int], scale: float = 1) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(scale)


class Network(NamedTuple):
    """A stack of equal blocks. `block(functions, x, *weights)` serves both libraries."""

    depth: int
    input_shape: tuple[int, ...]
    weight_shapes: list[tuple[int, ...]]
    scale: float
    block: Function
    fractions: tuple[int, ...] = (2, 4)  # the budgets, as divisors of the plan that has none

    def arrays(self) -> tuple[np.ndarray, list[np.ndarray]]:
        rng = np.random.default_rng(0)
        weights = [normal(rng, shape, self.scale) for shape in self.weight_shapes * self.depth]
        return normal(rng, self.input_shape), weights

    def run(self, functions: Functions, weights: Sequence[Any], x: Any) -> Any:
        count = len(self.weight_shapes)
        for first in range(0, len(weights), count):
            x = self.block(functions, x, *weights[first : first + count])
        return x

    def our_loss(self, weights: Sequence[Any], x: Any) -> Any:
        return (self.run(OUR_FUNCTIONS, weights, x) ** 2).mean()

    def torch_loss(self, segments: int, weights: Sequence[Any], x: Any) -> Any:
        length = -(-self.depth // segments) * len(self.weight_shapes)
        *parts, last = (weights[first : first + length] for first in range(0, len(weights), length))
        run = partial(self.run, TORCH_FUNCTIONS)
        for part in parts:
            x = torch.utils.checkpoint.checkpoint(run, part, x, use_reentrant=False)
        return (run(last, x) ** 2).mean()


class Functions(NamedTuple):
    relu: Function
    tanh: Function
    conv: Function
    norm: Function
    softmax: Function
    permute: Function


OUR_FUNCTIONS = Functions(nn.relu, mgrt.tanh, nn.conv, nn.layer_norm, nn.softmax, mgrt.permute_dims)
TORCH_FUNCTIONS = Functions(
    torch.relu,
    torch.tanh,
    functional.conv2d,
    lambda x: functional.layer_norm(x, x.shape[-1:]),
    partial(torch.softmax, dim=-1),
    torch.permute,
)


def residual_block(f: Functions, x: Any, w: Any) -> Any:
    return x + f.tanh(x @ w)


def convolutional_block(f: Functions, x: Any, w1: Any, w2: Any) -> Any:
    return x + f.conv(f.relu(f.conv(x, w1, padding=1)), w2, padding=1)


def transformer_block(f: Functions, x: Any, *weights: Any) -> Any:
    *projections, out, up, down = weights
    normed, by_head = f.norm(x), (*x.shape[:2], 4, -1)
    q, k, v = (f.permute((normed @ w).reshape(by_head), (0, 2, 1, 3)) for w in projections)
    mixed = f.softmax(q @ k.mT * q.shape[-1] ** -0.5) @ v
    x = x + f.permute(mixed, (0, 2, 1, 3)).reshape(x.shape) @ out
    return x + f.relu(f.norm(x) @ up) @ down


NETWORKS = {
    "residual": Network(1000, (256, 128), [(128, 128)], 0.003, residual_block, (4, 15)),
    "convolutional": Network(32, (8, 32, 24, 24), [(32, 32, 3, 3)] * 2, 0.02, convolutional_block),
    "transformer": Network(
        16, (8, 128, 128), [(128, 128)] * 4 + [(128, 512), (512, 128)], 0.03, transformer_block
    ),
}
