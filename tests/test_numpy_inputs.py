"""Every way in for a NumPy array, with every kind of array."""

import warnings

import numpy as np
import pytest
from layouts import LAYOUTS
from onnx import TensorProto, helper

import mgrt
from mgrt import nn

VALUES = np.arange(6, dtype=np.float32).reshape(1, 2, 3)[:, :1].repeat(2, axis=1)


class Labelled(np.ndarray):
    pass


def _matrix(values):
    with warnings.catch_warnings(action="ignore"):
        return np.asmatrix(values[0])


KINDS = LAYOUTS | {
    "subclass": lambda values: values.view(Labelled),
    "matrix": _matrix,
    "reversed along one element": lambda values: values.copy()[::-1],
    "broadcast": lambda values: np.broadcast_to(values[:, :1], values.shape),
    "broadcast together": lambda values: np.broadcast_arrays(values[:, :1], values)[0],
}


def zeros(array):
    return mgrt.zeros(array.shape)


def written(key, value, like):
    x = zeros(like)
    x[key] = value
    return x


def added_in_place(array):
    x = zeros(array)
    x += array
    return x


def model(rank):
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [None] * rank) for n in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    return helper.make_model(graph).SerializeToString()


def in_a_graph(array):
    graph = mgrt.Graph()
    return graph.compile([graph.lift(array) + 0])()[0]


# Each gives back the elements of its argument.
PATHS = {
    "asarray": mgrt.asarray,
    "asarray, copied": lambda a: mgrt.asarray(a, copy=True),
    "asarray, converted": lambda a: mgrt.asarray(a, dtype=mgrt.float64),
    "asarray, to a queue": lambda a: mgrt.asarray(a, device="cpu0"),
    "asarray of a list": lambda a: mgrt.asarray([a])[0],
    "from_dlpack": mgrt.from_dlpack,
    "right operand": lambda a: zeros(a) + a,
    "operand in a list": lambda a: (zeros(a) + [a])[0],  # noqa: RUF005
    "in place": added_in_place,
    "elementwise": mgrt.abs,
    "fused": lambda a: mgrt.sum(a, axis=()),
    "fused, in a list": lambda a: mgrt.sum([a], axis=0),
    "concat": lambda a: mgrt.concat([a]),
    "view": lambda a: mgrt.reshape(a, a.shape),
    "nn": nn.relu,
    "assigned": lambda a: written(..., a, a),
    "assigned in a list": lambda a: written(None, [a], a),
    "assigned by index": lambda a: written(np.arange(len(a)), a, a),
    "index": lambda a: mgrt.arange(6.0)[a.astype(a.dtype.str.replace("f", "i"))],
    "add_update": lambda a: mgrt.add_update(zeros(a), a),
    "relayout": lambda a: mgrt.relayout(zeros(a), a),
    "random": lambda a: mgrt.random.default_rng(0).normal(a, 0.0),
    "argument": mgrt.compile(lambda x: x + 0),
    "nested argument": lambda a: mgrt.compile(lambda given: given["x"] + 0)({"x": a}),
    "captured": lambda a: mgrt.compile(lambda: mgrt.abs(a))(),
    "captured in a list": lambda a: mgrt.compile(lambda x: (x + [a])[0])(zeros(a)),  # noqa: RUF005
    "constant": lambda a: mgrt.constant(a),
    "gradient": lambda a: mgrt.grad(lambda x: (x * x).sum() / 2)(a),
    "scan": lambda a: mgrt.scan(lambda carry, x: (carry, x + 0), 0.0, a)[1],
    "graph": in_a_graph,
    "model": lambda a: mgrt.load(model(a.ndim))(a)[0],
    "session": lambda a: mgrt.onnx.InferenceSession(model(a.ndim)).run(None, {"x": a})[0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", PATHS)
def test_every_kind_of_array_gives_its_elements(path):
    for kind, make in KINDS.items():
        array = make(VALUES.copy())
        result = PATHS[path](array)
        found = result.numpy() if isinstance(result, mgrt.Tensor) else result
        assert type(found) is np.ndarray and np.array_equal(found, array), kind


@pytest.mark.parametrize("path", PATHS)
def test_a_masked_array_is_refused(path):
    PATHS[path](VALUES.copy())  # so that whatever is cached cannot let it through
    with pytest.raises(TypeError, match="masked array would lose its mask"):
        PATHS[path](np.ma.masked_greater(VALUES, 1))


def test_a_masked_array_is_no_destination():
    masked = np.ma.masked_greater(VALUES, 1)
    with pytest.raises(TypeError, match="masked array"):
        mgrt.compile(lambda x: x + 1)(VALUES, out=masked)
    with pytest.raises(TypeError, match="masked array"):
        mgrt.add_update(masked, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_out_takes_every_array_that_can_be_written(kind):
    out = KINDS[kind](np.zeros_like(VALUES))
    given, increment = VALUES.reshape(out.shape), mgrt.compile(lambda x: x + 1)
    if kind.startswith(("read-only", "broadcast")):
        with pytest.raises(mgrt.GraphError, match="read-only"):
            increment(given, out=out)
    else:
        assert increment(given, out=out) is out and np.array_equal(out, given + 1)
