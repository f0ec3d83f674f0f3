"""`mgrt.while_loop` and `mgrt.scan`, eagerly and compiled."""

import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import mgrt

RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 8)).astype(np.float32) / 3


@pytest.fixture(params=["eager", "compiled"])
def prepare(request):
    return mgrt.compile if request.param == "compiled" else lambda function: function


def values(*arrays):
    return [np.asarray(x.numpy() if isinstance(x, mgrt.Tensor) else x).tolist() for x in arrays]


def recur(xs, reverse=False):
    def cell(h, x):
        h = mgrt.tanh(h @ W + x)
        return h, h * 2

    return mgrt.scan(cell, mgrt.zeros_like(xs.sum(axis=0)), xs, reverse=reverse)


@pytest.mark.gpu_sample
@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrent_cell_of_any_length(prepare, device, reverse):
    function = prepare(lambda xs: recur(xs, reverse))
    for length in (5, 9, 1, 0):
        xs = RNG.normal(size=(length, 3, 8)).astype(np.float32)
        h, ys = np.zeros((3, 8), np.float32), np.empty_like(xs)
        for t in range(length)[:: -1 if reverse else 1]:
            h = np.tanh(h @ W + xs[t])
            ys[t] = 2 * h
        for got, wanted in zip(function(mgrt.asarray(xs, device=device)), (h, ys), strict=True):
            np.testing.assert_allclose(got.numpy(), wanted, atol=1e-5, strict=True)


def test_a_scan_neither_unrolls_nor_allocates_nor_calls_python():
    function = mgrt.compile(recur)
    for length in (4, 6, 500):
        function(np.ones((length, 3, 8), np.float32))
    xs, calls, before = np.ones((500, 3, 8), np.float32), [], mgrt.counters()
    sys.setprofile(lambda frame, event, _: calls.append(event))
    function(xs)
    sys.setprofile(None)
    after, executable = mgrt.counters(), function.executable(xs)
    assert "call" not in calls
    assert after["allocations"] - before["allocations"] == 2
    assert len(executable.ops) < 10
    assert executable.memory_plan().nbytes < 1024


@pytest.mark.gpu_sample
def test_collatz_from_numpy(device):
    def steps(n):
        def step(state):
            n = state["n"]
            n = mgrt.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)
            return {"n": n, "count": state["count"] + 1}

        return mgrt.while_loop(lambda state: state["n"] != 1, step, {"n": n, "count": 0})["count"]

    function = mgrt.compile(steps, device=device)
    assert values(*(function(np.int32(n)) for n in (1, 6, 27))) == [0, 8, 111]
    assert steps(mgrt.asarray(27, device=device)) == 111


def test_carries_may_swap_pass_through_and_start_as_numbers(prepare, device):
    @prepare
    def fibonacci(one):
        def step(carry, _):
            a, b, same, total = carry
            return (b, a + b, same, total + 0.5), (a, None)

        return mgrt.scan(step, (0, one, one * 7, 0), length=6)

    (a, b, same, total), (firsts, nothing) = fibonacci(mgrt.asarray(1, device=device))
    assert values(a, b, same, total, firsts) == [8, 13, 7, 3, [0, 1, 1, 2, 3, 5]]
    assert nothing is None


def test_loops_nest_in_loops_and_branches(prepare, device):
    @prepare
    def triangles(ns):
        def total(n):
            add = lambda s: (s[0] + 1, s[1] + s[0])  # noqa: E731
            return mgrt.while_loop(lambda s: s[0] <= n, add, (n * 0, n * 0))[1]

        def step(carry, n):
            y = mgrt.cond(
                n >= 0, total, lambda n: mgrt.scan(lambda c, x: (c - x, None), n, ns)[0], n
            )
            return carry + y, y

        return mgrt.scan(step, ns[0] * 0, ns)

    assert values(*triangles(mgrt.asarray([3, -1, 0, 4], device=device))) == [9, [6, -7, 0, 10]]


def test_writes_in_a_body_happen_at_every_step(prepare, device):
    counts = mgrt.zeros(3, device=device)

    @prepare
    def tally(xs):
        local = mgrt.zeros_like(xs[0])

        def step(carry, x):
            counts[1:] += x
            local[...] += counts[2]
            x *= 0  # the slice and the carry are copies
            carry += 1
            return carry, counts[1]

        first = xs[0] * 0
        return *mgrt.scan(step, first, xs), local, first

    xs = mgrt.asarray([1.0, 2.0, 3.0], device=device)
    assert values(*tally(xs), counts, xs) == [3, [1, 3, 6], 10, 0, [0, 6, 6], [1, 2, 3]]


def test_stacked_weights_and_a_run_time_length():
    layers = RNG.normal(size=(3, 8, 8)).astype(np.float32)
    x = RNG.normal(size=(20, 8)).astype(np.float32)
    deep = mgrt.compile(lambda x: mgrt.scan(lambda h, w: (h @ w, None), x, layers)[0])
    np.testing.assert_allclose(deep(x), x @ layers[0] @ layers[1] @ layers[2], atol=1e-4)
    powers = mgrt.compile(lambda x, n: mgrt.scan(lambda c, _: (c * x, c), x, length=n)[1])
    assert values(*(powers(np.int32(2), n) for n in (3, 0, 4))) == [[2, 4, 8], [], [2, 4, 8, 16]]


def test_loops_in_an_explicit_graph():
    graph = mgrt.Graph()
    xs = graph.input("xs", ("n", 2), mgrt.float32)
    total, sums = mgrt.scan(lambda c, x: (c + x, c + x), np.zeros(2, np.float32), xs)
    halved = mgrt.while_loop(lambda v: v.sum() > 1, lambda v: v / 2, total)
    results = graph.compile([sums, halved])(np.ones((3, 2), np.float32))
    assert values(*results) == [[[1, 1], [2, 2], [3, 3]], [0.375, 0.375]]


def test_a_failed_check_ends_the_loop_and_the_next_run_works(device):
    def chase(links):
        return mgrt.while_loop(lambda at: at != 0, lambda at: mgrt.take(links, at), links[0])

    function = mgrt.compile(chase, device=device)
    with pytest.raises(IndexError, match="index 7"):
        function(np.array([1, 2, 7]))
    assert function(np.array([1, 2, 0])) == 0


@pytest.mark.gpu_sample
def test_a_failed_check_ends_a_queued_loop(device):
    rounds = []

    @mgrt.compile
    def function(x):
        def step(at):
            mgrt.debug.callback(lambda: rounds.append(None))
            return at + 1 + mgrt.take(x, at)

        return mgrt.while_loop(lambda at: at < 100, step, x[0])

    x = mgrt.zeros(3, dtype=mgrt.int64, device="cpu0" if device == "cpu" else device)
    assert isinstance(function.executable(x).execute(x).error, IndexError)
    assert len(rounds) == 4


def test_threads_share_a_loop():
    function, found = mgrt.compile(recur), {}
    inputs = [np.full((300, 3, 8), n / 8, np.float32) for n in range(4)]
    expected = [function(xs)[1] for xs in inputs]
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: function(inputs[n])[1]}))
        for n in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(np.array_equal(found[n], expected[n]) for n in range(4))


ENDLESS = """
import signal, threading, numpy as np, mgrt
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
spin = mgrt.compile(lambda x: mgrt.while_loop(lambda x: x > 0, lambda x: x * 1, x))
spin(np.float32(0))
# This can print only if the loop lets go of the GIL.
threading.Timer(0.2, print, ["spinning"], {"flush": True}).start()
try:
    spin(np.float32(1))
except KeyboardInterrupt:
    print("then", spin(np.float32(-1)))
"""


def test_ctrl_c_ends_an_endless_loop():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"spinning\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30)[0] == b"then -1.0\n"
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: mgrt.while_loop(lambda v: v > 0, lambda v: v, x), "one element"),
        (lambda x: mgrt.while_loop(lambda v: v[0] > 0, lambda v: v[1:], x), "goes in as"),
        (lambda x: mgrt.while_loop(lambda v: v[0] > 0, lambda v: (v, v), x), "goes in as"),
        (lambda x: mgrt.scan(lambda c, v: (c > v, v), x, x), "goes in as"),
        (lambda x: mgrt.scan(lambda c, v: c, x, x), "a pair"),
        (lambda x: mgrt.scan(lambda c, v: (c, v), x), "or a length"),
        (lambda x: mgrt.scan(lambda c, v: (c, v), x, x, length=3), "differ"),
        (lambda x: mgrt.scan(lambda c, v: (c, v), x, length=-1), "negative"),
        (lambda x: mgrt.scan(lambda c, v: (c, v), x, x[0]), "needs an axis"),
        (lambda x: mgrt.scan(lambda c, v: (c, c[c > v]), x, x), "shape of y"),
    ],
)
def test_misuse(function, message):
    with pytest.raises(mgrt.GraphError, match=message):
        mgrt.compile(function)(np.ones(2))


def random_flow(rng, state, depth):
    """A function from an int vector to another, of nested branches, loops, masks and writes."""
    kind, n = rng.integers(0 if depth == 0 else 3, 3 if depth == 0 else 9), int(rng.integers(1, 4))
    if kind == 0:
        return lambda x: (x * n + mgrt.flip(x) + 1) % 101
    if kind == 1:
        return lambda x: (x + (x[x % 3 < n] * 2).sum()) % 101
    if kind == 2:
        return lambda x: (x + mgrt.add_update(state[n:], x[n:]).sum() + state) % 101
    f, g = (random_flow(rng, state, depth - 1) for _ in range(2))
    if kind == 3:
        return lambda x: mgrt.cond(x[n] % 2 == 0, f, g, x)
    if kind == 4:
        return lambda x: mgrt.switch(x[n] % 4, [f, g, lambda x: x], x)
    if kind == 5:

        def scanned(x):
            last, ys = mgrt.scan(lambda c, at: (f(c + at), g(c)), x, x[:n], reverse=n == 2)
            return (last + ys[0] * 2 + ys[-1] + x) % 101

        return scanned
    if kind == 6:

        def repeated(x):
            first = (x[n] % 3, x, g(x))
            step = lambda s: (s[0] - 1, s[2], f(s[1]))  # noqa: E731
            return sum(mgrt.while_loop(lambda s: s[0] > 0, step, first)) % 101

        return repeated
    return lambda x: (g(f(x)) + x) % 101


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n < 5 else pytest.mark.full) for n in range(40)]
)
def test_random_control_flow_does_the_same_compiled(device, seed):
    results = []
    for prepare in (lambda function: function, mgrt.compile):
        rng, state = np.random.default_rng(seed), mgrt.zeros(5, dtype=mgrt.int64, device=device)
        function = prepare(random_flow(rng, state, 3))
        xs = [mgrt.asarray(rng.integers(0, 101, 5), device=device) for _ in range(4)]
        results.append(values(*map(function, xs), state))
    assert results[0] == results[1]


@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_scan_keeps_its_place_between_the_looks_for_signals(reverse):
    xs = np.arange(5000)
    total, sums = mgrt.compile(
        lambda xs: mgrt.scan(lambda carry, x: (carry + x,) * 2, 0, xs, reverse=reverse)
    )(xs)
    order = slice(None, None, -1 if reverse else 1)
    assert (total, sums.tolist()) == (xs.sum(), xs[order].cumsum()[order].tolist())
