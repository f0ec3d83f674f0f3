"""Long rows of sorts, scans and scatters, which a GPU shares among many threads."""

import numpy as np
import pytest
import standin
from numpy.testing import assert_array_equal
from queues import needs_cuda, open_node

import mgrt
from mgrt.ops.primitives import routines

pytestmark = needs_cuda

rng = np.random.default_rng(0)
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum}


@pytest.fixture(autouse=True)
def gpu():
    return open_node("gpu0")


def compiled(primitive, *attributes):
    """Its first call has static sizes, and the later ones have run-time sizes."""
    return mgrt.compile(lambda *xs: primitive.apply(xs, attributes), device="gpu0")


def test_each_level_of_a_sort_may_be_the_last():
    argsort = compiled(routines.argsort, 1)
    for length in (2100, 2, 32, 33, 256, 257, 2048, 17_000, 0, 1):
        x = rng.integers(-9, 9, (2, length)).astype(np.float32)
        with standin.thread_order(length % 2):
            assert_array_equal(argsort(x), np.argsort(x, 1, kind="stable"))


@pytest.mark.full
@pytest.mark.parametrize("length", [140_000, (1 << 20) + 5])
def test_very_long_rows(length, gpu):
    x = rng.integers(-99, 99, length)
    assert_array_equal(mgrt.sort(mgrt.asarray(x, device=gpu)).numpy(), np.sort(x))
    assert_array_equal(mgrt.cumulative_sum(mgrt.asarray(x, device=gpu)).numpy(), np.cumsum(x))


@pytest.mark.parametrize("axis", [pytest.param(0, marks=pytest.mark.full), 1])
def test_each_level_of_a_scan_may_be_the_last(axis):
    scan = compiled(routines.accumulate, "sum", axis)
    for length in (1100, 2, 32, 33, 1025, 1057, 34_000, 0, 1):
        x = np.moveaxis(rng.integers(-9, 9, (2, length)), 1, axis).copy()
        assert_array_equal(scan(x), np.cumsum(x, axis))


@pytest.mark.parametrize(
    ("kind", "axis"),
    [("set", 0), ("sum", 1)]
    + [
        pytest.param(*case, marks=pytest.mark.full)
        for case in [("set", 1), ("sum", 0), ("max", 0), ("prod", 1)]
    ],
)
def test_many_updates_of_one_element_keep_their_order(kind, axis):
    scatter = compiled(routines.scatter, axis, kind)
    for length, shape in [(3, (50, 40)), (700, (9, 100)), (2, (2, 2)), (1, (3, 256)), (4, (0, 2))]:
        x = rng.integers(1, 9, (length, 3) if axis == 0 else (3, length)).astype(np.float64)
        indices = rng.integers(-length, length, shape)
        choices = [-1.0, 1.0] if kind == "prod" else np.arange(999.0)
        updates = rng.choice(choices, np.take(x, indices, axis).shape)
        expected, key = x.copy(), (slice(None),) * axis + (indices,)
        if kind == "set":
            expected[key] = updates
        else:
            UFUNCS[kind].at(expected, key, updates)
        with standin.thread_order(length % 2):
            assert_array_equal(scatter(x, indices, updates), expected)


@pytest.mark.parametrize(
    ("primitive", "attributes", "operands"),
    [
        (routines.sort, (0,), 1),
        (routines.accumulate, ("sum", 0), 1),
        (routines.scatter, (0, "set"), 3),
    ],
)
def test_one_long_row_fills_the_device(primitive, attributes, operands):
    x = np.zeros(1 << 18, np.int32)
    steps = compiled(primitive, *attributes).executable(*[x] * operands).memory_plan().steps
    assert steps[-1].tasks * steps[-1].kernel.block_threads >= x.size
