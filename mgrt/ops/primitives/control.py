"""Control flow, and steps that involve the host. `mgrt.transforms` traces the blocks."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Value
from mgrt._core.guards import Size, SizeContext, as_size
from mgrt._core.node import CompNode
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.provenance import located
from mgrt._core.sizes import Expr, symbol
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Index
from mgrt.kernel.bodies import Operand, Site
from mgrt.kernel.scalar import Scalar
from mgrt.ops.primitives.rules import Inferred


def _types(values: tuple[Value, ...]) -> list[Inferred]:
    return [(value.dims, value.dtype) for value in values]


# cond(predicate, *outer values that the blocks read; if_true, if_false): only one block runs.


def _infer_cond(sizes: SizeContext, *arguments: Any) -> list[Inferred]:
    if_true, if_false = arguments[-2:]
    for a, b in zip(if_true.results, if_false.results, strict=True):
        alike = a.dtype == b.dtype and len(a.dims) == len(b.dims)
        if not (alike and all(map(sizes.require_equal, a.dims, b.dims))):
            raise GraphError(
                f"one branch gives {a.dtype} {a.dims} where the other gives {b.dtype} {b.dims}"
            )
    return _types(if_true.results)


cond = Primitive("cond", Kind.CONTROL, _infer_cond)


# parameter(; depth, position, dims, dtype): what a loop hands its body. The depth keeps it apart
# from those of enclosing loops.


def _infer_parameter(
    sizes: SizeContext, depth: int, position: int, dims: Index, dtype: np.dtype
) -> Inferred:
    return dims, dtype


parameter = Primitive("parameter", Kind.LEAF, _infer_parameter)


def add_parameter(graph: Graph, dims: Index, dtype: np.dtype) -> Value:
    """The next parameter of the block that is being traced, which has no other operators yet."""
    depth, block = 0, graph.block
    while block is not None:
        depth, block = depth + 1, block.parent
    return graph.insert(parameter, (), (depth, len(graph.block.operators), dims, dtype))[0]


def parameters(block: Block) -> list[Value]:
    """What a loop hands its body, in order."""
    return [op.outputs[0] for op in block.operators if op.primitive is parameter]


# repeat(*carries, *outer values; body): the body maps the carries to their next values, for as
# long as the first, a 0-d bool, is true.


def _infer_repeat(sizes: SizeContext, *arguments: Any) -> list[Inferred]:
    return _types(arguments[-1].results)


repeat = Primitive("repeat", Kind.CONTROL, _infer_repeat)


# scan(*carries, *xs, *outer values; body, carry_count, xs_count, length, reverse): the body maps
# the carries and a slice of each of the xs to the next carries and a slice of each further output.


def _infer_scan(sizes: SizeContext, *arguments: Any) -> list[Inferred]:
    body, carry_count, _, length, _ = arguments[-5:]
    types = _types(body.results)
    return types[:carry_count] + [((length, *dims), dtype) for dims, dtype in types[carry_count:]]


scan = Primitive("scan", Kind.CONTROL, _infer_scan)


# host_call(*operands; function, types): calls `function(*results, *operands)` with Tensors, to
# fill a result of each (dims, dtype). They are of use only until it returns.


def _infer_host_call(sizes: SizeContext, *arguments: Any) -> list[Inferred]:
    return list(arguments[-1])


host_call = Primitive("host_call", Kind.HOST, _infer_host_call)


class Pause:
    """The base of a host call's function that suspends the run. See `actions.HostCall`."""


# transfer(x; node): a copy on another comp node, where what is computed from it runs too.


def _infer_transfer(sizes: SizeContext, x: Value, node: CompNode) -> Inferred:
    return x.dims, x.dtype


def _transfer_body(site: Site, x: Operand, node: CompNode) -> Scalar:
    return x.at(site.index)


transfer = Primitive(
    "transfer", Kind.MOVEMENT, _infer_transfer, _transfer_body, vjp=lambda grad, x, y, node: grad
)


# define_size(count; symbol): gives the symbol its value, which only a run knows.


def _infer_define_size(sizes: SizeContext, count: Value, size: Expr) -> list[Inferred]:
    if count.dims or count.dtype.kind not in "iu":
        raise GraphError(f"a size must be one integer, got {count.dtype} {count.dims}")
    return []


define_size = Primitive("define_size", Kind.HOST, _infer_define_size)


def new_symbol(sizes: SizeContext, name: str | None = None) -> Expr:
    """A size that no argument gives, and so has no hint."""
    size = symbol(name or f"size{len(sizes.symbols)}")
    if size not in sizes.symbols:
        sizes.symbols.append(size)
    return size


def dynamic_size(count: Any) -> int | Size:
    """A 0-d integer array as a size. In a graph, its value is read when the run reaches it."""
    graph = graph_of((count,))
    if graph is None:
        return _checked(operator.index(count))
    var: Var = as_var(count, graph)
    if var._size is not None:
        return as_size(var)
    if var.constant is not None:
        return _checked(operator.index(var.constant.array[()]))
    size = new_symbol(graph.sizes, f"count{var.id}")
    graph.insert(define_size, (var.value,), (size,))
    wrapped: Size = graph.sizes.wrap(size)
    return wrapped


def _checked(count: int) -> int:
    if count < 0:
        raise GraphError(located(f"a size cannot be negative, got {count}"))
    return count
