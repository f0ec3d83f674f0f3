"""What the compiler makes of graphs: the same values, in few kernels."""

import numpy as np
import pytest
from queues import settle
from random_programs import random_program

import mgrt
from mgrt import nn

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def check_random_program(seed, device):
    program, shape = random_program(seed)
    compiled = mgrt.compile(lambda x, y: program(mgrt, x, y), device=device)
    draws = np.random.default_rng(seed)
    axis = draws.integers(len(shape))
    for growth in (0, 12, 24):
        grown = (*shape[:axis], shape[axis] + growth, *shape[axis + 1 :])
        x, y = draws.standard_normal((2, *grown)).astype(np.float32)
        try:
            expected = program(np, x, y)
        except (ValueError, IndexError):
            assert growth, "a program suits the shape that it was made for"
            return
        for got, wanted in zip(compiled(x, y), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4, strict=True)


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(seed, marks=pytest.mark.gpu_sample) for seed in range(4)),
        *range(4, 40),
        *(pytest.param(seed, marks=pytest.mark.full) for seed in range(40, 200)),
    ],
)
def test_random_programs_agree_with_numpy(seed, device):
    check_random_program(seed, device)


@pytest.mark.parametrize("seed", range(1000, 1020))
def test_random_programs_agree_with_numpy_on_avx2(seed):
    with mgrt.env.override(cpu_features="avx2"):
        check_random_program(seed, "cpu")


def kernel_count(function, *arrays, **options):
    return len(mgrt.compile(function, **options).executable(*arrays).ops)


W, B = floats(24, 40), floats(40)
FILTERS = floats(16, 8, 1, 1)


def layer_norm(x):
    centred = x - mgrt.mean(x, axis=-1, keepdims=True)
    return centred / mgrt.sqrt(mgrt.mean(centred**2, axis=-1, keepdims=True) + 1e-5)


def shared_work(x):
    wave = mgrt.sin(x) * 3
    return wave + 1, wave * x


@pytest.mark.parametrize(
    ("function", "shape", "kernels"),
    [
        (lambda x: mgrt.tanh(x * 2 + 1).T[::2] - 3, (9, 24), 1),
        (lambda x: nn.gelu(x @ W + B), (9, 24), 1),
        (lambda x: x @ (mgrt.constant(mgrt.asarray(W)) * 2).T.T, (9, 24), 1),
        (lambda x: nn.softmax(x * 0.5, axis=-1), (9, 24), 1),
        (layer_norm, (9, 24), 1),
        (lambda x: layer_norm(x @ W + B), (9, 24), 2),
        (lambda x: mgrt.sqrt(mgrt.sum(x * x, axis=0)), (9, 24), 1),
        (shared_work, (9, 24), 1),
        (lambda x: nn.relu(nn.conv(x, FILTERS) + B[:16, None, None]), (1, 8, 3, 5), 1),
    ],
)
def test_neighbours_share_a_kernel(function, shape, kernels):
    assert kernel_count(function, floats(*shape)) == kernels


def test_level_zero_fuses_nothing():
    assert kernel_count(lambda x: mgrt.tanh(x * 2 + 1), floats(8), opt_level=0) == 3


def test_a_product_with_two_readers_rounds_for_both():
    x = np.float32([[3.1e30, 1.7e30]])
    result = mgrt.compile(lambda x: (x * 1.1) + -mgrt.max(x * 1.1, axis=1, keepdims=True))(x)
    assert result[0, 0] == 0


def test_a_long_chain_compiles_without_recursion():
    def chain(x):
        for _ in range(3000):
            x = x + 1
        return x

    np.testing.assert_array_equal(mgrt.compile(chain)(np.zeros(5, np.float32)), 3000)


@pytest.mark.parametrize(("shape", "axis"), [((20_000_000,), 0), ((5_000_000, 3), 0)])
def test_long_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    got = mgrt.compile(lambda x: mgrt.sum(x, axis=axis))(x)
    np.testing.assert_allclose(got, x.sum(axis=axis, dtype=np.float64), rtol=1e-5)


def built_by(action):
    before = mgrt.counters()["kernels_built"]
    action()
    return mgrt.counters()["kernels_built"] - before


def test_repeated_layers_share_a_kernel(tmp_path):
    layers = [floats(32, 32) for _ in range(12)]

    def network(x):
        for weights in layers:
            x = mgrt.tanh(x @ weights)
        return x

    with mgrt.env.override(cache_dir=tmp_path):
        # The first reads the caller's array, and the last writes one.
        assert 1 <= built_by(lambda: mgrt.compile(network)(floats(4, 32))) <= 3


def test_the_disk_cache_is_used_and_survives_damage(tmp_path):
    x = floats(7)

    def run():
        np.testing.assert_array_equal(mgrt.compile(lambda x: x * 2)(x), x * 2)

    with mgrt.env.override(cache_dir=tmp_path):
        assert built_by(run) == 1
        assert built_by(run) == 0
        (entry,) = (path for path in tmp_path.rglob("*") if path.is_file())
        entry.write_bytes(entry.read_bytes()[:-9])
        assert built_by(run) == 1
        assert built_by(run) == 0
    with mgrt.env.override(cache_dir=entry):
        assert built_by(run) == 1


def test_a_partial_write_touches_only_its_part(device):
    state, expected = mgrt.zeros((300, 7), device=device), np.zeros((300, 7), np.float32)

    @mgrt.compile
    def record(row, values):
        state[row, 1::2] = values

    for row in (3, 299, 0, -2):
        expected[row, 1::2] = values = floats(3)
        record(row, values)
    np.testing.assert_array_equal(state.numpy(), expected)
    assert record.executable(5, floats(3)).memory_plan(5, (3,)).nbytes == 0


@pytest.mark.gpu_sample
def test_a_scatter_in_place_changes_nothing_if_an_index_is_bad(device):
    state = mgrt.zeros(1000, device=device)

    @mgrt.compile
    def mark(indices):
        state[indices] = 1.0

    mark(np.array([4, -1]))
    assert mark.executable(np.array([4, -1])).memory_plan((2,)).nbytes < 1000
    with pytest.raises(IndexError):
        mark(np.array([7, 1000]))
    assert np.flatnonzero(state.numpy()).tolist() == [4, 999]


@pytest.mark.parametrize("lengths", [(1500, 3, 700), (2, 2000, 2)])
def test_long_rows_are_joined_part_by_part(lengths):
    join = mgrt.compile(lambda *parts: mgrt.pad(mgrt.concat(parts, axis=1), (1, 2)) * 2)
    for extra in (0, 9):
        parts = [floats(2, length + extra) for length in lengths]
        np.testing.assert_array_equal(join(*parts), np.pad(np.concatenate(parts, 1), (1, 2)) * 2)


def test_take_through_a_reversed_reshape_of_a_transpose(device):
    x, order = floats(3, 4), np.arange(12)
    pick = mgrt.compile(lambda x, i: mgrt.take(mgrt.reshape(x.T, (-1,))[::-1], i), device=device)
    np.testing.assert_array_equal(pick(x, order), x.T.reshape(-1)[::-1])


def test_sizes_that_need_a_large_input():
    gram = mgrt.compile(lambda x: (frames := mgrt.reshape(x, (-1, 160))).T @ frames)
    for length in (480, 800):
        frames = floats(length // 160, 160)
        np.testing.assert_allclose(gram(frames.ravel()), frames.T @ frames, atol=1e-5)


def test_a_chain_of_shuffles_keeps_its_indices_short():
    def shuffled(xp, x):
        for _ in range(8):
            x = xp.reshape(x.T, x.shape)
        return x

    compiled = mgrt.compile(lambda x: shuffled(mgrt, x))
    for x in (floats(6, 10), floats(7, 9)):
        np.testing.assert_array_equal(compiled(x), shuffled(np, x))


def test_only_the_weights_of_products_lose_their_denormals():
    tiny, x = np.full((20, 20), 1e-40, np.float32), np.full((20, 20), 1e30, np.float32)
    summed = mgrt.compile(lambda x: mgrt.sum(x * tiny, axis=0))(x)
    np.testing.assert_allclose(summed, (x * tiny).sum(axis=0), rtol=1e-6)
    assert not mgrt.compile(lambda x: x @ tiny)(x).any()


@pytest.mark.parametrize("kinds", [("u1", "i1"), ("i1", "i1")])
def test_a_product_of_constant_bytes_is_folded_in_int32(kinds):
    left, right = (np.full((3, 3), 100, kind) for kind in kinds)
    function = mgrt.compile(
        lambda x: x + mgrt.astype(left, mgrt.int32) @ mgrt.astype(right, mgrt.int32)
    )
    assert function(np.zeros((), np.int32)).tolist() == [[30_000] * 3] * 3


def test_only_the_end_of_a_folded_chain_is_kept_and_variants_share_it():
    codes, scales = rng.integers(-9, 9, (512, 256), np.int8), floats(256)

    @mgrt.compile
    def shifted(x):
        centred = mgrt.astype(codes, mgrt.int32) - 3
        return x[:, None, None] + (centred.T.astype(mgrt.float32).T * scales).T

    before = sum(settle())
    for count in (2, 3):
        expected = np.ones((count, 1, 1)) + ((codes - 3) * scales).T
        np.testing.assert_allclose(shifted(np.ones(count, np.float32)), expected, atol=1e-5)
        assert sum(settle()) - before < (1 + 4.5) * codes.size


def test_a_bad_index_in_a_folded_chain_is_raised_by_the_run_that_reaches_it():
    table, indices = floats(8), np.full(2000, 8)

    def lookup():
        return mgrt.sum(mgrt.take(mgrt.asarray(table), mgrt.asarray(indices) * 1) * 2)

    function = mgrt.compile(lambda x: mgrt.cond(x > 0, lookup, lambda: x))
    assert function(np.float32(-1)) == -1
    with pytest.raises(IndexError, match="index 8"):
        function(np.float32(1))
