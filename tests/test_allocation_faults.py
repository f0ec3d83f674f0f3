"""Each allocation fails in turn: the error is clear, nothing leaks, and the next run is right."""

import gc
import pickle
from contextlib import contextmanager
from itertools import count, product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import floats, parse
from queues import GPUS, open_node, settle

import mgrt
from mgrt import env
from mgrt._core import memory

X, W = floats(5, 8), floats(8, 8) / 3
INDICES = np.array([3, 0, 3])


@pytest.fixture(params=["cpu", "cpu0", *GPUS])
def device(request):
    return open_node(request.param).name


def limit(nbytes):
    for where in ("host", "device"):
        env.set_memory_limit(where, nbytes)


@contextmanager
def running_out_after(allocations):
    """Host, pinned and device memory all run out."""
    record, made = memory.Leak, count(1)

    def counting(*fields):  # the leak detector makes a record of each allocation
        if next(made) == allocations:
            limit(0)
        return record(*fields)

    memory.Leak = counting
    limit(None if allocations else 0)
    try:
        with env.override(detect_leaks=True):
            yield
    finally:
        memory.Leak = record
        limit(None)


def close(found, expected):
    found = found.numpy() if isinstance(found, mgrt.Tensor) else found
    assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


# Each scenario sets something up, and gives a function that runs it and checks the answer.


def eager_calls(device):
    def run():
        x = mgrt.asarray(X, device=device, copy=True)
        close(mgrt.sort(x @ W + X[::-1], axis=0), np.sort(X @ W + X[::-1], axis=0))
        close(mgrt.concat([x, x.T.reshape(5, 8)]), np.concatenate([X, X.T.reshape(5, 8)]))
        x[INDICES] = x[:3]
        close(x[INDICES], X[[2, 1, 2]])

    mgrt.CompNode(device).operators = None  # so that the first run compiles
    return run


def layers(x):
    hidden = mgrt.tanh(x @ W)
    return hidden @ hidden.T, (hidden @ (W * 2)).sum()


def compiled_calls(device):
    function = mgrt.compile(layers, device=device)

    def run():
        for x in (X, mgrt.asarray(X, device=device), np.asfortranarray(X[:3])):
            hidden = np.tanh(X[: len(x)] @ W)
            gram, total = function(x)
            close(gram, hidden @ hidden.T), close(total, (hidden @ W * 2).sum())

    return run


def writes(device):
    state = mgrt.zeros((8, 8), device=device)

    @mgrt.compile
    def step(x):
        state[...] = state.T + 1
        return mgrt.sort(x @ W)

    def run():
        out, before = np.empty((8, 5), np.float32).T, state.numpy().copy()
        try:
            step(X, out=out)
        except mgrt.OutOfMemoryError:
            limit(None)
            assert_array_equal(state.numpy(), before)
            raise
        close(out, np.sort(X @ W)), close(state, before + 1)

    return run


def control_flow(device):
    def function(x):
        carry, rows = mgrt.scan(lambda c, row: (mgrt.tanh(c @ W + row), c), x[0], x)
        _, doubled = mgrt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * 2), (0, rows))
        return mgrt.cond(carry.sum() < 99, lambda: doubled @ W, lambda: mgrt.sort(doubled))

    rows = [X[0]]
    for row in X[:-1]:
        rows.append(np.tanh(rows[-1] @ W + row))
    compiled = mgrt.compile(function, device=device)
    return lambda: close(compiled(X), 8 * np.stack(rows) @ W)


def dynamic_sizes(device):
    def function(x):
        kept = x[x > 0]
        return mgrt.unique_values(mgrt.round(kept)), kept * kept.sum()

    compiled = mgrt.compile(function, device=device)

    def run():
        for values, scaled in (compiled(X), function(mgrt.asarray(X, device=device))):
            close(values, np.unique(X[X > 0].round())), close(scaled, X[X > 0] * X[X > 0].sum())

    return run


def gradients(device):
    function = mgrt.compile(mgrt.grad(lambda x: mgrt.tanh(x @ W).sum()), device=device)
    return lambda: close(function(X), (1 - np.tanh(X @ W) ** 2) @ W.T)


def host_steps(device):
    def function(x):
        mgrt.debug.print("{}", x.sum())
        mgrt.debug.callback(lambda y: None, x * 2)
        return x + 1

    compiled = mgrt.compile(function, device=device)

    def run():
        try:
            close(compiled(X), X + 1)
        finally:
            mgrt.debug.flush()

    return run


def loading(device):
    text = """(float[n, 8] x) => (float[n, 8] y)
        {t = Transpose(w) a = MatMul(x, t) b = Add(a, bias) y = Relu(b)}"""
    source = parse(text, w=W, bias=W[0]).SerializeToString()

    def run():
        model = mgrt.load(source, device=device, trainable=True)
        for each in (mgrt.load(source, device=device), pickle.loads(pickle.dumps(model))):
            close(each(X)[0], np.maximum(X @ W.T + W[0], 0))

    return run


def copies(device):
    other = "gpu0:1" if device == "gpu0" else "cpu1"
    spanning = mgrt.compile(lambda x: ((x + 1).to_device(other) * 2).to_device(device) - 2)

    def run():
        x = mgrt.asarray(X, device=device)
        close(x.T.to_device(other).to_device("cpu0").to_device(device)[::2], X.T[::2])
        close(spanning(x), 2 * X)

    return run


SCENARIOS = [eager_calls, compiled_calls, writes, control_flow, dynamic_sizes, gradients]
SCENARIOS += [host_steps, loading, copies]
QUICK = {(compiled_calls, True), (writes, False), (dynamic_sizes, True), (copies, True)}


@pytest.mark.parametrize(
    ("scenario", "is_warm"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.full)
        for pair in product(SCENARIOS, (True, False))
    ],
)
def test_each_allocation_may_fail(scenario, is_warm, device):
    run = scenario(device)
    run()
    run = run if is_warm else None
    gc.collect()
    gc.freeze()  # which makes the many collections quick
    before = settle()
    try:
        for allocations in count():
            attempt = run or scenario(device)
            try:
                with running_out_after(allocations):
                    attempt()
                break
            except mgrt.OutOfMemoryError as error:
                assert "cannot allocate" in str(error) and error.limit == 0
            if is_warm:
                assert settle() == before, allocations
            attempt()
            del attempt
            assert settle() == before, allocations
    finally:
        gc.unfreeze()
    assert allocations > 0
