"""Rewrites of one matmul or convolution."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mgrt._core.primitive import CONSTANT, cast
from mgrt._core.sizes import product
from mgrt.compiler.constants import constant_array, number_node, single_number
from mgrt.compiler.flow import Node
from mgrt.kernel import scalar
from mgrt.ops.primitives import elementwise
from mgrt.ops.primitives.contractions import matmul
from mgrt.ops.primitives.convolution import convolution
from mgrt.ops.primitives.movement import pad, take
from mgrt.ops.primitives.views import reshape, strided_slice
from mgrt.ops.primitives.windows import Window


def multiply_bytes(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """A product widens its operands as it loads them, so it reads bytes in place of their casts."""
    if is_integer_product(node):
        node.inputs = [x.inputs[0] if _widens_bytes(x) else x for x in node.inputs]
    yield from ()


def is_integer_product(node: Node) -> bool:
    return node.primitive in (matmul, convolution) and node.dtype == scalar.INT32


def _widens_bytes(node: Node) -> bool:
    is_cast = node.primitive is cast and node.dtype == scalar.INT32
    return is_cast and node.inputs[0].dtype in ("u1", "i1")


def look_up_one_hot(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """(ids == arange(k)) @ w = w[ids], or zeros where an id is out of range, if w is finite."""
    if node.primitive is not matmul:
        return
    test, table = _as_ones_and_zeros(node.inputs[0]), node.inputs[1]
    if test is None or test.primitive is not elementwise.equal or table.primitive is not CONSTANT:
        return
    ids, classes = sorted(test.inputs, key=lambda operand: operand.dims[-1:] != (1,))
    numbers = constant_array(classes)
    count = len(table.attributes[0].array)
    if not (
        numbers is not None
        and ids.dtype.kind in "iu"
        and table.dtype == node.dtype
        and len(table.dims) == 2
        and ids.dims == (*test.dims[:-1], 1)
        and product(ids.dims) == product(node.dims[:-1])
        and classes.dims[-1:] == (count,)
        and np.array_equal(numbers.reshape(-1), np.arange(count))
        and np.isfinite(table.attributes[0].array).all()
    ):
        return
    # Unsigned, a negative id is too large as well; all of those take an added row of zeros.
    wide = replace(ids.copy(node.predicate), attributes=(scalar.UINT64,), dtype=scalar.UINT64)
    last, zero = number_node(count, wide.dtype), number_node(0, table.dtype)
    clamped = wide.derive(elementwise.minimum, [wide, last])
    rows = wide.derive(reshape, [clamped], (node.dims[:-1],), node.dims[:-1])
    longer = node.derive(pad, [table, zero], ((0, 0), (1, 0)), (count + 1, table.dims[1]))
    node.primitive, node.inputs, node.attributes = take, [longer, rows], (0,)
    yield from (wide, last, zero, clamped, rows, longer)


def _as_ones_and_zeros(node: Node) -> Node | None:
    """The node whose truth this one gives as numbers, in some shape."""
    while node.primitive is reshape:
        (node,) = node.inputs
    is_choice = node.primitive is elementwise.where
    if node.primitive is cast or (is_choice and [*map(single_number, node.inputs[1:])] == [1, 0]):
        return node.inputs[0]
    return None


def drop_idle_taps(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """A convolution does without the taps at its window's ends that only ever see padding."""
    if node.primitive is not convolution:
        return
    (x, weights), (window, groups) = node.inputs, node.attributes
    starts, extents = [0] * len(weights.dims), list(weights.dims)
    before, after = list(window.before), list(window.after)
    for axis, (step, dilation) in enumerate(zip(window.strides, window.dilations, strict=True)):
        numbers = (x.dims[axis + 2], node.dims[axis + 2], extents[axis + 2], before[axis])
        if not all(isinstance(n, int) for n in (*numbers, after[axis])):
            continue
        size, places, extent, padding = numbers
        first = max(-(-(padding - (places - 1) * step) // dilation), 0)
        last = min((size - 1 + padding) // dilation, extent - 1)
        new_before = padding - first * dilation
        new_after = after[axis] - (extent - 1 - last) * dilation
        if first <= last and new_before >= 0:
            starts[axis + 2], extents[axis + 2] = first, last - first + 1
            before[axis], after[axis] = new_before, max(new_after, 0)
    if tuple(extents) != weights.dims:
        attributes = (tuple(starts), (1,) * len(starts), tuple(extents))
        kept = node.derive(strided_slice, [weights], attributes, tuple(extents))
        node.inputs = [x, replace(kept, dtype=weights.dtype)]
        node.attributes = (window._replace(before=tuple(before), after=tuple(after)), groups)
        yield node.inputs[1]


def copy_padding(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """conv(x, padding) = conv(pad(x)). The copy is cheap beside a dense convolution's sums."""
    if node.primitive is not convolution:
        return
    (x, weights), (window, groups) = node.inputs, node.attributes
    is_depthwise = groups > 1 and weights.dims[:2] == (groups, 1)
    if is_depthwise or all(amount == 0 for amount in window.before + window.after):
        return
    before, after = (0, 0, *window.before), (0, 0, *window.after)
    zero = number_node(0, x.dtype)
    dims = tuple(map(sum, zip(before, x.dims, after, strict=True)))
    node.inputs = [
        replace(node.derive(pad, [x, zero], (before, after), dims), dtype=x.dtype),
        weights,
    ]
    none = (0,) * len(window.before)
    node.attributes = (Window(window.strides, window.dilations, none, none), groups)
    yield from (zero, node.inputs[0])
