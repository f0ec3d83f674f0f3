"""Broadcasting along dynamic sizes, of which only the run knows whether they are 1.

Such an operand becomes a `stretch`: a view whose step is 0 if the size is 1, and 1 otherwise.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import primitives, symbols_in
from mgrt._core.sizes import Expr, maximum, minimum, substitute, symbols_of

if TYPE_CHECKING:
    from mgrt._core.graph import Graph, Operator, Value
    from mgrt._core.guards import SizeContext

Dims = tuple[int | Expr, ...]


def distance(a: int | Expr, b: int | Expr) -> int | Expr:
    return maximum(a - b, b - a)


def stretched_together(graph: Graph, values: Sequence[Value], own: int = 0) -> tuple[Value, ...]:
    """The operands of the operator to be inserted next. It broadcasts all but `own` last axes."""
    sizes = graph.sizes
    heads = _shared_targets(sizes, [value.dims[: len(value.dims) - own] for value in values])
    targets = [head + value.dims[len(head) :] for head, value in zip(heads, values, strict=True)]
    stretched = tuple(
        value if dims == value.dims else graph.insert(primitives["stretch"], (value,), (dims,))[0]
        for value, dims in zip(values, targets, strict=True)
    )
    for value, dims in zip(values, targets, strict=True):
        _require_stretches(sizes, value.dims, dims)
    return stretched


def stretched_shapes(sizes: SizeContext, shapes: Sequence[Dims]) -> list[Dims]:
    """The shapes that such operands would have. The next operator makes the checks."""
    targets = _shared_targets(sizes, shapes)
    for dims, target in zip(shapes, targets, strict=True):
        _require_stretches(sizes, dims, target)
    return targets


def stretched_towards(var: Any, dims: Dims) -> Any:
    """The Var to broadcast to `dims` in the place of `var`, which has to be done next."""
    sizes = var.graph.sizes
    targets = _targets(sizes, var.dims, dims) if var.ndim <= len(dims) else var.dims
    if targets == var.dims:
        return var
    view = var._view(primitives["stretch"], (targets,))
    _require_stretches(sizes, var.dims, targets)
    return view


def _shared_targets(sizes: SizeContext, shapes: Sequence[Dims]) -> list[Dims]:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(dims)) + dims for dims in shapes), strict=True)
    common = tuple(_common(sizes, column) for column in columns)
    return [_targets(sizes, dims, common) for dims in shapes]


def _targets(sizes: SizeContext, dims: Dims, common: Dims) -> Dims:
    """`dims`, with the common size on each axis that may turn out to need stretching."""
    return tuple(
        new if not _is_known(sizes, old) and _is_dynamic(sizes, old, new) else old
        for old, new in zip(dims, common[len(common) - len(dims) :], strict=True)
    )


def _is_known(sizes: SizeContext, dim: int | Expr) -> bool:
    return not symbols_of(substitute(dim, sizes.hints))


def _is_dynamic(sizes: SizeContext, *dims: int | Expr) -> bool:
    """Whether data decides any of them. An explicit graph's input sizes are not in `symbols`."""
    unknown = {each for dim in dims for each in symbols_of(dim)}.difference(sizes.hints)
    return not unknown.isdisjoint(sizes.symbols)


def _common(sizes: SizeContext, column: Dims) -> int | Expr:
    """The size to which those of one axis broadcast, if they do."""
    dims = list(dict.fromkeys(dim for dim in column if dim != 1)) or [1]
    known = [dim for dim in dims if _is_known(sizes, dim)]
    if known or len(dims) == 1 or not _is_dynamic(sizes, *dims):
        return (known or dims)[0]
    # Written over the original sizes, so that a chain of operators does not nest the expression.
    parts = frozenset().union(*(sizes.unions.get(dim, [dim]) for dim in dims))
    ordered = sorted(parts, key=repr)
    common = reduce(maximum, ordered) * reduce(minimum, ordered, 1)
    sizes.unions[common] = parts
    return common


def _require_stretches(sizes: SizeContext, dims: Dims, targets: Dims) -> None:
    for old, new in zip(dims, targets, strict=True):
        if old != new and not sizes.require(_fit(old, new)):
            raise GraphError(f"the size {old} cannot be broadcast to {new}")


def _fit(old: int | Expr, new: int | Expr) -> int | Expr:
    """Zero if one size broadcasts to the other, and otherwise negative."""
    return -minimum(distance(old, new), distance(old, 1))


def explained(condition: Expr, op: Operator) -> str:
    """In words, an assumption of an operator."""
    for view in (value.op for value in op.inputs if value.op.primitive is primitives["stretch"]):
        for old, new in zip(view.inputs[0].dims, view.outputs[0].dims, strict=True):
            if _fit(old, new) == condition:
                return f"the size {old} to be 1 or to match the other operands"
    shapes = [x.dims for x in op.inputs if not condition.symbols.isdisjoint(symbols_in(x.dims))]
    place = f" in the shape {shapes[0]}" if shapes else ""
    exact = -condition in op.assumptions
    for size in sorted(condition.symbols, key=repr):
        for sign, relation in ((1, "at least "), (-1, "at most ")):
            if size not in symbols_of(bound := size - sign * condition):
                need = f"{'' if exact else relation}{bound}"
                return f"{size}, a size that depends on the data{place}, to be {need}"
    need = "0" if exact else "at least 0"
    return f"{condition}, which depends on the data{place}, to be {need}"
