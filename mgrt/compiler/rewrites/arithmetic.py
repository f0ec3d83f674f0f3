"""Rewrites of elementwise arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from mgrt._core.primitive import CONSTANT
from mgrt.compiler.constants import single_number
from mgrt.compiler.flow import Node
from mgrt.kernel import scalar
from mgrt.kernel.functions import exponential
from mgrt.ops.primitives import elementwise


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
