"""The transcendental functions are within 4 ulp over their whole range."""

import math

import numpy as np
import pytest
import references

import mgrt

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan]
# The float32 and the float64 that are closest to a multiple of pi / 2.
HARD_ANGLES = [float.fromhex("0x1.f37c8ap+95"), float.fromhex("0x1.6ac5b262ca1ffp+849")]
UNARY = """exp expm1 sigmoid erf sinh cosh tanh log log1p log2 log10 asinh acosh atanh
    sin cos tan asin acos atan""".split()  # noqa: SIM905

each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def precise_erf(x):
    """By a series of positive terms, as the C library's is no more precise than float64."""
    x = np.clip(x, -7, 7)
    term = total = x
    for k in range(3, 340, 2):
        term = term * (2 * x * x) / k
        total = total + term
    return total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def samples(dtype, seed, count=6000):
    """Every special value, then floats of any size, of ordinary sizes, and next to 1."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    edges = [limits.max, limits.smallest_normal, limits.smallest_subnormal]
    parts = [
        SPECIAL + HARD_ANGLES + edges + [-edge for edge in edges],
        np.frombuffer(rng.bytes(count * limits.dtype.itemsize), dtype),
        rng.uniform(-1, 1, count) * 2.0 ** rng.integers(-8, 44, count),
        rng.uniform(-6, 6, count),
        rng.uniform(-1.2, 1.2, count) * math.log(limits.max),
        1 + rng.uniform(-1, 1, count) * 2.0 ** -rng.integers(0, limits.nmant, count),
        np.arange(count) * (np.pi / 2),
    ]
    return np.concatenate([np.array(part, dtype) for part in parts])


def assert_within(ulps, function, reference, device, *arrays):
    dtype = arrays[0].dtype
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype).nmant:
        pytest.skip("this platform has no wider float for the reference")
    got = function(*(mgrt.asarray(array, device=device) for array in arrays)).numpy()
    exact = reference(*(array.astype(np.longdouble) for array in arrays))
    rounded = exact.astype(dtype)
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(rounded[numbers]))
    unit = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(dtype).max, 0, dtype=dtype)))
    errors = np.where(finite, abs(got - exact) / unit, 0)
    worst = errors.argmax()
    assert errors[worst] <= ulps, [array[worst] for array in arrays]


def pairs(dtype):
    first, second = samples(dtype, 0), np.random.default_rng(2).permutation(samples(dtype, 1))
    grid = np.array(np.meshgrid(SPECIAL, SPECIAL), dtype).reshape(2, -1)
    return np.concatenate([grid, [first, second]], axis=1)


@each_dtype
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.gpu_sample] * (n == "sin")) for n in UNARY]
)
def test_unary(name, dtype, device):
    reference = {"erf": precise_erf, "sigmoid": references.sigmoid}.get(name) or getattr(np, name)
    assert_within(4, getattr(mgrt, name), reference, device, samples(dtype, 0))


@each_dtype
@pytest.mark.parametrize(
    ("name", "ulps"), [("pow", 4), ("atan2", 4), ("hypot", 4), ("fmod", 0), ("remainder", 0.5)]
)
def test_binary(name, ulps, dtype, device):
    assert_within(ulps, getattr(mgrt, name), getattr(np, name), device, *pairs(dtype))


@each_dtype
def test_powers_that_span_the_range(dtype, device):
    x = abs(samples(dtype, 0))
    spread = np.random.default_rng(1).uniform(-1.2, 1, len(x)) * math.log(np.finfo(dtype).max)
    assert_within(4, mgrt.pow, np.pow, device, x, (spread / np.log(x)).astype(dtype))


@each_dtype
def test_powers_where_the_short_logarithm_is_worst(dtype, device):
    rng = np.random.default_rng(2)
    x = rng.choice([0.5**0.5, 2**0.5], 20_000) * rng.uniform(0.98, 1.02, 20_000)
    y = rng.uniform(-230, 230, 20_000)
    assert_within(4, mgrt.pow, np.pow, device, x.astype(dtype), y.astype(dtype))


@each_dtype
def test_bounded_functions_keep_their_bounds(dtype):
    peaks = np.linspace(0, 1e-3, 5000), np.linspace(1.57, 1.572, 5000), np.linspace(3, 40, 5000)
    x = np.concatenate(peaks).astype(dtype)
    for function in (mgrt.sin, mgrt.cos, mgrt.tanh, mgrt.erf, mgrt.sigmoid):
        assert abs(function(x).numpy()).max() <= 1


@each_dtype
def test_results_that_are_whole_are_exact(dtype):
    k = np.arange(11, dtype=dtype)
    tens, twos = (np.array([base**i for i in range(11)], dtype) for base in (10, 2))
    np.testing.assert_array_equal(mgrt.log10(tens).numpy(), k)
    np.testing.assert_array_equal(mgrt.log2(twos).numpy(), k)
    np.testing.assert_array_equal(mgrt.pow(dtype(2), k).numpy(), twos)
    for function, value in [(mgrt.exp, 1), (mgrt.cos, 1), (mgrt.cosh, 1), (mgrt.sigmoid, 0.5)]:
        assert function(k).numpy()[0] == value
