"""Dense layers, look-ups, dropout and attention."""

from __future__ import annotations

import math

from mgrt._core.dtypes import as_dtype
from mgrt._core.env import env
from mgrt._core.errors import GraphError
from mgrt._core.guards import size_max, size_min
from mgrt.kernel.scalar import is_float
from mgrt.nn.normalization import softmax
from mgrt.nn.precision import narrowed, to_working_float
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    DTypeLike,
    Length,
    as_array,
    converted,
    device_of,
    fused,
    promoted,
    same_shape,
    same_size,
    surely_at_least,
)
from mgrt.ops.dtypes import astype, float32, float64
from mgrt.ops.manipulation import broadcast_to, expand_dims, reshape, take
from mgrt.ops.primitives.checks import refusing
from mgrt.ops.primitives.elementwise import sqrt, where
from mgrt.ops.ranges import arange
from mgrt.ops.selection import flat_index
from mgrt.random import Generator


def check_bias(bias: Array | None, outputs: Length) -> None:
    if bias is not None and not same_shape(bias.shape, (outputs,)):
        raise GraphError(f"expected a bias of shape ({outputs},), got {bias.shape}")


@fused
def linear(x: ArrayLike, weights: ArrayLike, bias: ArrayLike = None) -> Array:
    """x @ weights.T + bias, with weights of the shape (outputs, inputs)."""
    x, weights = promoted(x, weights)
    if weights.ndim < 2:
        raise GraphError(f"expected weights of the shape (outputs, inputs), got {weights.shape}")
    return x @ weights.mT if bias is None else x @ weights.mT + bias


def embedding(indices: ArrayLike, table: ArrayLike) -> Array:
    """The row of `table` for each index."""
    return take(table, indices, axis=0)


@fused
def one_hot(indices: ArrayLike, count: Length, *, dtype: DTypeLike = None) -> Array:
    """A new last axis of `count` zeros, with a one at each index."""
    checked = flat_index([as_array(indices)], [count])
    hits = expand_dims(checked, -1) == arange(count, device=device_of(checked))
    return astype(hits, env.default_float if dtype is None else as_dtype(dtype))


def dropout(x: ArrayLike, rate: float, rng: Generator) -> Array:
    """`x` with each element zeroed at this rate, and the others scaled up to keep the mean."""
    if not isinstance(rng, Generator):
        raise TypeError(f"dropout takes a generator from mgrt.random.default_rng, got {rng!r}")
    x = as_array(x)
    return _dropped(x, rng.random(x.shape, float32), rate)


@fused
def _dropped(x: Array, draws: Array, rate: float) -> Array:
    wide = to_working_float(x)
    given = converted(rate, float64, device_of(x))
    wrong = ~((given >= 0) & (given <= 1))
    kept = astype(refusing(1 - given, wrong, "the rate of dropout must be from 0 to 1"), wide.dtype)
    return narrowed(where(draws < rate, 0, wide / where(kept == 0, 1, kept)), x)


def _attention(
    q: Array, k: Array, v: Array, scale: ArrayLike, mask: Array | None, causal: bool
) -> Array:
    queries, keys, values = map(to_working_float, (q, k, v))
    scores = _by_groups(queries, keys.mT) * converted(scale, queries.dtype, device_of(q))
    blocked = None
    if mask is not None:
        broadcast_to(mask, scores.shape)  # checks that it fits
        blocked = mask == -math.inf if is_float(mask.dtype) else ~mask
        scores = scores + astype(mask, scores.dtype) if is_float(mask.dtype) else scores
    if causal:
        rows, columns = (arange(x.shape[-2], device=device_of(q)) for x in (q, k))
        later = columns > rows[:, None]
        blocked = later if blocked is None else later | blocked
    if blocked is None:
        return narrowed(_by_groups(softmax(scores), values), q)
    # A query that may see nothing gets zeros, by a route on which its gradient meets no NaN.
    blind = statistics.all(blocked, axis=-1, keepdims=True) if blocked.ndim else blocked
    weights = softmax(where(blind, 0, where(blocked, -math.inf, scores)))
    return narrowed(where(blind, 0, _by_groups(weights, values)), q)


def _by_groups(a: Array, b: Array) -> Array:
    """a @ b, where each head of `b` serves a run of those of `a`."""
    if min(a.ndim, b.ndim) < 3 or 1 in (a.dims[-3], b.dims[-3]) or a.dims[-3] == b.dims[-3]:
        return a @ b
    (*batch, heads, rows, depth), shared = a.shape, size_max(b.shape[-3], 1)
    if not surely_at_least(heads, 2):  # the data may yet give one, which broadcasts
        heads = size_max(heads, shared * size_min(heads, 1))
        a = broadcast_to(a, (*batch, heads, rows, depth))
    if not same_size(heads % shared, 0):
        raise GraphError(f"{heads} heads of queries cannot share {b.shape[-3]} of keys and values")
    product = reshape(a, (*batch, shared, heads // shared * rows, depth)) @ b
    return reshape(product, (*product.shape[:-3], heads, rows, b.shape[-1]))


@fused
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike = None,
    *,
    causal: bool = False,
    scale: ArrayLike = None,
) -> Array:
    """softmax(query @ key.mT * scale + mask) @ value, on the axes (..., head, position, depth).

    A bool mask is true where a key may be seen. With `causal`, query `i` sees the keys up to `i`.
    Keys and values may have fewer heads than queries. `scale` defaults to 1 / sqrt(depth).
    """
    query, key, value = promoted(query, key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        shapes = f"{query.shape}, {key.shape} and {value.shape}"
        raise GraphError(f"attention needs the axes (..., position, depth), got {shapes}")
    if scale is None:
        scale = 1 / sqrt(converted(query.shape[-1], float64, device_of(query)))
    if mask is not None:
        mask = as_array(mask, device_of(query))
        if mask.dtype.kind in "iu":
            raise TypeError(f"a mask is bool, or floats to add to the scores; got {mask.dtype}")
    return _attention(query, key, value, scale, mask, causal)
