"""Seeded random convolutions, row reductions and routines against NumPy, also on AVX2."""

import numpy as np
import pytest
import references
from random_programs import pick, seeds

import mgrt
from mgrt import nn


@pytest.fixture
def rng(seed):
    with mgrt.env.override(cpu_features=("host", "avx2")[seed % 2]):
        yield np.random.default_rng(seed)


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def assert_close(got, expected):
    assert got.shape == expected.shape
    assert np.abs(got - expected).max(initial=0) <= 1e-5 * np.abs(expected).max(initial=1)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def every_other(x):
    return np.repeat(x, 2, -1)[..., ::2]


def backwards(x):
    return np.flip(np.flip(x, 2).copy(), 2)


LAYOUTS = [np.asarray, channels_last, channels_last, np.asfortranarray, every_other, backwards]
PROLOGUES = [
    lambda xp, x: x,
    lambda xp, x: x,
    lambda xp, x: xp.maximum(x, 0),
    lambda xp, x: xp.flip(x, axis=-1),
    lambda xp, x: xp.concat([x, x[..., :3]], axis=-1),
    lambda xp, x: xp.repeat(x, 2, axis=2),
    lambda xp, x: xp.broadcast_to(x[:, :, :1], x.shape),
]
EPILOGUES = [
    lambda xp, y: y,
    lambda xp, y: xp.maximum(y, 0),
    lambda xp, y: xp.moveaxis(y, 1, -1) * 2,
    lambda xp, y: xp.reshape(xp.moveaxis(y, 1, -1), (-1, y.shape[1])) + 1,
    lambda xp, y: y * xp.tanh(y / 4) + y[:, :1],
    lambda xp, y: y[..., ::2] - 1,
    lambda xp, y: xp.concat([y, -y], axis=1),
    lambda xp, y: xp.max(y, axis=-1),
]


def random_convolution(rng):
    """The weights, the options, and the least and the greatest size of each spatial axis."""
    rank, family = pick(rng, 1, 2, 2, 3), pick(rng, "wide", "fast", "planar", "grouped", "mirrored")
    window = [pick(rng, 1, 2, 3, 3, 3, 4, 5, 7 if rank < 3 else 3) for _ in range(rank)]
    groups, inputs, outputs = 1, pick(rng, 17, 32, 64, 70), pick(rng, 33, 64, 96, 130)
    if family == "planar":
        inputs, outputs = pick(rng, 1, 2, 3, 9), pick(rng, 1, 2, 3, 5, 7)
    elif family == "grouped":
        groups, inputs, outputs = pick(rng, 2, 3, 20), pick(rng, 1, 2, 16), pick(rng, 1, 3, 20)
    elif family == "mirrored":
        rank, window, inputs = 1, [pick(rng, 32, 33, 50)], 1
    elif family == "fast":  # where Toom-Cook pays
        rank, inputs, outputs = min(rank, 2), pick(rng, 72, 96), pick(rng, 96, 100, 144)
        window = [pick(rng, 2, 3, 3, 3, 4, 5, 11) for _ in range(rank)]
    weights = floats(rng, groups * outputs, inputs, *window)
    if family == "mirrored":
        signs = np.resize(np.float32(pick(rng, [1], [-1], [1, -1])), outputs)[:, None, None]
        paired = weights[..., pick(rng, 0, 1) :]
        paired += signs * paired[..., ::-1].copy()
    options = {
        "groups": groups,
        "stride": tuple(pick(rng, 1, 1, 1, 1, 2, 3) for _ in window),
        "dilation": tuple(pick(rng, 1, 1, 1, 1, 2, 3) for _ in window),
        "padding": tuple(pick(rng, (0, 0), (1, 1), (0, 2), (3, 1)) for _ in window),
    }
    axes = zip(window, options["dilation"], options["padding"], strict=True)
    least = np.array([max((n - 1) * step + 1 - sum(pair), 1) for n, step, pair in axes])
    return (
        weights / np.float32(weights[0].size ** 0.5),
        options,
        least,
        least + (150, 26, 9)[rank - 1],
    )


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_convolutions(rng):
    weights, options, least, greatest = random_convolution(rng)
    bias, channels = floats(rng, len(weights)), weights.shape[1] * options["groups"]
    before, after, laid_out = (pick(rng, *each) for each in (PROLOGUES, EPILOGUES, LAYOUTS))
    given = pick(rng, weights, weights, weights, channels_last(weights), mgrt.asarray(weights))
    layer = mgrt.compile(lambda x: after(mgrt, nn.conv(before(mgrt, x), given, bias, **options)))
    for lowest in ((least + greatest) // 2, least, least):
        x = floats(rng, pick(rng, 1, 1, 2, 3), channels, *rng.integers(lowest, greatest))
        expected = references.conv(before(np, x.astype(float)), weights, bias, **options)
        assert_close(layer(laid_out(x)), after(np, expected))


def softmax(xp, x, axis):
    terms = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return terms / xp.sum(terms, axis=axis, keepdims=True)


def gelu(xp, x):
    return (references.erf if xp is np else xp.erf)(x * 0.7) + 1


# Each takes the value so far, another of its shape, one with a further axis, and an axis.
ROW_STEPS = [
    lambda xp, x, y, z, axis: softmax(xp, x, axis),
    lambda xp, x, y, z, axis: softmax(xp, x, axis) * y,
    lambda xp, x, y, z, axis: softmax(xp, x, axis) + xp.sum(z, axis=-1),
    lambda xp, x, y, z, axis: xp.tanh(x) - xp.max(xp.tanh(x), axis=axis, keepdims=True),
    lambda xp, x, y, z, axis: xp.tanh(x) + xp.mean(xp.tanh(x) * y, axis=axis, keepdims=True),
    lambda xp, x, y, z, axis: xp.sin(x) - xp.mean(xp.sin(x)),
    lambda xp, x, y, z, axis: x - xp.mean(x, axis=axis, keepdims=True),
    lambda xp, x, y, z, axis: x + xp.max(z, axis=-1),
    lambda xp, x, y, z, axis: xp.flip(x, axis=axis),
    lambda xp, x, y, z, axis: xp.roll(x, 1, axis=axis),
    lambda xp, x, y, z, axis: gelu(xp, x),
    lambda xp, x, y, z, axis: x + 1,
    lambda xp, x, y, z, axis: xp.where(y > 0, x, xp.cos(y * 1e3)) ** 2,
]


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_chains_of_row_reductions(rng):
    rank = pick(rng, 1, 2, 2, 3)
    steps = [(pick(rng, *ROW_STEPS), int(rng.integers(rank))) for _ in range(pick(rng, 1, 2, 3))]
    order = tuple(pick(rng, range(rank), rng.permutation(rank).tolist()))

    def chain(xp, x, y, z):
        values = [x]
        for step, axis in steps:
            values.append(step(xp, values[-1], y, z, axis))
        return [xp.permute_dims(value, order) for value in values[:0:-2]]

    compiled = mgrt.compile(lambda *arrays: chain(mgrt, *arrays))
    for _ in range(3):
        shape = [pick(rng, 1, 2, 3, 7, 16, 37, 130 if rank > 2 else 700) for _ in range(rank)]
        y = np.round(floats(rng, *shape) * 64) / 64
        arrays = floats(rng, *shape), y, floats(rng, *shape, pick(rng, 2, 3, 9))
        expected = chain(np, *(x.astype(float) for x in arrays))
        for pair in zip(compiled(*arrays), expected, strict=True):
            assert_close(*pair)


def written_rows(xp, x, axis):
    copy = xp.asarray(x, copy=True)
    places = xp.argsort(xp.moveaxis(x, axis, -1)[0, 0], stable=True)
    copy[(slice(None),) * axis + (places,)] = x
    return copy


ROUTINES = [
    lambda xp, x, axis: xp.sort(x, axis=axis, stable=True),
    lambda xp, x, axis: xp.argsort(x, axis=axis, stable=True),
    lambda xp, x, axis: xp.argmax(x, axis=axis),
    lambda xp, x, axis: xp.argmin(x, axis=axis),
    lambda xp, x, axis: xp.argmax(x),
    lambda xp, x, axis: xp.stack(xp.nonzero(x > 1)),
    written_rows,
]


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_routines_on_views(rng):
    routine, axis = pick(rng, *ROUTINES), int(rng.integers(3))
    dtype = pick(rng, "f2", "f4", "f4", "f8", "i1", "i2", "u2", "i4", "u4", "i8", "u8")
    before, laid_out = pick(rng, *PROLOGUES), pick(rng, *LAYOUTS)
    compiled = mgrt.compile(lambda x: routine(mgrt, before(mgrt, x), axis))
    for _ in range(3):
        shape = [pick(rng, 1, 1, 2, 5) for _ in range(3)]
        shape[axis] = pick(rng, 1, 2, 9, 65, 257, 1000, 17_000, 70_000)
        x = (floats(rng, *shape) * pick(rng, 2, 1000)).astype(int).astype(dtype)
        if dtype[0] == "f" and rng.integers(2):
            x[rng.random(shape) < 0.01] = np.nan
        np.testing.assert_array_equal(compiled(laid_out(x)), routine(np, before(np, x), axis))
