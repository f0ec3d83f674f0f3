"""The one primitive behind every collective: its shapes, its kernels and its gradients.

It is of kind HOST, so it always runs, and in program order unless `compiler.exchanges` packs it.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from mgrt import ops
from mgrt._core.actions import Exchange, Phase
from mgrt._core.errors import GraphError
from mgrt._core.node import CompNode, Kernel
from mgrt._core.primitive import Kind, Primitive
from mgrt._core.provenance import located
from mgrt._core.var import Var, as_var, graph_of
from mgrt.dist import calls, group, mpi
from mgrt.kernel import Index
from mgrt.ops.primitives.control import host_call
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
# What the dtypes that MPI or NCCL lacks are reduced in.
_WIDER = {"float16": "float32", "bfloat16": "float32", "int16": "int32", "uint16": "uint32"}


@dataclass(frozen=True)
class Collective(Exchange):
    """One exchange. `peer` is its root, or the other end of a message."""

    name: str
    op: str | None = None
    peer: int = 0
    # Set when it is inserted.
    dtype: Any = None
    follows: bool = False

    def apply(self, x: Any) -> Any:
        """Inserts it in the graph that is being traced, or runs it at once."""
        return self.apply_to_all([x])[0]

    def apply_to_all(self, arrays: Sequence[Any]) -> Any:
        graph = graph_of(arrays)
        if graph is None:
            return _compiled(self)(*arrays)
        return _insert(self, *(as_var(x, graph) for x in arrays))

    @property
    def packing_key(self) -> Hashable:
        return (self.op, self.dtype) if self.name == "all_reduce" else None

    def kernel(self, phase: Phase, node: CompNode) -> tuple[Kernel, tuple[int, ...]]:
        if node.addressable:
            group.require_mpi()
            kernels, encode = mpi.KERNELS, mpi.encode
        else:
            kernels = import_module("mgrt.dist.cuda.nccl").KERNELS
            encode = import_module("mgrt.dist.cuda.library").encode
        # The two ends of a message agree on who sends it.
        sender = {"send": group.rank(), "recv": self.peer}.get(self.name)
        agreed = (self.name, self.op, self.peer) if sender is None else sender
        digest = zlib.crc32(repr((agreed, self.dtype.name)).encode())
        words = calls.KINDS.index(self.name), self.peer, self.dtype.itemsize, digest
        return Kernel(kernels[phase], None), (
            *words,
            node.device_index,
            *encode(self.op, self.dtype),
        )

    def error(self, value: int, limit: int) -> Exception:
        return calls.failure(value, limit)

    def gradient(self, grad: Var, x: Var, y: Var) -> Any:
        """That of the sum of all the ranks' losses."""
        if self.name == "send":
            return Collective("recv", None, self.peer).apply(x)
        if self.name == "recv":
            Collective("send", None, self.peer).apply(grad)
            return None
        transpose = Collective(*_TRANSPOSES[self.name], self.peer)
        total = transpose.apply(grad)
        if self.op in (None, "sum"):
            return total
        if self.op == "prod":  # the product of the others, as one of the factors may be zero
            factors = ops.unstack(Collective("all_gather").apply(x[None]))
            for rank, factor in enumerate(factors):
                total = total if rank == group.rank() else total * factor
            return total
        wins = x == (y if self.name == "all_reduce" else transpose.apply(y))
        winners = Collective("all_reduce", "sum").apply(ops.astype(wins, x.dtype))
        return ops.where(wins, total / winners, 0)


@cache
def _compiled(call: Collective) -> Any:
    return compile(partial(_insert, call))


def _insert(call: Collective, *arrays: Var) -> list[Any]:
    if group.size() > 1:
        return insert_exchanges(call, arrays)
    for x in arrays:
        _result_dims(call.name, x)
    return [ops.astype(x, x.dtype) for x in arrays]


def insert_exchanges(call: Collective, arrays: Sequence[Var]) -> list[Any]:
    """Inserts a collective for each array, with no other operator between them."""
    wider = _WIDER if call.op else {}
    operands: list[Any] = [ops.astype(x, wider.get(x.dtype.name, x.dtype)) for x in arrays]
    results: list[Any] = []
    for x in operands:
        own = replace(call, dtype=x.dtype, follows=bool(results))
        types = ((_result_dims(call.name, x), x.dtype),)
        results.append(Var(x.graph.insert_unique(collective, (x.value,), (own, types)).outputs[0]))
    if call.name == "send" or (call.name in ("reduce", "gather") and call.peer != group.rank()):
        # Nothing fills these. The zeros still depend on them, so that a gradient gets here.
        results = [ops.where(np.False_, y, ops.zeros_like(y)) for y in results]
    return [ops.astype(y, x.dtype) for x, y in zip(arrays, results, strict=True)]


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


collective = Primitive(
    "collective",
    Kind.HOST,
    host_call.infer,
    vjp=lambda grad, x, y, call, types: call.gradient(grad, x, y),
)
