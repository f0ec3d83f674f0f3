"""Every CUDA schedule, at sizes that select it and that do not fill its tiles."""

import re
from contextlib import contextmanager
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import standin
from numpy.lib.stride_tricks import sliding_window_view

import mgrt
from bench.models import BENCHMARKS, UnavailableError
from mgrt._core.sizes import substitute
from mgrt.kernel.loops import Nest, Store
from mgrt.kernel.scalar import FLOAT32, Buffer, is_float, load

pytest.importorskip("cuda.bindings")

from cuda.bindings import nvrtc

from mgrt.backends import cuda as backend
from mgrt.backends.cuda import half_skinny, half_tiled
from mgrt.backends.cuda.writer import KernelWriter


def random(*shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * 2).astype(dtype)


def softmax(xp, x, axis=-1):
    powers = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


def standardise(xp, x):
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True))


def dense(depth, columns, dtype=np.float32):
    weights, bias = random(depth, columns, dtype=dtype), random(columns, dtype=dtype)
    return lambda xp, x, skip: xp.maximum(x @ weights + bias, 0) + skip


def convolution(outputs, channels, size, stride=1, groups=1, dtype=np.float32):
    weights, pad = random(outputs, channels // groups, size, size, dtype=dtype), size // 2

    def function(xp, x):
        if xp is mgrt:
            return mgrt.nn.conv(x, weights, stride=stride, padding=pad, groups=groups)
        padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        windows = sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
        parts = zip(np.split(windows, groups, 1), np.split(weights, groups), strict=True)
        return np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)

    return function


def layer(rows, depth, columns, dtype=np.float32):
    arrays = random(rows, depth, dtype=dtype), random(rows, columns, dtype=dtype)
    return dense(depth, columns, dtype), *arrays


def total(axis):
    return lambda xp, x: xp.sum(x, axis=axis)


def product(xp, a, b):
    return a @ b


def gated(xp, x, w):
    """Between the two products lies a kernel that touches only temporaries."""
    hidden = x @ w
    return (hidden[::2] * hidden[1::2]) @ w.T


def half(*shape):
    return random(*shape, dtype=np.float16)


def normed_layer(rows, depth, columns, dtype=np.float32, reused=True):
    """The norm is the product's prologue, and may be read again afterwards."""
    scale, weights = random(depth, dtype=dtype), random(depth, columns, dtype=dtype)

    def function(xp, x):
        normed = (mgrt.nn.layer_norm(x, eps=0) if xp is mgrt else standardise(xp, x)) * scale
        result = xp.tanh(normed @ weights / 64)
        return xp.concat([result, normed], axis=-1) if reused else result

    return function, random(rows, depth, dtype=dtype)


def attention(batch, tokens, heads, depth, dtype=np.float32):
    """Three projections of one input, and a mask."""
    size = heads * depth
    layers = [(random(size, size + n) / 16, random(size + n)) for n in range(3)]
    layers = [(w[:, :size].astype(dtype), b[:size].astype(dtype) / 4) for w, b in layers]

    def function(xp, x, mask):
        split = (xp.reshape(x @ w + b, (batch, tokens, heads, depth)) for w, b in layers)
        q, k, v = (xp.permute_dims(each, (0, 2, 1, 3)) for each in split)
        return softmax(xp, q @ k.mT / 32 + mask) @ v

    arrays = random(batch, tokens, size, dtype=dtype), random(batch, 1, 1, tokens, dtype=dtype)
    return function, *arrays


def two_inputs(xp, x, y):
    return xp.tanh((x @ random(24, 64) + y @ random(40, 64)) / 32)


def gates(xp, x, y):
    both = two_inputs(xp, x, y)
    return both[:, :32] * both[:, 32:]


def causal(xp, q, k, v):
    """nn.attention has float32 weights, so only its first product is on the tensor cores."""
    if xp is mgrt:
        return mgrt.nn.attention(q, k, v, causal=True)
    return softmax(np, np.where(np.tri(q.shape[-2]), q @ k.mT / 4, -np.inf)) @ v


def side_by_side(xp, x, y):
    """A product, column sums with a barrier, and elementwise work, none of which needs another."""
    gradient, sums, waves = x.T @ y, xp.sum(y, axis=0), xp.sin(y[0, :24] * 4)
    return xp.concat([gradient, sums[None], waves[:, None] * y[:1]])


def windows(xp, x):
    return sum(xp.sum(x[n : n + 2], axis=0) for n in range(2))


# What the source must contain, the function and its arguments.
CASES = {
    "points": ("first", lambda xp, x, y: x.T * 2 + y, random(7, 33), random(7)),
    "points-repeated": ("result", lambda xp, x: x * 3 + 1, random(300_001)),
    "points-wide": ("store_vector", gated, random(1100, 4), random(4, 500)),
    "points-short-sum": ("total", total(1), random(50, 3, 7)),
    "rows-part-of-a-warp": ("shuffle", total(1), random(37, 19)),
    "rows-block": ("__syncthreads", total(1), random(3, 5001)),
    "rows-abreast": ("__syncthreads", total(0), random(301, 21)),
    "rows-abreast-wide": ("__syncthreads", total(0), random(40, 2500)),
    "rows-several-axes": ("shuffle", total((0, 2)), random(11, 5, 23)),
    "rows-int8": ("shuffle", lambda xp, x: xp.max(x, axis=1), random(5, 700, dtype=np.int8)),
    "rows-bool": ("shuffle", lambda xp, x: xp.any(x > 6, axis=1), random(9, 300)),
    "rows-float64": ("shuffle", total(1), random(5, 999, dtype=np.float64)),
    "softmax": ("shuffle", softmax, random(13, 77)),
    "softmax-columns": ("shuffle", lambda xp, x: softmax(xp, x, 1), random(3, 45, 10)),
    "norm": ("shuffle", standardise, random(6, 1000)),
    "two-passes": ("kernel2", total(None), random(70_001)),
    "two-passes-columns": ("kernel2", total(0), random(40_000, 3)),
    "two-passes-product": ("kernel2", product, random(5, 33_000), random(33_000, 6)),
    "rows-in-parts": ("kernel3", softmax, random(3, 16_411)),
    "columns-in-parts": ("kernel2", total((0, 2)), random(70, 3, 475)),
    "rows-abreast-in-parts": ("kernel2", total(0), random(4100, 11)),
    "row-values-first": ("kernel2", lambda xp, x, y: x * xp.sum(y), random(9000), random(20)),
    "skinny-one-row": ("scatter_sums<16, 1>", *layer(1, 64, 37)),
    "skinny-odd-depth": ("scatter_sums", *layer(7, 45, 19)),
    "skinny-several-warps": ("__syncthreads", *layer(9, 1100, 70)),
    "skinny-large-tile": ("scatter_sums<32, 32>", *layer(37, 128, 601)),
    "skinny-passes": ("pragma unroll 1", *layer(83, 400, 300)),
    "skinny-few-lanes": ("scatter_sums<1, 32>", *layer(40_001, 8, 9)),
    "skinny-float64": ("scatter_sums", *layer(5, 200, 11, np.float64)),
    "skinny-batched": ("scatter_sums", product, random(3, 9, 20), random(3, 20, 5)),
    "skinny-across-the-depth": (
        "load_vector<4>",
        lambda xp, a, b: a.T @ b,
        random(45, 132),
        random(45, 68),
    ),
    "matrix-vector": ("shuffle", product, random(1, 300), random(300, 50)),
    "tiled-small": ("read_tile<32>", product, random(35, 8300), random(8300, 33)),
    "tiled-medium": ("read_tile<64>", *layer(700, 21, 610)),
    "tiled-narrow": ("read_tile<32>", *layer(12_001, 19, 30)),
    "tiled-large": ("read_tile<128>", product, random(1270, 18), random(18, 1275)),
    "convolution-skinny": ("scatter_sums", convolution(10, 8, 3, stride=2), random(2, 8, 9, 11)),
    "convolution-grouped": ("scatter_sums", convolution(6, 9, 3, groups=3), random(1, 9, 7, 5)),
    "convolution-tiled": ("read_tile", convolution(60, 3, 3), random(1, 3, 80, 79)),
    "convolution-depthwise": ("total", convolution(6, 6, 5, groups=6), random(1, 6, 9, 14)),
    "half-split-depth": ("add_products", *layer(21, 384, 72, np.float16)),
    "half-odd-sizes": ("add_products", *layer(19, 45, 27, np.float16)),
    "half-long-depth": ("add_products", *layer(9, 5000, 16, np.float16)),
    "half-two-warps-across": ("add_products", *layer(120, 64, 1530, np.float16)),
    "half-tiled": ("staged_fragment<128>", *layer(1000, 40, 1020, np.float16)),
    "half-batched": ("add_products", product, half(3, 20, 50), half(3, 50, 12)),
    "half-transposed": ("add_products", lambda xp, a, b: a.T @ b, half(16, 12), half(16, 12)),
    "half-convolution": (
        "add_products",
        convolution(24, 16, 3, stride=2, dtype=np.float16),
        half(2, 16, 9, 11),
    ),
    "half-few-channels": (
        "add_products",
        convolution(64, 3, 7, dtype=np.float16),
        half(1, 3, 9, 30),
    ),
    "bfloat16": ("add_products<true>", *layer(17, 96, 40, ml_dtypes.bfloat16)),
    "prologue": ("staged", *normed_layer(13, 200, 64)),
    "prologue-private": ("staged", *normed_layer(3, 50, 32, reused=False)),
    "prologue-half": ("staged", *normed_layer(37, 128, 80, np.float16)),
    "prologue-joins-inputs": ("staged", two_inputs, random(1, 24), random(1, 40)),
    "inlined-product": ("shuffle", gates, random(1, 24), random(1, 40)),
    "side-by-side": ("part2", side_by_side, random(40, 24), random(40, 36)),
    "points-wide-windows": ("totals", windows, random(3, 140_000)),
    "attention-causal": ("staged", causal, half(3, 24, 16), half(3, 24, 16)[::-1], half(3, 24, 8)),
    "attention": ("staged", *attention(2, 11, 3, 8)),
    "attention-half": ("staged", *attention(1, 64, 2, 32, np.float16)),
    "attention-half-odd-sizes": ("staged", *attention(2, 21, 2, 12, np.float16)),
}


@pytest.fixture(autouse=True)
def gpu():
    standin.activate()


@contextmanager
def recording():
    """Collects the kernels that the back end is given to load."""
    kernels, load_image = [], backend.CudaBackend.load

    def load_and_record(self, image, rendered):
        kernels.extend(rendered)
        return load_image(self, image, rendered)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.CudaBackend, "load", load_and_record)
        yield kernels


@cache
def compiled(name):
    _, function, *arrays = CASES[name]
    ours = mgrt.compile(lambda *given: function(mgrt, *given), device="gpu0")
    with recording() as kernels:
        ours(*arrays)
    return ours, kernels


def check(ours, function, arrays):
    exact = [array.astype(np.float64) if is_float(array.dtype) else array for array in arrays]
    expected = function(np, *exact)
    scale = np.max(np.abs(np.asarray(expected, np.float64)))
    for reverse in (False, True):
        with standin.thread_order(reverse):
            result = ours(*arrays)
        assert result.shape == np.shape(expected)
        tolerance = 3 * ml_dtypes.finfo(result.dtype).eps if result.itemsize == 2 else 3e-6
        np.testing.assert_allclose(result.astype(float), expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("name", CASES)
def test_computes(name):
    _, function, *arrays = CASES[name]
    check(compiled(name)[0], function, arrays)


@pytest.mark.parametrize("name", CASES)
def test_is_chosen(name):
    sources = [f"kernel{n} {kernel.source}" for n, kernel in enumerate(compiled(name)[1], 1)]
    assert CASES[name][0] in "".join(sources)


SYMBOLIC = {
    "points": (lambda xp, x, y: x * 2 + y, lambda n, m: [(n, m), (m,)]),
    "sum": (total(None), lambda n, m: [(n * m * 9,)]),
    "row-sums": (total(1), lambda n, m: [(n, m * 70)]),
    "column-sums": (total(0), lambda n, m: [(n * 5, m)]),
    "softmax": (softmax, lambda n, m: [(n, m)]),
    "layer": (dense(48, 20), lambda n, m: [(n, 48), (n, 20)]),
    "prologue": (normed_layer(1, 64, 32)[0], lambda n, m: [(n, 64)]),
    "product": (product, lambda n, m: [(n, m * 9), (m * 9, n + 3)]),
    "convolution": (convolution(30, 4, 3, stride=2), lambda n, m: [(1, 4, n + 2, m + 2)]),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_computes_at_run_time_sizes(name):
    function, shapes = SYMBOLIC[name]
    ours = mgrt.compile(lambda *given: function(mgrt, *given), device="gpu0")
    with recording() as kernels:
        for n, m in [(4, 5), (6, 11), (67, 130), (2, 3), (33, 32)]:
            check(ours, function, [random(*shape) for shape in shapes(n, m)])
    assert "using Index = i64" in kernels[-1].source
    assert_waits_first(kernels)


def test_a_block_shares_each_of_any_number_of_long_rows():
    ours = mgrt.compile(lambda x: softmax(mgrt, x), device="gpu0")
    with recording() as kernels:
        for count in (2, 3):
            check(ours, softmax, [random(count, 9000)])
    assert kernels[-1].block_threads == 512 and "Index = i64" in kernels[-1].source


def test_a_run_time_length_chooses_between_a_warp_and_a_block_for_each_row():
    ours = mgrt.compile(lambda x: softmax(mgrt, x), device="gpu0")
    with recording() as kernels:
        for shape in [(2, 3), (9, 70), (17, 2047), (17, 2048), (3, 5001)]:
            check(ours, softmax, [random(*shape)])
    assert len(kernels) == 2
    blocks = kernels[-1].tasks
    rows, length = sorted(blocks.symbols, key=repr)
    assert [substitute(blocks, {rows: 17, length: n}) for n in (2047, 2048)] == [3, 17]


def test_tensor_cores_take_run_time_sizes():
    for m, k, n in [(20, 64, 24), (3, 45, 70), (70, 9, 2), (5, 0, 5)]:
        arrays = half(m, k), half(k, n)
        check(lambda a, b: (mgrt.asarray(a, device="gpu0") @ b).numpy(), product, arrays)


def on_tile(tile, monkeypatch):
    """Products that are small enough for the stand-in would choose another schedule."""
    monkeypatch.setattr(half_skinny, "choose", lambda *_: None)
    monkeypatch.setattr(half_tiled, "_choose", lambda *_: tile)


@pytest.mark.parametrize("tile", [*half_tiled.LARGEST, *half_tiled.TILES], ids=str)
def test_each_tile_of_half_types_computes_a_convolution(tile, monkeypatch):
    on_tile(tile, monkeypatch)
    convolve = convolution(132, 24, 3, dtype=np.float16)

    def function(xp, x, skip):
        return xp.maximum(convolve(xp, xp.permute_dims(x, (0, 3, 1, 2))) + skip, 0)

    ours = mgrt.compile(lambda *given: function(mgrt, *given), device="gpu0")
    with recording() as kernels:
        check(ours, function, [half(2, 13, 11, 24), half(2, 132, 13, 11)])
    assert f"staged_fragment<{tile.height}>" in kernels[0].source


@pytest.mark.parametrize("dtype", ["f2", pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.full)])
def test_tiles_of_half_types_take_run_time_sizes_and_any_layout(dtype, monkeypatch):
    on_tile(half_tiled.TILES[0], monkeypatch)

    def function(xp, a, b):
        return xp.tanh(a @ b / 64)

    ours = mgrt.compile(lambda *given: function(mgrt, *given), device="gpu0")
    for n, m, k, columns in [(2, 130, 70, 67), (3, 9, 200, 12), (2, 140, 5, 70), (4, 3, 64, 2)]:
        check(ours, function, [random(n, m, k, dtype=dtype), random(n, k, columns, dtype=dtype)])


def assert_waits_first(kernels):
    for kernel in kernels:
        assert "__restrict__" not in kernel.source and "using Index" in kernel.source
        for body in re.findall(r"using Index.*?^}", kernel.source, re.MULTILINE | re.DOTALL):
            # The indentation shows that no condition or loop is round the wait.
            before, _ = re.split(r"^    await_inputs\(\);$", body, flags=re.MULTILINE)
            # A part that a kernel hands over to is one of these bodies itself.
            before = re.sub(r"return MGRT_ENTRY_part\d\([\w ,()*+<>-]*\);", "", before)
            assert not re.search(r"\bbuffer\d|\breturn\b", before)


@pytest.mark.parametrize("name", CASES)
def test_touches_only_constants_before_the_wait(name):
    assert_waits_first(compiled(name)[1])


def test_a_growing_cache_needs_no_new_kernels_and_no_new_graph():
    keys, values = (mgrt.zeros((2, 40, 8), device="gpu0") for _ in range(2))

    @mgrt.compile
    def step(x, position):
        keys[:, position : position + 1], values[:, position : position + 1] = x, -x
        return mgrt.nn.attention(x, keys[:, : position + 1], values[:, : position + 1])

    words = random(2, 40, 8)
    for position in range(3):
        step(words[:, position : position + 1].copy(), position)
    calls = () if standin.activate() else ("cuGraphInstantiateWithFlags", "cuGraphLaunch")
    before = [standin.count(call) for call in calls]
    with recording() as kernels:
        for position in range(3, 40):
            result = step(words[:, position : position + 1].copy(), position)
    assert not kernels
    assert [standin.count(call) - n for call, n in zip(calls, before, strict=True)] in ([], [0, 37])
    expected = softmax(np, words[:, -1:] @ words.mT / 8**0.5) @ -words
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-5)


def test_small_independent_kernels_share_a_launch():
    ours = mgrt.compile(lambda x, y, z: (x + 1, y.T * 2, -z), device="gpu0")
    for n in (300, 5, 129):
        x, y, z = random(n), random(3, n + 1), random()
        with recording() as kernels:
            results = ours(x, y, z)
        assert len(kernels) <= 1
        assert all(map(np.array_equal, results, (x + 1, y.T * 2, -z)))


def test_a_training_step_updates_weights_beside_the_next_gradient():
    def train(device):
        shapes = [(24, 32), (32,), (32, 32), (32,), (32, 10), (10,)]
        weights = [mgrt.asarray(random(*shape) / 8, device=device) for shape in shapes]

        def loss(weights, x, target):
            for matrix, bias in zip(weights[:4:2], weights[1:4:2], strict=True):
                x = mgrt.nn.relu(x @ matrix + bias)
            return mgrt.mean((x @ weights[4] + weights[5] - target) ** 2)

        @mgrt.compile(device=device)
        def step(*batch):
            value, gradients = mgrt.value_and_grad(loss)(weights, *batch)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight -= 0.05 * gradient
            return value

        losses = []
        for reverse in (False, True, False):
            with standin.thread_order(reverse):
                losses.append(step(random(64, 24), random(64, 10)))
        return [np.array(losses), *(weight.numpy() for weight in weights)]

    with recording() as kernels:
        ours = train("gpu0")
    assert len(kernels) <= 7
    assert_waits_first(kernels)
    for result, expected in zip(ours, train("cpu"), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize(("options", "steps"), [({}, 2), ({"memory_budget": "1MiB"}, 4)])
def test_a_kernel_moves_up_beside_another_unless_memory_is_short(options, steps):
    def function(x, y):
        return (x @ x) @ x, (y @ y) @ y

    ours, arrays = mgrt.compile(function, device="gpu0", **options), (random(8, 8), random(9, 9))
    for result, expected in zip(ours(*arrays), function(*arrays), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-3)
    assert len(ours.executable(*arrays).ops) == steps


def test_a_sum_is_the_same_beside_a_product_as_alone():
    x, y = random(64, 24), random(64, 37)
    both = mgrt.compile(lambda x, y: (x.T @ y, y.sum(0)), device="gpu0")
    alone = mgrt.compile(lambda y: y.sum(0), device="gpu0")
    np.testing.assert_array_equal(both(x, y)[1], alone(y))
    assert len(both.executable(x, y).ops) == 1


def test_the_reductions_of_a_row_share_a_barrier():
    with recording() as kernels:
        mgrt.compile(lambda x, y: x.sum(1) * y.max(1), device="gpu0")(*random(2, 3, 500))
    assert [kernel.source.count("__syncthreads") for kernel in kernels] == [1]


def test_a_branch_that_is_not_taken_still_waits():
    branch = mgrt.compile(
        lambda x, w: mgrt.cond(mgrt.sum(x) > 0, lambda: x @ w, lambda: -x), device="gpu0"
    )
    x = -np.abs(random(4, 4))
    with recording() as kernels:
        np.testing.assert_array_equal(branch(x, random(4, 4)), -x)
    assert any("return;" in kernel.source for kernel in kernels)
    assert_waits_first(kernels)


def test_weights_and_bias_are_loaded_before_the_wait():
    (kernel,) = compiled("skinny-several-warps")[1]
    before, after = kernel.source.partition("using Index")[2].split("await_inputs")
    assert len(set(re.findall(r"constant\d+", before))) == 2
    assert "constant" not in after


def test_the_writer_refuses_an_early_load():
    value = load(Buffer(FLOAT32, 1), 0)
    writer = KernelWriter(Nest((), (Store(Buffer(FLOAT32, 1), 0, value),)))
    with pytest.raises(AssertionError, match="before the wait"):
        writer.value(value)


@pytest.mark.parametrize("capability", [80, 90, max(nvrtc.nvrtcGetSupportedArchs()[1])])
def test_compiles_for_other_architectures(capability):
    names = ["points-wide", "prologue", "tiled-medium", "attention-half", "bfloat16"]
    names += ["half-tiled", "side-by-side"]
    kernels = [kernel for name in names for kernel in compiled(name)[1]]
    assert backend.compile_kernels(kernels, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_float16_arithmetic_rounds_as_numpys(name):
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    others = np.array([0, -0.0, np.inf, -np.inf, np.nan, 3, -7, 6e-8, 65504, 1.414, 0.0999], "f2")
    result = mgrt.compile(getattr(mgrt, name), device="gpu0")(every, others[:, None])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(every, others[:, None])
    np.testing.assert_array_equal(result, expected)
    assert np.array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_callers_array_may_start_anywhere(dtype):
    def function(xp, x):
        return (x @ random(64, 16, dtype=dtype) + xp.sum(x, axis=1, keepdims=True))[:, :8]

    ours, whole = mgrt.compile(lambda x: function(mgrt, x)), random(16 * 64 + 3, dtype=dtype)
    on_device = mgrt.asarray(whole, device="gpu0")
    for start in range(4):
        part = mgrt.reshape(on_device[start : start + 16 * 64], (16, 64))
        check(lambda _, part=part: ours(part).numpy(), function, [part.numpy()])


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("attention", 2),
        ("prologue-joins-inputs", 1),
        ("inlined-product", 1),
        ("attention-causal", 1),
    ],
)
def test_neighbouring_kernels_are_joined(name, steps):
    assert len(compiled(name)[1]) == steps


@pytest.mark.parametrize("shape", [(3_000_000,), (300_000, 5)])
def test_long_sums_are_blocked(shape):
    result = mgrt.sum(mgrt.asarray(np.full(shape, 0.1, np.float32), device="gpu0"), axis=0)
    np.testing.assert_allclose(result.numpy(), shape[0] * 0.1, rtol=3e-6)


def test_positions_beyond_32_bits_are_computed_in_64():
    steps = mgrt.compile(lambda x: x + mgrt.arange(2**33)[:: 2**31], device="gpu0")
    assert steps(np.ones(4, np.int64)).tolist() == [n * 2**31 + 1 for n in range(4)]


def refuse_spills(monkeypatch):
    flags = ("--ptxas-options=--warn-on-spills", "--ptxas-options=--warning-as-error")
    flags += tuple(flag for flag in backend.nvrtc.OPTIONS if flag != "--disable-warnings")
    monkeypatch.setattr(backend.nvrtc, "OPTIONS", flags)
    return flags


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 90, max(nvrtc.nvrtcGetSupportedArchs()[1])])
def test_no_kernel_spills_registers(capability, monkeypatch):
    kernels = [kernel for name in CASES for kernel in compiled(name)[1]]
    flags = refuse_spills(monkeypatch)
    backend.compile_kernels(kernels, capability)
    monkeypatch.setattr(backend, "PRELUDE", f"{backend.PRELUDE}\n#define __launch_bounds__(...)")
    monkeypatch.setattr(backend.nvrtc, "OPTIONS", (*flags, "--maxrregcount=32"))
    with pytest.raises(mgrt.DeviceError, match="are spilled"):
        backend.compile_kernels(compiled("tiled-large")[1], capability)


@pytest.mark.full
@pytest.mark.parametrize("benchmark", BENCHMARKS, ids=lambda each: each.name)
def test_no_kernel_of_a_model_spills_registers(benchmark, monkeypatch):
    try:
        model = mgrt.load(benchmark.source.fetch(), device="gpu0")
    except UnavailableError as error:
        pytest.skip(str(error))
    refuse_spills(monkeypatch)

    def stop(*_):  # which spares the stand-in compiling them for the host
        raise InterruptedError

    monkeypatch.setattr(backend.CudaBackend, "load", stop)
    with pytest.raises(InterruptedError):
        model.prepare(*benchmark.inputs())
