"""The one primitive behind every collective: its shapes, its kernel and its gradients.

It is of kind HOST, so it always runs, in program order, and linking can make it native.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from mgrt import ops
from mgrt._core.errors import GraphError
from mgrt._core.graph import located
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, graph_of
from mgrt.dist import group, transport
from mgrt.kernel import Index
from mgrt.ops.custom.libraries import LibraryKernel
from mgrt.ops.custom.operators import KernelCall
from mgrt.ops.primitives.control import host_call
from mgrt.transforms.captures import constant
from mgrt.transforms.compiled import compile

# The gradient of each collective that is linear, which those that reduce are when they sum.
_TRANSPOSES = {
    "all_reduce": ("all_reduce", "sum"),
    "reduce": ("broadcast", None),
    "broadcast": ("reduce", "sum"),
    "all_gather": ("reduce_scatter", "sum"),
    "reduce_scatter": ("all_gather", None),
    "gather": ("scatter", None),
    "scatter": ("gather", None),
    "all_to_all": ("all_to_all", None),
}


@dataclass(frozen=True)
class Collective(KernelCall):
    """One exchange. `peer` is its root, or the other end of a message."""

    op: str | None = None
    peer: int = 0

    @property
    def kernel(self) -> LibraryKernel:
        return LibraryKernel(self.name, transport.kernel_address(), None)

    def __call__(self, *tensors: Tensor) -> None:
        """Reached only on a GPU node, as on a CPU node the kernel is linked."""
        from mgrt.dist import nccl

        nccl.run(self.name, self.op, self.peer, *tensors[:2])

    def apply(self, x: Any) -> Any:
        """Inserts it in the graph that is being traced, or runs it at once."""
        graph = graph_of((x,))
        return _compiled(self)(x) if graph is None else _insert(self, as_var(x, graph))


@cache
def _compiled(call: Collective) -> Any:
    return compile(partial(_insert, call))


def _insert(call: Collective, x: Var) -> Any:
    if group.size() == 1:
        _result_dims(call.name, x)
        return ops.astype(x, x.dtype)
    if call.op is not None and x.dtype.itemsize == 2 and x.dtype.kind not in "iu":
        widened: Any = ops.astype(x, "float32")  # MPI has no halves
        return ops.astype(_insert(call, widened), x.dtype)
    request = as_var(constant(transport.encode(call.name, call.op, call.peer, x.dtype)), x.graph)
    types = ((_result_dims(call.name, x), x.dtype),)
    op = x.graph.insert_unique(collective, (x.value, request.value), (call, types))
    return Var(op.outputs[0])


def _result_dims(name: str, x: Var) -> Index:
    if name in ("all_reduce", "reduce", "broadcast", "recv"):
        return x.dims
    if name == "send":
        return ()
    if not x.dims:
        raise GraphError(located(f"{name} works along the first axis, but the array has none"))
    (rows, *rest), ranks = x.dims, group.size()
    if name in ("all_gather", "gather"):
        return rows * ranks, *rest
    if not x.graph.sizes.require_equal(rows % ranks, 0):
        raise GraphError(located(f"{name} cannot share {rows} rows among {ranks} ranks"))
    return x.dims if name == "all_to_all" else (rows // ranks, *rest)


def _vjp(grad: Var, x: Var, request: Var, y: Var, call: Collective, types: Any) -> Any:
    """The gradient of the sum of all the ranks' losses."""
    if call.name == "send":
        return Collective("recv", None, call.peer).apply(x)
    if call.name == "recv":
        Collective("send", None, call.peer).apply(grad)
        return None
    transpose = Collective(*_TRANSPOSES[call.name], call.peer)
    total = transpose.apply(grad)
    if call.op in (None, "sum"):
        return total
    if call.op == "prod":  # the product of the others, as one of the factors may be zero
        factors = ops.unstack(Collective("all_gather").apply(x[None]))
        for rank, factor in enumerate(factors):
            total = total if rank == group.rank() else total * factor
        return total
    wins = x == (y if call.name == "all_reduce" else transpose.apply(y))
    winners = Collective("all_reduce", "sum").apply(ops.astype(wins, x.dtype))
    return ops.where(wins, total / winners, 0)


collective = Primitive("collective", Kind.HOST, host_call.infer, vjp=_vjp)
