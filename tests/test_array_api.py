"""The Array API, against array-api-strict and NumPy, on generated arrays, eagerly and compiled."""

import inspect
import pickle

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import mgrt

# What belongs to complex numbers, to the extensions, or to array-api-strict itself.
LEFT_OUT = {"fft", "linalg", "complex64", "complex128", "Device", "__version__"}
NAMES = [name for name in strict.__all__ if name not in LEFT_OUT and "strict" not in name.lower()]

EFFORT = pytest.mark.parametrize("examples", [4, pytest.param(60, marks=pytest.mark.full)])
SHAPES = arrays.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=4)


@st.composite
def small_arrays(draw, shapes=SHAPES, dtypes=("float32", "int16")):
    """Arrays with many ties, on which sums and products are exact."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    special = [np.nan, -0.0, np.inf] if dtype.kind == "f" else []
    elements = st.sampled_from([0, 1, 2, -1, *special])
    return draw(arrays.arrays(dtype, shapes, elements=elements, fill=st.nothing()))


def axis_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def agree(function, *inputs, reference=strict):
    """Checks `function(namespace, *arrays)`, which may write to the arrays."""

    def run(call, convert):
        results = call(*(convert(x.copy()) for x in inputs))
        return [np.from_dlpack(x) for x in (results if isinstance(results, tuple) else [results])]

    def ours(*xs):
        results = function(mgrt, *xs)
        return tuple(results) if isinstance(results, tuple) else results

    with np.errstate(all="ignore"):
        expected = run(lambda *xs: function(reference, *xs), reference.asarray)
    for call in (ours, mgrt.compile(ours)):
        for got, wanted in zip(run(call, mgrt.asarray), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_every_name_is_there_with_the_standard_parameters(name):
    ours, theirs = getattr(mgrt, name), getattr(strict, name)
    if inspect.isfunction(theirs) and not hasattr(ours, "promote"):
        parameters = inspect.signature(ours).parameters
        for each in inspect.signature(theirs).parameters.values():
            assert (
                each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) or each.name in parameters
            )


def test_inspection():
    info, expected = mgrt.__array_namespace_info__(), strict.__array_namespace_info__()
    assert mgrt.__array_api_version__ == strict.__array_api_version__
    assert info.capabilities() == expected.capabilities()
    assert info.default_device() is mgrt.zeros(1).device is info.devices()[0]
    assert info.default_dtypes()["real floating"] == mgrt.asarray(1.0).dtype
    for kind in ("bool", "integral", "real floating", ("bool", "unsigned integer")):
        assert info.dtypes(kind=kind).keys() == expected.dtypes(kind=kind).keys()
    assert mgrt.isdtype(mgrt.bfloat16, ("bool", "real floating"))
    assert mgrt.can_cast(mgrt.uint8, mgrt.int16) and not mgrt.can_cast(mgrt.int8, mgrt.uint64)
    assert mgrt.zeros(1).__array_namespace__(api_version="2023.12") is mgrt
    with pytest.raises(ValueError, match="versions"):
        mgrt.zeros(1).__array_namespace__(api_version="1999.12")


def _sort(draw, x):
    options = {"axis": draw(axis_of(x)), "descending": draw(st.booleans())}
    agree(lambda xp, x: (xp.sort(x, **options), xp.argsort(x, **options)), x)


def _cumulative(draw, x):
    options = {"axis": draw(axis_of(x)), "include_initial": draw(st.booleans())}
    agree(lambda xp, x: (xp.cumulative_sum(x, **options), xp.cumulative_prod(x, **options)), x)


def _diff_and_roll(draw, x):
    axis, n, shift = draw(axis_of(x)), draw(st.integers(0, 3)), draw(st.integers(-9, 9))
    agree(lambda xp, x: (xp.diff(x, axis=axis, n=n), xp.roll(x, shift, axis=axis)), x)


def _nonzero(draw, x):
    agree(lambda xp, x: (*xp.nonzero(x), xp.count_nonzero(x, axis=-1), x[x > 0]), x)


def _unique(draw, x):
    # The standard leaves the order open, and NumPy's older function gives ours.
    def unique(xp, x):
        return xp.unique_all(x) if xp is mgrt else np.unique(x, True, True, True, equal_nan=False)

    agree(unique, x, reference=np)
    values, _, inverse, counts = unique(np, x)
    found = (mgrt.unique_values(x), mgrt.unique_inverse(x)[1], mgrt.unique_counts(x).counts)
    for got, expected in zip(found, (values, inverse, counts), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected, strict=True)


def _search(draw, x):
    side, table = draw(st.sampled_from(["left", "right"])), draw(small_arrays(dtypes=[x.dtype]))

    def search(xp, x, table):
        flat = xp.reshape(table, (-1,))
        return xp.searchsorted(flat, x, side=side, sorter=xp.argsort(flat))

    agree(search, x, table)
    agree(lambda xp, x, table: xp.isin(x, table), x, table, reference=np)


def _take_and_repeat(draw, x):
    axis = draw(axis_of(x))
    length, shape = x.shape[axis], list(x.shape)
    shape[axis] = draw(st.integers(0, 3)) if length else 0
    inside = st.integers(-length, max(length - 1, 0))
    indices = draw(arrays.arrays(np.int64, tuple(shape), elements=inside))
    counts = draw(arrays.arrays(np.int64, length, elements=st.integers(0, 3)))
    agree(lambda xp, x, i: xp.take_along_axis(x, i, axis=axis), x, indices)
    agree(lambda xp, x, n: xp.repeat(x, n, axis=axis), x, counts)


def _triangles(draw, x):
    k = draw(st.integers(-4, 4))
    agree(lambda xp, x: (xp.tril(x[None, ...], k=k), xp.triu(x[None, ...], k=k)), x)


def _products(draw, x):
    axes = draw(st.lists(st.integers(0, x.ndim - 1), unique=True))
    agree(lambda xp, x: (xp.tensordot(x, x, axes=(axes, axes)), xp.vecdot(x, x)), x)


@EFFORT
@pytest.mark.parametrize(
    "check",
    [
        _sort,
        _cumulative,
        _diff_and_roll,
        _nonzero,
        _unique,
        _search,
        _take_and_repeat,
        _triangles,
        _products,
    ],
)
def test_functions(check, examples):
    @settings(max_examples=examples)
    @given(st.data(), small_arrays())
    def test(data, x):
        check(data.draw, x)

    test()


@st.composite
def keys(draw, shape):
    """A key that may have every kind of item. Its arrays of indices broadcast to one length."""
    items, axis, count = [], 0, None
    while axis < len(shape):
        kind = draw(st.sampled_from(["mask", "array", "int", "slice", "new", "true", "rest"]))
        length, width = shape[axis], 1
        if kind == "mask" and count is None:
            width = draw(st.integers(1, len(shape) - axis))
            items.append(draw(arrays.arrays(bool, shape[axis : axis + width], fill=st.nothing())))
            count = int(items[-1].sum())
        elif kind == "array" and length:
            count = draw(st.integers(0, 3)) if count is None else count
            outline = draw(st.sampled_from([(count,), (2, 1), ()]))
            items.append(
                draw(arrays.arrays(int, outline, elements=st.integers(-length, length - 1)))
            )
        elif kind == "int" and length:
            items.append(draw(st.integers(-length, length - 1)))
        elif kind in ("new", "true") and len(items) < 3:
            items.append(None if kind == "new" else True)
            width = 0
        elif kind == "rest" and not any(item is ... for item in items):
            items.append(...)
            width = draw(st.integers(0, len(shape) - axis))
        else:
            items.append(draw(st.slices(length)))
        axis += width
    return items


@pytest.mark.parametrize("examples", [20, pytest.param(400, marks=pytest.mark.full)])
def test_indexing_and_assignment(examples):
    @settings(max_examples=examples)
    @given(st.data(), SHAPES, st.booleans())
    def test(data, shape, passed):
        x, items = np.arange(np.prod(shape)).reshape(shape), data.draw(keys(shape))
        places = [i for i, item in enumerate(items) if passed and isinstance(item, np.ndarray)]

        def use(xp, x, *given):
            key = tuple(
                dict(zip(places, given, strict=True)).get(*pair) for pair in enumerate(items)
            )
            read, filled = xp.asarray(x[key], copy=True), xp.asarray(x, copy=True)
            x[key], filled[key] = -read, 77
            return read, x, filled

        agree(use, x, *(items[i] for i in places), reference=np)

    test()


@pytest.mark.parametrize("examples", [12, pytest.param(200, marks=pytest.mark.full)])
def test_einsum(examples):
    words = st.lists(st.sampled_from("abC"), max_size=3).map("".join)

    @settings(max_examples=examples)
    @given(st.data(), st.lists(words, min_size=1, max_size=3), st.sampled_from(["", "..."]))
    def test(data, words, dots):
        sizes = {letter: data.draw(st.integers(0, 3)) for letter in "abC"}
        batches = st.sampled_from([(), (2,), (3, 1)] if dots else [()])
        shapes = [(*data.draw(batches), *map(sizes.get, word)) for word in words]
        inputs = [data.draw(small_arrays(shape, ["int32"])) for shape in shapes]
        kept = data.draw(st.permutations(sorted(set("".join(words)))))[
            : data.draw(st.integers(0, 3))
        ]
        result = data.draw(st.sampled_from(["", f"->{''.join(kept)}{dots}"]))
        subscripts = ",".join(dots + word for word in words) + result
        agree(lambda xp, *xs: xp.asarray(xp.einsum(subscripts, *xs)), *inputs, reference=np)

    test()


def test_arange_of_traced_numbers():
    compiled = mgrt.compile(lambda start, stop, step: mgrt.arange(start, stop, step, dtype="f8"))
    for bounds in [(0.5, 3.0, 0.25), (1.0, 0.0, -0.3), (2.0, 1.0, 1.0), (1, 4, 0.5), (9, 2, -3)]:
        np.testing.assert_allclose(np.asarray(compiled(*bounds)), np.arange(*bounds))
    with pytest.raises(mgrt.GraphError, match="cannot be zero"):
        compiled(0.0, 1.0, 0.0)


def test_a_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(mgrt.sum)) is mgrt.sum
