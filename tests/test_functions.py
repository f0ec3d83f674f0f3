"""What the case table cannot say: promotion, sharing, documented edge results and errors."""

import itertools

import numpy as np
import pytest
from cases import DTYPES

import mgrt
from mgrt import nn
from mgrt._core.primitive import Elementwise

NUMPY_DTYPES = [dtype for dtype in DTYPES.values() if dtype != mgrt.bfloat16]
BOTH_WAYS = pytest.mark.parametrize("wrap", [lambda f: f, mgrt.compile], ids=["eager", "compiled"])
UFUNCS = [
    name
    for name in mgrt.ops.__all__
    if isinstance(getattr(mgrt, name), Elementwise) and isinstance(getattr(np, name, 0), np.ufunc)
]


@pytest.mark.parametrize("name", UFUNCS)
def test_result_dtypes_are_numpys(name):
    function, ufunc = getattr(mgrt, name), getattr(np, name)
    for types in itertools.product([*NUMPY_DTYPES, int, float], repeat=ufunc.nin):
        if all(isinstance(t, type) for t in types):
            continue
        try:
            expected = ufunc.resolve_dtypes((*types, None))[-1]
        except TypeError:
            expected = types[0] if name == "positive" else None  # older NumPys refuse a bool
        if expected is None:
            with pytest.raises(TypeError):
                function.promote(*types)
        else:
            assert function.promote(*types)[1] == expected, types


@pytest.mark.parametrize(
    ("other", "expected"),
    [(1.5, "bfloat16"), ("int8", "bfloat16"), ("int16", "float32"), ("float16", "float32")],
)
def test_bfloat16_promotes_as_float16_does(other, expected):
    assert mgrt.result_type(mgrt.bfloat16, other) == expected


def test_integer_results_that_numpy_refuses(device):
    x = mgrt.asarray([1, -1, -1, 2, 0], dtype=mgrt.int32, device=device)
    y = mgrt.asarray([-5, -3, -2, -1, -1], dtype=mgrt.int32, device=device)
    assert (x**y).numpy().tolist() == [1, -1, 1, 0, 0]
    assert mgrt.reciprocal(x).numpy().tolist() == [1, -1, -1, 0, 0]


def test_default_float_governs_only_creation_without_a_dtype():
    assert mgrt.asarray([1, 2.5]).dtype == mgrt.zeros(2).dtype == mgrt.float32
    assert mgrt.asarray(np.zeros(2)).dtype == mgrt.asarray(np.float64(1)).dtype == mgrt.float64
    with mgrt.env.override(default_float="float64"):
        assert mgrt.asarray(0.1).dtype == mgrt.arange(2.0).dtype == mgrt.float64


def test_asarray_shares_unless_told_to_copy():
    source = np.zeros(3, np.float32)
    assert np.shares_memory(np.asarray(mgrt.asarray(source)), source)
    assert not np.shares_memory(np.asarray(mgrt.asarray(source, copy=True)), source)
    for given, dtype in [(source, mgrt.int8), ([1.0], None)]:
        with pytest.raises(ValueError, match=r"copy|share"):
            mgrt.asarray(given, dtype=dtype, copy=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: mgrt.tile(x, 1),
        lambda x: mgrt.repeat(x, 1),
        lambda x: mgrt.concat([x]),
        lambda x: mgrt.pad(x, 0, "edge"),
        lambda x: mgrt.astype(x, x.dtype),
        lambda x: mgrt.full(3, x),
        lambda x: mgrt.diag(mgrt.diag(x)),
        lambda x: x.flatten(),
        mgrt.clip,
        mgrt.round,
    ],
)
@BOTH_WAYS
def test_a_copy_is_a_copy_even_if_nothing_changes(function, wrap):
    def scribble(x):
        result = function(x)
        result += 1
        return result - x

    assert wrap(scribble)(mgrt.zeros(3)).numpy().tolist() == [1, 1, 1]


def test_host_arrays_join_tensors_on_their_node(device):
    x, host = mgrt.ones((2, 2), device=device), np.ones(2, np.float32)
    for result in (x @ host, mgrt.stack([host, x[0]]), mgrt.take(x, [0]), mgrt.zeros_like(x)):
        assert result.device is x.device


def test_take_raises_for_an_index_out_of_range(device):
    with pytest.raises(IndexError, match=r"-4 .* size 3"):
        mgrt.take(mgrt.ones(3, device=device), [0, -4]).numpy()


IMAGE, WEIGHTS = np.ones((1, 4, 5), np.float32), np.ones((4, 4, 3), np.float32)
VECTOR = IMAGE[0, 0]


@pytest.mark.parametrize("function", [mgrt.expand_dims, mgrt.sum, mgrt.flip, mgrt.sort])
@pytest.mark.parametrize("caught", [IndexError, mgrt.GraphError])
def test_a_missing_axis_is_also_an_index_error(function, caught):
    for call in (function, mgrt.compile(function, static_argnames="axis")):
        with pytest.raises(caught, match="axis -5 is out of range"):
            call(IMAGE, axis=-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mgrt.reshape(IMAGE, (-1, 3)), "cannot reshape"),
        (lambda: mgrt.reshape(IMAGE, (-1, -1)), "cannot reshape"),
        (lambda: mgrt.reshape(IMAGE.T, 20, copy=False), "copy=False"),
        (lambda: mgrt.sum(IMAGE, axis=3), "axis 3 is out of range"),
        (lambda: mgrt.sum(IMAGE, axis=(1, -2)), "twice"),
        (lambda: mgrt.max(IMAGE[:0]), "no elements"),
        (lambda: mgrt.squeeze(IMAGE, axis=1), "not 1"),
        (lambda: mgrt.concat([]), "no arrays"),
        (lambda: mgrt.concat([IMAGE, WEIGHTS]), "cannot join"),
        (lambda: mgrt.split(IMAGE, 3, axis=1), "equal parts"),
        (lambda: mgrt.zeros(-1), "negative"),
        (lambda: mgrt.arange(0, 5, 0), "zero"),
        (lambda: mgrt.pad(IMAGE, -1), "negative"),
        (lambda: mgrt.pad(IMAGE, 1, "mirror"), "mode"),
        (lambda: mgrt.pad(IMAGE[:0], 1, "wrap"), "empty"),
        (lambda: mgrt.matmul(IMAGE, 2.0), "axis"),
        (lambda: mgrt.asarray(IMAGE).reshape(-1, -1), "cannot reshape"),
        (lambda: mgrt.asarray(IMAGE).reshape(2**62, 4, 5), "cannot reshape"),
        (lambda: mgrt.asarray(IMAGE).transpose(0, 1, 1), "twice"),
        (lambda: mgrt.cumulative_sum(IMAGE), "name the axis"),
        (lambda: mgrt.diff(IMAGE, n=-1), "negative"),
        (lambda: mgrt.repeat(IMAGE, [1, 1, -1, 1], axis=1), "negative"),
        (lambda: mgrt.roll(IMAGE, (1, 2), axis=(0, 1, 2)), "cannot pair"),
        (lambda: mgrt.searchsorted(IMAGE, 1), "vector"),
        (lambda: mgrt.take_along_axis(IMAGE, [0]), "as many axes"),
        (lambda: mgrt.tril([1]), "two axes"),
        (lambda: mgrt.tensordot(IMAGE, WEIGHTS), "cannot contract"),
        (lambda: mgrt.tensordot(IMAGE, IMAGE, np.arange(3)), "each of the two"),
        (lambda: mgrt.vecdot(IMAGE, WEIGHTS), "different lengths"),
        (lambda: mgrt.einsum("ij", IMAGE), "do not suit"),
        (lambda: mgrt.einsum("ijk->l", IMAGE), "no operand has"),
        (lambda: mgrt.einsum("ijk,ijk", IMAGE, WEIGHTS), "sizes 5 and 3"),
        (lambda: mgrt.stack([IMAGE, WEIGHTS]), r"stack the shapes \(1, 4, 5\)"),
        (lambda: mgrt.stack([IMAGE] * 9 + [IMAGE[0]]), "cannot join"),
        (lambda: mgrt.concat([IMAGE] * 9 + [WEIGHTS]), "cannot join"),
        (lambda: mgrt.tile(IMAGE, -1), "repeats cannot be negative"),
        (lambda: mgrt.pad(IMAGE, 1, "edge", constant_values=3), "for the mode 'constant'"),
        (lambda: mgrt.pad(VECTOR, 1, constant_values=VECTOR), "a pair"),
        (lambda: mgrt.tril(IMAGE, np.arange(5)), "one number"),
        (lambda: mgrt.var(IMAGE, 0, correction=VECTOR), "one number"),
        (lambda: mgrt.arange(VECTOR[:1]), "one number"),
        (lambda: mgrt.linspace(0, 1, -1), "-1 numbers"),
        (lambda: mgrt.searchsorted(VECTOR, 1, sorter=[0, 1]), "sorter"),
        (lambda: mgrt.top_k(VECTOR, 6), "6 elements"),
        (lambda: mgrt.quantile(VECTOR, np.nan), "from 0 to 1"),
        (lambda: mgrt.bincount([1, -1]), "negative"),
        (lambda: mgrt.bincount([1, -1], length=2), "negative"),
        (lambda: mgrt.bincount([1, 2], VECTOR), "weights"),
        (lambda: mgrt.histogram(VECTOR, [0, 2, 1]), "ascend"),
        (lambda: mgrt.histogram(VECTOR * np.inf), "finite"),
        (lambda: mgrt.convolve(VECTOR, VECTOR, "circular"), "mode"),
        (lambda: mgrt.interp(0.5, VECTOR, VECTOR[1:]), "5 points, but 4"),
        (lambda: mgrt.cross(VECTOR, VECTOR), "vectors of 3"),
        (lambda: nn.layer_norm(IMAGE, VECTOR, axis=1), "trailing axes"),
        (lambda: nn.rms_norm(IMAGE, VECTOR, axis=1), "trailing axes"),
        (lambda: nn.huber_loss(IMAGE, IMAGE, delta=-1), "positive"),
        (lambda: nn.linear(IMAGE, VECTOR), r"\(outputs, inputs\)"),
        (lambda: nn.lstm(IMAGE, IMAGE[0], IMAGE[0, :, :1], np.ones((4, 1))), "bias"),
        (lambda: nn.conv(IMAGE, WEIGHTS[..., :0]), "empty window"),
        (lambda: nn.conv(IMAGE, WEIGHTS, padding="same", stride=2), "stride of 1"),
        (lambda: nn.conv(IMAGE, WEIGHTS, groups=2), "groups"),
        (lambda: nn.conv(IMAGE, WEIGHTS, stride=0), "stride"),
        (lambda: nn.conv(IMAGE, WEIGHTS, padding=(1, 1)), "padding"),
        (lambda: nn.conv(IMAGE, WEIGHTS, np.ones(1)), "bias"),
        (lambda: nn.conv_transpose(IMAGE, WEIGHTS, padding=4), "leaves nothing"),
        (lambda: nn.max_pool(IMAGE, 6), "does not fit"),
        (lambda: nn.batch_norm(IMAGE, np.ones(5), np.ones(5)), "each channel"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: nn.conv(x, w, w[0, :, 0]),
        lambda x, w: nn.avg_pool(x, 2, padding=1, count_include_pad=False),
        lambda x, w: x[0, 0] @ x[0].T,
    ],
)
def test_an_eager_function_of_several_steps_allocates_only_its_result(call):
    arrays = mgrt.asarray(IMAGE), mgrt.asarray(WEIGHTS)
    for _ in range(2):  # a node that has made many recipes keeps one only for a call that recurs
        call(*arrays)
    before = mgrt.counters()["allocations"]
    call(*arrays)
    assert mgrt.counters()["allocations"] == before + 1


def test_numbers_that_are_operands_compile_nothing_more():
    def use(x, i):
        return mgrt.stack([mgrt.take(x, i), i]).numpy().tolist()

    x = mgrt.arange(10) * 2
    use(x, 2)
    before = mgrt.counters()["compilations"]
    assert [use(x, i) for i in (3, 4)] == [[6, 3], [8, 4]]
    assert mgrt.counters()["compilations"] == before
    assert [mgrt.stack([x[0] > 0, one]).dtype for one in (True, 1)] == [mgrt.bool, mgrt.int64]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: mgrt.sum(x, 1.0), "axis is an integer, got 1.0"),
        (lambda x: mgrt.sum(x, True), "axis is an integer, got True"),
        (lambda x: mgrt.expand_dims(x, None), "axis is an integer, got None"),
        (lambda x: mgrt.pad(x, 1.5), "'float' object"),
        (lambda x: mgrt.triu(x, 0.5), "k must be an integer"),
        (lambda x: mgrt.roll(x, x[0, 0, 0]), "integer"),
        (lambda x: x[: x[0, 0, 0]], "integer"),
        (lambda x: mgrt.concat(each for each in x), "sequence"),
        (lambda x: mgrt.histogram(x, "auto"), "no rules such as 'auto'"),
        (lambda x: mgrt.mean(x, dtype=int), "floating-point"),
        (lambda x: mgrt.add_at(x.astype(int), [0], 0.5), "cannot add float64"),
        (lambda x: mgrt.put_along_axis([1.0], [0], x[0, 0, 0], 0), "not to a list"),
        (lambda x: nn.max_pool(x, 1.5), "'float' object"),
        (lambda x: nn.dropout(x, 0.5, np.random.default_rng(0)), "mgrt.random"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message, wrap):
    with pytest.raises(TypeError, match=message):
        wrap(call)(mgrt.asarray(IMAGE))


@BOTH_WAYS
@pytest.mark.parametrize("rate", [1.5, -0.5, np.nan])
def test_dropout_checks_a_rate_that_comes_at_run_time(rate, wrap):
    rng = mgrt.random.default_rng(0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        wrap(lambda x, rate: nn.dropout(x, rate, rng))(VECTOR, rate)


@BOTH_WAYS
def test_integers_are_searched_exactly_whatever_their_dtypes(wrap):
    def search(small, signed, unsigned):
        places = [mgrt.searchsorted(small, each) for each in (-1, 2, 300)]
        hits = mgrt.isin(small, -56).sum(), mgrt.isin(signed, unsigned).sum()
        return mgrt.stack([*places, *hits, mgrt.searchsorted(unsigned, signed)[0]])

    arrays = np.uint8([1, 2, 200]), np.int64([2**62 + 1]), np.uint64([2**62, 2**63])
    assert wrap(search)(*arrays).tolist() == [0, 1, 3, 0, 0, 1]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("length", [40, 1000, 1031])
def test_top_k_is_the_start_of_a_sort(length, largest):
    rng = np.random.default_rng(length)
    x = rng.integers(50, size=(3, length)).astype(np.float32)
    x[1, rng.random(length) < 0.3], x[2, :-2] = np.nan, np.nan
    values, indices = mgrt.top_k(x, 5, largest=largest)
    np.testing.assert_array_equal(indices, mgrt.argsort(x, descending=largest)[:, :5])
    np.testing.assert_array_equal(values, np.take_along_axis(x, indices.numpy(), 1))


def test_quantiles_of_infinities_of_nan_and_of_nothing():
    x = np.array([[1, np.inf, np.inf], [1, np.nan, 2], [-np.inf, 0, np.inf]])
    np.testing.assert_array_equal(mgrt.median(x, 1), [np.inf, np.nan, 0])
    np.testing.assert_array_equal(mgrt.median(x[:0], 0), [np.nan] * 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda xp: xp.interp([-np.inf, 0.5, 1, 1.5, np.nan], [0, 1, 2], [np.inf, 1, -np.inf]),
        lambda xp: xp.interp([-5, 0.5, 7], [-np.inf, 0, 1, np.inf], [0, 1, 2, 3]),
        lambda xp: xp.interp([-7, 0, 3.5, 9], [5, -1, 2], [1, 2, 4], period=-4),
        lambda xp: xp.interp(300, np.uint8([0, 9]), np.uint8([1, 2])),
        lambda xp: xp.isclose(np.uint8([44]), 300),
        lambda xp: xp.linspace([xp.asarray(np.float64(1)), 2], 5, 3),
        lambda xp: xp.sum([xp.asarray(np.float32(1)), 0.1]),
    ],
)
def test_unusual_operands_give_numpys_result(call):
    np.testing.assert_array_equal(call(mgrt), call(np), strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mgrt.histogram(np.float32([1, 1.0000001])), "too narrow"),
        (lambda: mgrt.bincount([1], minlength=-1), "minlength cannot be negative"),
        (lambda: mgrt.unravel_index(-1, (2, 3)), "cannot be negative"),
        (lambda: mgrt.interp(1, [0], [1], period=0), "period cannot be zero"),
    ],
)
def test_what_numpy_refuses_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("decimals", "expected"), [(400, 1.5), (40, 1.5), (-40, 0), (-400, 0)])
def test_rounding_to_a_place_beyond_the_dtypes_range(decimals, expected):
    assert mgrt.round(np.float32([1.5, np.inf]), decimals).tolist() == [expected, np.inf]


def test_the_largest_magnitude_among_none_is_zero():
    assert mgrt.vector_norm(np.zeros((2, 0)), axis=1, ord=np.inf).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (nn.silu, [1e8, -1e8], [1, 0]),
        (lambda x: 2 * nn.gelu(x), [3e38, -3e38], [2, 0]),
        (lambda x: 2 * nn.gelu(x, approximate=True), [1e20, -1e20, 3e38], [2, 0, 2]),
        (lambda x: 2 * nn.mish(x), [3e38, -3e38], [2, 0]),
        (mgrt.prod, [2**-100, 2**-100, 2], [2**-99, 2**-99, 0]),
        (mgrt.prod, [2**100, 2**100], [2**100, 2**100]),
        (mgrt.prod, [np.inf, 2], [2, np.inf]),
        (mgrt.median, [1, 1], [0.5, 0.5]),
        (lambda x: mgrt.interp(0.25, [0, 1], x), [0, 0], [0.75, 0.25]),
        (lambda x: mgrt.interp(x, [0, 1, 2], [0, 2, 6]), [0, 1, np.inf], [2, 4, 0]),
        (lambda x: mgrt.vector_norm(x, ord=0.5), [0, 1], [0, 1]),
        (mgrt.std, [2, 2], [0, 0]),
        (mgrt.vector_norm, [0, 0], [0, 0]),
        (lambda x: mgrt.vector_norm(x, ord=3), [0, 0], [0, 0]),
        (lambda x: nn.normalize(x, eps=2**-100), [0, 0], [2**100, 2**100]),
        (lambda x: mgrt.atan2(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: mgrt.logaddexp(x[0], x[1]), [-np.inf, -np.inf], [0.5, 0.5]),
        (mgrt.logsumexp, [3, 3, -np.inf], [0.5, 0.5, 0]),
        (lambda x: mgrt.clip(x[0], x[1], x[2]), [np.nan, 0, 1], [0, 0, 0]),
    ],
)
def test_gradients_at_kinks_and_extremes(function, x, expected):
    assert mgrt.grad(lambda x: function(x).sum())(np.float32(x)).tolist() == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda xp, x, k: xp.pad(x, (0, k), constant_values=k),
        lambda xp, x, k: xp.pad(x, np.array([k, 1]), constant_values=(k, 0.5)),
        lambda xp, x, k: xp.pad(x, xp.asarray(k), "reflect"),
        lambda xp, x, k: xp.pad(x[:3], k, "wrap"),
        lambda xp, x, k: xp.roll(x, -k),
        lambda xp, x, k: xp.repeat(x[:2], [k, 1]),
        lambda xp, x, k: xp.stack([x] * k, 1),
        lambda xp, x, k: xp.concat([x[:i] for i in range(k)]),
        lambda xp, x, k: xp.asarray([x[i] for i in range(k)]),
        lambda xp, x, k: xp.take_along_axis(x[None, :k], np.array([[1]]) if xp is np else [[1]], 1),
        lambda xp, x, k: xp.diag(x[:k], k - 9),
        lambda xp, x, k: xp.convolve(x, x[:k], "same"),
        lambda xp, x, k: xp.histogram(x, k)[0],
        lambda xp, x, k: xp.quantile(x[:33], k / 32),
    ],
)
def test_an_argument_that_a_loop_varies_compiles_nothing_more(call):
    x = np.arange(40.0)
    for k in range(13, 19):
        before = mgrt.counters()["compilations"]
        np.testing.assert_array_equal(call(mgrt, mgrt.asarray(x), k), call(np, x, k))
        assert k == 13 or mgrt.counters()["compilations"] == before


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_nan_reaches_only_the_convolutions_that_overlap_it(mode):
    graph = mgrt.Graph()
    for_any_sizes = graph.compile(
        [mgrt.convolve(*(graph.input(name, (None,), mgrt.float64) for name in "ab"), mode)]
    )
    short, long = np.arange(4.0), np.arange(15.0)
    spoiled_short, spoiled_long = short.copy(), long.copy()
    spoiled_short[1] = spoiled_long[[2, 11]] = np.nan
    for pair in [(short, long), (spoiled_short, long), (short, spoiled_long)]:
        for a, b in (pair, pair[::-1]):
            np.testing.assert_array_equal(mgrt.convolve(a, b, mode), np.convolve(a, b, mode))
            np.testing.assert_array_equal(for_any_sizes(a, b)[0], np.convolve(a, b, mode))


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_pad_takes_a_size_from_data_that_is_below_its_width(mode):
    padded = mgrt.compile(lambda x: mgrt.pad(x[x > 0], (2, 5), mode))
    for x in np.array([[-1, 2, -3], [1, 2, 3]]):
        np.testing.assert_array_equal(padded(x), np.pad(x[x > 0], (2, 5), mode))


@BOTH_WAYS
def test_a_list_of_arrays_is_an_elementwise_operand(wrap):
    def mix(x):
        x += [x[1], x[0]]
        return mgrt.maximum([x[0], 0.5], live) * [live[0], x[x > 0].shape[0]]

    live, mixed = mgrt.zeros(2), wrap(mix)
    for first, expected in [(2, np.array([6.0, 1])), (4, np.array([16.0, 1]))]:
        live[0] = first
        np.testing.assert_array_equal(mixed(mgrt.asarray([1.0, 2.0])), expected, strict=True)


def test_one_element_takes_a_value_whose_size_of_one_comes_from_data():
    @mgrt.compile
    def write(x):
        x[0] = x[x > 0]
        return x

    assert write(np.array([-1, 5])).tolist() == [5, 5]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: xp.ones(((x > 0).sum(), 2), int),
        lambda xp, x: xp.pad(x, (x.argmax(), 1)),
        lambda xp, x: xp.histogram(x[x > 0], 2)[1],
    ],
)
def test_a_size_may_come_from_data(function):
    compiled = mgrt.compile(lambda x: function(mgrt, x))
    for x in np.array([[-1, -2, -3], [1, -2, 3]]):
        np.testing.assert_array_equal(compiled(x), function(np, x), strict=True)
