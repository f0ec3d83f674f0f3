"""Writes take effect in program order: compiled, eagerly and in NumPy alike."""

import random

import numpy as np
import pytest

import mgrt


def random_slices(rng, shape):
    def one(n):
        if n and rng.random() < 0.2:
            return rng.randrange(-n, n)
        return rng.choice([np.s_[:], np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1]])

    return (*map(one, shape), Ellipsis)


def random_view(rng, x):
    choice = rng.randrange(3)
    if choice == 0:
        return x[random_slices(rng, x.shape)]
    if choice == 1:
        return x.transpose(rng.sample(range(x.ndim), x.ndim))
    rows = rng.choice([n for n in (1, 2, 3, 4) if x.size % n == 0])
    return x.reshape(rng.choice([(x.size,), (rows, x.size // rows), (x.size // rows, 1, rows)]))


def random_program(seed, arrays):
    """Takes views, computes and writes. Gives the state of every array at the end."""
    rng, arrays = random.Random(seed), list(arrays)
    for _ in range(10):
        x, action = rng.choice(arrays), rng.randrange(7)
        source = rng.choice([each for each in arrays if each.shape == x.shape])
        if action < 3:
            arrays.append(random_view(rng, x))
        elif action == 3 and x.ndim:
            arrays += [(x + source).copy(), (x + source).copy()]  # row-major in NumPy too
        elif action == 4:
            x += source
        elif action == 5:
            x[random_slices(rng, x.shape)] = rng.randrange(100)
        else:
            x[...] = source[::-1] if x.ndim else source
    return arrays


def check_program(seed, device):
    def start(wrap):
        """Two arguments, one of them strided, and two captured views of one array."""
        first, second, shared = (wrap(np.arange(24).reshape(4, 6) * k) for k in (1, 2, 3))
        rng = random.Random(-seed)
        return [first, second.T, random_view(rng, shared), random_view(rng, shared)], shared

    def on_device(array):
        return mgrt.asarray(array, device=device)

    arrays, shared = start(np.array)
    expected = [x.tolist() for x in (*random_program(seed, arrays), *arrays, shared)]
    arrays, shared = start(on_device)
    eager = random_program(seed, arrays)
    assert [x.numpy().tolist() for x in (*eager, *arrays, shared)] == expected
    arrays, shared = start(on_device)
    compiled = mgrt.compile(lambda a, b: random_program(seed, [a, b, *arrays[2:]]))(*arrays[:2])
    assert [x.numpy().tolist() for x in (*compiled, *arrays, shared)] == expected


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_of_views_and_writes(seed):
    check_program(seed, "cpu")


@pytest.mark.full
@pytest.mark.parametrize("seed", range(40, 240))
def test_more_random_programs(seed, device):
    check_program(seed, device)


def test_results_that_were_merged_do_not_alias():
    @mgrt.compile
    def twins(x):
        a, b = x + 1, x + 1
        a += 1
        return a, b

    assert [y.tolist() for y in twins(np.zeros(2))] == [[2, 2], [1, 1]]


def test_a_reshape_aliases_when_the_strides_allow_at_any_size():
    def write(x):
        x[:, ::2].reshape(-1)[0] = -1
        x[:, 1:].reshape(-1)[0] = -2
        x.reshape(-1)[-1] = -3

    compiled = mgrt.compile(write)
    for shape in [(2, 4), (3, 6), (3, 5), (1, 5)]:
        for order in "CF":
            expected, given = np.zeros(shape, order=order), np.zeros(shape, order=order)
            write(expected), compiled(given)
            np.testing.assert_array_equal(given, expected)


def test_captured_views_see_each_others_writes(device):
    state = mgrt.zeros((2, 3), device=device)
    row, column = state[1], state[::-1, 2]

    @mgrt.compile
    def step():
        row[...] += 1
        column[...] *= 10
        return state.sum()

    assert [float(step()), float(step())] == [12, 114]
    assert state.numpy().tolist() == [[0, 0, 0], [2, 2, 110]]


def test_a_python_number_is_rebound_not_written():
    @mgrt.compile
    def scale(x, n):
        before = n
        n += 1
        return x * n - before

    assert scale(np.float32([1, 2]), 2).tolist() == [1, 4]


def test_writes_that_cannot_take_effect_raise():
    table = np.zeros(3, np.float32)
    for write in (
        lambda x: mgrt.add_update(table, x),
        lambda x: mgrt.add_update(mgrt.asarray(table)[1:], 1),
        lambda x: mgrt.add_update(mgrt.broadcast_to(x, (2, 3)), 1),
        lambda x: mgrt.add_update(x, np.ones((2, 3), np.float32)),
    ):
        with pytest.raises(mgrt.GraphError):
            mgrt.compile(write)(np.ones(3, np.float32))
    assert table.tolist() == [0, 0, 0]


def test_a_temporary_numpy_array_can_be_written():
    @mgrt.compile
    def fill(x):
        total = mgrt.asarray(np.zeros(2))
        total += x
        return total

    assert [fill(np.ones(2)).tolist() for _ in range(2)] == [[1, 1], [1, 1]]
