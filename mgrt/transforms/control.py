"""`mgrt.cond`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mgrt._core.array import Array
from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Value, located
from mgrt._core.guards import TraceError
from mgrt._core.primitive import cast
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, as_var, graph_of
from mgrt.ops.arguments import ArrayLike, as_array, copied, type_of
from mgrt.ops.manipulation import reshape
from mgrt.ops.primitives import control
from mgrt.ops.primitives.movement import fail
from mgrt.ops.primitives.promotion import promote


def cond(
    pred: ArrayLike, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any
) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a `pred` that may be traced.

    Only the branch that is taken runs, and only its writes happen. The branches must return the
    same nesting, dtypes and shapes. The results alias nothing.
    """
    if not (callable(true_fun) and callable(false_fun)):
        raise TypeError("cond takes a predicate, two functions and then their operands")
    leaves: list[Any] = []
    flatten(operands, leaves)
    graph = graph_of((pred, *leaves))
    if any(dim != 1 for dim in getattr(pred, "dims", None) or getattr(pred, "shape", ())):
        raise GraphError(located(f"the predicate of cond must be one element, got {pred.shape}"))
    if graph is None or not isinstance(pred, Array):
        return _detached((true_fun if pred else false_fun)(*operands))
    with graph.tracing():
        predicate = as_var(pred, graph)
        if predicate.constant is not None:
            return _detached((true_fun if predicate.constant.array else false_fun)(*operands))
        predicate = cast.apply((reshape(predicate, ()),), (np.dtype(bool),))
        branches = [_trace_branch(graph, each, operands) for each in (true_fun, false_fun)]
        return _join(graph, predicate.value, branches)


def _detached(tree: Any) -> Any:
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    arrays = (Array, np.ndarray)
    copies = [
        copied(as_array(x)) if isinstance(x, arrays) and not getattr(x, "weak", False) else x
        for x in leaves
    ]
    return unflatten(structure, tuple(copies))


@dataclass
class _Branch:
    block: Block
    structure: Any = None
    results: list[Var] = field(default_factory=list)
    # The final value of each outer Var that it wrote to, by the Var's id.
    writes: dict[int, tuple[Var, Value]] = field(default_factory=dict)
    error: Exception | None = None


@dataclass(frozen=True)
class _Failure:
    """Makes the error of a branch anew, each time that the branch is taken."""

    kind: type[Exception]
    message: str

    def __call__(self, value: int, limit: int) -> Exception:
        return self.kind(self.message)


def _trace_branch(graph: Graph, function: Callable[..., Any], operands: tuple[Any, ...]) -> _Branch:
    branch = _Branch(graph.new_block())
    try:
        with graph.tracing(branch.block):
            leaves: list[Any] = []
            branch.structure = flatten(function(*operands), leaves)
            for var in (as_var(leaf, graph) for leaf in leaves):
                graph.check_visible(var.value)
                branch.results.append(var if var.weak else Var(var.value))
        branch.writes = {key: (v, v.value) for key, (v, _) in branch.block.overwritten.items()}
    except TraceError:
        raise
    except (GraphError, IndexError) as error:
        # Eagerly, a branch that does not suit these shapes is harmless unless it is taken.
        branch.error = error
    finally:
        for var, earlier in branch.block.overwritten.values():
            var._restore(earlier)
    if branch.error is not None:
        branch.block = graph.new_block()
    return branch


def _join(graph: Graph, predicate: Value, branches: list[_Branch]) -> Any:
    """Inserts the operator. Its outputs are the results, then the outer Vars that were written."""
    sound = [branch for branch in branches if branch.error is None]
    written = {key: var for branch in sound for key, (var, _) in branch.writes.items()}
    for branch in branches:
        if branch.error is not None and not (sound and (written or sound[0].results)):
            raise branch.error  # there is no output for the failure to stand in for
    outlines = [unflatten(each.structure, (0,) * len(each.results)) for each in sound]
    if outlines[0] != outlines[-1]:
        raise TraceError(
            located(f"cond: one branch returns {outlines[0]}, the other {outlines[1]}")
        )
    columns = list(zip(*(branch.results for branch in sound), strict=True))
    dtypes = [promote(*map(type_of, column)) for column in columns]
    finals: dict[int, list[Value]] = {}
    for branch in sorted(branches, key=lambda each: each.error is not None):
        with graph.tracing(branch.block):
            if branch.error is None:
                values = [
                    (cast.apply((var,), (dtype,)) if var.weak else var).value
                    for var, dtype in zip(branch.results, dtypes, strict=True)
                ]
                values += [branch.writes.get(k, (v, v.value))[1] for k, v in written.items()]
            else:
                failure = _Failure(type(branch.error), str(branch.error))
                values = [graph.insert(fail, (), (v.dims, v.dtype, failure))[0] for v in values]
        finals[id(branch)] = values
    reads = {v: None for branch in branches for v in branch.block.close(finals[id(branch)])}
    blocks = tuple(branch.block for branch in branches)
    outputs = graph.insert(control.cond, (predicate, *reads), blocks)
    for var, value in zip(written.values(), outputs[len(columns) :], strict=True):
        var._rebind(value)
    results = [
        Var(value, weak=all(var.weak for var in column))
        for value, column in zip(outputs, columns, strict=False)
    ]
    return unflatten(sound[0].structure, tuple(results))
