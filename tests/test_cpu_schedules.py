"""The CPU's special schedules, on the host's vectors and on AVX2, at exact and run-time sizes."""

import ctypes
import math
import mmap
import sys
from functools import partial

import numpy as np
import pytest

import mgrt
from mgrt import nn
from mgrt._core import sizes
from mgrt.kernel import estimates

rng = np.random.default_rng(0)


@pytest.fixture(params=["host", "avx2"], autouse=True)
def instruction_set(request):
    with mgrt.env.override(cpu_features=request.param):
        yield


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


@np.errstate(invalid="ignore")
def convolve(x, weights, padding, stride=(1, 1), dilation=(1, 1)):
    """A convolution in float64 (or int64)."""
    wide = np.float64 if x.dtype.kind == "f" else np.int64
    spatial = range(2, x.ndim)
    padded = np.pad(x.astype(wide), [(0, 0), (0, 0)] + [(padding, padding)] * len(spatial))
    spans = [(taps - 1) * step + 1 for taps, step in zip(weights.shape[2:], dilation, strict=False)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(spatial))
    steps = (1, 1, *stride[: len(spatial)], *dilation[: len(spatial)])
    windows = windows[tuple(slice(None, None, step) for step in steps)]
    summed = (1, *range(x.ndim, windows.ndim)), (1, *spatial)
    return np.moveaxis(np.tensordot(windows, weights.astype(wide), summed), -1, 1)


@pytest.mark.parametrize("columns", [1, 2, 3, 8, 12, 24, 50])
def test_narrow_products(columns):
    weights, bias = floats(70, columns), floats(columns)
    layer = mgrt.compile(lambda x: mgrt.tanh(x @ weights / 9 + bias))
    for rows in (29, 1, 2, 47):
        x = floats(rows, 70)
        np.testing.assert_allclose(layer(x), np.tanh(x @ weights / 9 + bias), atol=2e-6)


@pytest.mark.parametrize(
    ("weights", "images", "axes", "steps"),
    [
        ((96, 64, 5), [(1, 64, 131), (1, 64, 128), (2, 64, 5)], 1, {}),
        ((96, 96, 3, 3), [(1, 96, 23, 21), (2, 96, 3, 9)], 2, {}),
        ((16, 16, 3, 39), [(1, 16, 7, 90), (1, 16, 5, 61)], 1, {}),
        ((96, 72, 3, 3), [(1, 72, 11, 39)], 1, {"dilation": (2, 1)}),
        ((96, 72, 3, 3), [(2, 72, 39, 12)], 1, {"stride": (1, 2)}),
    ],
)
def test_fast_convolutions_keep_their_accuracy(weights, images, axes, steps):
    filters = floats(*weights)
    layer = mgrt.compile(lambda x: nn.conv(x, filters, padding=1, **steps))
    # The padded copy, the evaluation, the product, an interpolation an axis, a transpose, and
    # two for repairs.
    assert len(layer.executable(floats(*images[0])).ops) == 6 + axes
    for shape in images:
        x = floats(*shape)
        expected = convolve(x, filters, 1, **steps)
        assert np.abs(layer(x) - expected).max() < 1e-5 * np.abs(expected).max()
        assert_close_where_finite(layer(spoil(x)), convolve(x, filters, 1, **steps))


def spoil(x):
    """Puts in a few values that are not finite, one of them in all the channels."""
    x.flat[rng.choice(x.size, 3)] = np.nan, np.inf, -np.inf
    x[-1, :, ..., -1].T[0] = np.nan
    return x


def assert_close_where_finite(got, expected):
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * largest)


@pytest.mark.parametrize(("weights", "image"), [((96, 64, 5), (131,)), ((96, 96, 3, 3), (23, 21))])
def test_a_fast_convolution_overflows_only_where_its_sums_do(weights, image):
    filters, x = floats(*weights) / 1000, floats(1, weights[1], *image) * np.float32(6e37)
    got = mgrt.compile(lambda x: nn.conv(x, filters, padding=1))(x)
    assert_close_where_finite(got, convolve(x, filters, 1))


def with_a_long_epilogue(conv, x, total):
    y = conv(mgrt.moveaxis(x, -1, 1))
    return mgrt.moveaxis(nn.gelu(y), 1, -1), mgrt.moveaxis(y.astype(mgrt.float16), 1, -1)


def in_place(conv, x, total):
    total += mgrt.moveaxis(conv(mgrt.moveaxis(x, -1, 1)), 1, -1)
    return (total,)


def in_branches(conv, x, total):
    planar = mgrt.moveaxis(x, -1, 1)
    return [mgrt.cond(total[0, 0, 0, 0] == n, conv, mgrt.negative, planar) for n in (0, 1)]


@pytest.mark.parametrize(
    "layer", [with_a_long_epilogue, in_place, pytest.param(in_branches, marks=pytest.mark.full)]
)
def test_what_follows_a_fast_convolution_sees_its_repairs(layer):
    filters = floats(96, 96, 3, 3) / 30
    x = np.moveaxis(spoil(floats(1, 96, 20, 20)), 1, -1).copy()

    def run(weights):
        compiled = mgrt.compile(partial(layer, lambda x: nn.conv(x, weights, padding=1)))
        return compiled(x, np.ones_like(x))

    fast, direct = run(filters), run(mgrt.asarray(filters.copy()))
    for got, expected in zip(fast, direct, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4)


def test_an_infinite_weight_gives_infinite_sums():
    filters, x = floats(96, 96, 3, 3), np.abs(floats(1, 96, 20, 20))
    filters[0, 0, 1, 1] = np.inf
    assert np.isposinf(mgrt.compile(lambda x: nn.conv(x, filters, padding=1))(x)[0, 0]).all()


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("i1", "i1"), ("u1", "u1")])
def test_products_of_bytes_are_exact(left, right):
    def extreme(shape, dtype):
        limits = np.iinfo(dtype)
        return rng.choice([limits.min, limits.max, 1, 77], shape).astype(dtype)

    def wide(x):
        return mgrt.astype(mgrt.asarray(x), mgrt.int32)

    weights, filters = extreme((131, 40), right), extreme((20, 7, 3, 3), right)
    layer = mgrt.compile(lambda x: wide(x) @ wide(weights))
    both = mgrt.compile(lambda x, y: wide(x) @ wide(y))
    for rows in (33, 1, 20):
        x = extreme((rows, 131), left)
        np.testing.assert_array_equal(layer(x), x.astype(np.int32) @ weights)
        np.testing.assert_array_equal(both(x, weights), x.astype(np.int32) @ weights)
    image = extreme((1, 7, 6, 9), left)
    got = mgrt.compile(lambda x: nn.conv(wide(x), wide(filters), padding=1))(image)
    np.testing.assert_array_equal(got, convolve(image, filters, 1))


@pytest.mark.parametrize("shape", [(37, 53), (3, 100), (100, 3), (5, 7), (64, 64)])
def test_transposes(shape):
    transposed = mgrt.compile(lambda x: x.T + 1)
    for x in (floats(*shape), floats(shape[0] + 18, shape[1]), floats(21, 19)):
        np.testing.assert_array_equal(transposed(x), x.T + 1)


def test_a_one_hot_product_is_a_look_up():
    table, classes = floats(11, 20), np.arange(11, dtype=np.int32)
    embed = mgrt.compile(lambda ids: mgrt.astype(ids[:, None] == classes, mgrt.float32) @ table)
    ids = np.int32([3, 0, 10, 11, -1, -(2**31)])
    np.testing.assert_array_equal(embed(ids), (ids[:, None] == classes).astype("f4") @ table)
    assert not any("matmul" in str(op) for op in embed.executable(ids).ops)

    @mgrt.compile
    def as_exported(ids):
        off, on = mgrt.asarray(np.float32([0, 1]))
        hot = mgrt.where(ids[..., None] == mgrt.reshape(mgrt.arange(11), (1, 1, 11)), on, off)
        return mgrt.reshape(hot, (-1, 11)) @ table

    wide = ids.reshape(2, 3).astype(np.int64)
    np.testing.assert_array_equal(as_exported(wide), embed(ids))
    assert not any("matmul" in str(op) for op in as_exported.executable(wide).ops)


@pytest.mark.parametrize("shape", [(200_003,), (150_000, 3), (4 << 15,), (1001, 1100)])
def test_long_reductions_in_chunks(shape):
    reduce = mgrt.compile(lambda x: (mgrt.sum(x, axis=0), mgrt.max(x, axis=0)))
    for length in (shape[0], 5, shape[0] // 2):
        x = rng.integers(-1000, 1000, (length, *shape[1:]))
        np.testing.assert_array_equal(reduce(x), (x.sum(0), x.max(0)))


def test_a_convolution_of_an_upsampled_view():
    def upsampled(xp, x):
        blocks = xp.broadcast_to(x[:, :, None, :, None], (1, 7, 4, 7, 4, 64))
        return xp.permute_dims(xp.reshape(blocks, (1, 28, 28, 64)), (0, 3, 1, 2))

    x, filters = floats(1, 7, 7, 64), floats(64, 64, 3, 3)
    got = mgrt.compile(lambda x: nn.conv(upsampled(mgrt, x), filters))(x)
    np.testing.assert_allclose(got, convolve(upsampled(np, x), filters, 0), atol=1e-3)


def test_a_product_with_two_axes_of_columns():
    product = mgrt.compile(lambda x, y: x @ mgrt.permute_dims(y, (2, 0, 1)))
    for last in (130, 10, 14):
        x, y = floats(20, 12), floats(12, 9, last)
        np.testing.assert_allclose(product(x, y), x @ y.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
def test_a_ragged_tile_stops_at_the_end_of_its_array():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.int32)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), page, 0) == 0
    a = memory[page // 4 - 36 : page // 4].reshape(1, 4, 3, 3)
    a[...] = rng.integers(-9, 9, a.shape)
    np.testing.assert_array_equal(mgrt.compile(lambda a: a @ a.mT)(a), a @ a.mT)


@pytest.mark.parametrize("factor", [1, 0.5**0.5, 3])
def test_erf_plus_one_errs_no_more_than_the_sum_may(factor):
    x = np.concatenate([np.linspace(-7, 7, 200_003), [0, np.inf, -np.inf, 1e30, np.nan]], dtype="f")
    factor = float(np.float32(factor))
    got = mgrt.compile(lambda x: mgrt.erf(x * factor) + 1)(x)
    exact = np.array([math.erfc(-factor * float(each)) for each in x])
    np.testing.assert_allclose(got, exact, rtol=0, atol=3 * 2.0**-24)
    np.testing.assert_array_equal(got[-5:], [1, 2, 0, 2, np.nan])
    assert np.nanmin(got) == 0
    twice = mgrt.compile(lambda x: mgrt.erf(x * factor) + 1 + 1)(x)
    np.testing.assert_allclose(twice, exact + 1, rtol=0, atol=5 * 2.0**-24)


def test_signed_and_unsigned_quotients_in_one_kernel():
    def both(a, b, divisor):
        return a // divisor, b // mgrt.astype(divisor, mgrt.uint64)

    a, b = np.full(32, -(2**60)), np.full(32, 2**63 + 12345, np.uint64)
    signed, unsigned = mgrt.compile(both)(a, b, np.array(7))
    np.testing.assert_array_equal(signed, a // 7)
    np.testing.assert_array_equal(unsigned, b // 7)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_softmax_keeps_its_exponentials(axis):
    softmax = mgrt.compile(lambda x: nn.softmax(x, axis=axis))

    @mgrt.compile
    def accumulate(total, x):
        total += nn.softmax(x, axis=axis)

    for shape in [(5, 19, 37), (3, 130, 3), (21, 2, 300)]:
        x, total = floats(*shape), np.ones(shape, np.float32)
        expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
        np.testing.assert_allclose(softmax(x), expected, rtol=2e-6)
        accumulate(total, x)
        np.testing.assert_allclose(total, expected + 1, rtol=2e-6)
        softmax(x, out=x)
        np.testing.assert_allclose(x, expected, rtol=2e-6)


def test_terms_are_not_kept_in_a_row_that_tasks_share():
    def mixed(xp, v, m):
        terms = xp.exp(xp.broadcast_to(v, m.shape))
        return xp.exp(v) / xp.sum(terms, axis=1) + xp.max(m, axis=1)

    v, m = floats(700), floats(700, 700)
    got = mgrt.compile(lambda v, m: mixed(mgrt, v, m), device="multithread2")(v, m)
    np.testing.assert_allclose(got, mixed(np, v, m), rtol=1e-5)


def filter_banks(taps):
    """Each with the kernels that it takes: two if it reads the same backwards."""
    t, k = np.arange(taps)[:, None], np.arange(34)
    window = np.sin(np.pi * t / taps) ** 2 + 0.1
    cosines, sines = (window * f(2 * np.pi * t * k / taps) for f in (np.cos, np.sin))
    spoilt = cosines.copy()
    spoilt[5, 20:23] += 1e-3
    yield cosines, 2
    # Of an even number of taps, one sine is nothing but noise.
    yield from ((bank, 3 - taps % 2) for bank in (sines, np.hstack([cosines, sines])))
    yield np.cos(np.pi * (t + 0.5) * k / taps), 2
    yield spoilt, 1


@pytest.mark.parametrize("taps", [64, 75])
def test_mirrored_filters_are_folded(taps):
    for bank, kernels in filter_banks(taps):
        weights = bank.astype(np.float32)
        layer = mgrt.compile(lambda x, weights=weights: x @ weights + 1)
        assert len(layer.executable(floats(3, taps)).ops) == kernels
        for rows in (3, 20):
            x = floats(rows, taps)
            x[1, 0] = np.nan
            np.testing.assert_allclose(layer(x), x @ bank + 1, atol=1e-5)


def test_one_large_filter_does_not_make_the_others_look_mirrored():
    x, weights = floats(5, 64), floats(64, 40)
    weights[:, 0] = 1e12
    np.testing.assert_allclose(mgrt.compile(lambda x: x @ weights)(x), x @ weights, 1e-4, 1e-4)


@pytest.mark.parametrize("tiny", [1, 2, 3])
def test_a_tiny_filter_is_not_taken_for_a_mirrored_one(tiny):
    x, weights = floats(5, 64), floats(64, 40)
    weights += weights[::-1]
    weights[:, 7 : 7 + tiny] = floats(64, tiny) * 1e-20
    expected = x.astype(float) @ weights
    scales = np.abs(expected).max(0)
    got, total = mgrt.compile(lambda x: x @ weights)(x), expected.astype(np.float32)
    np.testing.assert_allclose(got / scales, expected / scales, atol=1e-5)
    mgrt.compile(lambda total, x: mgrt.add_update(total, x @ weights))(total, x)
    np.testing.assert_allclose(total / scales, 2 * expected / scales, atol=1e-5)


def test_folded_inputs_do_not_overflow():
    x, weights = np.full((3, 64), 3e38, np.float32), floats(64, 40) / 1000
    weights += weights[::-1]
    assert_close_where_finite(mgrt.compile(lambda x: x @ weights)(x), x.astype(float) @ weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [2, 4])
def test_a_quotient_of_masked_zeros_stays_out_of_the_result(length, dtype):
    @mgrt.compile
    def last_only(x, divisor):
        result = mgrt.zeros(length, dtype=dtype)
        result[-1] = x[0] / divisor
        return result

    assert last_only(np.array([1, 3], dtype), dtype(2)).tolist() == [0] * (length - 1) + [0.5]


def test_a_length_derived_from_a_run_time_size_is_not_planned_as_short():
    frames = sizes.maximum((sizes.symbol("samples") + 128) // 160 - 3, 1)
    assert estimates.length_of(sizes.axis("frame", frames)) >= 16
    assert estimates.length_of(sizes.axis("frame", 3), sizes.axis("bin", 5)) == 15


@pytest.mark.parametrize(
    ("image", "weights"), [((1, 2, 150), (4, 2, 3)), ((2, 1, 9, 40), (2, 1, 3, 3))]
)
def test_a_few_filters_over_planar_rows(image, weights):
    filters = floats(*weights)
    layer = mgrt.compile(lambda x: nn.conv(x, filters))
    for x in (floats(*image), floats(*image[:-1], 37)):
        np.testing.assert_allclose(layer(x), convolve(x, filters, 0), atol=1e-5)
        np.testing.assert_allclose(nn.conv(x, filters), convolve(x, filters, 0), atol=1e-5)
