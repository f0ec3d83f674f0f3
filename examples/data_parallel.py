"""Trains a small network on several processes, each with its share of every batch.

    mpiexec -n 4 python examples/data_parallel.py [weights.npz]

Any number of processes that divides the batch gives the weights that one does.
"""

import sys

import numpy as np

import mgrt
from mgrt import dist, nn

STEPS, BATCH, RATE = 200, 64, 0.1
SHAPES = [(8, 32), (32,), (32, 1), (1,)]


def loss(weights, x, target):
    w1, b1, w2, b2 = weights
    return nn.mse_loss(mgrt.tanh(x @ w1 + b1) @ w2 + b2, target)


def train():
    dist.init()
    own = np.random.default_rng(dist.rank())
    weights = [dist.broadcast(0.3 * own.standard_normal(shape, np.float32)) for shape in SHAPES]

    @mgrt.compile  # forward, backward, one all-reduce and the updates are one native call
    def step(x, target):
        value, grads = dist.all_reduce(mgrt.value_and_grad(loss)(weights, x, target))
        for weight, grad in zip(weights, grads, strict=True):
            mgrt.add_update(weight, grad, beta=-RATE / dist.size())
        return value / dist.size()

    batches = np.random.default_rng(100).standard_normal((STEPS, BATCH, 8), np.float32)
    for number, batch in enumerate(batches):
        x = np.split(batch, dist.size())[dist.rank()]
        value = step(x, np.sin(x[:, :1] + x[:, 1:2]))
        if dist.rank() == 0 and number % 50 == 0:
            print(f"step {number}: loss {float(value):.4f}")
    return weights


if __name__ == "__main__":
    trained = train()
    if dist.rank() == 0 and len(sys.argv) > 1:
        np.savez(sys.argv[1], *(weight.numpy() for weight in trained))
