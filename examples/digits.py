"""Trains a small convolutional classifier on scikit-learn's handwritten digits.

    python examples/digits.py [device]

If PyTorch is installed, it trains too, from the same weights and on the same batches.
"""

import sys
from importlib.util import find_spec

import numpy as np
from sklearn.datasets import load_digits

import mgrt
from mgrt import nn

EPOCHS, BATCH, RATE, MOMENTUM = 15, 32, 0.05, 0.9
SHAPES = [(16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (128, 10), (10,)]


def load():
    """The training set and the test set, each as (images, labels)."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, None].astype(np.float32) / 16, digits.target[order]
    return (images[:1344], labels[:1344]), (images[1344:], labels[1344:])


def initial_weights():
    rng = np.random.default_rng(1)
    return [(0.1 * rng.standard_normal(shape)).astype(np.float32) for shape in SHAPES]


def batches(images, labels):
    rng = np.random.default_rng(2)
    for _ in range(EPOCHS):
        for chosen in rng.permutation(len(labels)).reshape(-1, BATCH):
            yield images[chosen], labels[chosen]


def classify(weights, x):
    w1, b1, w2, b2, w3, b3 = weights
    x = nn.max_pool(nn.relu(nn.conv(x, w1, b1, padding=1)), 2)
    x = nn.max_pool(nn.relu(nn.conv(x, w2, b2, padding=1)), 2)
    return mgrt.reshape(x, (-1, 128)) @ w3 + b3


def accuracy_of_mgrt(training, test, device="cpu"):
    weights = [mgrt.asarray(each, device=device) for each in initial_weights()]
    velocities = [mgrt.zeros_like(each) for each in weights]

    @mgrt.compile  # forward, backward and the updates are one native call
    def step(images, labels):
        grads = mgrt.grad(lambda w: nn.cross_entropy(classify(w, images), labels))(weights)
        for weight, velocity, grad in zip(weights, velocities, grads, strict=True):
            mgrt.add_update(velocity, grad, alpha=MOMENTUM)
            mgrt.add_update(weight, velocity, beta=-RATE)

    for images, labels in batches(*training):
        step(images, labels)
    predict = mgrt.compile(lambda images: mgrt.argmax(classify(weights, images), axis=1))
    return np.mean(predict(test[0]) == test[1])


def accuracy_of_pytorch(training, test):
    import torch
    from torch.nn import functional

    weights = [torch.tensor(each, requires_grad=True) for each in initial_weights()]
    optimizer = torch.optim.SGD(weights, RATE, MOMENTUM)

    def classify(x):
        w1, b1, w2, b2, w3, b3 = weights
        x = functional.max_pool2d(functional.conv2d(torch.tensor(x), w1, b1, padding=1).relu(), 2)
        x = functional.max_pool2d(functional.conv2d(x, w2, b2, padding=1).relu(), 2)
        return x.flatten(1) @ w3 + b3

    for images, labels in batches(*training):
        optimizer.zero_grad()
        functional.cross_entropy(classify(images), torch.tensor(labels)).backward()
        optimizer.step()
    return np.mean(classify(test[0]).argmax(1).numpy() == test[1])


if __name__ == "__main__":
    sets = load()
    print(f"mgrt:    {accuracy_of_mgrt(*sets, *sys.argv[1:]):.2%} of the test set")
    if find_spec("torch"):
        print(f"PyTorch: {accuracy_of_pytorch(*sets):.2%}")
