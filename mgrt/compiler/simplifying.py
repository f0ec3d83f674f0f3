"""The passes that make a flow cheaper to run, in their order."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from mgrt.backends import Backend
from mgrt.compiler.chaining import ChainingBackend
from mgrt.compiler.flow import Flow, Node
from mgrt.compiler.folding import fold_constants
from mgrt.compiler.invariants import drop_idle_carries, hoist_invariants
from mgrt.compiler.rewrites import Rewrite, apply_rewrites, arithmetic, products
from mgrt.compiler.rewrites.merging import merge_products
from mgrt.ops.primitives.views import reshape

SIMPLIFICATIONS: list[Rewrite] = [
    arithmetic.square_by_multiplying,
    arithmetic.contract_multiply_add,
    products.look_up_one_hot,
    products.drop_idle_taps,
]


def simplify(flow: Flow, backends: Collection[Backend], options: Any) -> None:
    if options.opt_level > 0:
        _skip_idle_reshapes(flow)
        drop_idle_carries(flow)
        fold_constants(flow)
    if options.opt_level > 1:
        apply_rewrites(flow, SIMPLIFICATIONS)
        if all(isinstance(backend, ChainingBackend) for backend in backends):
            merge_products(flow)
        fold_constants(flow)
        if table_length := min(backend.table_length for backend in backends):
            apply_rewrites(flow, [partial(arithmetic.look_up_erf, table_length)])
    if any(backend.copies_padding for backend in backends):
        apply_rewrites(flow, [products.copy_padding])
    # What is moved out of a loop stays in memory throughout it.
    if options.opt_level > 1 and options.memory_budget is None:
        hoist_invariants(flow)


def _skip_idle_reshapes(flow: Flow) -> None:
    """A reshape to the shape that there is would only hide its operand from a write in place."""

    def skipped(node: Node) -> Node:
        is_idle = node.primitive is reshape and node.dims == node.inputs[0].dims
        return node.inputs[0] if is_idle else node

    flow.replace(skipped)
