"""Executables: arguments, results, variants, memory and threads."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layouts import LAYOUTS, WRITABLE_LAYOUTS

import mgrt
from mgrt._core.executable import Executable
from mgrt._core.ports import Port

FLOAT32 = np.dtype(np.float32)
X = np.arange(12, dtype=np.float32).reshape(3, 4)
ONES = np.ones(4, np.float32)


def affine(device="cpu"):
    inputs = [Port("x", FLOAT32, ("rows", 4)), Port("bias", FLOAT32, None)]
    return Executable(lambda x, bias: (2 * x + bias,), node=device, inputs=inputs)


def gram(device="cpu"):
    """It has intermediates that grow with its input."""
    inputs = [Port("x", FLOAT32, ("rows", 4))]
    return Executable(lambda x: ((x @ x.T) @ (x @ x.T) @ x,), node=device, inputs=inputs)


def add_into(target, delta):
    target += delta
    return ()


def counted(name, action):
    before = mgrt.counters()[name]
    action()
    return mgrt.counters()[name] - before


# Arguments


def test_inputs_go_by_position_or_name():
    exe = affine()
    for (result,) in [exe(X, ONES), exe(X, bias=1), exe(bias=[1, 1, 1, 1], x=X), exe(X, ONES[0])]:
        assert type(result) is np.ndarray
        assert np.array_equal(result, 2 * X + 1)


@pytest.mark.parametrize(
    ("arguments", "named", "error", "message"),
    [
        ((X,), {}, TypeError, r"expected 2 inputs \(x, bias\), got 1"),
        ((), {"x": X}, TypeError, "missing inputs.*bias"),
        ((X, ONES), {"x": X}, TypeError, "'x' was given twice"),
        ((X,), {"bais": ONES}, TypeError, "'bais' is not among"),
        ((X, None), {}, TypeError, "'bias' must be an array, not NoneType"),
        ((X, ONES + 0j), {}, TypeError, "'bias'.*complex64"),
        ((X.astype(int), ONES), {}, mgrt.GraphError, "'x' must have dtype float32, not int64"),
        ((X.T, ONES), {}, mgrt.GraphError, r"'x' must have shape \('rows', 4\), not \(4, 3\)"),
    ],
)
def test_a_bad_input_is_named(arguments, named, error, message):
    with pytest.raises(error, match=message):
        affine()(*arguments, **named)


def test_a_number_must_fit_its_input():
    exe = Executable(lambda n: (n + 1,), node="cpu", inputs=[Port("n", np.dtype(np.int8), ())])
    assert exe(2.0) == (3,)
    for number in [2.5, 300, float("nan"), ["a"]]:
        with pytest.raises(mgrt.GraphError, match="'n' has dtype int8"):
            exe(number)


@pytest.mark.gpu_sample
def test_any_layout_can_be_read_and_written(device):
    exe = affine(device)
    for make in LAYOUTS.values():
        assert np.array_equal(exe(make(X), ONES)[0], 2 * X + 1)
    update = Executable(add_into, node=device)
    for make in WRITABLE_LAYOUTS.values():
        target = make(X)
        assert exe(X, ONES, out=target)[0] is target
        update(target, ONES)
        assert np.array_equal(target, 2 * X + 2)


@pytest.mark.gpu_sample
def test_a_tensor_argument_gives_tensors(device):
    (result,) = affine(device)(mgrt.asarray(X, device=device)[::-1], ONES)
    assert result.device is mgrt.CompNode(device)
    assert np.array_equal(result.numpy(), 2 * X[::-1] + 1)


def test_out_may_be_an_input():
    exe = Executable(lambda x: (x[::-1], x + 1), node="cpu")
    x, other = np.arange(100), np.zeros(100, int)
    exe(x, out=(x, other))
    assert x.tolist() == list(range(99, -1, -1))
    assert other.tolist() == list(range(1, 101))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (X.T.copy(), r"must be float32 of shape \(3, 4\)"),
        (X.astype(np.float64), "not float64"),
        (LAYOUTS["read-only"](X), "read-only"),
        ((X.copy(), X.copy()), "2 arrays for 1 results"),
    ],
)
def test_a_bad_out_is_refused(out, message):
    with pytest.raises(mgrt.GraphError, match=message):
        affine()(X, ONES, out=out)


def test_a_written_argument_needs_memory_of_its_own():
    update, x = Executable(add_into, node="cpu"), np.arange(6)
    update(x[::2], x[1::2])
    assert x.tolist() == [1, 1, 5, 3, 9, 5]
    with pytest.raises(mgrt.GraphError, match="argument 0, which shares memory with argument 1"):
        update(x[1:4], x[:3])
    with pytest.raises(mgrt.GraphError, match="read-only"):
        update(LAYOUTS["read-only"](x[:3]), x[:3])


def test_it_inlines_into_a_trace():
    exe = affine()
    outer = mgrt.compile(lambda x: exe(x + 1, 3)[0] - 1)
    assert counted("compilations", lambda: outer(X)) == 1
    assert np.array_equal(outer(X), 2 * X + 4)
    with pytest.raises(mgrt.GraphError, match="'x' must have shape"):
        outer(ONES)


# Variants


def test_an_axis_that_varies_is_compiled_once_more():
    exe = affine()
    compiled = []
    for rows in [3, 3, 5, *range(2, 40), 1, 0]:
        x = np.full((rows, 4), rows, np.float32)
        compiled.append(counted("compilations", lambda x=x: exe(x, ONES)))
        assert np.array_equal(exe(x, ONES)[0], 2 * x + 1)
    assert compiled == [1, 0, 1, *[0] * 38, 1, 1]


def test_axes_share_a_size_until_they_differ():
    exe = Executable(lambda x: (x.T + 1,), node="cpu")
    for shape, expected in [((2, 2), 1), ((3, 3), 1), ((4, 4), 0), ((4, 5), 1), ((7, 2), 0)]:
        x = np.random.default_rng(0).random(shape)
        assert counted("compilations", lambda x=x: exe(x)) == expected
        assert np.array_equal(exe(x)[0], x.T + 1)


def test_an_int_is_part_of_the_plan_only_when_it_is_a_size():
    scale = Executable(lambda x, n: (x * n,), node="cpu")
    assert counted("plans", lambda: [scale(X, n) for n in range(5)]) == 1
    head = Executable(lambda x, n: (x[:, :n],), node="cpu")
    assert [head(X, n)[0].shape for n in (2, 3, 2, 9)] == [(3, 2), (3, 3), (3, 2), (3, 4)]


# Memory


@pytest.mark.gpu_sample
@pytest.mark.unguarded
def test_a_warm_run_allocates_only_its_results(device):
    exe, x = gram(device), mgrt.asarray(X, device=device)
    (out,) = exe(x)
    assert exe.memory_plan().nbytes > 0
    assert counted("allocations", lambda: exe(x)) == 1
    assert counted("system_allocations", lambda: exe(x)) == 0
    assert counted("allocations", lambda: exe(x, out=out)) == 0


def test_memory_is_known_beforehand_and_given_back():
    def live():
        gc.collect()
        return mgrt.CompNode("cpu").memory_stats()["live_bytes"]

    exe = gram()
    assert len(exe.ops) > 1
    with pytest.raises(mgrt.GraphError, match="shape must be given"):
        exe.memory_plan()
    plan = exe.memory_plan((64, 4))
    assert plan.nbytes >= plan.lower_bound >= 64 * 64 * 4
    before = live()
    results = exe(np.ones((64, 4), np.float32))
    assert live() == before + plan.nbytes + results[0].nbytes
    del results
    exe.clear_device_memory()
    assert live() == before
    exe(np.ones((64, 4), np.float32))
    del exe, plan
    assert live() <= before


def test_a_run_keeps_its_error():
    exe = Executable(lambda x, at: (mgrt.take(x, at, axis=0),), node="cpu")
    failed, run = exe.execute(X, np.array([3])), exe.execute(X, np.array([2]))
    assert failed.done() and isinstance(failed.error, IndexError)
    with pytest.raises(IndexError, match="index 3"):
        failed.wait()
    assert run.done() and run.error is None
    assert np.array_equal(run.wait().outputs[0], X[2:])


# Threads


def test_threads_share_one_executable():
    exe = gram()

    def work(rows):
        x = np.ones((rows, 4), np.float32)
        return all((exe(x)[0] == 16 * rows * rows).all() for _ in range(30))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(60, 76)))


def test_runs_that_write_state_are_ordered():
    state = mgrt.zeros(300_000, dtype=mgrt.int32)
    step = Executable(lambda: add_into(state, 1), node="cpu")

    def work(_):
        for _ in range(25):
            step()
            seen = (state + 0).numpy()
            assert seen.min() == seen.max()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert (state.numpy() == 100).all()
