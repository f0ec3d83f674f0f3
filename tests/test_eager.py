"""The operator container: which programs eager calls use."""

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
