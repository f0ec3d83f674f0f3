"""Eager calls that differ only a little, in random order, against NumPy.

A cache whose key misses a difference would repeat the answer to an earlier call.
"""

import gc
import os
import random
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest

import mgrt

NUMBERS = [1, 1.0, True, 0.0, -0.0, np.nan, -1, 127, 128, np.int64(1), np.int8(1), np.float64(1)]
AXES = [0, 1, -1, None, np.int64(1), 2]
SHAPES = [(2, 3), (3, 2), [2, 3], 6, (6,), (np.int64(2), 3), (1, 6)]
KEYS = [
    *([1, 0], [0, 1], [True, False], [1, 2], [[1, 0]], np.array([1, 0], np.uint8), True, 1),
    *((1, [0, 1]), (True, [0, 1]), ([0, 1], 1), ([0, 1], -1), ([0, 1], None), ([0], ...)),
    *(([1, 0], slice(1, None)), ([1, 0], slice(None, 1)), ([1, 0], slice(None, None, -1))),
]
# Views of a vector of 16. Most have the shape (2, 3), so that only their strides differ.
VIEWS = [
    lambda xp, base: base[:6].reshape(2, 3),
    lambda xp, base: base[3:9].reshape(2, 3),
    lambda xp, base: base[:6].reshape(3, 2).T,
    lambda xp, base: base[:6].reshape(2, 3)[::-1],
    lambda xp, base: base[:8].reshape(2, 4)[:, 1:],
    lambda xp, base: xp.broadcast_to(base[:3], (2, 3)),
    lambda xp, base: xp.broadcast_to(base[:6].reshape(2, 3), (2, 3)),
    lambda xp, base: base[:6].reshape(3, 2),
    lambda xp, base: base[:3].reshape(1, 3),
    lambda xp, base: base[:0].reshape(0, 3),
]


def with_default(xp, dtype, function, *arguments):
    if xp is np:
        return function(*arguments, dtype=dtype)
    with mgrt.env.override(default_float=dtype):
        return function(*arguments)


def written(x, key, value):
    x[key] = value if np.ndim(value) == 0 else value.copy() if type(value) is np.ndarray else value
    return x


def add_in_place(x, y):
    x += y
    return x


# Each takes the namespace, two arrays that may overlap, and a function that picks an argument.
CALLS = {
    "multiply": lambda xp, x, y, pick: x * pick(NUMBERS),
    "subtract": lambda xp, x, y, pick: pick([x, y, *NUMBERS[:5]]) - pick([x, y]),
    "ndarray": lambda xp, x, y, pick: pick([np.asarray(y), np.asarray(y)[:1]]) - x,
    "where": lambda xp, x, y, pick: xp.where(x > 0, pick([y, *NUMBERS[:6]]), x),
    "sum": lambda xp, x, y, pick: xp.sum(x, axis=pick(AXES), keepdims=pick([False, True, 1])),
    "keywords": lambda xp, x, y, pick: xp.max(
        x, **dict(zip(pick([("axis", "keepdims"), ("keepdims", "axis")]), (0, 1), strict=True))
    ),
    "astype": lambda xp, x, y, pick: xp.astype(x, pick([float, bool, "float32", np.dtype("f8")])),
    "full": lambda xp, x, y, pick: xp.full(pick(SHAPES), pick(NUMBERS[:6]), dtype=x.dtype),
    "full_like": lambda xp, x, y, pick: xp.full_like(x, pick(NUMBERS), dtype=float),
    "ones": lambda xp, x, y, pick: with_default(xp, pick(["f2", "f4", "f8"]), xp.ones, 3),
    "asarray": lambda xp, x, y, pick: with_default(
        xp, pick(["f4", "f8"]), xp.asarray, pick([-0.0, 0.1, [0.1, 1], [(True, 0.5)]])
    ),
    "arange": lambda xp, x, y, pick: xp.arange(pick([0, 1]), 3, pick([1, 2, 1.0]), dtype=float),
    "roll": lambda xp, x, y, pick: xp.roll(x, pick([1, -1, 2, (1, 1)]), axis=pick([0, 1])),
    "concat": lambda xp, x, y, pick: xp.concat(pick([(x, y), [y, x], (x, x)]), axis=pick([0, 1])),
    "tril": lambda xp, x, y, pick: xp.tril(x, k=pick([0, 1, -1, np.int64(1)])),
    "repeat": lambda xp, x, y, pick: xp.repeat(x, pick([2, [2], [0, 3], [3, 0]]), axis=0),
    "reshape": lambda xp, x, y, pick: xp.reshape(x, pick([*SHAPES, -1, (3, -1)])),
    "flip": lambda xp, x, y, pick: xp.flip(x, axis=pick(AXES)),
    "split": lambda xp, x, y, pick: xp.split(x, pick([1, 2, [1], [2]]), axis=pick([0, 1])),
    "broadcast": lambda xp, x, y, pick: xp.broadcast_arrays(pick([x, y]), pick([x, y]))[1] + 1,
    "result_type": lambda xp, x, y, pick: xp.result_type(pick([x, x.dtype]), pick(NUMBERS)),
    "get": lambda xp, x, y, pick: x[pick(KEYS)],
    "mask": lambda xp, x, y, pick: x[y > pick(NUMBERS[:6])],
    "set": lambda xp, x, y, pick: written(x, pick(KEYS[:4]), pick([y, 1, -0.0, True, 128])),
    "set a view": lambda xp, x, y, pick: written(x, pick([..., 0, (0, 1)]), pick([y, 1, -0.0])),
    "set by a mask": lambda xp, x, y, pick: written(x, x > 0, pick([1, 2, -0.0, 128])),
    "add in place": lambda xp, x, y, pick: add_in_place(x, pick([y, 1, 1.0, 128])),
}


def outcome(xp, call, seed, dtypes):
    """What a call gives, and what the memory of its operands then holds."""
    rng = random.Random(seed)
    values = np.array([rng.randrange(-9, 9) for _ in range(16)], rng.choice(dtypes))
    base = xp.asarray(values)
    x, y = (rng.choice(VIEWS)(xp, rng.choice([base, base.copy()])) for _ in range(2))
    try:
        result = call(xp, x, y, rng.choice)
    except (ValueError, TypeError, IndexError, OverflowError):
        return None, values
    if isinstance(result, np.dtype):
        return [result], values
    arrays = map(np.asarray, result if isinstance(result, list) else [result])
    return [
        (array.dtype, array.shape, str(array.tolist()), np.shares_memory(array, values))
        for array in arrays
    ], values


def check(names, seeds, dtypes):
    for seed in seeds:
        name = random.Random(f"call {seed}").choice(names)
        ours, theirs = (outcome(xp, CALLS[name], seed, dtypes) for xp in (mgrt, np))
        assert ours[0] == theirs[0], (name, seed)
        assert str(ours[1].tolist()) == str(theirs[1].tolist()), (name, seed)


pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def test_calls_in_random_order():
    check(list(CALLS), [*range(200)] * 2, ["f4"])


def test_calls_that_compile_nothing():
    check(["reshape", "flip", "split", "result_type", "asarray"], range(2000), ["f4", "i1"])


@pytest.mark.full
@pytest.mark.parametrize("name", CALLS)
def test_many_calls_of_one_function(name):
    check([name], range(600), ["f4", "i1"])


def test_threads_share_recipes_while_they_are_dropped():
    def work(first):
        for length in range(first, 3000, 3):
            x = mgrt.full((2, length), length)
            totals.append(int((x + x[0]).sum()) == 4 * length * length)

    totals, interval = [], sys.getswitchinterval()
    threads = [threading.Thread(target=work, args=(first,)) for first in (2, 3, 4)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(totals) == 2998 and all(totals)


def test_a_forked_child_follows_its_parents_recipes():
    check(["sum", "get"], range(6), ["f4"])
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        child = os.fork()
    if child == 0:
        try:
            check(["sum", "get"], range(6), ["f4"])
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_no_cache_keeps_an_argument_or_a_result():
    def run():
        for seed in range(200):
            name = random.Random(f"call {seed}").choice(list(CALLS))
            yield weakref.ref(outcome(mgrt, CALLS[name], seed, ["f4"])[1])

    def blocks_after_a_round():
        watched = list(run())
        gc.collect()
        assert not any(each() is not None for each in watched)
        return sys.getallocatedblocks() - len(watched), mgrt.env.memory_used("host")

    *_, before, _, after = (blocks_after_a_round() for _ in range(5))
    assert after[0] - before[0] < 100 and after[1] == before[1]
