"""grad, value_and_grad and vjp: eagerly, compiled, on explicit graphs and through control flow."""

import gc
import weakref

import numpy as np
import pytest
from test_gradient_rules import check_against_differences

import mgrt
from mgrt import nn

X = np.array([0.5, -1.0, 2.0], np.float32)


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(got, expected, tolerance=1e-5):
    got = got.numpy() if isinstance(got, mgrt.Tensor) else got
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def cubes(x):
    return mgrt.sum(x * x * x)


def compilations(action):
    before = mgrt.counters()["compilations"]
    action()
    return mgrt.counters()["compilations"] - before


@pytest.mark.gpu_sample
def test_eager_compiled_and_explicit_agree(device):
    on_node = mgrt.grad(cubes)(mgrt.asarray(X, device=device))
    assert on_node.device == mgrt.CompNode(device)
    graph = mgrt.Graph()
    explicit = graph.compile(mgrt.grad(cubes)(graph.input("x", ("n",), mgrt.float32, device)))
    compiled = mgrt.compile(mgrt.grad(cubes), device=device)
    for got in (on_node, explicit(X)[0], compiled(X), mgrt.grad(mgrt.compile(cubes))(X)):
        assert got.dtype == np.float32
        assert_close(got, 3 * X * X)


def test_nesting_argnums_and_aux():
    def loss(scale, params, *, shift):
        return mgrt.sum(params["w"] * scale + shift), {"seen": params["w"] + 1}

    params = {"w": X, "unused": [np.ones((2, 2), np.float16)]}
    (value, aux), (of_params, of_scale) = mgrt.value_and_grad(loss, (-1, 0), has_aux=True)(
        2.0, params, shift=1
    )
    assert_close(value, 6)
    assert_close(aux["seen"], X + 1)
    assert_close(of_params["w"], [2, 2, 2])
    np.testing.assert_array_equal(of_params["unused"][0], np.zeros((2, 2), np.float16), strict=True)
    assert_close(of_scale, X.sum())


def test_each_use_of_an_array_is_apart():
    w = mgrt.asarray(X)
    assert_close(mgrt.grad(lambda x: mgrt.sum(x * w))(w), X)
    assert_close(mgrt.compile(lambda x: mgrt.grad(lambda a, b: mgrt.sum(a * b))(x, x))(X), X)
    # d/dx (x * d/dy (x + y)) is 1, and would be 2 if the two were confused.
    assert_close(mgrt.grad(lambda x: x * mgrt.grad(lambda y: x + y)(x))(1.0), 1)


def test_third_order():
    assert_close(mgrt.grad(mgrt.grad(mgrt.grad(mgrt.sin)))(0.3), -np.cos(0.3), 1e-12)


def test_stop_gradient():
    assert_close(mgrt.grad(lambda x: mgrt.sum(x * mgrt.stop_gradient({"x": x})["x"]))(X), X)
    assert_close(mgrt.stop_gradient(mgrt.asarray(X)), X)


def test_writes_are_differentiated_and_happen_once():
    calls = mgrt.zeros(())

    def loss(x):
        calls[...] += 1
        x[0] *= x[1]
        return mgrt.sum(x)

    x = X.copy()
    assert_close(mgrt.grad(loss)(x), [X[1], X[0] + 1, 1])
    assert_close(x, [X[0] * X[1], *X[1:]])
    assert calls.item() == 1


def test_through_overlapping_state():
    state = mgrt.zeros(4)
    head, tail = state[:3], state[1:]

    def loss(x):
        head[...] = x
        return mgrt.sum(tail * tail)

    assert_close(mgrt.grad(loss)(X), [0, *(2 * X[1:])])


def test_eager_calls_share_a_trace_but_are_never_stale():
    class Model:
        scale, weight = 2, mgrt.ones(3)

        def loss(self, x, squared=False):
            return mgrt.sum((x * x if squared else x) * self.weight) * self.scale

    model = Model()
    assert_close(mgrt.grad(model.loss)(X), [2, 2, 2])
    model.weight[0] = 5
    assert compilations(lambda: assert_close(mgrt.grad(model.loss)(X), [10, 2, 2])) == 0
    model.scale = 1
    assert_close(mgrt.grad(model.loss)(X), [5, 1, 1])
    assert_close(mgrt.grad(model.loss)(X, squared=True), 2 * X * [5, 1, 1])
    assert_close(mgrt.grad(lambda x, m: m.loss(x))(X, model), [5, 1, 1])


def test_eager_traces_die_with_their_function():
    captured = X.copy()

    def loss(x):
        return mgrt.sum(x * captured)

    assert_close(mgrt.grad(loss)(X), X)
    alive = weakref.ref(loss)
    del loss
    gc.collect()
    assert alive() is None and captured.flags.writeable


def test_run_time_sizes_compile_twice():
    (w,) = normal((4, 2, 3))

    def loss(x, w):
        return mgrt.mean(nn.max_pool(nn.conv(x, w, stride=2, padding=1), 2) ** 2)

    compiled = mgrt.compile(mgrt.grad(loss, (0, 1)))
    for n in (2, 3):
        compiled(*normal((n, 2, 10 + n)), w)
    (x,) = normal((7, 2, 18))
    assert compilations(lambda: compiled(x, w)) == 0
    graph = mgrt.Graph()
    inputs = graph.input("x", ("n", 2, "t"), mgrt.float64), graph.input("w", w.shape, mgrt.float64)
    explicit = graph.compile(mgrt.grad(loss, (0, 1))(*inputs))
    for got in (compiled(x, w), explicit(x, w)):
        for each, expected in zip(got, mgrt.grad(loss, (0, 1))(x, w), strict=True):
            assert_close(each, expected, 1e-12)


def test_vjp():
    def both(x, y):
        return {"product": x * y, "largest": mgrt.argmax(x)}, x + 1

    def pulled(x, y, cotangent):
        result, pullback, aux = mgrt.vjp(both, x, y, has_aux=True)
        return result["product"], aux, *pullback({"product": cotangent, "largest": 0})

    for function in (pulled, mgrt.compile(pulled)):
        for got, expected in zip(function(X, 2.0, -X), (2 * X, X + 1, -2 * X, -X @ X), strict=True):
            assert_close(got, expected)


def test_an_eager_pullback_keeps_the_values_of_its_call():
    x, w = X.copy(), mgrt.asarray(X, copy=True)
    _, pullback = mgrt.vjp(lambda x: x * x * w, x)
    x[...] = w[...] = 0
    assert_close(pullback(np.ones(3, np.float32))[0], 2 * X * X)
    with pytest.raises(mgrt.GraphError, match=r"cotangent of shape \(3,\), got \(2,\)"):
        pullback(np.ones(2, np.float32))


def branching(x, y):
    inner = mgrt.switch(mgrt.argmax(x) % 3, [mgrt.sin, lambda x: x * y, mgrt.zeros_like], x)
    return mgrt.cond(y[0] > 0, lambda: mgrt.sqrt(y[0]) * inner, lambda: inner * inner)


def recurrent(h, xs, w, reverse=False):
    def step(carry, x):
        h, count = carry
        h = mgrt.cond(count % 2 == 0, mgrt.tanh, mgrt.sin, h @ w + x)
        return (h, count + 1), h * x

    (h, _), ys = mgrt.scan(step, (h, 0), xs, reverse=reverse)
    return ys + h


def nested(h, xs):
    def row(h, xs):
        return mgrt.scan(lambda c, x: (mgrt.sin(c * x), None), h, xs)[0], h

    return mgrt.scan(row, h, xs)[1]


def gradient_of(function):
    return lambda *xs: mgrt.grad(lambda *xs: mgrt.sum(function(*xs) ** 2))(*xs)


@pytest.mark.parametrize("function", [branching, gradient_of(branching)], ids=["first", "second"])
def test_branches(function, device):
    for largest, sign in [(0, 1), (1, -1), (2, 1)]:
        x, y = normal(3, 3)
        x[largest], y[0] = 3, sign
        assert check_against_differences(function, [x, y], device)


@pytest.mark.parametrize(
    "function, shapes",
    [
        (recurrent, (3, (5, 3), (3, 3))),
        (lambda *xs: recurrent(*xs, reverse=True), (3, (4, 3), (3, 3))),
        (recurrent, (3, (0, 3), (3, 3))),
        (nested, ((), (3, 4))),
        (gradient_of(recurrent), (3, (4, 3), (3, 3))),
    ],
    ids=["forwards", "reverse", "empty", "nested", "second"],
)
def test_scan(function, shapes, device):
    assert check_against_differences(function, normal(*shapes), device)


def test_callbacks_are_not_repeated():
    seen = []

    def step(total, x):
        mgrt.debug.callback(seen.append, x)
        return total * x, None

    assert_close(mgrt.grad(lambda xs: mgrt.scan(step, xs[0], xs)[0])(X), [-2, 0.5, -0.25])
    assert len(seen) == 3


def test_gradient_operators_link_to_their_forward_ones():
    graph = mgrt.Graph()

    def loss(x):
        with graph.priority(3), graph.tracker("layer"):
            y = mgrt.tanh(x)
        return mgrt.sum(y)

    mgrt.grad(loss)(graph.input("x", (3,), mgrt.float32))
    (forward,) = (op for op in graph.operators if op.primitive.name == "tanh")
    backward = [op for op in graph.operators if op.forward is forward and op.inputs]
    assert backward and {op.priority for op in backward} == {-3}


def test_a_training_step_is_one_executable(device):
    x, w, target = normal((16, 4), (4, 2), (16, 2), dtype=np.float32)
    weight = mgrt.asarray(w, device=device, copy=True)

    @mgrt.compile
    def step(x, target):
        loss, grad = mgrt.value_and_grad(lambda w: mgrt.mean((x @ w - target) ** 2))(weight)
        mgrt.add_update(weight, grad, beta=-0.1)
        return loss

    for number in range(3):
        assert compilations(lambda: step(x, target)) == 0 or number == 0
        w = w - 0.1 * x.T @ (x @ w - target) / 16
    assert_close(weight, w)


def test_an_imported_model():
    onnx = pytest.importorskip("onnx")
    x, w = normal((5, 3), (3, 2), dtype=np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        "g (float[n, 3] x) => (float[n, 2] y) { z = MatMul(x, w) y = Tanh(z) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    slope = 1 - np.tanh(x @ w) ** 2
    frozen, trainable = mgrt.load(model), mgrt.load(model, trainable=True)
    assert_close(mgrt.grad(lambda x: mgrt.sum(frozen(x)[0]))(x), slope @ w.T)

    def loss(weights, x):
        return mgrt.sum(trainable(x)[0]) + mgrt.sum(weights["w"] ** 2)

    @mgrt.compile
    def step(x):
        mgrt.add_update(trainable.state["w"], mgrt.grad(loss)(trainable.state, x)["w"])

    expected = x.T @ slope + 2 * w
    assert_close(mgrt.grad(loss)(trainable.state, x)["w"], expected)
    step(x)
    assert_close(trainable.state["w"], w + expected)
    with pytest.raises(mgrt.GraphError, match=r"capture `model\.state`"):
        mgrt.compile(lambda weights, x: mgrt.grad(loss)(weights, x))(trainable.state, x)


TIES = np.array([[[1, 1, 0, 0, 0, -2, 3, 3]]], np.float32)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (nn.relu, lambda t, x: t.relu(x)),
        (mgrt.abs, lambda t, x: t.abs(x)),
        (mgrt.max, lambda t, x: t.amax(x)),
        (lambda x: mgrt.maximum(x, 1), lambda t, x: t.maximum(x, t.tensor(1.0))),
        (lambda x: mgrt.clip(x, 0, 1), lambda t, x: t.clamp(x, 0, 1)),
        (lambda x: mgrt.prod(x[..., 4:]), lambda t, x: t.prod(x[..., 4:])),
        (lambda x: x ** mgrt.abs(x[..., :1] - 1), lambda t, x: x ** t.abs(x[..., :1] - 1).detach()),
        (lambda x: nn.max_pool(x, 3, stride=1, padding=1), lambda t, x: t.max_pool1d(x, 3, 1, 1)),
    ],
    ids=["relu", "abs", "max", "maximum", "clip", "prod", "pow", "max_pool"],
)
def test_ties_and_corners_follow_pytorch(ours, theirs):
    torch = pytest.importorskip("torch")
    x = torch.tensor(TIES, requires_grad=True)
    theirs(torch, x).sum().backward()
    got = mgrt.grad(lambda x: mgrt.sum(ours(x)))(TIES)
    assert_close(got[..., 1:], x.grad.numpy()[..., 1:])


def test_a_network_against_pytorch(device):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    arrays = normal((3, 4, 13, 12), (20, 2, 3, 3), 20, (20, 20, 3, 3), (80, 7), dtype=np.float32)
    labels = np.array([6, 0, 2])

    def loss(x, first, bias, second, last):
        x = nn.max_pool(nn.relu(nn.conv(x, first, bias, padding=1, groups=2)), 2)
        x = nn.gelu(nn.conv(x, second, stride=2) / 30)
        return nn.cross_entropy(nn.layer_norm(mgrt.reshape(x, (3, -1))) @ last, labels)

    x, first, bias, second, last = given = [torch.tensor(a, requires_grad=True) for a in arrays]
    x = functional.max_pool2d(functional.conv2d(x, first, bias, padding=1, groups=2).relu(), 2)
    x = functional.gelu(functional.conv2d(x, second, stride=2) / 30)
    logits = functional.layer_norm(x.flatten(1), (80,)) @ last
    functional.cross_entropy(logits, torch.tensor(labels)).backward()
    grads = mgrt.compile(mgrt.grad(loss, range(5)), device=device)(*arrays)
    for got, tensor in zip(grads, given, strict=True):
        assert_close(got, tensor.grad.numpy(), 1e-4)


def doubled_until_large(x):
    return mgrt.while_loop(lambda x: x < 9, lambda x: x * 2, x)


@pytest.mark.parametrize(
    "action, error, message",
    [
        (lambda: mgrt.grad(mgrt.sin)(X), TypeError, r"0-d float, got float32 \(3,\)"),
        (lambda: mgrt.grad(cubes)(np.arange(3)), TypeError, "only floats have gradients"),
        (lambda: mgrt.grad(cubes, 1)(X), TypeError, "argnums is 1, but 1 arguments"),
        (lambda: mgrt.grad(cubes, (0, -1))(X), TypeError, "twice"),
        (lambda: mgrt.grad(cubes, has_aux=True)(X), TypeError, r"\(value, aux\)"),
        (lambda: mgrt.grad(X), TypeError, "expected a function"),
        (lambda: mgrt.grad(lambda x: x if x > 0 else -x)(1.0), mgrt.GraphError, "mgrt.cond"),
        (lambda: mgrt.grad(doubled_until_large)(1.0), mgrt.GraphError, "while_loop .* use scan"),
    ],
)
def test_mistakes_are_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_a_while_loop_may_be_off_the_path():
    assert_close(mgrt.grad(lambda x: x * doubled_until_large(mgrt.stop_gradient(x)))(1.0), 16)
