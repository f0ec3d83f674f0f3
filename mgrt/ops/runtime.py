"""The runtime's own operators. On Tensors each node runs its one instance of them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from mgrt._core.aliasing import may_overlap
from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.node import CompNode
from mgrt._core.tensor import Tensor
from mgrt._core.transfers import as_words, snapshot
from mgrt._core.var import Var, graph_of
from mgrt.kernel.scalar import BOOL, is_float
from mgrt.ops.arguments import Array, ArrayLike, as_array, destination, same_size
from mgrt.ops.dtypes import astype, int64, uint32, widened
from mgrt.ops.manipulation import reshape
from mgrt.ops.primitives.elementwise import equal, where
from mgrt.ops.primitives.reinterpreting import unsigned_bits
from mgrt.ops.ranges import arange
from mgrt.ops.statistics import sum as total

NUMBERS = (bool, int, float)
WORD_BYTES = 4


def add_update(
    dst: ArrayLike, delta: ArrayLike, alpha: ArrayLike = 1, beta: ArrayLike = 1, bias: ArrayLike = 0
) -> Array:
    """`dst = alpha * dst + beta * delta + bias`, in place. Returns `dst`.

    The other operands broadcast to `dst`. Where `alpha` is zero the old value is ignored, even a
    NaN.
    """
    others = (delta, alpha, beta, bias)
    dst = destination("add_update", dst, *others)
    if isinstance(dst, Tensor):
        dst.device.handle.operator(_add_update_on)(dst, *[_apart(x, dst) for x in others])
    else:
        _add_update(dst, *others)
    return dst


def _apart(operand: ArrayLike, dst: Tensor) -> ArrayLike:
    """The operand, or a copy of it if writing `dst` might change it."""
    if type(operand) in NUMBERS:
        return operand
    tensor = as_array(operand)
    assert isinstance(tensor, Tensor)
    return snapshot(tensor) if may_overlap(tensor, dst) else tensor


def _add_update(dst: Var, delta: Any, alpha: Any, beta: Any, bias: Any) -> tuple[()]:
    delta, alpha, beta, bias = (
        x if type(x) in NUMBERS else widened(as_array(x, dst.graph))
        for x in (delta, alpha, beta, bias)
    )
    new = where(equal(alpha, 0), 0, alpha * widened(dst)) + beta * delta + bias
    if dst.dtype == BOOL or (is_float(new.dtype) and not is_float(dst.dtype)):
        raise TypeError(f"add_update: dst is {dst.dtype}, which cannot hold a {new.dtype} result")
    dst._assign(astype(new, dst.dtype, copy=False))
    return ()


def _add_update_on(node: CompNode) -> Executable:
    return Executable(_add_update, node=node, symbolic=True, strided=True)


def relayout(dst: ArrayLike, src: ArrayLike) -> Array:
    """Copy the elements of `src` to `dst`, both taken in row-major order. Returns `dst`.

    They have one dtype and as many elements, but any shapes, strides and nodes.
    """
    dst = destination("relayout", dst, src)
    src = as_array(src, graph_of((dst,)))
    if src.dtype != dst.dtype:
        raise TypeError(f"relayout: dst is {dst.dtype}, but src is {src.dtype}")
    if not same_size(math.prod(dst.shape), math.prod(src.shape)):
        raise GraphError(f"relayout: {dst.shape} and {src.shape} differ in their element counts")
    if isinstance(dst, Tensor) and dst._is_contiguous:
        dst._reshaped(src.dims)._assign(src)  # so that a strided `src` is copied only once
    else:
        dst._assign(reshape(src, dst.shape))
    return dst


class Checksum(NamedTuple):
    """Python ints, or 0-d uint32 Vars in a graph."""

    sum: Any  # of (i + 1) * w[i] over the whole 32-bit words w, modulo 2**32
    last: Any  # the last four bytes, or as many as there are, as a little-endian number


def checksum(x: ArrayLike) -> Checksum:
    """A checksum of the bytes of `x` in row-major order, which is the same on every node."""
    x = as_array(x, graph_of((x,)))
    if isinstance(x, Var):
        return _checksum(unsigned_bits.apply((x,)))
    return Checksum(*map(int, x.device.handle.operator(_checksum_on)(as_words(x))))


def _checksum(bits: Array) -> Checksum:
    bits = reshape(bits, (-1,))
    size, (count,) = bits.dtype.itemsize, bits.shape
    position, low = arange(count, dtype=int64, device=graph_of((bits,))), astype(bits, uint32)
    if size == WORD_BYTES:
        terms, tail = low * (astype(position, uint32) + 1), low[-1:]
    elif size > WORD_BYTES:
        high, weight = astype(bits >> 32, uint32), astype(2 * position + 1, uint32)
        terms, tail = low * weight + high * (weight + 1), high[-1:]
    else:
        parts = WORD_BYTES // size
        shift = astype(position % parts * (8 * size), uint32)
        terms = (low * astype(position // parts + 1, uint32) << shift)[: count - count % parts]
        tail = low[-parts:] << shift[:parts]
    return Checksum(total(terms, dtype=uint32), total(tail, dtype=uint32))


def _checksum_on(node: CompNode) -> Executable:
    return Executable(_checksum, node=node, symbolic=True)
