"""Branches: `mgrt.cond` and `mgrt.switch`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from mgrt._core.array import Array
from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Value
from mgrt._core.guards import Size, SizeContext, TraceError
from mgrt._core.primitive import cast
from mgrt._core.provenance import located
from mgrt._core.sizes import Expr, substitute, symbols_of
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim, Index
from mgrt.ops.arguments import ArrayLike, as_array, copied, same_size, type_of
from mgrt.ops.manipulation import reshape
from mgrt.ops.primitives import control
from mgrt.ops.primitives.movement import fail
from mgrt.ops.primitives.promotion import promote
from mgrt.ops.primitives.views import strided_slice
from mgrt.transforms.keeping import keep_in_branches

Function = Callable[..., Any]


def cond(pred: ArrayLike, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a `pred` that may be traced.

    Only the branch that is taken runs, and only its writes happen. The branches must return the
    same nesting, dtypes and ranks; where their sizes differ, the result has a dynamic size. The
    results alias nothing.
    """
    if not (callable(true_fun) and callable(false_fun)):
        raise TypeError("cond takes a predicate, two functions and then their operands")
    leaves: list[Any] = []
    flatten(operands, leaves)
    graph = graph_of((pred, *leaves))
    check_single(pred, "the predicate of cond")
    if graph is None or not isinstance(pred, Array):
        return detached((true_fun if pred else false_fun)(*operands))
    with graph.tracing():
        predicate = as_var(pred, graph)
        if predicate.constant is not None:
            return detached((true_fun if predicate.constant.array else false_fun)(*operands))
        predicate = as_flag(predicate)
        branches = [_trace_branch(graph, each, operands) for each in (true_fun, false_fun)]
        return _join(graph, predicate.value, branches)


def switch(
    index: ArrayLike,
    branches: Sequence[Function] | Mapping[int, Function],
    *operands: Any,
    default: Function | None = None,
    bounds: Sequence[float] | None = None,
) -> Any:
    """`branches[index](*operands)`, with the rules of `cond`.

    An index that is out of range takes `default`, or else the nearest branch. A mapping from
    integer keys needs a `default`. With ascending `bounds`, one fewer than the branches, branch i
    takes the numbers from `bounds[i - 1]` up to but without `bounds[i]`, and the last takes NaN.
    """
    check_single(index, "the index of switch")
    selector: Any = as_var(index) if isinstance(index, Size) else index
    functions = list(branches.values() if isinstance(branches, Mapping) else branches)
    if not functions or not all(map(callable, functions)):
        raise TypeError("switch takes an index, one function or more, and then their operands")
    if bounds is not None:
        if isinstance(branches, Mapping) or default is not None:
            raise TypeError("switch by bounds takes a sequence of branches, and no default")
        if len(bounds) != len(functions) - 1 or not all(a < b for a, b in pairwise(bounds)):
            wanted = f"{len(functions) - 1} ascending bounds"
            raise GraphError(located(f"switch: {len(functions)} branches need {wanted}: {bounds}"))
        return _bisect(selector, list(bounds), functions, operands)

    kind = type_of(selector)
    if np.dtype(kind).kind not in "biu":
        raise GraphError(located(f"the index of switch must be an integer, got {np.dtype(kind)}"))
    if default is None:
        if isinstance(branches, Mapping):
            raise TypeError("switch by key needs a default")
        return _bisect(selector, list(range(1, len(functions))), functions, operands)
    keys = list(branches if isinstance(branches, Mapping) else range(len(functions)))
    if not all(isinstance(key, int | np.integer) for key in keys):
        raise TypeError(f"the keys of switch must be integers, got {keys}")
    position = sum((selector == int(key)) * place for place, key in enumerate(keys, 1))
    return _bisect(position, list(range(1, len(keys) + 1)), [default, *functions], operands)


def _bisect(
    selector: Any, bounds: list[float], functions: list[Function], operands: tuple[Any, ...]
) -> Any:
    if not bounds:
        return detached(functions[0](*operands))
    half = len(functions) // 2
    return cond(
        selector < bounds[half - 1],
        lambda *given: _bisect(selector, bounds[: half - 1], functions[:half], given),
        lambda *given: _bisect(selector, bounds[half:], functions[half:], given),
        *operands,
    )


def check_single(x: Any, role: str) -> None:
    """Raises unless `x` is a number or has one element."""
    if not all(same_size(length, 1) for length in getattr(x, "shape", ())):
        raise GraphError(located(f"{role} must be one element, got {x.shape}"))


def as_flag(x: Var) -> Var:
    """One element as a 0-d bool."""
    flag: Var = cast.apply((reshape(x, ()),), (np.dtype(bool),))
    return flag


def relabelled(graph: Graph, value: Value, dims: Index) -> Value:
    """A value under other expressions for the same sizes."""
    if value.dims == dims:
        return value
    return graph.insert(strided_slice, (value,), ((0,) * len(dims), (1,) * len(dims), dims))[0]


def detached(tree: Any) -> Any:
    """A tree with copies of its arrays."""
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


def _trace_branch(graph: Graph, function: Function, operands: tuple[Any, ...]) -> _Branch:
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
    """Inserts the operator. Its outputs are the results, the written Vars, and what it keeps."""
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
    shapes = [_symbols_for(graph.sizes, column[0].dims, column[-1].dims) for column in columns]
    finals: dict[int, list[Value]] = {}
    for branch in sorted(branches, key=lambda each: each.error is not None):
        with graph.tracing(branch.block):
            if branch.error is None:
                values = [
                    (cast.apply((var,), (dtype,)) if var.weak else var).value
                    for var, dtype in zip(branch.results, dtypes, strict=True)
                ]
                values = [_widened(graph, *pair) for pair in zip(values, shapes, strict=True)]
                values += [branch.writes.get(k, (v, v.value))[1] for k, v in written.items()]
            else:
                failure = _Failure(type(branch.error), str(branch.error))
                values = [graph.insert(fail, (), (v.dims, v.dtype, failure))[0] for v in values]
                # One with an element, as those may have none.
                (trap,) = graph.insert(fail, (), ((), np.dtype(bool), failure))
                for value in values:
                    graph.add_dependency(value, trap)
        finals[id(branch)] = values
    keep_in_branches(graph, {branch.block: finals[id(branch)] for branch in branches})
    reads = {v: None for branch in branches for v in branch.block.close(finals[id(branch)])}
    blocks = tuple(branch.block for branch in branches)
    outputs = graph.insert(control.cond, (predicate, *reads), blocks)
    for var, value in zip(written.values(), outputs[len(columns) :], strict=False):
        var._rebind(value)
    results = [
        Var(value, weak=all(var.weak for var in column))
        for value, column in zip(outputs, columns, strict=False)
    ]
    return unflatten(sound[0].structure, tuple(results))


def _symbols_for(sizes: SizeContext, one: Index, other: Index) -> dict[int, Expr]:
    """A new symbol for each axis on which two branches may disagree."""

    def agree(a: Dim, b: Dim) -> bool:
        return a == b or (not symbols_of(substitute(a - b, sizes.hints)) and sizes.equal(a, b))

    pairs = enumerate(zip(one, other, strict=True) if len(one) == len(other) else ())
    return {axis: control.new_symbol(sizes) for axis, pair in pairs if not agree(*pair)}


def _widened(graph: Graph, value: Value, symbols: dict[int, Expr]) -> Value:
    """A branch's result with symbols for some of its sizes, which the branch defines."""
    for axis, size in symbols.items():
        count = as_var(graph.sizes.wrap(value.dims[axis]), graph)
        graph.insert(control.define_size, (count.value,), (size,))
    return relabelled(graph, value, tuple(symbols.get(*pair) for pair in enumerate(value.dims)))
