"""A queue runs on after a failed check, and still nothing is written through a bad index."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import standin
from queues import GPUS, QUEUES, needs_cuda, open_node

import mgrt

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def assign(x, good, bad):
    x[bad] = -1


def assign_pairs(x, good, bad):
    x[good, bad] = -1


def assign_to_a_view(x, good, bad):
    x.T[1:, bad] = -1


def add_in_place(x, good, bad):
    x[bad] += 100


@pytest.mark.parametrize("name", ["cpu", *QUEUES])
@pytest.mark.parametrize(
    ("write", "wrap"),
    [
        pytest.param(write, wrap, marks=[] if write is assign_pairs else pytest.mark.full)
        for write in (assign, assign_pairs, assign_to_a_view, add_in_place)
        for wrap in (lambda function: function, mgrt.compile)
    ],
)
def test_a_write_with_a_bad_index_changes_nothing(name, write, wrap):
    node, write = open_node(name), wrap(write)
    for count in (2, 100):
        x = mgrt.asarray(VALUES, device=node, copy=True)
        good, bad = (mgrt.asarray(np.array([1] * count + [last]), device=node) for last in (2, 9))
        with pytest.raises(IndexError, match="index 9 is out of range"):
            write(x, good, bad)
            node.synchronize()
        np.testing.assert_array_equal(x.numpy(), VALUES)


def in_the_same_kernel(state, table, rows):
    state[:, :2] += table[rows, 2:]


def in_a_later_kernel(state, table, rows):
    state += mgrt.cumulative_sum(table[rows], axis=0)


def by_a_product(state, table, rows):
    state[...] = mgrt.nn.softmax(table[rows]) @ (table.T @ table)


def by_a_scatter(state, table, rows):
    state[mgrt.asarray([2, 0, 1], device=state.device)] = table[rows]


def beside_another_write(state, table, rows):
    picked = table[rows]
    state += 1
    return picked


def from_a_loop(state, table, rows):
    state += mgrt.scan(lambda total, row: (total + table[row], None), table[0], rows)[0]


def from_a_branch(state, table, rows):
    state += mgrt.cond(rows[0] == 0, lambda: mgrt.sort(table[rows]), lambda: table)


def by_a_gradient(state, table, rows):
    state -= mgrt.grad(lambda table: mgrt.sum(table[rows] ** 2))(table) + 1


def by_a_gradient_alone(state, table, rows):
    def loss(updates):
        filled = table * 1
        filled[rows] = updates
        return mgrt.sum(filled * table)

    state -= mgrt.grad(loss)(table)


QUICK_STEPS = [in_the_same_kernel, beside_another_write, from_a_loop]
OTHER_STEPS = [in_a_later_kernel, by_a_product, by_a_scatter, from_a_branch]
OTHER_STEPS += [by_a_gradient, by_a_gradient_alone]


@pytest.mark.parametrize("name", ["cpu", "cpu0", *GPUS])
@pytest.mark.parametrize(
    ("step", "is_captured"),
    [
        pytest.param(step, each, marks=[] if each and step in QUICK_STEPS else pytest.mark.full)
        for step in QUICK_STEPS + OTHER_STEPS
        for each in (True, False)
    ],
)
def test_what_is_read_through_a_bad_index_does_not_reach_live_state(name, step, is_captured):
    node, expected = open_node(name), VALUES.copy()
    state, table = (mgrt.asarray(VALUES, device=node, copy=True) for _ in range(2))
    if is_captured:
        call = mgrt.compile(lambda table, rows: step(state, table, rows))
    else:
        call = partial(mgrt.compile(step), state)
    for rows in ([0, 9, 2], [0, 1, 2], [0, 9, 2]):
        with pytest.raises(IndexError, match="index 9 is out") if 9 in rows else nullcontext():
            call(table, mgrt.asarray(rows, device=node))
            node.synchronize()
        if 9 not in rows:
            step(*map(mgrt.asarray, (expected, VALUES, rows)))
        np.testing.assert_allclose(state.numpy(), expected, rtol=1e-5)


@needs_cuda
def test_only_a_program_with_both_a_check_and_a_write_pays_for_it():
    node = open_node("gpu0")
    first, second, table = (mgrt.asarray(VALUES, device=node, copy=True) for _ in range(3))
    rows = mgrt.asarray([0, 1, 2], device=node)

    def kernels(function):
        compiled = mgrt.compile(function)
        compiled(table, rows)
        if not standin.activate():
            launches = standin.count("cuGraphLaunch")
            compiled(table, rows)
            assert standin.count("cuGraphLaunch") == launches + 1
        return len(compiled.executable(table, rows).ops)

    def write_both(table, rows):
        totals = mgrt.sum(table[rows], axis=0)
        mgrt.add_update(first, totals)
        mgrt.add_update(second[0], totals)

    assert kernels(lambda table, rows: table[rows]) == 1
    assert kernels(lambda table, rows: mgrt.add_update(first, table) is None) == 1
    assert kernels(write_both) == 3  # the sum, the verdict on its check, and the writes


@pytest.mark.full
@pytest.mark.parametrize("name", ["cpu", *GPUS])
@pytest.mark.parametrize("options", [{}, {"memory_strategy": "sublinear"}])
def test_a_training_step_with_a_bad_token_or_label_changes_no_weight(name, options):
    node, rng = open_node(name), np.random.default_rng(0)
    start = [rng.standard_normal((16, 16), np.float32) / 4 for _ in range(6)]
    weights = [mgrt.asarray(each, device=node, copy=True) for each in start]

    def loss(weights, tokens, labels):
        x = weights[0][tokens]
        for layer in weights[1:]:
            x = mgrt.tanh(x @ layer)
        return mgrt.nn.cross_entropy(x, labels)

    @mgrt.compile(**options)
    def step(tokens, labels):
        for weight, gradient in zip(weights, mgrt.grad(loss)(weights, tokens, labels), strict=True):
            weight -= gradient

    good, bad = (mgrt.asarray([1] * 63 + [last], device=node) for last in (2, 99))
    for arguments in [(good, bad), (bad, good)]:
        with pytest.raises(IndexError):
            step(*arguments)
            node.synchronize()
        np.testing.assert_array_equal([weight.numpy() for weight in weights], start)
    step(good, good)
    assert all((weight.numpy() != old).any() for weight, old in zip(weights, start, strict=True))
