"""Merging matrix products with constant weights, for a device on which each costs a launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from mgrt._core.primitive import CONSTANT, Kind, cast
from mgrt._core.sizes import product
from mgrt.compiler.flow import Flow, Node
from mgrt.compiler.rewrites import apply_rewrites
from mgrt.kernel import scalar
from mgrt.kernel.estimates import typical
from mgrt.ops.primitives import elementwise
from mgrt.ops.primitives.contractions import matmul
from mgrt.ops.primitives.movement import concatenate
from mgrt.ops.primitives.views import strided_slice

FEW_ROWS = 256  # beyond this, copying the operands together costs more than a launch


def merge_products(flow: Flow) -> None:
    """The joined weights are left for constant folding to compute."""
    apply_rewrites(flow, [multiply_halves, add_products])
    _share_inputs(flow)


def multiply_halves(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """A float32 product widens half types as it loads them, so it reads those, not their casts."""
    if node.primitive is matmul and node.dtype == scalar.FLOAT32:
        node.inputs = [_narrowed(x, is_private) for x in node.inputs]
    yield from ()


def _narrowed(node: Node, is_private: Callable[[Node], bool]) -> Node:
    """The node without its widening, which may lie under views."""
    if not is_private(node) or node.dtype != scalar.FLOAT32:
        return node
    if node.kind == Kind.VIEW:
        node.inputs = [_narrowed(node.inputs[0], is_private)]
        node.dtype = node.inputs[0].dtype
    is_widening = node.primitive is cast and scalar.is_half(node.inputs[0].dtype)
    return node.inputs[0] if is_widening else node


def add_products(node: Node, is_private: Callable[[Node], bool]) -> Iterator[Node]:
    """x @ v + y @ w = [x y] @ [v; w], which adds the same terms in another order."""
    if node.primitive is not elementwise.add or typical(product(node.dims[:-1])) > FEW_ROWS:
        return
    if all(
        _is_layer(term) and is_private(term) and _setting(term) == _setting(node)
        for term in node.inputs
    ) and all(term.dims == node.dims for term in node.inputs):
        left, right = zip(*(term.inputs for term in node.inputs), strict=True)
        joined = [_joined(node, left, len(node.dims) - 1), _joined(node, right, 0)]
        node.primitive, node.inputs = matmul, joined
        yield from joined


class _Layer(NamedTuple):
    product: Node
    bias: Node | None
    result: Node  # the product, or its sum with the bias


def _share_inputs(flow: Flow) -> None:
    """x @ v + a and x @ w + b are the two parts of x @ [v w] + [a b]."""
    consumers, results = flow.consumers(), {*flow.results, *flow.kept}
    families: dict[Hashable, list[_Layer]] = {}
    cuts = 0
    for node in flow.nodes:
        cuts += node.kind == Kind.HOST
        if _is_layer(node):
            layer = _with_bias(node, [] if node in results else consumers[node])
            key = (node.inputs[0], layer.bias is None, _setting(node), cuts)
            families.setdefault(key, []).append(layer)

    def needs_kernel(node: Node) -> bool:
        """Whether elementwise work follows, which would no longer be a product's epilogue."""
        return node in results or any(
            needs_kernel(reader) if reader.kind == Kind.VIEW else reader.kind == Kind.ELEMENTWISE
            for reader in consumers[node]
        )

    before = {
        layers[0].product: _merged(layers)
        for layers in families.values()
        if 1 + sum(needs_kernel(layer.result) for layer in layers) < len(layers)
    }
    nodes = (each for node in flow.nodes for each in (*before.get(node, ()), node))
    flow.nodes = list(dict.fromkeys(nodes))
    flow.prune()


def _with_bias(node: Node, readers: list[Node]) -> _Layer:
    if len(readers) == 1 and readers[0].primitive is elementwise.add:
        (total,) = readers
        bias = total.inputs[total.inputs[0] is node]
        fits = bias.dims == node.dims[-1:] and (bias.dtype, total.dtype) == (node.dtype,) * 2
        if fits and _constant_path(bias) and _setting(total) == _setting(node):
            return _Layer(node, bias, total)
    return _Layer(node, None, node)


def _merged(layers: list[_Layer]) -> list[Node]:
    """Turn each layer's result into a slice of a merged one. Gives that and what it needs."""
    first = layers[0].product
    weights = [layer.product.inputs[1] for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias]
    nodes = [node for constant in weights + biases for node in _constant_path(constant)]
    nodes.append(_joined(first, weights, 1))
    dims = (*first.dims[:-1], nodes[-1].dims[1])
    nodes.append(first.derive(matmul, [first.inputs[0], nodes[-1]], (), dims))
    if biases:
        nodes.append(_joined(first, biases, 0))
        nodes.append(first.derive(elementwise.add, nodes[-2:], (), dims))
    offsets = accumulate((layer.result.dims[-1] for layer in layers), initial=0)
    for (_, _, result), offset in zip(layers, offsets, strict=False):
        result.primitive, result.inputs = strided_slice, [nodes[-1]]
        result.attributes = ((0,) * (len(dims) - 1) + (offset,), (1,) * len(dims), result.dims)
    return nodes


def _is_layer(node: Node) -> bool:
    """Whether a node is a product of floats with a constant matrix."""
    if node.primitive is not matmul or not scalar.is_float(node.dtype):
        return False
    x, weights = node.inputs
    is_fixed = len(weights.dims) == 2 and all(isinstance(n, int) and n for n in weights.dims)
    return is_fixed and x.dtype == weights.dtype == node.dtype and bool(_constant_path(weights))


def _constant_path(node: Node) -> list[Node]:
    """The constant and the views of it that end in a node; empty if it is no such view."""
    path = [node]
    while path[0].kind == Kind.VIEW:
        path.insert(0, path[0].inputs[0])
    return path if path[0].primitive is CONSTANT else []


def _setting(node: Node) -> Hashable:
    return node.predicate, node.device, node.dtype, node.origin and node.origin.priority


def _joined(model: Node, parts: Sequence[Node], axis: int) -> Node:
    dims = list(parts[0].dims)
    dims[axis] = sum(part.dims[axis] for part in parts)
    return model.derive(concatenate, list(parts), (axis,), tuple(dims))
