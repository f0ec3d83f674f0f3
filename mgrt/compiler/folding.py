"""Constant folding. Operators run eagerly on the CPU, so they mean what they mean at run time."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from mgrt._core.constant import Constant
from mgrt._core.graph import symbols_in
from mgrt._core.limits import MAX_FOLDED_ELEMENTS, MAX_FOLDED_RATIO
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.sizes import product
from mgrt._core.tensor import Tensor
from mgrt.compiler.flow import Flow, Node
from mgrt.compiler.rewrites import apply_rewrites
from mgrt.compiler.rewrites.products import is_integer_product, multiply_bytes
from mgrt.kernel.estimates import typical
from mgrt.ops.primitives.movement import fail

# A result may have this many elements more than its operands have; past that, it is left to run.
MAX_GROWTH = 1 << 16
LEAST_POSTPONED = 1 << 10  # elements; smaller steps of a chain are not worth leaving out
MAX_DEPTH = 16


def fold_constants(flow: Flow) -> None:
    """Compute now what depends on constants alone. Views of constants stay views."""
    apply_rewrites(flow, [multiply_bytes])  # before it would widen the weights
    known: dict[Node, _Known] = {}
    consumers = flow.consumers()
    # A branch's result is the store that happens if that branch is taken, as its predicate says.
    joined = {source for node in flow.nodes if node.kind == Kind.CONTROL for source in node.inputs}
    predicates = {node.predicate for node in flow.nodes}
    held = sum(_elements(node) for node in flow.nodes if node.primitive is CONSTANT)
    budget = MAX_FOLDED_ELEMENTS + MAX_FOLDED_RATIO * held
    postponed: dict[Node, _Formula] = {}
    for node in flow.nodes:
        if node in joined or node in predicates:
            continue
        if node.primitive is CONSTANT:
            known[node] = _Known(node.attributes[0])
        elif node.inputs and all(operand in known for operand in node.inputs) and _can_fold(node):
            operands = [known[operand] for operand in node.inputs]
            if node.primitive.on_tensor is not None:
                known[node] = _Known(operands[0].source, (*operands[0].views, node))
                continue
            growth = _elements(node) - sum(x.size for x in operands)
            cost = max(map(_elements, (node, *node.inputs)))
            if growth <= MAX_GROWTH and cost <= budget:
                budget -= cost
                formula = _Formula(node, operands)
                if formula.may_wait and _has_one_reader(node, consumers):
                    known[node], postponed[node] = _Known(formula), formula
                elif _fold(node, formula):
                    known[node] = _Known(node.attributes[0])
    # Of a chain, such as one that dequantises weights, only the end is kept.
    read = {*flow.results, *flow.kept}
    for node in reversed(flow.nodes):
        if node in postponed and node in read:
            _fold(node, postponed[node])
        if node in read or node not in known:
            read.update(node.inputs)
    flow.prune()


def _elements(node: Node) -> int:
    return typical(product(node.dims))


def _can_fold(node: Node) -> bool:
    if node.kind in (Kind.CONTROL, Kind.HOST) or node.primitive is fail:
        return False
    return not symbols_in((node.dims, node.attributes))


def _has_one_reader(node: Node, consumers: dict[Node, list[Node]]) -> bool:
    """Directly, or through views."""
    while len(consumers[node]) == 1:
        (node,) = consumers[node]
        if node.primitive.on_tensor is None:
            return True
    return False


def _fold(node: Node, formula: _Formula) -> bool:
    """Makes a node a constant, unless it raises. A run that reaches it then does."""
    # The largest operand remembers the result, which so lives as long as the weights do.
    keeper = max(formula.constants, key=lambda constant: constant.array.size)
    key = formula.key(keeper)
    if key not in keeper.derived:
        try:
            keeper.derived[key] = Constant.sharing(formula.tensor)
        except IndexError:
            return False
    node.primitive, node.inputs, node.attributes = CONSTANT, [], (keeper.derived[key],)
    node.predicate = None
    return True


class _Known(NamedTuple):
    """A constant or a formula, seen through views."""

    source: Constant | _Formula
    views: tuple[Node, ...] = ()

    @property
    def size(self) -> int:
        return self.source.size if isinstance(self.source, _Formula) else self.source.array.size

    def key(self, keeper: Constant) -> Hashable:
        source = self.source
        own = source.key(keeper) if isinstance(source, _Formula) else source is keeper or source
        return own, *((view.primitive, view.attributes) for view in self.views)

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.source.tensor
        for view in self.views:
            tensor = view.primitive.on_tensor(tensor, *view.attributes)
        return tensor


class _Formula:
    """An operator on known operands, which has yet to be computed."""

    def __init__(self, node: Node, operands: list[_Known]) -> None:
        self.node, self.operands, self.size = replace(node), operands, _elements(node)
        self.constants: list[Constant] = []
        self.depth = 1
        for source, _ in operands:
            if isinstance(source, _Formula):
                self.constants += source.constants
                self.depth = max(self.depth, source.depth + 1)
            else:
                self.constants.append(source)
        self.may_wait = self.size >= LEAST_POSTPONED and self.depth < MAX_DEPTH

    def key(self, keeper: Constant) -> Hashable:
        node = self.node
        return node.primitive, node.attributes, node.dtype, *(x.key(keeper) for x in self.operands)

    @property
    def tensor(self) -> Tensor:
        node, tensors = self.node, [operand.tensor for operand in self.operands]
        if is_integer_product(node):
            tensors = [x if x.dtype == node.dtype else x.astype(node.dtype) for x in tensors]
        result: Tensor = node.primitive.apply(tuple(tensors), node.attributes)
        return result
