"""`mgrt.random`: the same numbers everywhere, fresh ones every time, and their distributions."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest

import mgrt
from mgrt.ops.primitives.bits import threefry
from mgrt.random import default_rng

COUNT = 100_000


def draws(rng, shape=(3, 37)):
    return (
        rng.random(shape),
        rng.uniform(-1, 2.5, shape, dtype=mgrt.float64),
        rng.normal(1.0, 2.0, shape),
        rng.integers(-5, 2**40, shape),
        rng.spawn(2)[1].random(4),
        rng.permutation(shape[1]),
        rng.choice(3, shape, p=[0.25, 0, 0.75]),
    )


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(mgrt.asarray(a).numpy(), b.numpy(), strict=True)


def test_the_hash_gives_the_published_answers():
    keys = np.array([0, 2**64 - 1, 0x03707344_13198A2E], np.uint64)
    counters = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], np.uint64)
    expected = [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C]
    assert threefry(keys, counters).numpy().tolist() == expected


@pytest.mark.gpu_sample
def test_every_node_draws_the_same_eagerly_and_compiled(device):
    reference, eager, captured = default_rng(7), *(default_rng(7, device=device) for _ in "ab")
    compiled = mgrt.compile(lambda: draws(captured))
    for _ in range(2):
        expected = draws(reference)
        assert_same(draws(eager), expected)
        assert_same(compiled(), expected)
    assert_same(draws(captured), draws(reference))


@pytest.mark.gpu_sample
def test_a_generator_serves_a_function_on_another_node(device):
    rng, reference = default_rng(7), default_rng(7)
    compiled = mgrt.compile(lambda x: x + rng.random(x.shape))
    for _ in range(2):
        assert_same([compiled(mgrt.zeros(5, device=device))], [reference.random(5)])


def test_every_run_and_loop_step_draws_afresh():
    rng = default_rng(1)

    @mgrt.compile
    def run(xs):
        return mgrt.scan(lambda carry, x: (carry, x + rng.random(3)), 0.0, xs)[1]

    got = [run(np.zeros(n, np.float32)) for n in (4, 4, 2, 5)]
    np.testing.assert_array_equal(np.concat(got), default_rng(1).random((15, 3)).numpy())


def test_seeds_and_children_differ():
    rng = default_rng(0)
    others = [default_rng(seed) for seed in (1, 2**64, [0, 0], None, None)]
    family = [rng, *rng.spawn(2), *rng.spawn(1), *rng.spawn(1)[0].spawn(1), *others]
    assert len({each.integers(2**62).item() for each in family}) == len(family)


def test_a_seed_may_be_an_argument_but_entropy_is_not_traced():
    compiled = mgrt.compile(lambda seed: default_rng(seed).random(3))
    assert_same([compiled(5), compiled(6)], [default_rng(5).random(3), default_rng(6).random(3)])
    with pytest.raises(mgrt.GraphError, match="outside the function"):
        mgrt.compile(lambda: default_rng().random(3))()


def test_a_pickled_generator_goes_on_from_where_it_was():
    rng = default_rng(3)
    rng.random(5)
    assert_same([pickle.loads(pickle.dumps(rng)).random(5)], [rng.random(5)])


def distance_from_uniform(values):
    """Kolmogorov's statistic, which exceeds 2 once in 1,500 times."""
    return abs(np.sort(values) - (np.arange(COUNT) + 0.5) / COUNT).max() * math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [mgrt.float32, mgrt.float64], ids=str)
def test_distributions(dtype):
    rng = default_rng(2)
    assert distance_from_uniform(rng.random(COUNT, dtype).numpy()) < 2
    assert distance_from_uniform((rng.uniform(2, 5, COUNT, dtype=dtype).numpy() - 2) / 3) < 2
    normal = rng.normal(1, 3, COUNT, dtype=dtype)
    assert distance_from_uniform(mgrt.erf((normal - 1) / 3 / math.sqrt(2)).numpy() / 2 + 0.5) < 2
    assert distance_from_uniform(np.exp(rng.exponential(3, COUNT, dtype=dtype).numpy() / -3)) < 2


def test_choice_follows_its_probabilities():
    rng, p = default_rng(3), np.array([0, 0.1, 0.6, 0.3, 0])
    drawn = rng.choice(np.arange(10).reshape(2, 5), COUNT, p=p, axis=1).numpy()
    np.testing.assert_allclose(np.bincount(drawn[1] - 5, minlength=5) / COUNT, p, rtol=0.03)
    pairs = np.array([rng.choice(5, 2, replace=False, p=p) for _ in range(4000)])
    assert (pairs[:, 0] != pairs[:, 1]).all()
    np.testing.assert_allclose(np.bincount(pairs[:, 0], minlength=5) / 4000, p, rtol=0.15)
    assert np.mean(pairs[pairs[:, 0] == 2, 1] == 3) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("count", "size"), [(9, 9), (500, 400), (2**40, 7), (3, 0)])
def test_choice_without_replacement_is_the_start_of_a_shuffle(count, size):
    places, expected = {}, []
    for step, target in enumerate(default_rng(1).integers(np.arange(size), count).tolist()):
        expected.append(places.get(target, target))
        places[target] = places.get(step, step)
    assert default_rng(1).choice(count, size, replace=False).tolist() == expected


def test_every_order_is_as_likely():
    rng, x, seen = default_rng(5), np.arange(3), Counter()
    for _ in range(3000):
        rng.shuffle(x)
        seen[tuple(x)] += 1
    assert len(seen) == 6 and 430 < min(seen.values()) <= max(seen.values()) < 570


def test_half_types_stay_below_one():
    assert default_rng(0).random(COUNT, mgrt.bfloat16).max().item() == 255 / 256


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-128, 128, "i1"), (0, 2, "?"), (-(2**63), 2**63, "i8"), (5, 3 * 2**62, "u8"), (-3, 4, "i8")],
)
def test_integers_cover_their_range_evenly(low, high, dtype):
    values = default_rng(4).integers(low, high, COUNT, dtype).numpy()
    assert values.dtype == dtype and low <= int(values.min()) and int(values.max()) < high
    jitter = np.random.default_rng(0).random(COUNT)
    assert distance_from_uniform((values.astype(float) - low + jitter) / (high - low)) < 2


def test_parameters_broadcast():
    rng = default_rng(0)
    assert rng.normal([[0], [9]], np.zeros(3)).numpy().tolist() == [[0] * 3, [9] * 3]
    assert rng.integers([1, 5], [1, 5], (3, 2), endpoint=True).numpy().tolist() == [[1, 5]] * 3
    assert rng.random().shape == () and rng.uniform(size=0).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rng: default_rng(-1), "negative"),
        (lambda rng: rng.normal(0, -1), "negative"),
        (lambda rng: rng.uniform(2, 1), "low <= high"),
        (lambda rng: rng.uniform(0, np.inf), "finite"),
        (lambda rng: rng.choice(0), "1 of 0"),
        (lambda rng: rng.choice(3, 4, replace=False), "without replacement"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "sum to 1"),
        (lambda rng: rng.choice(2, 2, replace=False, p=[0, 1]), "too few"),
        (lambda rng: rng.shuffle([1, 2]), "not to a list"),
        (lambda rng: rng.integers(3, 3), "empty"),
        (lambda rng: rng.integers(0, 257, dtype=mgrt.uint8), "uint8"),
        (lambda rng: rng.integers(1.5), "must be integers"),
        (lambda rng: rng.uniform(np.zeros(3), 1, size=2), "broadcast"),
        (lambda rng: rng.random(2, mgrt.int32), "floating"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(default_rng(0))
