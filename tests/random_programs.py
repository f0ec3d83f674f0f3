"""Random array programs that run the same under NumPy and under mgrt."""

import numpy as np
import pytest

SIZES = (1, 2, 3, 5, 8, 12, 17, 24, 33, 70)


def seeds(quick, full):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.full) for n in range(quick, full))]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def _elementwise(rng, x, y):
    choices = [
        lambda xp, a, b: xp.tanh(a) * 2,
        lambda xp, a, b: xp.maximum(a, 0.25),
        lambda xp, a, b: xp.where(a > 0.123, a, -a * 0.5),
        lambda xp, a, b: xp.exp(-xp.abs(a)) + a,
    ]
    return choices[rng.integers(len(choices))]


def _binary(rng, x, y):
    np.broadcast_shapes(x.shape, y.shape)
    choices = [
        lambda xp, a, b: a + b,
        lambda xp, a, b: a * xp.tanh(b) + a,
        lambda xp, a, b: xp.minimum(a, b),
    ]
    return choices[rng.integers(len(choices))]


def _axes(rng, x):
    return tuple(int(axis) for axis in np.flatnonzero(rng.random(x.ndim) < 0.45))


def _reduce(rng, x, y):
    axes, keep, name = _axes(rng, x), bool(rng.integers(2)), rng.choice(["mean", "max", "min"])
    return lambda xp, a, b: getattr(xp, name)(a, axis=axes, keepdims=keep)


def _normalise(rng, x, y):
    axes = _axes(rng, x)

    def step(xp, a, b):
        e = xp.exp(a - xp.max(a, axis=axes, keepdims=True))
        return e / xp.mean(e, axis=axes, keepdims=True) * 0.25

    return step


def _transpose(rng, x, y):
    order = tuple(int(axis) for axis in rng.permutation(x.ndim))
    return lambda xp, a, b: xp.permute_dims(a, order)


def _reshape(rng, x, y):
    axis, factor = rng.integers(x.ndim), int(rng.choice([1, 2, 3, 4]))
    if rng.integers(2) or x.ndim > 3:
        return lambda xp, a, b: xp.reshape(a, (*a.shape[:axis], -1, *a.shape[axis + 2 :]))
    return lambda xp, a, b: xp.reshape(a, (*a.shape[:axis], -1, factor, *a.shape[axis + 1 :]))


def _slice(rng, x, y):
    options = [np.s_[:], np.s_[:], np.s_[1:], np.s_[::2], np.s_[::-1], np.s_[:-1], np.s_[1::3], 0]
    key = tuple(options[rng.integers(len(options))] for _ in x.shape)
    return lambda xp, a, b: a[key]


def _concat(rng, x, y):
    axis = int(rng.integers(x.ndim))
    return lambda xp, a, b: xp.concat([a, b * 2, a], axis=axis)


def _pad(rng, x, y):
    widths = [tuple(int(n) for n in rng.integers(3, size=2)) for _ in x.shape]
    return lambda xp, a, b: xp.pad(a, widths, constant_values=0.5)


def _take(rng, x, y):
    axis = int(rng.integers(x.ndim))
    indices = rng.integers(-x.shape[axis], x.shape[axis], size=rng.choice(SIZES[:7]))
    return lambda xp, a, b: xp.take(a, indices, axis=axis)


def _layer(rng, x, y):
    weights = rng.standard_normal((x.shape[-1], rng.choice(SIZES))) / x.shape[-1] ** 0.5
    weights = weights.astype(np.float32)
    return lambda xp, a, b: a @ weights


def _product(rng, x, y):
    if rng.integers(2):
        return lambda xp, a, b: xp.tanh(a @ xp.matrix_transpose(b) * 0.1)
    return lambda xp, a, b: xp.tanh(xp.matrix_transpose(a) @ b * 0.1)


STEPS = [
    *(_elementwise, _elementwise, _binary, _binary, _binary, _reduce, _normalise, _transpose),
    *(_reshape, _slice, _concat, _pad, _take, _layer, _product),
]


def random_program(seed, length=10):
    """A function of (namespace, *arrays) that gives several results, and the shape of its input."""
    rng = np.random.default_rng(seed)
    shape = tuple(int(rng.choice(SIZES)) for _ in range(rng.integers(1, 4)))
    values, steps = [np.ones(shape, np.float32)] * 2, []
    while len(steps) < length:
        first = max(len(values) - int(rng.geometric(0.6)), 0)
        second = int(rng.integers(len(values)))
        x, y = values[first], values[second]
        try:
            step = STEPS[rng.integers(len(STEPS))](rng, x, y)
            result = np.asarray(step(np, x, y))
        except (ValueError, IndexError, TypeError):
            continue  # these operands do not suit this step
        if 0 < result.size <= 100_000:
            values.append(result)
            steps.append((step, first, second))
    kept = [-1, *(int(n) for n in rng.integers(2, len(values), size=2))]

    def program(xp, *arrays):
        values = list(arrays)
        for step, first, second in steps:
            values.append(step(xp, values[first], values[second]))
        return [values[number] for number in kept]

    return program, shape
