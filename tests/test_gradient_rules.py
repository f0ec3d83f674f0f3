"""The gradient of every row of the case table, against finite differences in float64."""

import zlib

import numpy as np
import pytest
from cases import CASES, is_float

import mgrt
from mgrt._core.graph import primitives
from mgrt._core.primitive import Elementwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

STEP = 1e-6


def smooth_inputs(case, n):
    """The row's inputs with every float in float64, finite, and clear of ties and integers."""
    rng = np.random.default_rng(n)
    arrays = case.arrays(n)
    for i, text in enumerate(case.inputs):
        if is_float(arrays[i].dtype):
            values = rng.standard_normal(arrays[i].shape)
            arrays[i] = np.asarray(abs(values) + 0.1 if "positive" in text else values)
    return arrays


def differentiable_rows():
    rows = {}
    for case in sorted(CASES, key=lambda case: case.full):
        floats = [text.partition("[")[0] in ("f16", "bf16", "f32", "f64") for text in case.inputs]
        # A difference cannot see through a cast to a narrower float.
        # And the standard deviation of one element has no gradient.
        singular = case.name.startswith("std,axis=()") or str(case).endswith("False-f32[]")
        if any(floats) and not case.name.startswith("astype") and not singular:
            key = case.name, *(text.partition("[")[2].split("]")[0] for text in case.inputs)
            rows.setdefault(key, case)
    return list(rows.values())


def marks(case):
    if case.full or zlib.crc32(str(case).encode()) % 5:
        return [pytest.mark.full]
    return [pytest.mark.gpu_sample] if zlib.crc32(str(case).encode()) % 64 == 0 else []


def check_against_differences(function, arrays, device="cpu"):
    """Along a random direction for each float input, with random weights on the finite results."""
    places = [i for i, array in enumerate(arrays) if is_float(array.dtype)]
    forward = mgrt.compile(function, device=device)
    result = forward(*arrays)
    if result.dtype != np.float64:
        return False
    rng = np.random.default_rng(1)
    finite = np.isfinite(result)
    weights = np.asarray(rng.standard_normal(result.shape) * finite)

    def loss(weights, *arrays):
        return mgrt.sum(function(*arrays) * weights)

    grads = mgrt.compile(mgrt.grad(loss, [i + 1 for i in places]), device=device)(weights, *arrays)
    for i, grad in zip(places, grads, strict=True):
        assert (grad.shape, grad.dtype) == (arrays[i].shape, arrays[i].dtype)
        # Outside a function's domain, its gradient is NaN as well.
        known = np.isfinite(grad) | finite.all()
        direction = rng.standard_normal(grad.shape) * known
        ends = [
            forward(*arrays[:i], np.asarray(arrays[i] + step * direction), *arrays[i + 1 :])
            for step in (STEP, -STEP)
        ]
        terms = np.where(finite, weights * (ends[0] - ends[1]) / (2 * STEP), 0)
        got = np.sum(np.where(known, grad, 0) * direction)
        assert abs(got - terms.sum()) <= 1e-5 * abs(terms).sum() + 1e-7
    return True


@pytest.mark.parametrize(
    "case", [pytest.param(c, id=str(c), marks=marks(c)) for c in differentiable_rows()]
)
def test_row(case, device):
    check_against_differences(case.function, smooth_inputs(case, 7), device)


def test_every_elementwise_primitive_that_gives_floats_has_a_gradient():
    import mgrt.nn  # noqa: F401

    def gives_floats(primitive):
        try:
            return is_float(primitive.promote(*[np.dtype("float32")] * primitive.arity)[1])
        except TypeError:
            return False

    elementwise = [each for each in primitives.values() if isinstance(each, Elementwise)]
    assert [each.name for each in elementwise if gives_floats(each) and each.vjp is None] == []


SECOND_ORDER = {
    "elementwise": (lambda x, y: mgrt.tanh(x) * y**3 / mgrt.hypot(x, y), (3, 4), (4,)),
    "matmul": (lambda a, b: a @ b, (2, 3, 4), (4, 5)),
    "prod": (lambda x: mgrt.prod(x, axis=1), (3, 4)),
    "softmax": (lambda x: mgrt.nn.softmax(mgrt.nn.layer_norm(x)), (3, 5)),
    "indexing": (lambda x: mgrt.take(x[::-2, 1:], np.array([0, 2, 0]), axis=1), (4, 5)),
    "conv": (lambda x, w: mgrt.nn.conv(x, w, stride=2, padding=1), (2, 2, 6), (3, 2, 3)),
    "max_pool": (lambda x: mgrt.nn.max_pool(x, 3, stride=2, padding=1), (1, 2, 5, 4)),
    "avg_pool": (lambda x: mgrt.nn.avg_pool(x, 2, stride=1, dilation=2), (1, 2, 7)),
}


@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_order(name, device):
    function, *shapes = SECOND_ORDER[name]
    arrays = [np.random.default_rng(i).standard_normal(shape) for i, shape in enumerate(shapes)]

    def gradient(*xs):
        grads = mgrt.grad(lambda xs: mgrt.sum(mgrt.sin(function(*xs))))(xs)
        return mgrt.concat(grads, axis=None)

    assert check_against_differences(gradient, arrays, device)
