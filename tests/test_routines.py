"""Scans, scatters, sorts and searches, at exact and at run-time sizes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import mgrt
from mgrt.ops.primitives import routines

rng = np.random.default_rng(0)
UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
sample = pytest.mark.gpu_sample


def compiled(primitive, device, *attributes):
    return mgrt.compile(lambda *xs: primitive.apply(xs, attributes), device=device)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [pytest.param("sum", "f8", marks=sample), ("prod", "f4"), ("max", "f4"), ("sum", "i1")],
)
def test_accumulate(kind, dtype, axis, device):
    scan = compiled(routines.accumulate, device, kind, axis)
    for length in (2500, 1, 7, 1024, 1025, 2048):
        x = (1 + rng.standard_normal((length, 3)) / 30).astype(dtype)
        x = x.T if axis else x
        expected = UFUNCS[kind].accumulate(x, axis, dtype)
        np.testing.assert_allclose(scan(x), expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("kind", [pytest.param("sum", marks=sample), "set", "max", "prod"])
def test_scatter(kind, axis, device):
    scatter = compiled(routines.scatter, device, axis, kind)
    for shape, index_shape in [((4, 5, 19), (3, 4)), ((3, 2, 40), (2, 9)), ((2, 3, 4), ())]:
        x = rng.standard_normal(shape)
        indices = np.asarray(rng.integers(-shape[axis], shape[axis], index_shape))
        updates = np.asarray(rng.standard_normal(np.take(x, indices, axis).shape))
        expected, key = x.copy(), (slice(None),) * axis + (indices,)
        if kind == "set":
            expected[key] = updates
        else:
            UFUNCS[kind].at(expected, key, updates)
        np.testing.assert_array_equal(scatter(x, indices, updates), expected)


@sample
def test_scatter_checks_its_indices(device):
    scatter = compiled(routines.scatter, device, 0, "set")
    with pytest.raises(IndexError, match=r"index -5 is out of range .* size 4"):
        scatter(np.zeros(4), np.array([1, -5]), np.ones(2))


def awkward(shape, dtype):
    x = (rng.standard_normal(shape) * 40).round(1)
    if np.dtype(dtype).kind in "iub":
        return x.astype(np.int64).astype(dtype)
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
    return np.where(rng.random(shape) < 0.2, special, x).astype(dtype)


@pytest.mark.parametrize(
    "dtype", [pytest.param("f4", marks=sample), "f8", "f2", bfloat16, "i1", "u2", "i8", "?"]
)
def test_sorts_are_stable_with_nans_last(dtype, device):
    for axis, shapes in [(0, [(300, 2), (5, 3), (49, 2), (48, 2)]), (1, [(1, 1), (2, 700)])]:
        sort, argsort = (compiled(p, device, axis) for p in (routines.sort, routines.argsort))
        for shape in shapes:
            x = awkward(shape, dtype)
            order = np.argsort(x.astype(np.float64), axis, kind="stable")
            np.testing.assert_array_equal(argsort(x), order)
            assert sort(x).tobytes() == np.take_along_axis(x, order, axis).tobytes()


@pytest.mark.parametrize("side", [pytest.param("left", marks=sample), "right"])
def test_search(side, device):
    search = compiled(routines.search, device, side)
    for length in (0, 1, 2, 37, 64):
        ordered, values = np.sort(awkward(length, "f4")), awkward((3, 20), "f4")
        expected = np.searchsorted(ordered, values, side)
        np.testing.assert_array_equal(search(ordered, values), expected)
