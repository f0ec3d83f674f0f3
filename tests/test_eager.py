"""The operator container: which programs eager calls use."""

import gc
import inspect
import pickle
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest
from layouts import LAYOUTS

import mgrt

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.gpu_sample
def test_sizes_compile_nothing(device):
    def run(shapes):
        for shape in shapes:
            values = np.random.default_rng(0).integers(9, size=shape).astype(np.float32)
            x = mgrt.asarray(values, device=device)
            assert np.array_equal((x + x).numpy(), values + values)
            assert np.array_equal((x * 0.5).numpy(), values * 0.5)
            if len(shape) == 2:
                assert np.array_equal((x - x[0]).numpy(), values - values[0])
                assert np.array_equal(mgrt.sum(x, axis=1).numpy(), values.sum(axis=1))

    run([(2, 3)])
    before = mgrt.counters()["compilations"]
    run([(5, 7), (33, 2), (4, 4), (), (1,), (0,), (1000,), (2, 1, 3, 1, 2)])
    assert mgrt.counters()["compilations"] == before


@pytest.mark.gpu_sample
def test_numpy_operands_of_any_layout(device):
    x = mgrt.asarray(X, device=device)
    for make in LAYOUTS.values():
        assert np.array_equal((x + make(X)).numpy(), X + X)
    assert np.array_equal((x + X[1, 1, 1]).numpy(), X + X[1, 1, 1])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (X, X[:, :1]),
        (X[..., :1], X[0, 0]),
        (X.T, X.T[::-1]),
        (X[:, ::2], X[:1, :1, :1]),
        (np.broadcast_to(X[0, 0, 1], (2, 5)), np.broadcast_to(X[0, 0, 2], (2, 5))),
        (X[:0], X[0]),
    ],
)
def test_views_are_read_in_place(left, right):
    operands = mgrt.asarray(left), mgrt.asarray(right)
    mgrt.subtract(*operands)
    before = mgrt.counters()["allocations"]
    result = mgrt.subtract(*operands)
    assert mgrt.counters()["allocations"] == before + 1
    assert np.array_equal(result.numpy(), left - right)


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(mgrt.GraphError, match=r"add: the shapes \(2, 3, 4\) and \(3,\)"):
        mgrt.asarray(X) + mgrt.asarray(X[0, :, 0])


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        (np.uint8, 255, -1),
        (np.int8, -128, 128),
        (np.uint64, 2**64 - 1, 2**64),
        (np.int64, 1, 2**63),
    ],
)
def test_a_python_int_must_fit_the_dtype(dtype, fits, overflows, step):
    values = np.arange(6, dtype=dtype)[::step]
    assert np.array_equal((mgrt.asarray(values) + fits).numpy(), values + fits)
    with pytest.raises(OverflowError):
        mgrt.asarray(values) + overflows


def test_a_huge_int_is_fine_beside_floats():
    assert np.array_equal((mgrt.asarray(X) * 10**30).numpy(), X * 10**30)


@pytest.mark.gpu_sample
@pytest.mark.parametrize("device", ["gpu0"], indirect=True)
def test_tensors_of_two_nodes_do_not_mix(device):
    with pytest.raises(mgrt.DeviceError, match="cpu and gpu0"):
        mgrt.asarray(X) + mgrt.asarray(X, device=device)


def python_frames(call):
    """The names of the Python functions that a warm call enters, besides `call` itself."""
    call()
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return entered[1:]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: x[x > 3],
        lambda x, i: x[0, i, 1:],
        lambda x, i: x[[1, 0]],
        lambda x, i: x[range(2), i],
        lambda x, i: x.__setitem__((0, i), 2.0),
        lambda x, i: x + x[0],
        lambda x, i: mgrt.nonzero(x),
        lambda x, i: mgrt.roll(x, 5),
        lambda x, i: mgrt.take(x, [0, 2], 1),
        lambda x, i: mgrt.zeros((2, 3), device="cpu"),
        lambda x, i: mgrt.stack([x, x], axis=-1),
        lambda x, i: mgrt.split(x, 2),
        lambda x, i: mgrt.result_type(x, i),
    ],
)
def test_a_repeated_call_enters_no_python(call):
    x, indices = mgrt.asarray(X, copy=True), mgrt.asarray([2, 0])
    assert python_frames(partial(call, x, indices)) == []


@pytest.mark.gpu_sample
def test_a_repeated_call_reads_its_new_arguments(device):
    rng = np.random.default_rng(0)
    for turn in range(12):
        values = rng.standard_normal((4, 6), np.float32)
        x, shift = mgrt.asarray(values, device=device, copy=True), 1 + turn % 3
        if turn % 2:
            x, values = x[::-1], values[::-1]
        assert np.array_equal(x[x > 0].numpy(), values[values > 0])
        assert np.array_equal(mgrt.roll(x, shift, axis=1).numpy(), np.roll(values, shift, axis=1))
        assert np.array_equal(mgrt.flip(x, axis=turn % 2).numpy(), np.flip(values, turn % 2))
        assert np.array_equal((x.T * turn).numpy(), values.T * turn)
        full = mgrt.full((shift, 2), turn, dtype=mgrt.int8, device=device)
        assert full.device is x.device and np.array_equal(full.numpy(), np.full((shift, 2), turn))


def test_a_repeated_view_is_of_its_own_argument():
    locked = X.copy()
    locked.flags.writeable = False
    for source in (X.copy(), X.copy(), locked, X.copy()):
        _, second = mgrt.split(mgrt.asarray(source), 2)
        assert np.shares_memory(second.numpy(), source[1]) and second.shape == (1, 3, 4)
        assert second.writable == source.flags.writeable


def test_a_repeated_call_still_checks_its_numbers():
    x = mgrt.asarray(np.ones((2, 3), np.int8))
    for write in (lambda value: x.T + value, partial(x.__setitem__, x > 0)):
        write(127)
        with pytest.raises(OverflowError):
            write(128)


def test_a_repeated_write_reads_what_overlaps_it_first():
    order = np.array([3, 2, 1, 0])
    for source in (slice(4, 8), slice(2, 6), slice(4, 8), slice(0, 4)):
        expected, x = np.arange(8), mgrt.arange(8)
        x[:4][mgrt.asarray(order)] = x[source]
        expected[:4][order] = expected[source].copy()
        assert x.numpy().tolist() == expected.tolist()


@pytest.mark.parametrize("scalar", [np.float64(0.1), np.float16(3), np.int64(-7), np.uint8(200)])
def test_a_numpy_scalar_keeps_its_dtype(scalar):
    for values in (X, X.astype(np.int8), X.T):
        x = mgrt.asarray(values.copy(order="K"))
        np.testing.assert_array_equal((x * scalar).numpy(), values * scalar, strict=True)
        np.testing.assert_array_equal(
            mgrt.full_like(x, scalar, dtype=float).numpy(), np.full(x.shape, float(scalar))
        )
    x[0, 0, 0], x[1] = scalar, scalar
    assert x.numpy()[0, 0, 0] == x.numpy()[1].min() == x.numpy()[1].max() == np.float32(scalar)


def test_a_recycled_tensor_is_a_new_one():
    source = np.ones((2, 2, 2, 2, 2))
    watched, view = weakref.ref(source), mgrt.asarray(source)[0]
    seen = weakref.ref(first := view[0])
    del source, view, first
    assert watched() is None and seen() is None
    assert [mgrt.zeros((1,) * rank).ndim for rank in (6, 2, 6, 0)] == [6, 2, 6, 0]


def test_recipes_are_bounded_and_sizes_compile_nothing():
    mgrt.zeros(2)
    before = mgrt.counters()["compilations"], len(gc.get_objects())
    assert all(mgrt.zeros(size).shape == (size,) for size in range(2, 10_000))
    assert mgrt.counters()["compilations"] == before[0]
    assert len(gc.get_objects()) - before[1] < 20_000


def test_shapes_that_never_recur_do_not_push_out_those_that_do():
    sizes = iter(range(2, 20_000))
    x = mgrt.ones((3, 5))

    def plans_after(new_shapes):
        for _ in range(new_shapes):
            mgrt.zeros(next(sizes))
        before = mgrt.counters()["plans"]
        x.sum(0)
        return mgrt.counters()["plans"] - before

    plans_after(5000), plans_after(0)
    assert sum(plans_after(1000) for _ in range(12)) <= 2


@pytest.mark.parametrize(
    ("function", "first"),
    [(mgrt.tanh, "x"), (mgrt.add, "x1"), (mgrt.sum, "x"), (mgrt.asarray, "obj")],
)
def test_native_functions_pass_for_pythons(function, first):
    assert next(iter(inspect.signature(function).parameters)) == first
    assert weakref.ref(function)() is pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("huge", [sys.maxsize, -sys.maxsize - 1, 2**31 - 1])
def test_a_huge_bound_or_shift_is_no_error(huge):
    x = mgrt.asarray(X)
    assert np.array_equal(x[[1, 0], :huge].numpy(), X[[1, 0], :huge])
    assert np.array_equal(mgrt.roll(x, huge, axis=1).numpy(), np.roll(X, huge, axis=1))


def test_errors_give_sizes_as_numbers():
    x = mgrt.asarray(X[0])
    with pytest.raises(mgrt.GraphError, match=r"\(3, 4\) by \(3, 4\)"):
        x @ x
    with pytest.raises(mgrt.GraphError, match=r"\(-1, 2\)"):
        mgrt.zeros((-1, 2))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
def test_division_by_a_number_is_exact(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    for divisor in {1, 3, 49, 127, most, most // 3, -1, -7, least, 2**24 + 1, 2**49 - 1} - {0}:
        if least <= divisor <= most:
            for bound in (most, min(most, 2**49), min(most, 2**52)):
                near = [k * (bound // divisor // 40) * divisor for k in range(-40, 41)]
                near = [n + off for n in (*near, divisor, least, most) for off in (-1, 0, 1)]
                near = [n for n in near if max(least, -bound - 1) <= n <= bound]
                x = mgrt.asarray(np.array(near, dtype))
                expected = [n // divisor if n // divisor <= most else n for n in near]
                assert (x // divisor).numpy().tolist() == expected
                assert (x % divisor).numpy().tolist() == [n % divisor for n in near]


@pytest.mark.gpu_sample
def test_repeating_by_counts_across_chunks(device):
    counts = np.random.default_rng(0).integers(3, size=2000)
    counts[5], counts[100:900], counts[-1] = 1500, 0, 0
    repeated = mgrt.repeat(mgrt.arange(2000, device=device), mgrt.asarray(counts, device=device))
    assert np.array_equal(repeated.numpy(), np.repeat(np.arange(2000), counts))


def test_operators_work_before_any_function_is_loaded():
    code = """
import pickle, sys, mgrt
assert not [name for name in sys.modules if name.startswith(("mgrt.ops", "mgrt.transforms"))]
x = pickle.loads(sys.stdin.buffer.read())
assert float((x + x).sum()) == 552
assert {"add", "compile", "Tensor"} <= set(mgrt.__all__)
assert all(hasattr(mgrt, name) for name in mgrt.__all__)
"""
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(mgrt.asarray(X)), check=True)


@pytest.mark.parametrize("length", [1, 37, 5_000_003])
def test_an_in_place_operator_allocates_nothing(length):
    expected = np.arange(length, dtype=np.float32)
    x, y = mgrt.asarray(expected, copy=True), mgrt.full(length, 3.0)
    for each, other in ((x, y), (expected, y.numpy())):
        before = mgrt.counters()["allocations"]
        each += other
        each *= 0.5
        each += each
        each //= other
        assert mgrt.counters()["allocations"] == before
    assert np.array_equal(x.numpy(), expected)


def test_an_in_place_operator_reads_what_overlaps_it_first():
    for source in (slice(0, 99), slice(1, 100), 5):
        for convert in (mgrt.asarray, np.asarray):
            x, expected = mgrt.arange(100), np.arange(100)
            x[1:] += convert(x[source])
            expected[1:] += expected[source]
            assert np.array_equal(x.numpy(), expected)


@pytest.mark.parametrize("counts", [[2, -1, 3], [1, 0, -1], [-5, 9, 0]])
def test_a_negative_count_is_refused(counts, device):
    x = mgrt.arange(3, device=device)
    for repeats in (counts, mgrt.asarray(counts, device=device)):
        with pytest.raises(mgrt.GraphError, match="negative"):
            mgrt.repeat(x, repeats).numpy()


def test_repeating_by_counts_of_every_size():
    rng = np.random.default_rng(0)
    for most in (1, 2, 3, 4, 6, 700):
        for length in (0, 1, 2, 511, 1500):
            counts = rng.integers(most, size=length)
            repeated = mgrt.repeat(mgrt.arange(length), mgrt.asarray(counts))
            assert np.array_equal(repeated.numpy(), np.repeat(np.arange(length), counts))
