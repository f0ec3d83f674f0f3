"""Seeded nests of loops and branches with invariants, idle carries, writes and dynamic sizes."""

import types

import numpy as np
import pytest
from random_programs import pick, seeds

import mgrt

WEIGHTS = np.random.default_rng(0).standard_normal((4, 4)) / 2


def _scan(step, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, np.stack(ys[::-1] if reverse else ys)


def _while_loop(goes_on, body, value):
    while goes_on(value):
        value = body(value)
    return value


# The same control flow in plain Python.
REFERENCE = types.SimpleNamespace(
    **vars(np),
    scan=_scan,
    while_loop=_while_loop,
    cond=lambda test, yes, no: yes() if test else no(),
)


def _assigned(xp, a, b):
    copy = a * 1
    copy[:, 1::2] = b[::-1, :2]
    return copy


def _chosen(xp, a, b):
    """One row always, so that the other's count may be anything."""
    rows, first = a[b[:, 0] > 0.1], b[xp.cumulative_sum(b[:, 1] * 0 + 1) < 1.5]
    return xp.tanh(xp.sum(rows * first, axis=0)) + b


def _gram(xp, a, b):
    rows = a[b[:, 2] < 0.3]
    return xp.tanh(b @ (rows.T @ rows) / 8)


# From two arrays of the shape (rows, 4) to a third.
STEPS = [
    lambda xp, a, b: xp.tanh(a) + b / 2,
    lambda xp, a, b: xp.sin(a * b),
    lambda xp, a, b: a @ WEIGHTS,
    lambda xp, a, b: xp.tanh(a @ (b.T @ b) / 8),
    lambda xp, a, b: a - xp.mean(b, axis=0),
    lambda xp, a, b: xp.exp(a / 4) / xp.sum(xp.exp(a / 4), axis=1, keepdims=True),
    lambda xp, a, b: a[::-1],
    lambda xp, a, b: xp.broadcast_to(a[0], b.shape),
    lambda xp, a, b: xp.take(a, xp.asarray([3, 0, 0, 1]), axis=1),
    _assigned,
    _chosen,
    _gram,
]


def random_function(seed, *, differentiable=False, nodes=()):
    """A function of (namespace, x, y, count, log) that writes `log` unless differentiable."""

    def function(xp, x, y, count, log):
        def block(path, values, results):
            """The same path makes the same choices, however often it runs."""
            rng, values = np.random.default_rng([seed, len(path), *path]), list(values)

            def some(number):
                return [values[-min(rng.geometric(0.35), len(values))] for _ in range(number)]

            for place in range(rng.integers(1, 4) if path else 4):
                nested = [branch, scan] + [repeat] * (not differentiable)
                if rng.random() < (0.6, 0.3, 0.15, 0)[len(path) // 2]:
                    values += pick(rng, *nested)((*path, place), values, some(3), rng.integers(6))
                else:
                    (a, b), node = some(2), pick(rng, None, None, *nodes)
                    a = a.to_device(node) if node and xp is mgrt else a
                    b = b.to_device(a.device) if nodes and xp is mgrt else b
                    values.append(pick(rng, *STEPS)(xp, a, b))
                    if nodes and xp is mgrt:
                        values[-1] = values[-1].to_device(x.device)
                if rng.random() < 0.15 and not differentiable:
                    log[...] = log[::-1] / 2 + values[-1][0]
            return some(results)

        def branch(path, values, operands, choice):
            test = operands[0][0, choice % 4] > 0.01
            arms = (lambda side=side: block((*path, side), values, 2) for side in (0, 1))
            return xp.cond(test, *arms)

        def handed_on(path, values, carries, choice):
            a, b, c = carries
            new = block((*path, 0), [*values, *carries], 3)
            options = new, [new[0], b, c], [b, a, new[0]], [a, new[1], c], [new[0], new[0], c]
            return options[choice % 5]

        def scan(path, values, carries, choice):
            def step(carries, row):
                new = handed_on(path, [*values, carries[0] * row], carries, choice)
                return new, new[0][0]

            last, stacked = xp.scan(step, carries, carries[1], reverse=bool(choice % 2))
            return [stacked, *last]

        def repeat(path, values, carries, choice):
            def body(state):
                return [state[0] + 1, *handed_on(path, values, state[1:], choice)]

            return xp.while_loop(lambda state: state[0] < count, body, [count * 0, *carries])[1:]

        return block((), [x, y], 3)

    return function


def arguments(seed):
    rng = np.random.default_rng(seed)
    for rows, count in ((3, 2), (2, 0), (5, 1), (1, 3)):
        yield *rng.standard_normal((2, rows, 4)), np.array(count)


def assert_agree(function, **options):
    compiled = mgrt.compile(lambda *given: function(mgrt, *given), **options)
    for given in arguments(0):
        log, expected_log = np.ones((2, 4))
        got, expected = compiled(*given, log), function(REFERENCE, *given, expected_log)
        for pair in zip([*got, log], [*expected, expected_log], strict=True):
            np.testing.assert_allclose(*pair, atol=1e-9)


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_values_and_writes(seed):
    assert_agree(random_function(seed), opt_level=0 if seed % 4 == 2 else 2)


@pytest.mark.parametrize("seed", seeds(1, 10))
def test_across_nodes(seed):
    assert_agree(random_function(1011 + seed, nodes=("cpu1", "cpu2")), device="cpu0")


@pytest.mark.parametrize("seed", seeds(1, 10))
def test_gradients(seed):
    function = random_function(2014 + seed, differentiable=True)

    def loss(xp, *given):
        return sum(xp.sum(xp.sin(result)) for result in function(xp, *given, None))

    gradient = mgrt.compile(mgrt.grad(lambda *given: loss(mgrt, *given), argnums=(0, 1)))
    for x, y, count in arguments(seed):
        ahead, behind = (loss(REFERENCE, x + h * y, y - h * x, count) for h in (1e-6, -1e-6))
        of_x, of_y = gradient(x, y, count)
        slope = np.sum(of_x * y - of_y * x)
        assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)
