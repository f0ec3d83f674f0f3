"""The backward pass: inserts the gradients of operators that a graph already holds.

Gradients are operators like any others, so they can be differentiated in their turn. The values
inside a block cannot be read from outside it, so the gradient of a composite, a branch or a loop
body copies that block, and goes back through the copy.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Operator, Value
from mgrt._core.primitive import Kind, cast
from mgrt._core.provenance import located
from mgrt._core.var import Var
from mgrt.kernel.scalar import is_float
from mgrt.ops.primitives import control
from mgrt.ops.primitives.reductions import reduce
from mgrt.ops.primitives.rules import flat, zeros
from mgrt.ops.primitives.views import reshape
from mgrt.transforms.control import cond
from mgrt.transforms.loops import scan
from mgrt.transforms.recalling import Kept, Recall, memories

# Terms of gradients. A value may have several, and None stands for zero.
Terms = Iterable[tuple[Value, Var | None]]


def gradients(seeds: Terms, sources: Sequence[Value]) -> list[Var]:
    """The gradient of each of the `sources`, given those of some values that come from them."""
    totals = _propagate(seeds, sources, {})
    return [totals[value] if value in totals else zeros(Var(value)) for value in sources]


def _propagate(
    seeds: Terms, sources: Collection[Value], originals: Mapping[Value, Value]
) -> dict[Value, Var]:
    """The gradients that are not zero. Rules read a result's original, if it is a copy of one."""
    seeds = list(seeds)
    operators, active = _between(sources, [value for value, term in seeds if term is not None])
    totals: dict[Value, Var] = {}

    def add(terms: Terms) -> None:
        for value, term in terms:
            if term is not None and value in active:
                term = _fitted(term, value)
                totals[value] = _fitted(totals[value] + term, value) if value in totals else term

    add(seeds)
    for op in reversed(operators):
        grads = [None if value in sources else totals.pop(value, None) for value in op.outputs]
        if any(grad is not None for grad in grads):
            with op.graph.gradient_of(op):
                add(_differentiate(op, grads, active, originals))
    return totals


def _between(sources: Collection[Value], ends: list[Value]) -> tuple[list[Operator], set[Value]]:
    """The operators on the way from the sources to the ends, and the floats that they affect."""
    active = set(sources)
    earliest = min((value.id for value in sources), default=0)
    reached: set[Operator] = set()
    while ends:
        value = ends.pop()
        if value.id > earliest and value not in active and value.op not in reached:
            reached.add(value.op)
            ends += value.op.inputs
    operators = []
    for op in sorted(reached, key=lambda op: op.id):
        if op.primitive.vjp is not flat and not active.isdisjoint(op.inputs):
            operators.append(op)
            active.update(value for value in op.outputs if is_float(value.dtype))
    return operators, active


def _fitted(term: Var, value: Value) -> Var:
    """A term in the shape and dtype of its value, summed along the axes that were broadcast."""
    if term.dims != value.dims:
        sizes, added = term.graph.sizes, term.ndim - len(value.dims)
        axes = [*range(added)]
        for axis, (own, dim) in enumerate(zip(value.dims, term.dims[added:], strict=True), added):
            if own != dim and (own == 1 or not sizes.require_equal(own, dim)):
                axes.append(axis)
        if axes:
            term = reduce.apply((term,), ("sum", tuple(axes), False, term.dtype))
        term = reshape.apply((term,), (value.dims,))
    return term if term.dtype == value.dtype else cast.apply((term,), (value.dtype,))


def _differentiate(
    op: Operator, grads: list[Var | None], active: set[Value], originals: Mapping[Value, Value]
) -> Terms:
    primitive, attributes, operands = op.primitive, op.attributes, op.inputs
    if primitive in _CONTROL_RULES:
        return _CONTROL_RULES[primitive](op, grads, active)
    if primitive.kind is Kind.COMPOSITE:
        attributes, block = attributes[:-1], attributes[-1]
        if primitive.vjp is None:
            (result,) = _copy(op, block, {}, {})
            wanted = active.intersection(operands)
            return _propagate([(result, grads[0])], wanted, {result: op.outputs[0]}).items()
        count = len(inspect.signature(primitive.decompose).parameters) - len(attributes)
        operands = operands[:count]
    if primitive.vjp is None:
        problem = f"{primitive.name} has no gradient;"
        if primitive is control.repeat:
            problem = "while_loop has no gradient; use scan, or"
        raise GraphError(located(f"{problem} pass its inputs through stop_gradient", op))
    (output,) = op.outputs
    values = (*operands, originals.get(output, output))
    terms = primitive.vjp(grads[0], *map(Var, values), *_with_sizes(attributes, op.graph))
    return zip(operands, terms if isinstance(terms, tuple) else (terms,), strict=False)


def _with_sizes(item: Any, graph: Graph) -> Any:
    if isinstance(item, tuple):
        parts = [_with_sizes(part, graph) for part in item]
        return tuple(parts) if type(item) is tuple else type(item)(*parts)
    return graph.sizes.wrap(item)


def _copy(op: Operator, block: Block, parameters: dict[Value, Value], kept: Kept) -> list[Value]:
    """The results of one of an operator's blocks, computed again here, without its effects."""
    return Recall(op.graph, parameters, {}, kept).run(block.results, block)


def _cond_terms(op: Operator, grads: list[Var | None], active: set[Value]) -> Terms:
    sources, kept = [value for value in op.inputs if value in active], memories(op)

    def backwards(block: Block) -> list[Var]:
        return gradients(zip(_copy(op, block, {}, kept), grads, strict=True), sources)

    terms = cond(Var(op.inputs[0]), *(partial(backwards, block) for block in op.attributes))
    return zip(sources, terms, strict=True)


def _scan_terms(op: Operator, grads: list[Var | None], active: set[Value]) -> Terms:
    """Runs the loop again to keep each step's carries, and then its steps from last to first."""
    body, count, xs_count, length, reverse = op.attributes
    carries, xs = op.inputs[:count], op.inputs[count : count + xs_count]
    outer = [value for value in op.inputs[count + xs_count :] if value in active]
    floats = [number for number, value in enumerate(carries) if is_float(value.dtype)]
    moving = [number for number, value in enumerate(xs) if value in active]
    loop = partial(scan, length=op.graph.sizes.wrap(length))
    stacks = memories(op)

    def step(state: list[Var], items: list[Var]) -> list[Value]:
        given = (var.value for var in (*state, *items[:xs_count]))
        kept = dict(zip(stacks, items[xs_count:], strict=True))
        return _copy(op, body, dict(zip(control.parameters(body), given, strict=True)), kept)

    def forwards(state: list[Var], items: list[Var]) -> tuple[list[Var], list[Var]]:
        return [Var(value) for value in step(state, items)[:count]], state

    def backwards(totals: tuple[list[Var], list[Var]], saved: Any) -> Any:
        (of_carries, of_outer), (state, items, of_ys) = totals, saved
        results = step(state, items)
        ends = [results[number] for number in floats] + results[count:]
        sources = [state[n].value for n in floats] + [items[n].value for n in moving] + outer
        terms = gradients(zip(ends, of_carries + of_ys, strict=True), sources)
        split = len(floats) + len(moving)
        sums = [total + term for total, term in zip(of_outer, terms[split:], strict=True)]
        return (terms[: len(floats)], sums), terms[len(floats) : split]

    sequences = [*map(Var, xs), *stacks.values()]
    _, states = loop(forwards, [Var(value) for value in carries], sequences, reverse=reverse)
    last = [zeros(Var(carries[n])) if grads[n] is None else grads[n] for n in floats]
    start = last, [zeros(Var(value)) for value in outer]
    (of_carries, of_outer), of_xs = loop(
        backwards, start, (states, sequences, grads[count:]), reverse=not reverse
    )
    values = [carries[number] for number in floats] + [xs[number] for number in moving] + outer
    return zip(values, of_carries + of_xs + of_outer, strict=True)


# These trace blocks, which is more than the layer that defines their primitives can do.
_CONTROL_RULES: dict[Any, Callable[[Operator, list[Var | None], set[Value]], Terms]] = {
    control.cond: _cond_terms,
    control.scan: _scan_terms,
}
