"""Local rewrites. Each edits a node in place, and yields the new nodes that it then reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mgrt._core.graph import Constant, symbols_in
from mgrt._core.primitive import CONSTANT, cast
from mgrt._core.sizes import product
from mgrt.compiler.flow import Flow, Node
from mgrt.kernel import scalar
from mgrt.kernel.functions import exponential
from mgrt.ops.primitives import elementwise
from mgrt.ops.primitives.contractions import Window, convolution, matmul
from mgrt.ops.primitives.movement import pad, take
from mgrt.ops.primitives.views import reshape, strided_slice

# Takes a node and the test of whether a node is needed by nothing but its one reader.
Rewrite = Callable[[Node, Callable[[Node], bool]], Iterator[Node]]


def apply_rewrites(flow: Flow, rewrites: list[Rewrite]) -> None:
    consumers, results = flow.consumers(), set(flow.results)

    def is_private(node: Node) -> bool:
        return len(consumers.get(node, ())) == 1 and node not in results

    nodes: list[Node] = []
    for node in flow.nodes:
        for rewrite in rewrites:
            nodes += rewrite(node, is_private)
        nodes.append(node)
    flow.nodes = nodes
    flow.prune()


def skip_idle_reshapes(flow: Flow) -> None:
    """A reshape to the shape that there is would only hide its operand from a write in place."""

    def skipped(node: Node) -> Node:
        is_idle = node.primitive is reshape and node.dims == node.inputs[0].dims
        return node.inputs[0] if is_idle else node

    flow.replace(skipped)


def single_number(node: Node) -> Any:
    """The value of a constant of one element, or None."""
    array = _constant_array(node) if product(node.dims) == 1 else None
    return None if array is None else array.reshape(())[()]


def _constant_array(node: Node) -> np.ndarray | None:
    """The elements of a constant, or of one view of it, or two."""
    views: list[Node] = []
    while len(views) < 2 and node.primitive.on_tensor and not symbols_in(node.attributes):
        views.append(node)
        (node,) = node.inputs
    if node.primitive is not CONSTANT:
        return None
    tensor = node.attributes[0].tensor
    for view in reversed(views):
        tensor = view.primitive.on_tensor(tensor, *view.attributes)
    array: np.ndarray = (Constant.sharing(tensor) if views else node.attributes[0]).array
    return array


def square_by_multiplying(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """pow(x, 2) = x * x, exactly."""
    if node.primitive is elementwise.pow and single_number(node.inputs[1]) == 2:
        node.primitive, node.inputs = elementwise.multiply, [node.inputs[0]] * 2
    yield from ()


def contract_multiply_add(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """a * b + c rounds once, if nothing else sees the product.

    A product with other readers must round for all of them: `p - max(p)` has to reach zero.
    """
    if node.primitive is elementwise.add and node.dtype in (scalar.FLOAT32, scalar.FLOAT64):
        for term, other in (node.inputs, reversed(node.inputs)):
            same_work = term.dims == node.dims and term.region == node.region
            if term.primitive is elementwise.multiply and is_private(term) and same_work:
                node.primitive, node.inputs = elementwise.multiply_add, [*term.inputs, other]
                break
    yield from ()


def multiply_bytes(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """A product widens its operands as it loads them, so it reads bytes in place of their casts."""
    if node.primitive in (matmul, convolution) and node.dtype == scalar.INT32:
        node.inputs = [x.inputs[0] if _widens_bytes(x) else x for x in node.inputs]
    yield from ()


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
    numbers = _constant_array(classes)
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
    last, zero = _number(count, wide.dtype), _number(0, table.dtype)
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


def _number(value: int, dtype: np.dtype) -> Node:
    return Node(CONSTANT, [], (Constant(np.array(value, dtype)),), (), dtype)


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


def look_up_erf(
    table_length: int, node: Node, is_private: Callable[[Node], bool]
) -> Iterator[Node]:
    """erf(x * c) + 1, as in GELU, by tables. They err by less than erf's 4 ulp may in that sum."""
    if node.primitive is not elementwise.add or node.dtype != scalar.FLOAT32:
        return
    term, one = _constant_last(node)
    is_erf = term.primitive is elementwise.erf and term.body is None
    if not is_erf or single_number(one) != 1 or not is_private(term):
        return
    x, factor = _without_factor(term.inputs[0])
    node.primitive, node.inputs = elementwise.erf, [x]
    node.body = partial(exponential.erf_plus_one, factor=factor, pieces=table_length)
    yield from ()


def _without_factor(node: Node) -> tuple[Node, float]:
    """A node as another times an ordinary positive number."""
    if node.primitive is elementwise.multiply:
        (x, other), power = _constant_last(node), 1
    elif node.primitive is elementwise.divide:
        (x, other), power = node.inputs, -1
    else:
        return node, 1.0
    number = single_number(other)
    return (x, float(number) ** power) if number and 1e-6 < number < 1e6 else (node, 1.0)


def _constant_last(node: Node) -> list[Node]:
    return sorted(node.inputs, key=lambda operand: operand.primitive is CONSTANT)


def copy_padding(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """conv(x, padding) = conv(pad(x)). The copy is cheap beside a dense convolution's sums."""
    if node.primitive is not convolution:
        return
    (x, weights), (window, groups) = node.inputs, node.attributes
    is_depthwise = groups > 1 and weights.dims[:2] == (groups, 1)
    if is_depthwise or all(amount == 0 for amount in window.before + window.after):
        return
    before, after = (0, 0, *window.before), (0, 0, *window.after)
    zero = _number(0, x.dtype)
    dims = tuple(map(sum, zip(before, x.dims, after, strict=True)))
    node.inputs = [
        replace(node.derive(pad, [x, zero], (before, after), dims), dtype=x.dtype),
        weights,
    ]
    none = (0,) * len(window.before)
    node.attributes = (Window(window.strides, window.dilations, none, none), groups)
    yield from (zero, node.inputs[0])


SIMPLIFICATIONS: list[Rewrite] = [
    square_by_multiplying,
    contract_multiply_add,
    look_up_one_hot,
    drop_idle_taps,
]
