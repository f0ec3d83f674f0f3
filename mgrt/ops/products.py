"""The matrix product and the dot product."""

from __future__ import annotations

from mgrt._core.errors import GraphError
from mgrt.ops import statistics
from mgrt.ops.arguments import (
    Array,
    ArrayLike,
    fused,
    promoted,
    same_size,
)
from mgrt.ops.dtypes import astype, boosted, widened
from mgrt.ops.manipulation import (
    expand_dims,
    moveaxis,
    squeeze,
)
from mgrt.ops.primitives import contractions


@fused
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """x1 @ x2. Leading axes broadcast; a vector is a row on the left and a column on the right."""
    a, b = promoted(x1, x2)
    if a.ndim == 0 or b.ndim == 0:
        raise GraphError(f"matmul needs operands with an axis, got shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    return contractions.matmul.apply((a, b))


@fused
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The dot products of the vectors along an axis. The other axes broadcast."""
    a, b = (moveaxis(x, axis, -1) for x in promoted(x1, x2))
    if not same_size(a.shape[-1], b.shape[-1]):
        raise GraphError(f"the vectors have different lengths, {a.shape[-1]} and {b.shape[-1]}")
    terms = widened(a) * widened(b)
    return astype(statistics.sum(terms, axis=-1, dtype=terms.dtype), boosted(a.dtype), copy=False)
