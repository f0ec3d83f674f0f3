"""Loops: `mgrt.while_loop` and `mgrt.scan`. Eagerly they are Python loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Block, Graph, Operator, Value
from mgrt._core.guards import TraceError, as_dim, as_size
from mgrt._core.primitive import cast
from mgrt._core.provenance import located
from mgrt._core.sizes import Expr, substitute, symbols_of
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.arguments import Length, as_array, copied, device_of, same_size, type_of
from mgrt.ops.creation import empty
from mgrt.ops.primitives import control
from mgrt.ops.primitives.promotion import promote
from mgrt.transforms.compiled import compile
from mgrt.transforms.control import Function, as_flag, check_single, cond, detached, relabelled
from mgrt.transforms.keeping import unkept

# Takes the carries and the slices, and returns the next carries and then any further results.
Step = Callable[[list[Var], list[Var]], Sequence[Any]]

MAX_TRACES = 16  # of one body, while the types of its carries and its writes settle


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Replaces the value with `body_fun(value)` for as long as `cond_fun(value)`, and returns it.

    The value may be nested, and must keep its nesting, dtypes and shapes. It aliases nothing.
    """
    if not (callable(cond_fun) and callable(body_fun)):
        raise TypeError("while_loop takes two functions and then the first value")

    def goes_on(value: Any) -> Any:
        answer = cond_fun(value)
        check_single(answer, "the condition of while_loop")
        return answer

    leaves: list[Any] = []
    structure = flatten(init_val, leaves)
    graph = graph_of(leaves)
    if graph is None:
        value = detached(init_val)
        while goes_on(value):
            value = detached(body_fun(value))
        return value

    def tested(leaves: Sequence[Any]) -> list[Any]:
        carries = [_own(graph, leaf) for leaf in leaves]
        return [as_flag(as_var(goes_on(unflatten(structure, tuple(carries))), graph)), *carries]

    def step(carries: list[Var], slices: list[Var]) -> list[Any]:
        value = body_fun(unflatten(structure, tuple(carries[1:])))
        return tested(_leaves_like(value, structure, len(leaves), "while_loop"))

    with graph.tracing():
        return unflatten(structure, tuple(_repeat(graph, step, tested(leaves))[1:]))


def scan(
    f: Function,
    init: Any,
    xs: Any = None,
    length: Length | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Returns the last carry and the stacked `y`s; all may be nested. The carry must keep its nesting,
    dtypes and shapes. With `reverse` the last `x` comes first, and each `y` stays beside its `x`.
    `unroll` is JAX's hint, which mgrt takes and does not need.
    """
    if not callable(f):
        raise TypeError("scan takes a function, the first carry and then the arrays to scan")
    carries: list[Any] = []
    sequences: list[Any] = []
    carry_structure, x_structure = flatten(init, carries), flatten(xs, sequences)
    graph = graph_of((*carries, *sequences, length))
    y_structure = None

    def step(given: list[Any], slices: list[Any]) -> list[Any]:
        nonlocal y_structure
        pair = f(unflatten(carry_structure, tuple(given)), unflatten(x_structure, tuple(slices)))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TraceError(located("scan: the function must return a pair, (carry, y)"))
        results = _leaves_like(pair[0], carry_structure, len(given), "scan")
        y_structure = flatten(pair[1], results)
        return results

    place = graph or device_of(*carries, *sequences)
    sequences = [as_array(x, place) for x in sequences]
    rounds = _length(sequences, length)
    if graph is not None:
        with graph.tracing():
            first = [as_var(leaf, graph) for leaf in carries]
            results = _scan(graph, step, first, sequences, rounds, bool(reverse))
    elif rounds == 0:  # only a trace can tell the shapes of the ys
        xs = unflatten(x_structure, tuple(sequences))
        return tuple(compile(partial(scan, f, length=0))(detached(init), xs))
    else:
        results = _scan_eagerly(step, carries, sequences, int(rounds), reverse)
    count = len(carries)
    return (
        unflatten(carry_structure, tuple(results[:count])),
        unflatten(y_structure, tuple(results[count:])),
    )


def _length(sequences: list[Any], length: Length | None) -> Length:
    if any(x.ndim == 0 for x in sequences):
        raise GraphError(located("scan: every array to scan needs an axis"))
    lengths = [x.shape[0] for x in sequences] + ([] if length is None else [as_size(length)])
    if not lengths:
        raise GraphError(located("scan needs arrays to scan, or a length"))
    if not all(same_size(lengths[0], other) for other in lengths[1:]):
        raise GraphError(located(f"scan: the lengths {lengths} differ"))
    if lengths[0] < 0:
        raise GraphError(located(f"scan: the length cannot be negative, got {lengths[0]}"))
    first: Length = lengths[0]
    return first


def _leaves_like(tree: Any, structure: Any, count: int, name: str) -> list[Any]:
    leaves: list[Any] = []
    found = unflatten(flatten(tree, leaves), (0,) * len(leaves))
    wanted = unflatten(structure, (0,) * count)
    if found != wanted:
        raise TraceError(located(f"{name}: the carry goes in as {wanted} and comes out as {found}"))
    return leaves


def _scan_eagerly(
    step: Callable[..., Any], carries: list[Any], sequences: list[Any], length: int, reverse: bool
) -> list[Any]:
    stacks: list[Any] | None = None
    carries = detached(carries)
    for position in reversed(range(length)) if reverse else range(length):
        results = step(carries, [copied(x[position]) for x in sequences])
        place = device_of(*results, *sequences)
        ys = [as_array(y, place) for y in results[len(carries) :]]
        if stacks is None:
            stacks = [empty((length, *y.shape), dtype=y.dtype, device=y.device) for y in ys]
        if [(y.dtype, y.shape) for y in ys] != [(s.dtype, s.shape[1:]) for s in stacks]:
            raise GraphError(located("scan: y must have the same dtypes and shapes at every step"))
        for stack, y in zip(stacks, ys, strict=True):
            stack[position] = y
        carries = detached(results[: len(carries)])
    return carries + (stacks or [])


def _own(graph: Graph, leaf: Any) -> Var:
    """A Var with the same value, whose writes nothing else sees."""
    var = as_var(leaf, graph)
    return var if var.weak else copied(var)  # type: ignore[return-value]


class _Body:
    """A traced body. The outer Vars that it writes are carried too, after the others."""

    def __init__(
        self, graph: Graph, name: str, step: Step, carries: list[Var], sequences: list[Var]
    ) -> None:
        self.graph, self.name, self.carries = graph, name, list(carries)
        self.written: list[Var] = []
        assumptions = graph.sizes.assumptions[:]  # these are the loop's, not its body's
        graph.sizes.assumptions.clear()
        for _ in range(MAX_TRACES):
            self.block = graph.new_block()
            if self._trace(step, sequences):
                graph.sizes.assumptions.extend(assumptions)
                return
        raise TraceError(located(f"{name}: the body writes to other Tensors at every step"))

    def _trace(self, step: Step, sequences: list[Var]) -> bool:
        """False if what it found changes the carries, so that it has to be traced again."""
        graph, block = self.graph, self.block
        known_sizes = set(graph.sizes.symbols)
        try:
            with graph.tracing(block):
                given = [self._parameter(var.dims, var) for var in self.carries]
                for var in self.written:
                    var._rebind(control.add_parameter(graph, var.dims, var.dtype))
                slices = [self._parameter(x.dims[1:], x) for x in sequences]
                results = [as_var(leaf, graph) for leaf in step(list(given), slices)]
                ys = [var.value for var in results[len(given) :]]
                settled = [self._settle(*pair) for pair in enumerate(results[: len(given)])]
                finals = [var.value for var in self.written]
                for value in (*filter(None, settled), *ys):
                    graph.check_visible(value)
        finally:
            for var, earlier in block.overwritten.values():
                var._restore(earlier)
        seen = set(map(id, (*given, *slices, *self.written)))
        unseen = [var for key, (var, _) in block.overwritten.items() if key not in seen]
        self.written += unseen
        for position, (final, new) in enumerate(zip(settled, results, strict=False)):
            if final is None:
                first = cast.apply((self.carries[position],), (new.dtype,))
                self.carries[position] = Var(first.value, weak=new.weak)
        if unseen or None in settled:
            return False
        inner_sizes = set(graph.sizes.symbols) - known_sizes
        if any(symbols_of(dim) & inner_sizes for y in ys for dim in y.dims):
            raise TraceError(located(f"{self.name}: the shape of y depends on the data of a step"))
        self.y_count, kept = len(ys), unkept(block, ys) if self.name == "scan" else []
        self.reads = block.close([*settled, *finals, *ys, *kept])
        return True

    def _parameter(self, dims: tuple[Any, ...], like: Var) -> Var:
        return Var(control.add_parameter(self.graph, dims, like.dtype), weak=like.weak)

    def _settle(self, position: int, new: Var) -> Value | None:
        """A carry's next value, or None if it began as a Python number and now has another type."""
        old = self.carries[position]
        common = promote(type_of(old), type_of(new))
        if old.weak and (common.kind != old.dtype.kind if new.weak else common == new.dtype):
            return None
        if new.weak and (old.weak or common == old.dtype):
            new = cast.apply((new,), (old.dtype,))
        alike = new.dtype == old.dtype and new.ndim == old.ndim
        if not (alike and all(map(self.graph.sizes.require_equal, old.dims, new.dims))):
            raise GraphError(
                located(
                    f"{self.name}: a carry goes in as {old.dtype} {old.dims} "
                    f"and comes out as {new.dtype} {new.dims}"
                )
            )
        return relabelled(self.graph, new.value, old.dims)

    @property
    def first_values(self) -> tuple[Value, ...]:
        return tuple(var.value for var in (*self.carries, *self.written))

    def finish(self, outputs: tuple[Value, ...]) -> list[Var]:
        """Gives the written Vars their last values. Returns the last carries, then the rest."""
        count, end = len(self.carries), len(self.carries) + len(self.written)
        for var, value in zip(self.written, outputs[count:end], strict=True):
            var._rebind(value)
        last = [Var(v, weak=var.weak) for var, v in zip(self.carries, outputs, strict=False)]
        return last + [Var(value) for value in outputs[end : end + self.y_count]]


def _repeat(graph: Graph, step: Step, carries: list[Var]) -> list[Var]:
    body = _Body(graph, "while_loop", step, carries, [])
    inputs = (*body.first_values, *body.reads)
    return body.finish(graph.insert(control.repeat, inputs, (body.block,)))


def _scan(
    graph: Graph, step: Step, carries: list[Var], xs: list[Var], length: Length, reverse: bool
) -> list[Var]:
    body = _Body(graph, "scan", step, carries, xs)
    inputs = (*body.first_values, *(x.value for x in xs), *body.reads)
    attributes = (body.block, len(body.first_values), len(xs), as_dim(length), reverse)
    return body.finish(graph.insert(control.scan, inputs, attributes))


def reapply(
    op: Operator,
    operands: list[Var],
    call: Callable[[Block, list[Var]], list[Var]],
    sizes: dict[Expr, Dim],
) -> list[Var]:
    """Copies an operator of kind CONTROL or HOST into the graph that is being traced.

    `call(block, arguments)` copies a block. `sizes` says what the old symbols stand for, and gains
    those that the operator defines.
    """
    graph = graph_of(operands)
    assert graph is not None

    def step(carries: list[Var], slices: list[Var]) -> list[Var]:
        return call(op.attributes[0], carries + slices)

    if op.primitive is control.cond:
        return list(cond(operands[0], *(partial(call, block, []) for block in op.attributes)))
    if op.primitive is control.repeat:
        return _repeat(graph, step, operands[: len(op.outputs)])
    if op.primitive is control.scan:
        _, count, xs_count, length, reverse = op.attributes
        xs = operands[count : count + xs_count]
        return _scan(graph, step, operands[:count], xs, substitute(length, sizes), reverse)
    if op.primitive is control.define_size:
        (size,) = op.attributes
        if op.graph is not graph and size not in sizes:  # two branches may define one symbol
            sizes[size] = control.new_symbol(graph.sizes)
        attributes: tuple[Any, ...] = (substitute(size, sizes),)
    else:
        function, types = op.attributes
        attributes = function, tuple((tuple(substitute(d, sizes) for d in s), t) for s, t in types)
    copy = graph.insert_unique(op.primitive, tuple(var.value for var in operands), attributes)
    return list(map(Var, copy.outputs))
