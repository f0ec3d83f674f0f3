"""A few functions of each family, for `bench.functions`, and what the peers do in their place."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mgrt
from mgrt import nn

Function = Callable[..., Any]


class Case(NamedTuple):
    """Each function takes its library's namespace, and then the arrays."""

    name: str
    inputs: str  # keys of `make_inputs`
    function: Function
    in_torch: Function | None = None  # None: the same function, as for `in_numpy`
    in_numpy: Function | None = None
    comparable: bool = True  # whether every contestant has the same answer
    compiles: bool = True  # false if it copies nothing eagerly, where a compiled result is a copy
    ndarrays: int = 0  # how many of the first inputs stay NumPy arrays for every contestant


def make_inputs(size: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    rows = 10 ** (round(math.log10(size)) // 2)
    x, y = rng.standard_normal((2, size), np.float32)
    return {
        "x": x,
        "y": y,
        "double": x.astype(np.float64),
        "matrix": x.reshape(rows, -1),
        "row": y[: size // rows],
        "weights": rng.standard_normal((size // rows, 16), np.float32),
        "signal": x.reshape(1, 2, -1),
        "filters": rng.standard_normal((4, 2, 3), np.float32),
        "steps": x.reshape(-1, 1, min(size // rows, 100))[:100],
        "gates": rng.standard_normal((32, min(size // rows, 100)), np.float32) / 10,
        "feedback": rng.standard_normal((32, 8), np.float32) / 10,
        "table": np.sort(y[:1000]),
        "sorted": np.sort(x),
        "mask": y > 0,
        "indices": rng.permutation(size),
        "columns": rng.integers(size // rows, size=(rows, size // rows)),
        "classes": rng.integers(size // rows, size=rows),
        "counts": rng.integers(3, size=size),
        "labels": rng.integers(1000, size=size, dtype=np.int32),
    }


def _written(xp: Any, x: Any, key: Any, value: Any) -> Any:
    x[key] = value
    return x[:1]


def _zeros_written(xp: Any, x: Any) -> Any:
    """NumPy's large zeros are pages that the system clears only at the first write."""
    zeros = xp.zeros(x.shape, dtype=x.dtype)
    zeros += x
    return zeros


def _interpolated(xp: Any, x: Any, table: Any) -> Any:
    return xp.interp(x, table, table * table)


def _torch_interpolated(torch: Any, x: Any, table: Any) -> Any:
    values, after = table * table, torch.searchsorted(table, x).clamp(1, len(table) - 1)
    share = (x - table[after - 1]) / (table[after] - table[after - 1])
    return values[after - 1].lerp(values[after], share.clamp(0, 1))


def _new_shapes(name: str, function: Function) -> Case:
    """Each call has another small array, of more shapes than any cache holds, at every size."""
    arrays = {}

    def call(xp: Any, _: Any) -> Any:
        if xp not in arrays:
            shapes = itertools.product(range(2, 10), range(2, 26), range(2, 26))
            made = [xp.ones(shape, dtype=xp.float32) for shape in shapes]
            for array in made:  # which compiles for each class of shapes
                function(xp, array)
            arrays[xp] = itertools.cycle(made)
        return function(xp, next(arrays[xp]))

    return Case(f"{name}, never the same shape", "row", call, comparable=False, compiles=False)


def _view(name: str, inputs: str, function: Function, in_torch: Function | None = None) -> Case:
    return Case(name, inputs, function, in_torch, compiles=False)


def _draw(method: str, in_torch: Function, *parameters: Any) -> Case:
    methods = {xp: getattr(xp.random.default_rng(0), method) for xp in (mgrt, np)}

    def draw(xp: Any, x: Any) -> Any:
        return methods[xp](*parameters, x.shape)

    return Case(f"random.{method}", "x", draw, in_torch, comparable=False)


ARRAY_FUNCTIONS = [
    Case("zeros", "x", lambda xp, x: xp.zeros(x.shape, dtype=x.dtype)),
    Case("zeros, then written", "x", _zeros_written),
    Case("full", "x", lambda xp, x: xp.full(x.shape, 2.5, dtype=x.dtype)),
    Case("ones_like", "x", lambda xp, x: xp.ones_like(x)),
    Case("empty_like", "x", lambda xp, x: xp.empty_like(x), comparable=False, compiles=False),
    Case("asarray", "x", lambda xp, x: xp.asarray(x), compiles=False, ndarrays=1),
    Case("asarray of a list", "row", lambda xp, _: xp.asarray([1, 2, 3]), compiles=False),
    Case("arange", "x", lambda xp, x: xp.arange(x.shape[0])),
    Case("linspace", "x", lambda xp, x: xp.linspace(0.0, 1.0, x.shape[0])),
    Case("eye", "matrix", lambda xp, x: xp.eye(*x.shape)),
    Case("tril", "matrix", lambda xp, x: xp.tril(x)),
    Case("meshgrid", "row", lambda xp, x: xp.meshgrid(x, x, indexing="ij")),
    Case("astype", "x", lambda xp, x: x.astype(xp.float64), lambda t, x: x.double()),
    _view("can_cast", "x", lambda xp, x: xp.can_cast(x.dtype, xp.float64)),
    Case("add", "x y", lambda xp, x, y: x + y),
    Case("add, broadcast", "matrix row", lambda xp, x, y: x + y),
    Case(
        "add, to an ndarray",
        "x y",
        lambda xp, x, y: x + y,
        lambda t, x, y: t.from_numpy(x) + y,
        ndarrays=1,
    ),
    _new_shapes("add, broadcast", lambda xp, x: x + x[0]),
    _new_shapes("concat", lambda xp, x: xp.concat((x, x))),
    _new_shapes("sum", lambda xp, x: x.sum(0)),
    Case("times a number", "x", lambda xp, x: x * 0.5),
    Case("floor_divide", "labels", lambda xp, x: x // 7),
    Case("clip", "x", lambda xp, x: xp.clip(x, -1, 1)),
    Case("where", "mask x y", lambda xp, mask, x, y: xp.where(mask, x, y)),
    Case("floor", "x", lambda xp, x: xp.floor(x)),
    Case("isclose", "x y", lambda xp, x, y: xp.isclose(x, y)),
    Case("nan_to_num", "x", lambda xp, x: xp.nan_to_num(x)),
    Case("nextafter", "x y", lambda xp, x, y: xp.nextafter(x, y)),
    Case("less", "x y", lambda xp, x, y: x < y),
    Case("bitwise_xor", "labels", lambda xp, x: x ^ x),
    Case("exp", "x", lambda xp, x: xp.exp(x)),
    Case("exp, float64", "double", lambda xp, x: xp.exp(x)),
    Case("sin", "x", lambda xp, x: xp.sin(x)),
    Case("matmul", "matrix weights", lambda xp, x, w: x @ w),
    Case("vecdot", "x y", lambda xp, x, y: xp.vecdot(x, y), lambda t, x, y: x @ y),
    Case("einsum", "matrix matrix", lambda xp, a, b: xp.einsum("ij,ij->i", a, b)),
    Case("outer", "row", lambda xp, x: xp.outer(x, x)),
    Case("diag", "row", lambda xp, x: xp.diag(x)),
    Case("trace", "matrix", lambda xp, x: xp.trace(x)),
    _view("moveaxis", "matrix", lambda xp, x: xp.moveaxis(x, 0, 1)),
    _view("expand_dims", "x", lambda xp, x: xp.expand_dims(x, 0), lambda t, x: x.unsqueeze(0)),
    _view("broadcast_to", "x", lambda xp, x: xp.broadcast_to(x, (1, *x.shape))),
    _view("split", "x", lambda xp, x: xp.split(x, 2), lambda t, x: x.chunk(2)),
    Case("transposed copy", "signal", lambda xp, x: x[0].T.reshape(-1)),
    Case("concat", "x y", lambda xp, x, y: xp.concat((x, y))),
    Case("stack", "x y", lambda xp, x, y: xp.stack([x, y])),
    Case("roll", "x", lambda xp, x: xp.roll(x, 3)),
    Case("tile", "x", lambda xp, x: xp.tile(x, (2,))),
    Case("repeat", "x", lambda xp, x: xp.repeat(x, 2), lambda t, x: x.repeat_interleave(2)),
    Case(
        "repeat, by counts",
        "x counts",
        lambda xp, x, n: xp.repeat(x, n),
        lambda t, x, n: x.repeat_interleave(n),
    ),
    Case("pad", "x", lambda xp, x: xp.pad(x, 2), lambda t, x: t.nn.functional.pad(x, (2, 2))),
    Case(
        "take_along_axis",
        "matrix columns",
        lambda xp, x, i: xp.take_along_axis(x, i, axis=1),
        lambda t, x, i: x.gather(1, i),
    ),
    Case("sum", "x", lambda xp, x: x.sum()),
    Case("sum, float64", "double", lambda xp, x: x.sum()),
    Case("sum, leading axis", "matrix", lambda xp, x: x.sum(0)),
    Case("max", "x", lambda xp, x: x.max()),
    Case("argmax", "x", lambda xp, x: x.argmax()),
    Case("count_nonzero", "mask", lambda xp, x: xp.count_nonzero(x)),
    Case("var", "matrix", lambda xp, x: xp.var(x, axis=-1, correction=0)),
    Case(
        "vector_norm",
        "x",
        lambda xp, x: xp.vector_norm(x),
        lambda t, x: t.linalg.vector_norm(x),
        lambda xp, x: xp.linalg.norm(x),
    ),
    Case("quantile", "x", lambda xp, x: xp.quantile(x, 0.25)),
    Case("bincount", "labels", lambda xp, x: xp.bincount(x)),
    Case("histogram", "x", lambda xp, x: xp.histogram(x, 10)[0]),
    Case(
        "convolve",
        "x",
        lambda xp, x: xp.convolve(x, x[:5], "valid"),
        lambda t, x: t.conv1d(x[None], x[None, None, :5].flip(2)),
    ),
    Case("interp", "x table", _interpolated, _torch_interpolated),
    Case("interp, at sorted points", "sorted table", _interpolated, _torch_interpolated),
    Case("cumulative_sum", "double", lambda xp, x: xp.cumulative_sum(x), lambda t, x: x.cumsum(0)),
    Case(
        "cumulative_sum, leading axis",
        "matrix",
        lambda xp, x: xp.cumulative_sum(x, axis=0),
        lambda t, x: x.cumsum(0),
    ),
    Case("diff", "x", lambda xp, x: xp.diff(x)),
    Case("sort", "x", lambda xp, x: xp.sort(x), lambda t, x: x.sort().values),
    Case("argsort, rows", "matrix", lambda xp, x: xp.argsort(x, stable=True)),
    Case(
        "top_k",
        "x",
        lambda xp, x: xp.top_k(x, 5)[0],
        lambda t, x: x.topk(5)[0],
        lambda xp, x: xp.sort(xp.partition(x, -5)[-5:])[::-1],
    ),
    Case("searchsorted", "table x", lambda xp, table, x: xp.searchsorted(table, x)),
    Case("isin", "x table", lambda xp, x, table: xp.isin(x, table)),
    Case("nonzero", "mask", lambda xp, mask: xp.nonzero(mask), lambda t, x: x.nonzero()[:, 0]),
    Case(
        "unique_counts",
        "labels",
        lambda xp, x: xp.unique_counts(x),
        lambda t, x: x.unique(return_counts=True),
    ),
    Case(
        "unique_inverse",
        "labels",
        lambda xp, x: xp.unique_inverse(x),
        lambda t, x: x.unique(return_inverse=True),
    ),
    Case("x[mask]", "x mask", lambda xp, x, mask: x[mask]),
    Case("x[indices]", "x indices", lambda xp, x, indices: x[indices]),
    Case("x[:, indices]", "matrix classes", lambda xp, x, indices: x[:, indices]),
    Case("x[3] = 1.0", "x", lambda xp, x: _written(xp, x, 3, 1.0)),
    Case("x[mask] = 0.0", "x mask", lambda xp, x, mask: _written(xp, x, mask, 0.0)),
    Case("x[indices] = y", "x indices y", _written),
    Case("x[few] = 0.0", "x indices", lambda xp, x, indices: _written(xp, x, indices[:4], 0.0)),
    _draw("random", lambda t, x: t.rand_like(x)),
    _draw("uniform", lambda t, x: t.rand_like(x), 0.0, 1.0),
    _draw("normal", lambda t, x: t.randn_like(x), 0.0, 1.0),
    _draw("exponential", lambda t, x: t.empty_like(x).exponential_(), 1.0),
    _draw("choice", lambda t, x: t.randint(100, x.shape), 100),
    _draw("integers", lambda t, x: t.randint(100, x.shape), 0, 100),
]


# NumPy has none of `mgrt.nn`, so these are what its users write.


def _softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _layer_norm(x: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def _lstm(x: Any, input_weights: Any, hidden_weights: Any) -> Any:
    h = c = np.zeros((1, hidden_weights.shape[1]), x.dtype)
    outputs = []
    for given in x @ input_weights.T:
        gates = (given + h @ hidden_weights.T).reshape(4, 1, -1)
        enter, keep, _, show = 1 / (1 + np.exp(-gates))
        c = keep * c + enter * np.tanh(gates[2])
        outputs.append(h := show * np.tanh(c))
    return np.stack(outputs)


def _torch_lstm(torch: Any, x: Any, input_weights: Any, hidden_weights: Any) -> Any:
    state = [x.new_zeros(1, 1, hidden_weights.shape[1])] * 2
    return torch.lstm(x, state, [input_weights, hidden_weights], False, 1, 0, False, False, False)


def _layer(name: str, inputs: str, ours: Function, in_numpy: Function, in_torch: Function) -> Case:
    """`in_torch` takes `torch.nn.functional` first."""
    return Case(
        f"nn.{name}",
        inputs,
        lambda xp, *arrays: ours(*arrays),
        lambda torch, *arrays: in_torch(torch.nn.functional, *arrays),
        lambda xp, *arrays: in_numpy(*arrays),
    )


_OURS, _NUMPY = mgrt.random.default_rng(0), np.random.default_rng(0)

LAYERS = [
    _layer("relu", "x", nn.relu, lambda x: np.maximum(x, 0), lambda f, x: f.relu(x)),
    _layer("elu", "x", nn.elu, lambda x: np.where(x > 0, x, np.expm1(x)), lambda f, x: f.elu(x)),
    _layer("softmax", "matrix", nn.softmax, _softmax, lambda f, x: f.softmax(x, -1)),
    _layer(
        "layer_norm",
        "matrix",
        nn.layer_norm,
        _layer_norm,
        lambda f, x: f.layer_norm(x, x.shape[1:]),
    ),
    _layer("linear", "matrix matrix", nn.linear, lambda x, w: x @ w.T, lambda f, *x: f.linear(*x)),
    _layer(
        "embedding",
        "classes weights",
        nn.embedding,
        lambda i, table: table[i],
        lambda f, *arrays: f.embedding(*arrays),
    ),
    _layer(
        "conv",
        "signal filters",
        nn.conv,
        lambda x, w: sum(w[..., k] @ x[..., k : x.shape[-1] - 2 + k] for k in range(3)),
        lambda f, x, w: f.conv1d(x, w),
    ),
    _layer(
        "max_pool",
        "signal",
        lambda x: nn.max_pool(x, 2, stride=1),
        lambda x: np.maximum(x[..., 1:], x[..., :-1]),
        lambda f, x: f.max_pool1d(x, 2, 1),
    ),
    _layer(
        "resize",
        "signal",
        lambda x: nn.resize(x, 2 * x.shape[-1], mode="nearest"),
        lambda x: x.repeat(2, -1),
        lambda f, x: f.interpolate(x, 2 * x.shape[-1]),
    ),
    _layer(
        "attention",
        "matrix",
        lambda x: nn.attention(x, x, x),
        lambda x: _softmax(x @ x.T * x.shape[-1] ** -0.5) @ x,
        lambda f, x: f.scaled_dot_product_attention(x, x, x),
    ),
    _layer(
        "mse_loss",
        "x y",
        nn.mse_loss,
        lambda x, y: np.square(x - y).mean(),
        lambda f, x, y: f.mse_loss(x, y),
    ),
    _layer(
        "cross_entropy",
        "matrix classes",
        nn.cross_entropy,
        lambda x, i: -np.log(_softmax(x)[np.arange(len(i)), i]).mean(),
        lambda f, x, i: f.cross_entropy(x, i),
    ),
    _layer(
        "dropout",
        "x",
        lambda x: nn.dropout(x, 0.5, _OURS),
        lambda x: x * (_NUMPY.random(x.shape, np.float32) >= 0.5) * 2,
        lambda f, x: f.dropout(x),
    )._replace(comparable=False),
    Case(
        "nn.lstm",
        "steps gates feedback",
        lambda xp, *arrays: nn.lstm(*arrays)[0],
        _torch_lstm,
        lambda xp, *arrays: _lstm(*arrays),
    ),
]

CASES = ARRAY_FUNCTIONS + LAYERS
