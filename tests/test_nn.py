"""`mgrt.nn` against PyTorch, values and gradients; and what PyTorch cannot say."""

import numpy as np
import pytest
import references

import mgrt
from mgrt import nn
from mgrt.random import default_rng

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape)


X, OTHER, CHANNELS = normal(2, 6, 5, 4) * 3, normal(2, 6, 5, 4), abs(normal(6))
CLASSES, ODDS = _rng.integers(0, 6, (2, 5, 4)), np.exp(references.log_softmax(OTHER, 1))
KEYS, SEEN = normal(2, 3, 7, 4), _rng.random((5, 7)) < [[0], [0.6], [0.6], [0.6], [1]]


def alike(name, *arrays, **options):
    """A function that PyTorch has under the same name, with the same parameters."""
    return renamed(name, lambda f, *xs: getattr(f, name)(*xs, **options), *arrays, **options)


def renamed(name, theirs, *arrays, **options):
    def ours(*xs):
        return getattr(nn, name)(*xs, **options)

    return pytest.param(ours, theirs, arrays, id=f"{name}{options or ''}")


def resized(mode, name, **options):
    def theirs(f, x):
        return f.interpolate(x, (11, 3), mode=name, **options)

    return renamed("resize", theirs, X, size=(11, 3), mode=mode, **options)


def attended(*mask, causal=False, scale=None):
    def theirs(f, *xs):
        return f.scaled_dot_product_attention(*xs, is_causal=causal, scale=scale, enable_gqa=True)

    return renamed("attention", theirs, X, KEYS, -KEYS, *mask, causal=causal, scale=scale)


FUNCTIONS = [
    *(alike(name, X) for name in ("relu", "silu", "selu", "softplus", "softsign", "mish", "glu")),
    *(alike(name, X, alpha=0.7) for name in ("elu", "celu")),
    alike("leaky_relu", X),
    renamed(
        "conv",
        lambda f, x, w: f.conv2d(x, w, padding="same"),
        X,
        normal(2, 6, 3, 5),
        padding="same",
    ),
    alike("linear", X, normal(3, 4), normal(3)),
    renamed("hard_swish", lambda f, x: f.hardswish(x), X),
    renamed("softmax", lambda f, x: f.softmax(x, 1), X, axis=1),
    renamed("log_softmax", lambda f, x: f.log_softmax(x, -1), X),
    renamed("normalize", lambda f, x: f.normalize(x, dim=-1), X),
    renamed("rms_norm", lambda f, x, w: f.rms_norm(x, [4], w, 1e-5), X, normal(4)),
    renamed("instance_norm", lambda f, x, w: f.instance_norm(x, weight=w), X, CHANNELS),
    pytest.param(
        lambda x, w, b: nn.group_norm(x, 3, w, b),
        lambda f, x, w, b: f.group_norm(x, 3, w, b),
        (X, CHANNELS, -CHANNELS),
        id="group_norm",
    ),
    pytest.param(
        lambda t, i: nn.embedding(i, t),
        lambda f, t, i: f.embedding(i, t),
        (normal(6, 3), CLASSES),
        id="embedding",
    ),
    resized("nearest", "nearest"),
    *(resized(m, f"bi{m}", align_corners=a) for m in ("linear", "cubic") for a in (False, True)),
    attended(),
    attended(causal=True, scale=0.3),
    attended(SEEN),
    attended(np.where(SEEN, normal(5, 7), -np.inf)),
    alike("mse_loss", X, OTHER),
    alike("l1_loss", X, OTHER, reduction="sum"),
    alike("huber_loss", X, OTHER, delta=2.0, reduction="none"),
    alike("binary_cross_entropy_with_logits", X, ODDS),
    alike("kl_div", X, ODDS, reduction="sum"),
    alike("nll_loss", X, CLASSES, reduction="none"),
    alike("cross_entropy", X, CLASSES, CHANNELS, ignore_index=2),
    alike("cross_entropy", X, ODDS, CHANNELS),
    alike("cross_entropy", normal(6), np.array(4)),
]


@pytest.mark.full  # PyTorch takes seconds to import
@pytest.mark.parametrize(("ours", "theirs", "arrays"), FUNCTIONS)
def test_values_and_gradients_are_pytorchs(ours, theirs, arrays, device):
    torch = pytest.importorskip("torch")
    first, *rest = map(torch.tensor, arrays)
    expected = theirs(torch.nn.functional, first.requires_grad_(), *rest)
    expected.sin().sum().backward()
    tensors = [mgrt.asarray(x, device=device) for x in arrays]
    for function in (ours, mgrt.compile(ours)):
        np.testing.assert_allclose(function(*tensors).numpy(), expected.detach(), 1e-6, 1e-9)
    gradient = mgrt.compile(mgrt.grad(lambda *xs: mgrt.sin(ours(*xs)).sum()))(*tensors)
    np.testing.assert_allclose(gradient.numpy(), first.grad, 1e-6, 1e-9)


@pytest.mark.full
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers_are_pytorchs(kind, steps, device):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = getattr(torch.nn, kind)(4, 6, bidirectional=True, dtype=torch.float64)
    x, lengths = normal(steps, 3, 4), np.minimum([5, 2, 1], steps)
    packed, state = layer(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths))
    expected = torch.nn.utils.rnn.pad_packed_sequence(packed)[0].detach().chunk(2, -1)
    for reverse, parameters in enumerate(layer.all_weights):
        arrays = [mgrt.asarray(each.detach().numpy(), device=device) for each in parameters]
        options = {"lengths": lengths, "reverse": reverse}
        if kind == "LSTM":
            outputs, (_, last) = nn.lstm(x, *arrays[:2], arrays[2] + arrays[3], **options)
        else:
            outputs, last = nn.gru(x, *arrays, **options)
        np.testing.assert_allclose(outputs.numpy(), expected[reverse], atol=1e-12)
        final = state[1] if kind == "LSTM" else state
        np.testing.assert_allclose(last.numpy(), final[reverse].detach(), atol=1e-12)


@pytest.mark.parametrize(("layer", "gates"), [(nn.lstm, 4), (nn.gru, 3)])
def test_a_stream_of_single_steps_equals_the_whole_sequence(layer, gates, device):
    x, weights = (
        mgrt.asarray(normal(4, 2, 3), device=device),
        (normal(gates * 5, 3), normal(gates * 5, 5)),
    )
    state, outputs = None, []
    for time in range(4):
        output, state = layer(x[time : time + 1], *weights, state=state)
        outputs.append(output.numpy())
    np.testing.assert_allclose(np.concat(outputs), layer(x, *weights)[0].numpy(), atol=1e-12)


def test_a_query_that_sees_nothing_gets_zeros():
    result = nn.attention(X[0, 0], KEYS[0, 0], KEYS[0, 1], SEEN).numpy()
    assert not result[0].any()
    np.testing.assert_allclose(result[4], references.attention(X[0, 0], *KEYS[0, :2])[4])


def test_query_heads_that_the_data_counts_are_shared_or_broadcast():
    rng = np.random.default_rng(0)
    query, key = rng.normal(size=(4, 3, 5)), rng.normal(size=(2, 6, 5))
    attend = mgrt.compile(lambda query, kept: nn.attention(query[kept], key, key))
    for count in (0, 1, 2, 4):
        expected = nn.attention(query[:count], key, key)
        np.testing.assert_allclose(attend(query, np.arange(4) < count), expected, strict=True)
    with pytest.raises(mgrt.GraphError):
        attend(query, np.arange(4) < 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normalize_takes_vectors_whose_squares_are_out_of_range(dtype):
    limits = np.finfo(dtype)
    sizes = np.exp2(np.arange(limits.minexp - limits.nmant, limits.maxexp - 2.0))
    x = (sizes[:, None] * [3, -4]).astype(dtype)
    np.testing.assert_allclose(nn.normalize(x, eps=0), [[0.6, -0.8]] * len(x), 1e-6)
    np.testing.assert_allclose(nn.normalize(dtype([3e-20, 0]), eps=1e-12), [3e-8, 0], 1e-6)


def test_cross_entropy_leaves_out_ignored_targets():
    logs = references.log_softmax(X[0, 0])
    loss = nn.cross_entropy(X[0, 0], [3, -100, 0, -100, -100])
    assert loss.item() == pytest.approx(-(logs[0, 3] + logs[2, 0]) / 2)


def test_linear_resizing_keeps_a_ramp_straight():
    result = nn.resize(np.arange(3.0)[None, None], 5, align_corners=True)
    assert result.numpy().tolist() == [[[0, 0.5, 1, 1.5, 2]]]


def test_resizing_by_whole_factors_repeats_elements():
    grow = mgrt.compile(lambda x: nn.resize(x, (3 * x.shape[2], 2 * x.shape[3]), mode="nearest"))
    for x in (X, X[..., 1:, 2:]):
        np.testing.assert_array_equal(grow(x), x.repeat(3, 2).repeat(2, 3))


def test_one_hot():
    assert nn.one_hot([2, 0], 3).numpy().tolist() == [[0, 0, 1], [1, 0, 0]]


def test_dropout_keeps_the_mean():
    ones, rng = mgrt.ones(10_000), default_rng(0)
    dropped = nn.dropout(ones, 0.75, rng).numpy()
    assert set(dropped) == {0, 4} and dropped.mean() == pytest.approx(1, abs=0.05)
    assert not nn.dropout(ones, 1, rng).numpy().any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.mse_loss(np.ones((3, 1)), np.ones(3)), "shape"),
        (lambda: nn.l1_loss(X, X, reduction="average"), "reduction"),
        (lambda: nn.cross_entropy(X[0, 0, :1], [4]), "out of range"),
        (lambda: nn.cross_entropy(X[0, 0, :1], [-1]), "negative"),
        (lambda: nn.one_hot([3], 3), "out of range"),
        (lambda: nn.group_norm(X, 4), "4 groups"),
        (lambda: nn.attention(X, X[:, :4], X[:, :4]), "cannot share"),
        (lambda: nn.resize(X, (1, 2, 3)), "cannot resize"),
        (lambda: nn.dropout(X, 1.5, default_rng(0)), "rate"),
        (lambda: nn.lstm(X[0], np.ones((6, 4)), np.ones((6, 2))), r"4 \* hidden"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
