"""Threads share functions, shapes and limits on every kind of node, and all answers stay right."""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import floats, parse
from queues import GPUS, heap_bytes, open_node, settle

import mgrt
from mgrt import env, nn
from mgrt._core.node import open_nodes

THREADS = 4
LEAST_STEPS = 300  # of each thread in a round
W = floats(24, 24) / 5
MODEL = "(float[n, 24] x) => (float[n, 24] y) {a = MatMul(x, w) b = Relu(a) y = Add(b, x)}"


def layer(x):
    return nn.softmax(mgrt.tanh(x @ W) @ x.T)


def expected_layer(x):
    powers = np.exp(np.tanh(x.astype(float) @ W) @ x.T)
    return powers / powers.sum(-1, keepdims=True)


def recur(x):
    return mgrt.scan(lambda h, row: (mgrt.tanh(h / 2 + row), None), x[0], x)[0]


def expected_recur(x):
    h = x[0]
    for row in x:
        h = np.tanh(h / 2 + row)
    return h


def positives(x):
    return mgrt.sort(x[x > 0])


def count_in(total, x):
    total += (x > -np.inf).sum()


class Shared:
    """What all threads use on one node."""

    def __init__(self, name):
        self.node = node = open_node(name)
        self.layer, self.recur, self.positives = (
            mgrt.compile(function, device=node) for function in (layer, recur, positives)
        )
        self.take = mgrt.compile(lambda x, indices: x[indices] * 2, device=node)
        self.model = mgrt.load(parse(MODEL, w=W), device=node)
        self.total, self.counted = mgrt.zeros((), dtype=mgrt.int64, device=node), []
        self.count_in = mgrt.compile(count_in)

    def tensor(self, array):
        return mgrt.asarray(array, device=self.node)


class Worker:
    """One thread's seeded steps. Each checks its own answer."""

    def __init__(self, seed, everywhere):
        self.rng, self.everywhere = np.random.default_rng(seed), everywhere
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def array(self, on, columns=None):
        is_large = on.node.addressable and self.rng.random() < 0.05  # enough for the pool
        rows = self.rng.integers(2, 600 if is_large else 60)
        columns = columns or self.rng.integers(2, 600 if is_large else 90)
        return self.rng.standard_normal((rows, columns), np.float32)

    def either(self, on, array):
        return self.pick([np.asarray, np.asfortranarray, on.tensor])(array)

    def step_compiled(self, on):
        x = self.array(on, 24)
        assert_allclose(read(on.layer(self.either(on, x))), expected_layer(x), atol=1e-4)

    def step_model(self, on):
        x = self.array(on, 24)
        out = self.either(on, np.empty_like(x))
        on.model.execute(self.either(on, x), out=out).wait()
        assert_allclose(read(out), np.maximum(x @ W, 0) + x, atol=1e-4)

    def step_eager(self, on):
        x = self.array(on)
        t = on.tensor(x)
        found = mgrt.concat([t - t.max(axis=0), 2 * t[::-1]]).T.numpy()
        assert_array_equal(found, np.concatenate([x - x.max(axis=0), 2 * x[::-1]]).T)

    def step_loop(self, on):
        x = self.array(on)[:20]
        assert_allclose(read(on.recur(self.either(on, x))), expected_recur(x), atol=1e-4)

    def step_dynamic(self, on):
        x = self.array(on)
        found = self.pick([on.positives, positives])(on.tensor(x))
        assert_array_equal(found.numpy(), np.sort(x[x > 0]))

    def step_copies(self, on):
        x = self.array(on)
        moved = (on.tensor(x) + 1).T.to_device(self.pick(self.everywhere).node)
        assert_array_equal((moved * 2).numpy(), (x + 1).T * 2)

    def step_state(self, on):
        x = self.array(on)
        on.count_in(on.total, on.tensor(x))
        on.counted.append(x.size)

    def step_bad_index(self, on):
        x = self.array(on)
        indices = self.rng.integers(0, len(x), 7)
        assert_array_equal(on.take(x, indices), x[indices] * 2)
        indices[3] = len(x)
        with pytest.raises(IndexError):
            on.take(x, indices)

    def step_bad_shape(self, on):
        with pytest.raises(mgrt.GraphError):
            on.model(self.array(on, 23))

    def step_limits(self, on):
        where = self.pick(["host", "device", on.node])
        room = self.pick([None] * 12 + [0, 1 << 12, 1 << 16, 1 << 20])
        for each in ("host", "device", *(other.node for other in self.everywhere)):
            env.set_memory_limit(each, None)
        env.set_memory_limit(where, room and env.memory_used(where) + room)

    def step_housekeeping(self, on):
        if self.rng.random() < 0.002:  # the old one's code and arenas go while others use them
            on.layer = mgrt.compile(layer, device=on.node)
        self.pick([on.node.empty_cache, on.node.synchronize, on.node.record_event])()

    def run(self, keeps_going):
        tally = Counter()
        while keeps_going(tally.total()):
            try:
                self.pick(self.steps)(self.pick(self.everywhere))
                tally["done"] += 1
            except mgrt.OutOfMemoryError:
                tally["refused"] += 1
        return tally


def read(result):
    return result.numpy() if isinstance(result, mgrt.Tensor) else result


def soak(everywhere, seed, seconds):
    """One round. Gives its tally, and afterwards the live bytes and the size of the heap."""
    failed, end = threading.Event(), time.monotonic() + seconds

    def keeps_going(made):
        return (made < LEAST_STEPS or time.monotonic() < end) and not failed.is_set()

    def work(number):
        try:
            return Worker([seed, number], everywhere).run(keeps_going)
        except BaseException:
            failed.set()
            raise

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with env.override(max_threads=3), ThreadPoolExecutor(THREADS) as threads:
            tally = sum(threads.map(work, range(THREADS)), Counter())
    finally:
        sys.setswitchinterval(interval)
        for where in ("host", "device", *(on.node for on in everywhere)):
            env.set_memory_limit(where, None)
    assert all(int(on.total) == sum(on.counted) for on in everywhere)
    for on in everywhere:
        on.counted = [sum(on.counted)]
    assert tally["done"] > tally["refused"] > 0
    return tally, sum(settle()), heap_bytes()


def bytes_left():
    for node in open_nodes():
        node.operators = None  # the programs of eager operators have constants
    return sum(settle())


def test_a_short_soak():
    before = bytes_left()
    soak([Shared(name) for name in ("cpu", "cpu0")], 0, seconds=0)
    assert bytes_left() == before


@pytest.mark.full
def test_recompiling_leaves_nothing_behind():
    def heap_after(count):
        for _ in range(count):
            mgrt.compile(layer)(floats(5, 24))
        settle()
        return heap_bytes()

    # A linker, of about 400 KB with its leavings, comes and goes with every 32 programs.
    before = heap_after(32)
    assert heap_after(320) - before < 1_000_000


@pytest.mark.full
def test_ten_minutes():
    before = bytes_left()
    everywhere = [Shared(name) for name in ("cpu", "cpu0", "cpu0:1", "multithread2", *GPUS)]
    rounds = []
    for seed in range(20):
        rounds.append(soak(everywhere, seed, seconds=30))
        print(seed, *rounds[-1], mgrt.counters(), flush=True)
    _, live, heap = zip(*rounds, strict=True)
    # The first half compiles the variants. The heap then rises and falls by a few megabytes, as the
    # caches of plans and recipes fill with new shapes and are emptied.
    assert max(live[10:]) < max(live[:10]) + 100_000
    assert max(heap[15:]) < max(heap[:15]) + 10_000_000
    del everywhere
    assert bytes_left() == before
