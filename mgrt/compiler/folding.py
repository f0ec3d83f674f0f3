"""Constant folding. Operators run eagerly on the CPU, so they mean what they mean at run time."""

from __future__ import annotations

from mgrt._core.graph import Constant, symbols_in
from mgrt._core.limits import MAX_FOLDED_ELEMENTS, MAX_FOLDED_RATIO
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.sizes import product
from mgrt._core.tensor import Tensor
from mgrt.compiler.flow import Flow, Node
from mgrt.compiler.rewrites import apply_rewrites
from mgrt.compiler.rewrites.products import multiply_bytes
from mgrt.kernel.loops import typical
from mgrt.ops.primitives.movement import fail

# A result may have this many elements more than its operands have; past that, it is left to run.
MAX_GROWTH = 1 << 16


def fold_constants(flow: Flow) -> None:
    """Compute now what depends on constants alone. Views of constants stay views."""
    apply_rewrites(flow, [multiply_bytes])  # before it would widen the weights
    known: dict[Node, _Known] = {}
    # A branch's result is the store that happens if that branch is taken, as its predicate says.
    joined = {source for node in flow.nodes if node.kind == Kind.CONTROL for source in node.inputs}
    predicates = {node.predicate for node in flow.nodes}
    held = sum(_elements(node) for node in flow.nodes if node.primitive is CONSTANT)
    budget = MAX_FOLDED_ELEMENTS + MAX_FOLDED_RATIO * held
    for node in flow.nodes:
        if node in joined or node in predicates:
            continue
        if node.primitive is CONSTANT:
            known[node] = _Known(node.attributes[0])
        elif node.inputs and all(operand in known for operand in node.inputs) and _can_fold(node):
            operands = [known[operand] for operand in node.inputs]
            if node.primitive.on_tensor is not None:
                known[node] = operands[0].view(node)
                continue
            growth = _elements(node) - sum(x.source.array.size for x in operands)
            cost = max(map(_elements, (node, *node.inputs)))
            if growth <= MAX_GROWTH and cost <= budget:
                budget -= cost
                constant = _evaluate(node, operands)
                if constant is not None:
                    node.primitive, node.inputs, node.attributes = CONSTANT, [], (constant,)
                    node.predicate = None
                    known[node] = _Known(constant)
    flow.prune()


def _elements(node: Node) -> int:
    return typical(product(node.dims))


class _Known:
    """A constant, seen through views."""

    def __init__(self, source: Constant, views: tuple[Node, ...] = ()) -> None:
        self.source, self.views = source, views

    def view(self, node: Node) -> _Known:
        return _Known(self.source, (*self.views, node))

    def tensor(self) -> Tensor:
        tensor = self.source.tensor
        for node in self.views:
            tensor = node.primitive.on_tensor(tensor, *node.attributes)
        return tensor


def _can_fold(node: Node) -> bool:
    if node.kind in (Kind.CONTROL, Kind.HOST) or node.primitive is fail:
        return False
    return not symbols_in((node.dims, node.attributes))


def _evaluate(node: Node, operands: list[_Known]) -> Constant | None:
    # The largest operand remembers the result, which so lives as long as the weights do.
    keeper = max((operand.source for operand in operands), key=lambda source: source.array.size)
    key = (
        node.primitive,
        node.attributes,
        *(
            (x.source is not keeper and x.source, *((v.primitive, v.attributes) for v in x.views))
            for x in operands
        ),
    )
    if key not in keeper.derived:
        try:
            tensor = node.primitive.apply(tuple(x.tensor() for x in operands), node.attributes)
        except IndexError:
            return None  # it is raised by a run that reaches it
        keeper.derived[key] = Constant.sharing(tensor)
    result: Constant = keeper.derived[key]
    return result
