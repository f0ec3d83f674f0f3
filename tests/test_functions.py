"""What the case table cannot say: promotion, sharing, documented edge results and errors."""

import itertools

import numpy as np
import pytest
from cases import DTYPES

import mgrt
from mgrt import nn
from mgrt._core.primitive import Elementwise

NUMPY_DTYPES = [dtype for dtype in DTYPES.values() if dtype != mgrt.bfloat16]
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
        mgrt.clip,
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, mgrt.compile], ids=["eager", "compiled"])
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
        (lambda: mgrt.vecdot(IMAGE, WEIGHTS), "different lengths"),
        (lambda: mgrt.einsum("ij", IMAGE), "do not suit"),
        (lambda: mgrt.einsum("ijk->l", IMAGE), "no operand has"),
        (lambda: mgrt.einsum("ijk,ijk", IMAGE, WEIGHTS), "sizes 5 and 3"),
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
