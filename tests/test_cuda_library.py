"""Large products through cuBLASLt: which it takes, in which layouts, and inside the run's graph."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import standin
from queues import needs_cuda, open_node
from test_cuda_schedules import check, convolution, random

import mgrt
from mgrt import env
from mgrt._core import probing

pytestmark = needs_cuda

SIDE = 512


@pytest.fixture(autouse=True)
def gpu(capfd):
    node = open_node("gpu0")
    if env.blas_version is None:
        pytest.skip("cuBLASLt is not installed")
    yield node
    assert "broke the rule" not in capfd.readouterr().err


@pytest.fixture
def since(gpu):
    """How often something has happened since the last time of asking."""
    if standin.activate():
        pytest.skip("only the stand-in driver counts calls")
    last = {}

    def difference(name="library product"):
        gpu.synchronize()
        before, last[name] = last.get(name, 0), standin.count(name)
        return last[name] - before

    difference()
    return difference


@pytest.fixture
def small_products(monkeypatch):
    """Lowers the thresholds, so that sizes which the stand-in runs quickly count as large."""
    from mgrt._core.cuda import blas
    from mgrt.backends.cuda import library

    if not standin.activate():
        for name, value in [("SIDE", 16), ("DEPTH", 8), ("TERMS", 1)]:
            monkeypatch.setattr(blas, f"LEAST_{name}", value)
        monkeypatch.setattr(blas, "TILE_WORKSPACE", 1 << 12)
    monkeypatch.setattr(library, "LEAST_DEPTH_APART", 8)
    monkeypatch.setattr(library, "LEAST_TERMS_APART", 1)


def cases(m, n, k, dtype):
    """The function, its arguments, and the number of its steps."""

    def r(*shape):
        return random(*shape, dtype=dtype)

    w, bias = r(k, n), r(n)
    return {
        "plain": (lambda xp, a, b: a @ b, [r(m, k), r(k, n)], 1),
        "transposed-operands": (lambda xp, a, b: a.T @ b.T, [r(k, m), r(n, k)], 1),
        "transposed-result": (lambda xp, a, b: (a @ b).T, [r(m, k), r(k, n)], None),
        "slices": (lambda xp, a, b: a[1:, 3:] @ b[:, 1:-2], [r(m + 1, k + 3), r(k, n + 3)], 1),
        "batched": (lambda xp, a, b: a @ b, [r(2, m, k), r(2, k, n)], 1),
        "stacked-rows": (lambda xp, a: a @ w, [r(2, m, k)], 1),
        "bias": (lambda xp, a: a @ w + bias, [r(m, k)], 1),
        "residual": (lambda xp, a, c: c + (a @ w + bias), [r(m, k), r(m, n)], 1),
        "bias-of-rows": (lambda xp, a, c: a @ w + c, [r(m, k), r(m, 1)], 2),
        "activation": (lambda xp, a: xp.maximum(a @ w + bias, 0), [r(m, k)], 2),
    }


def is_quick(name, dtype):
    return dtype == "f4" or name == "residual" or (name, dtype) == ("activation", "f2")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if is_quick(name, dtype) else pytest.mark.full)
        for name in cases(1, 1, 1, "f4")
        for dtype in ("f4", "f8", "f2", ml_dtypes.bfloat16)
    ],
)
def test_computes(name, dtype, small_products):
    sizes = (516, 520, 524) if standin.activate() else (20, 24, 28)
    function, arrays, steps = cases(*sizes, dtype)[name]
    ours = mgrt.compile(lambda *given: function(mgrt, *given), device="gpu0")
    check(ours, function, arrays)
    plan = ours.executable(*arrays).memory_plan()
    assert any(type(step.kernel).__name__ == "LibraryKernel" for step in plan.steps)
    assert steps in (None, len(plan.steps))


@pytest.mark.parametrize(("dtype", "size", "calls"), [("f2", 3, 2), ("f4", 3, 0), ("f4", 1, 2)])
def test_convolutions_of_half_types_copy_their_windows(dtype, size, calls, small_products, since):
    function = convolution(24, 16, size, dtype=dtype)
    ours = mgrt.compile(lambda x: function(mgrt, x), device="gpu0")
    check(ours, function, [random(1, 16, 9, 11, dtype=dtype)])
    assert since() == calls


def on_gpu(*arrays):
    return [mgrt.asarray(array, device="gpu0") for array in arrays]


def assert_product(result, a, b):
    np.testing.assert_allclose(np.asarray(mgrt.asarray(result).numpy()), a @ b, atol=2e-3)


@pytest.mark.parametrize("wrap", [lambda function: function, mgrt.compile], ids=["eager", "traced"])
def test_settings_keep_a_product_from_the_library(wrap, since, small_products):
    a, multiply = random(32, 32, dtype="f4" if wrap is mgrt.compile else "f8"), wrap(mgrt.matmul)
    for settings, calls in [({}, 1), ({"helpers": False}, 0), ({"flush_denormals": True}, 0)] * 2:
        with env.override(**settings):
            assert_product(multiply(*on_gpu(a, a)), a, a)
        assert since() == calls


def test_float32_is_lowered_to_tf32_only_on_request():
    a = np.full((SIDE, SIDE), 1 + 2.0**-12, np.float32)
    x, identity = on_gpu(a, np.eye(SIDE, dtype=np.float32))
    assert np.array_equal((x @ identity).numpy(), a)
    with env.override(tf32=True):
        assert ((x @ identity).numpy() == 1).all()


def test_each_run_chooses_by_its_sizes(since):
    multiply = mgrt.compile(mgrt.matmul, device="gpu0")
    for m, k, calls in [
        (3, 5, 0),
        (4, 6, 0),
        (512, 512, 1),
        (2, 512, 0),
        (256, 1024, 1),
        (0, 9, 0),
    ]:
        a, b = random(m, k), random(k, SIDE)
        assert_product(multiply(a, b), a, b)
        assert since() == calls


@pytest.mark.parametrize(("rows", "calls", "steps"), [(SIDE, 1, 2), (5, 0, 1)])
def test_an_activation_is_split_off_if_run_time_sizes_start_large(
    rows, calls, steps, since, monkeypatch
):
    monkeypatch.setattr("mgrt.backends.cuda.library.LEAST_TERMS_APART", 1)
    monkeypatch.setattr("mgrt._core.cuda.blas.LEAST_TERMS", 1)
    weights = random(256, SIDE)
    layer = mgrt.compile(lambda x: abs(x @ weights), device="gpu0")
    for count, expected in [(3, 0), (rows, calls), (SIDE + 7, calls), (2, 0)]:
        x = random(count, 256)
        np.testing.assert_allclose(layer(x), abs(x @ weights), atol=1e-3)
        assert since() == expected
    assert len(layer.executable(x).ops) == steps


def test_without_the_library_or_an_algorithm_the_kernel_runs(since, small_products, monkeypatch):
    a = random(32, 32)
    standin.blas().standin_set_algorithms(False)
    try:
        assert_product(mgrt.compile(mgrt.matmul, device="gpu0")(a, a), a, a)
    finally:
        standin.blas().standin_set_algorithms(True)
    monkeypatch.setattr(probing, "blas", lambda: None)
    assert_product(mgrt.compile(mgrt.matmul, device="gpu0")(a, a), a, a)
    assert since() == 0 and env.blas_version is None


def test_a_warm_call_is_one_launch_and_only_our_kernels_overlap(since, small_products):
    w, narrow = random(32, 32) / 8, random(32, 4) / 8

    def layers(x):
        return abs(abs(abs(x @ w) @ w) @ narrow) @ narrow.T

    names = ("cuGraphLaunch", "cublasLtMatmul", "cuGraphInstantiateWithFlags", "programmatic edge")
    ours, (x, out) = mgrt.compile(layers), on_gpu(random(40, 32), random(40, 32))
    list(map(since, names))
    steps = ours.executable(x).memory_plan().steps
    generated = [type(step.kernel).__name__ == "Kernel" for step in steps]
    pairs = sum(map(all, pairwise(generated)))
    ours(x, out=out)
    assert pairs and list(map(since, names)) == [1, 2, 1, pairs]
    ours(x, out=out)
    assert list(map(since, names)) == [1, 0, 0, 0]
    ours(-x, out=out)
    assert list(map(since, names)) == [1, 1, 0, 0]
    np.testing.assert_allclose(out.numpy(), layers(-x.numpy()), atol=1e-3)


def test_a_callers_array_may_start_anywhere(small_products):
    side = SIDE if standin.activate() else 32
    ours, (whole,) = mgrt.compile(lambda a, b: a @ a + b), on_gpu(random(side * side + 4))
    for start in (0, 1, 2, 4, 0):
        a, b = mgrt.reshape(whole[start:][: side * side], (side, side)), whole[start:][:side]
        np.testing.assert_allclose(ours(a, b).numpy(), a.numpy() @ a.numpy() + b.numpy(), atol=2e-3)


def test_a_product_may_be_added_in_place(small_products, since):
    def accumulate(total, a):
        total += a @ a

    a = random(32, 32)
    total, x = on_gpu(a, a)
    mgrt.compile(accumulate)(total, x)
    assert_product(total - x, a, a)
    assert since() == 1


def test_the_workspace_is_in_the_plan_and_under_the_limit(gpu):
    (x,) = on_gpu(random(SIDE, SIDE))
    square = mgrt.compile(lambda x: x @ x)
    workspace = square.executable(x).memory_plan().nbytes
    with env.override(helpers=False):
        assert workspace >= 1 << 20 and square.executable(x).memory_plan().nbytes == 0
    mgrt.session.device.close(force=True)
    needed = env.memory_used(gpu) + x.numpy().nbytes + workspace
    try:
        env.set_memory_limit(gpu, needed - 1)
        with pytest.raises(mgrt.OutOfMemoryError):
            square(x)
        env.set_memory_limit(gpu, needed)
        assert_product(square(x), x.numpy(), x.numpy())
    finally:
        env.set_memory_limit(gpu, None)


def test_profiling_times_the_library(small_products, since):
    a = random(32, 32)
    with env.override(profiling=True):
        assert_product(mgrt.compile(mgrt.matmul, device="gpu0")(a, a), a, a)
    mgrt.profiler.clear()
    assert since() == 1


def test_a_spoilt_capture_is_made_again(small_products, since):
    a = random(32, 32)
    standin.driver.standin_spoil_captures(2)
    assert_product(mgrt.compile(mgrt.matmul, device="gpu0")(a, a), a, a)
    assert since() == 1


def test_branches_loops_and_budgets_run_large_products(small_products):
    w, x = random(32, 32) / 12, random(40, 32)

    def branch(x, flag):
        return mgrt.cond(flag, lambda: x @ w, lambda: x)

    def loop(x):
        return mgrt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w), (0, x))[1]

    def loss(x):
        for _ in range(12):
            x = mgrt.tanh(x @ w)
        return mgrt.sum(x)

    branching = mgrt.compile(branch, device="gpu0")
    assert_product(branching(x, np.array(True)), x, w)
    assert np.array_equal(branching(x, np.array(False)), x)
    assert_product(mgrt.compile(loop, device="gpu0")(x), x @ w @ w, w)
    free = mgrt.compile(mgrt.grad(loss), device="gpu0")
    budget = free.executable(x).memory_plan().nbytes * 4 // 5
    held = mgrt.compile(mgrt.grad(loss), device="gpu0", memory_budget=budget)
    assert np.array_equal(held(x), free(x))
