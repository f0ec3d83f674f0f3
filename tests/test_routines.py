"""Scans, scatters, sorts and searches, at exact and at run-time sizes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import mgrt
from mgrt.backends import cpu
from mgrt.backends.cpu import callees, sorting
from mgrt.backends.cpu.target import Target
from mgrt.onnx.converters.ordering import top_k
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
    for shape, index_shape in [((4, 5, 19), (3, 4)), ((3, 2, 1047), (2, 9)), ((2, 3, 4), ())]:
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


@pytest.mark.parametrize("dtype", ["f2", "i1", "?"])
def test_scatter_adds_rows_of_narrow_dtypes(dtype):
    x, updates = (rng.integers(2, size=(rows, 39)).astype(dtype) for rows in (3, 5))
    indices = np.array([2, 0, 2, -1, 0])
    found = compiled(routines.scatter, "cpu", 0, "sum")(x, indices, updates)
    np.add.at(x, indices, updates)
    np.testing.assert_array_equal(found, x)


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


@pytest.fixture(params=["host", "256 bits", pytest.param("128 bits", marks=pytest.mark.full)])
def _each_vector_width(request, monkeypatch):
    """Narrower vectors, in the host's own instructions. The last has NEON's shape."""
    host = cpu.current_target()
    width, registers = {"256 bits": (32, 16), "128 bits": (16, 32)}.get(request.param, host[2:4])
    if width > host.vector_bytes:
        pytest.skip("this processor's vectors are narrower")
    monkeypatch.setattr(cpu, "current_target", lambda: Target(*host[:2], width, registers))


def patterns(length, dtype):
    steps = np.arange(length)
    yield awkward(length, dtype)
    yield rng.integers(256, size=length * np.dtype(dtype).itemsize, dtype="u1").view(dtype)
    for values in (
        steps,
        -steps,
        np.minimum(steps, steps[::-1]),
        np.full(length, 3),
        np.where(steps == length - 1, 2, 3),
        np.where(rng.random(length) < 0.97, 50, rng.integers(100, size=length)),
        1 << rng.integers(62, size=length),
        (rng.integers(3, size=length) << 61) + rng.integers(1000, size=length),
    ):
        yield values.astype(dtype)


def check_sorts(function, x, axis=-1):
    ordered, order = function(x)
    expected = np.argsort(x, axis, kind="stable")
    np.testing.assert_array_equal(order, expected)
    assert ordered.tobytes() == np.take_along_axis(x, expected, axis).tobytes()


@pytest.mark.usefixtures("_each_vector_width")
@pytest.mark.parametrize(
    "dtype", ["f4", "f8", *(pytest.param(d, marks=pytest.mark.full) for d in ("u4", "i8", "u8"))]
)
def test_sorts_of_every_length_and_pattern(dtype):
    both = mgrt.compile(lambda x: (mgrt.sort(x), mgrt.argsort(x)), device="cpu")
    for length in (40_000, 3001, 0):
        for x in patterns(length, dtype):
            check_sorts(both, x)
    for length in range(1, 400):
        check_sorts(both, awkward(length, dtype))


def test_ties_are_broken_when_positions_leave_little_room_for_keys(monkeypatch):
    monkeypatch.setattr(sorting, "PACKED_BITS", 20)
    monkeypatch.setattr(callees, "_definition", callees._definition.__wrapped__)
    both = mgrt.compile(lambda x: (mgrt.sort(x, axis=0), mgrt.argsort(x, axis=0)), device="cpu")
    check_sorts(both, np.stack([*patterns(2000, "i8")], axis=1), axis=0)


@pytest.mark.usefixtures("_each_vector_width")
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", "u1", "i8", "?"])
def test_the_first_extreme_is_found_wherever_it_is(dtype):
    both = mgrt.compile(lambda x: (mgrt.argmax(x, axis=1), mgrt.argmin(x, axis=1)), device="cpu")
    for length in (140_000, 65_536, 600, *range(1, 140, 3)):
        x = np.ones((40, length), dtype)
        for value in (0, 2, 2, 0, np.nan)[: 5 if dtype[0] == "f" else 4]:
            x[rng.integers(40, size=20), rng.integers(length, size=20)] = value
        x[0, -1], x[1, -1] = 0, 3
        np.testing.assert_array_equal(both(x), [x.argmax(1), x.argmin(1)])


@pytest.mark.usefixtures("_each_vector_width")
def test_nonzero_at_every_density():
    nonzero = mgrt.compile(lambda mask: mgrt.nonzero(mask)[0], device="cpu")
    for length in (100_000, 1, 63, 64, 65, 512, 1500):
        for density in (0, 0.01, 0.2, 0.6, 1):
            mask = rng.random(length) < density
            np.testing.assert_array_equal(nonzero(mask), np.flatnonzero(mask))


@pytest.mark.parametrize("count", [0, 5])
def test_the_largest_few_of_a_long_row_keep_the_order_of_equals(count):
    for length in (1001, 2048, 30):
        largest = mgrt.compile(lambda x: top_k(x, count, axis=0)[1], device="cpu")
        x = rng.integers(400, size=(length, 3)).astype("f4")
        x[-1, 0], x[rng.integers(length, size=2), 1], x[:, 2] = 400, np.nan, x[:, 2] % 2
        expected = np.argsort(-np.nan_to_num(x, nan=np.inf), axis=0, kind="stable")[:count]
        np.testing.assert_array_equal(largest(x), expected)


def test_an_extreme_is_counted_in_row_major_order_whatever_the_layout(device):
    x = rng.integers(50, size=(6, 40)).astype("f4")
    for view in (lambda x: x, lambda x: x.T, lambda x: x[:, ::2]):
        found = mgrt.argmax(view(mgrt.asarray(x, device=device)), keepdims=True)
        np.testing.assert_array_equal(found.numpy(), view(x).argmax(keepdims=True), strict=True)


@pytest.mark.parametrize("side", [pytest.param("left", marks=sample), "right"])
def test_search_for_values_that_are_in_order_or_nearly(side):
    search, ordered = compiled(routines.search, "cpu", side), np.sort(awkward(300, "f4"))
    for length in (2, 9, 128, 129, 400):
        rising = np.sort(awkward(length, "f4"))
        values = np.stack([rising, rising[::-1], rising, rising, np.full_like(rising, ordered[99])])
        values[2, length // 2], values[3, -2] = -np.inf, np.nan
        expected = np.searchsorted(ordered, values, side)
        np.testing.assert_array_equal(search(ordered, values), expected)


@pytest.mark.parametrize("side", [pytest.param("left", marks=sample), "right"])
def test_search(side, device):
    search = compiled(routines.search, device, side)
    for length in (0, 1, 2, 37, 64):
        ordered, values = np.sort(awkward(length, "f4")), awkward((3, 20), "f4")
        expected = np.searchsorted(ordered, values, side)
        np.testing.assert_array_equal(search(ordered, values), expected)
