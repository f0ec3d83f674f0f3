"""Work that a loop's rounds share is done once, before the loop."""

import numpy as np
import pytest

import mgrt

rng = np.random.default_rng(0)
KEYS, WEIGHTS = (rng.standard_normal((n, 20), np.float32) for n in (30, 20))


def place_of(name, function, *arguments):
    return next(n for n, op in enumerate(function.executable(*arguments).ops) if name in str(op))


def attend(keys, weights, queries):
    def step(state, query):
        scores = mgrt.tanh(keys @ weights) * query
        return state + mgrt.sum(scores, axis=0), state

    return mgrt.scan(step, mgrt.zeros_like(keys[0]), queries)[0]


@pytest.mark.gpu_sample
def test_a_product_leaves_a_scan(device):
    function = mgrt.compile(attend, device=device)
    for rounds in (3, 5, 0):
        queries = rng.standard_normal((rounds, 20), np.float32)
        expected = np.tanh(KEYS @ WEIGHTS).sum(0) * queries.sum(0)
        np.testing.assert_allclose(function(KEYS, WEIGHTS, queries), expected, atol=1e-4)
    arguments = function, KEYS, WEIGHTS, KEYS
    assert place_of("matmul", *arguments) < place_of("loop", *arguments)


def test_it_leaves_only_the_loops_that_do_not_change_it():
    @mgrt.compile
    def nested(x, run):
        def outer(state, _):
            def inner(total, _):
                return total + mgrt.exp(x) + mgrt.sin(state), None

            return mgrt.scan(inner, state, None, length=3)[0] / 4, None

        return mgrt.cond(run, lambda: mgrt.scan(outer, x, None, length=2)[0], lambda: x)

    expected = x = KEYS[0]
    for _ in range(2):
        expected = (expected + 3 * (np.exp(x) + np.sin(expected))) / 4
    np.testing.assert_allclose(nested(x, np.array(True)), expected, atol=1e-5)
    np.testing.assert_array_equal(nested(x, np.array(False)), x)
    exp, loop, sin = (place_of(name, nested, x, np.array(True)) for name in ("exp", "loop", "sin"))
    assert exp < loop < sin


def test_a_loop_of_no_rounds_checks_no_index():
    @mgrt.compile
    def lookup(table, index, count):
        def body(state):
            return state[0] + 1, state[1] + mgrt.take(table, index)[0]

        return mgrt.while_loop(lambda state: state[0] < count, body, (count * 0, table[0]))[1]

    assert lookup(KEYS[0], np.array([99]), np.array(0)) == KEYS[0, 0]
    with pytest.raises(IndexError):
        lookup(KEYS[0], np.array([99]), np.array(1))


def test_weights_that_a_loop_hands_on_are_constants():
    @mgrt.compile
    def power(x, count):
        def body(state):
            done, x, keys, weights = state
            return done + 1, x + keys @ weights, keys, weights

        start = count * 0, x, x, mgrt.asarray(WEIGHTS)
        return mgrt.while_loop(lambda state: state[0] < count, body, start)[1:]

    total, keys, weights = power(KEYS, np.array(3))
    np.testing.assert_allclose(total, KEYS + 3 * KEYS @ WEIGHTS, atol=1e-4)
    np.testing.assert_array_equal(keys, KEYS)
    np.testing.assert_array_equal(weights, WEIGHTS)
    assert not np.shares_memory(keys, KEYS)
    assert place_of("matmul", power, KEYS, np.array(3)) < place_of("loop", power, KEYS, np.array(3))


def test_a_product_stays_behind_the_check_of_its_inner_sizes():
    @mgrt.compile
    def gram(x, left, right):
        a, b = x[left], x[right]
        return mgrt.scan(lambda total, _: (total + a.T @ b, None), WEIGHTS * 0, None, length=2)[0]

    every, few = np.ones(30, bool), np.arange(30) < 3
    np.testing.assert_allclose(gram(KEYS, every, every), 2 * KEYS.T @ KEYS, atol=1e-4)
    with pytest.raises(mgrt.GraphError, match="matmul"):
        gram(KEYS, few, every)
    arguments = gram, KEYS, few, every
    assert place_of("loop", *arguments) < place_of("matmul", *arguments)
