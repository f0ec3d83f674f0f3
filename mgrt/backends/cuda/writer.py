"""Writes one kernel: its statements, their scopes, and the values that each scope has at hand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np

from mgrt._core.sizes import Expr, ceil_div, coefficient, extent_of, product, symbols_of
from mgrt.backends.cuda import expressions
from mgrt.backends.cuda.expressions import all_of, memory_type, value_type
from mgrt.kernel import Dim, scalar
from mgrt.kernel.loops import ENTRY, Nest, Rendered, Store
from mgrt.kernel.scalar import Buffer, ReductionKind, Scalar

WARP = 32
VECTOR = 4  # elements in a wide access
SUM_BLOCK = 128  # terms that one thread adds up before it starts a new partial sum
MOST_UNROLLED = 512  # operations
LARGEST_32_BIT_INDEX = 1 << 30  # leaves room for a last block that runs past the end


def span(axes: Iterable[Expr]) -> Dim:
    """How many points some axes have."""
    return product(map(extent_of, axes))


def is_wide(buffer: Buffer, position: Dim, axis: Expr) -> bool:
    """Whether `VECTOR` steps along an axis, from a multiple of that, make one aligned access."""
    # A constant may lie anywhere on the host, but its copy on the device has a block to itself.
    if not (buffer.aligned or buffer.constant) or buffer.immediate:
        return False
    return coefficient(position, axis) == 1 and (position - axis) % VECTOR == 0


def is_wide_load(node: Scalar, axis: Expr) -> bool:
    if node.op != "load" or node.args:
        return False
    buffer, position, guards = node.attribute
    return is_wide(buffer, position, axis) and not any(axis in symbols_of(g) for g in guards)


class KernelWriter:
    """Until `await_inputs` has been called, it refuses to name any memory but constants."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = count()
        self._awaited = False
        self._functions: dict[Scalar, tuple[str, str]] = {}  # the name and source of each body
        self._names: dict[Expr, str] = {size: f"size{n}" for n, size in enumerate(nest.sizes)}
        self.known: dict[Scalar, str] = {}  # the values that have a name in the current scope

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def fresh(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def let(self, hint: str, text: str, ctype: str = "const Index") -> str:
        name = self.fresh(hint)
        self.line(f"{ctype} {name} = {text};")
        return name

    def array(self, hint: str, dtype: np.dtype, *extents: int, shared: bool = False) -> str:
        """An array of zeros in registers, or an uninitialised one in shared memory."""
        name = self.fresh(hint)
        declaration = f"{value_type(dtype)} {name}{''.join(f'[{n}]' for n in extents)}"
        self.line(f"alignas(16) __shared__ {declaration};" if shared else f"{declaration} = {{}};")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        outer = self._names, self.known
        self._names, self.known = dict(self._names), dict(self.known)
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
        self._names, self.known = outer

    @contextmanager
    def when(self, *conditions: str) -> Iterator[None]:
        condition = all_of(conditions)
        with self.block("" if condition == "true" else f"if ({condition})"):
            yield

    @contextmanager
    def unrolled(self, trips: int) -> Iterator[str]:
        if trips == 1:
            with self.block(""):
                yield "0"
            return
        i = self.fresh("turn")
        with self.block(f"UNROLL for (int {i} = 0; {i} < {trips}; {i}++)"):
            yield i

    @contextmanager
    def loop(self, start: str, end: str, step: int = 1, unroll: int = 1) -> Iterator[str]:
        i = self.fresh("at")
        self.line(f"#pragma unroll {unroll}")
        with self.block(f"for (Index {i} = {start}; {i} < {end}; {i} += {step})"):
            yield i

    @contextmanager
    def shared_loop(self, length: Dim, lane: str, lanes: int, cost: int) -> Iterator[str]:
        """A lane's turns among `length` iterations, each of about `cost` operations."""
        trips = ceil_div(length, lanes)
        if isinstance(trips, int) and trips * cost <= max(MOST_UNROLLED, cost):
            with self.unrolled(trips) as trip:
                position = self.let("at", f"{trip} * {lanes} + {lane}")
                with self.when(self.below(position, length, lanes)):
                    yield position
        else:
            with self.loop(lane, self.index(length), lanes, _unroll(cost)) as position:
                yield position

    def await_inputs(self) -> None:
        """Wait for the kernel before, on every path; then stop if the nest is not to run."""
        assert self._depth == 1 and not self._awaited
        self._awaited = True
        self.line("await_inputs();")
        if self.nest.predicate is not None:
            self.line(f"if (!{self.value(scalar.load(self.nest.predicate, 0))}) return;")

    def finish(self, blocks: Dim, threads: int) -> Rendered:
        assert self._awaited
        parameters = [self._parameter(*numbered) for numbered in enumerate(self.nest.buffers)]
        parameters += [f"i64 {self._names[size]}" for size in self.nest.sizes]
        # Without the second bound, the compiler saves registers by delaying loads.
        header = f"__global__ void __launch_bounds__({threads}, 1) {ENTRY}({', '.join(parameters)})"
        lines = [source for _, source in self._functions.values()]
        lines += [f'extern "C" {header} {{', f"    using Index = {self._index_type()};"]
        return Rendered("\n".join([*lines, *self._lines, "}\n"]), blocks, threads)

    # Indices

    def index(self, dim: Dim) -> str:
        return expressions.index(dim, self._names)

    def holds(self, guards: Iterable[Dim]) -> str:
        return all_of(f"{self.index(guard)} >= 0" for guard in guards)

    def below(self, position: str, limit: Dim, multiple: int) -> str:
        """The test that a position, which runs to a multiple of something, is within its limit."""
        return "true" if limit % multiple == 0 else f"{position} < {self.index(limit)}"

    def clamped(self, position: str, limit: Dim, multiple: int) -> str:
        """Such a position, held to the last one that is within the limit."""
        last = self.index(limit - 1)
        return position if limit % multiple == 0 else f"smaller<Index>({position}, {last})"

    def digits(self, flat: str, extents: Sequence[Dim]) -> list[str]:
        """The index of a position in row-major order."""
        flat, found = self.let("flat", flat), []
        for extent in reversed(extents[1:]):
            rest = self.let("flat", f"divide<Index>({flat}, {self.index(extent)})")
            found.append(self.let("digit", f"{flat} - {rest} * {self.index(extent)}"))
            flat = rest
        return [flat, *reversed(found)]

    def bind(self, axes: Sequence[Expr], flat: str) -> None:
        """For the rest of this scope, the axes are at a position in row-major order."""
        if axes:
            digits = self.digits(flat, [extent_of(axis) for axis in axes])
            self._names.update(zip(axes, digits, strict=True))
            self.known = {n: name for n, name in self.known.items() if n.axes.isdisjoint(axes)}

    def _index_type(self) -> str:
        nest = self.nest
        loops = [nest.axes, *(node.attribute.axes for node in nest.reductions)]
        bounds = map(expressions.magnitude, [*nest.dims, *map(span, loops)])
        return "i64" if nest.sizes or max(bounds) > LARGEST_32_BIT_INDEX else "i32"

    # Memory

    def _parameter(self, number: int, buffer: Buffer) -> str:
        # Never `const __restrict__`: that would let the compiler move loads above the wait.
        ctype = "i64" if buffer.immediate else f"{memory_type(buffer.dtype)}*"
        return f"{ctype} {_buffer_name(number, buffer)}"

    def _buffer(self, buffer: Buffer) -> str:
        assert self._awaited or buffer.constant, "only constants may be read before the wait"
        return _buffer_name(self.nest.buffers.index(buffer), buffer)

    def store(self, store: Store, value: str) -> None:
        self.store_at(store.buffer, self.index(store.position), value)

    def store_at(self, buffer: Buffer, offset: str, value: str) -> None:
        self.line(f"{self._buffer(buffer)}[{offset}] = {value};")

    def store_vector(self, store: Store, vector: str) -> None:
        address = f"{self._buffer(store.buffer)} + {self.index(store.position)}"
        self.line(f"store_vector({address}, {vector});")

    def store_point(self) -> None:
        """Compute all the nest's values at the current point, then store them."""
        values = [self.value(store.value) for store in self.nest.stores]
        for store, value in zip(self.nest.stores, values, strict=True):
            self.store(store, value)

    @contextmanager
    def across_vector(self, axis: Expr, roots: Iterable[Scalar]) -> Iterator[str]:
        """`VECTOR` steps along an axis from where it is, with wide loads where possible."""
        vectors = {}
        for node in scalar.walk(roots):
            if is_wide_load(node, axis):
                buffer, position, guards = node.attribute
                ctype = f"Vector<{memory_type(node.dtype)}, {VECTOR}>"
                text = f"load_vector<{VECTOR}>({self._buffer(buffer)} + {self.index(position)})"
                text = _guarded(text, self.holds(guards), ctype + "{}")
                vectors[node] = self.let("wide", text, f"const {ctype}")
        with self.unrolled(VECTOR) as step:
            self.bind([axis], f"{self._names[axis]} + {step}")
            for node, vector in vectors.items():
                self._define(node, f"{vector}.at[{step}]")
            yield step

    # Values

    def value(self, root: Scalar) -> str:
        """The name of a value, after the statements that compute whatever is not at hand."""
        for node in scalar.walk([root], self.known, into_reductions=False):
            if node in self.known:
                continue
            if node.op == "const":
                self.known[node] = expressions.literal(node)
            elif node.op == "parameter":
                self.known[node] = _parameter_name(node.attribute)
            elif node.op == "reduce":
                total = self.identity(node)
                self.accumulate(node, total)
                self.known[node] = total
            else:
                self._define(node, self._expression(node, [self.known[arg] for arg in node.args]))
        return self.known[root]

    def _define(self, node: Scalar, text: str) -> None:
        self.known[node] = self.let("v", text, f"const {value_type(node.dtype)}")

    def _expression(self, node: Scalar, args: list[str]) -> str:
        match node.op:
            case "index":
                return self.index(node.attribute)
            case "inside":
                return self.holds(node.attribute)
            case "load":
                buffer, position, guards = node.attribute
                if buffer.immediate:
                    return expressions.from_bits(self._buffer(buffer), node.dtype)
                element = f"{self._buffer(buffer)}[{' + '.join([self.index(position), *args])}]"
                return _guarded(element, self.holds(guards), "0")
            case "checked":
                status, code, limit, guards = node.attribute
                details = self.index(limit), self.holds(guards), self._buffer(status)
                return f"checked({args[0]}, {', '.join(details)}, {self.index(code)})"
            case "rarely":
                condition, usual, *operands = args
                return f"{condition} ? {self._outlined(node)}({', '.join(operands)}) : {usual}"
        return expressions.operation(node, args)

    def _outlined(self, node: Scalar) -> str:
        dtypes = tuple(arg.dtype for arg in node.args[2:])
        body = scalar.outlined(node.attribute, dtypes)
        if body not in self._functions:
            outer = self._lines, self._depth, self.known
            self._lines, self._depth, self.known = [], 0, {}
            name = self.fresh(f"{ENTRY}_rare")
            parameters = (f"{value_type(t)} {_parameter_name(n)}" for n, t in enumerate(dtypes))
            signature = f"{value_type(body.dtype)} {name}({', '.join(parameters)})"
            with self.block(f"static __device__ __noinline__ {signature}"):
                self.line(f"return {self.value(body)};")
            self._functions[body] = name, "\n".join(self._lines)
            self._lines, self._depth, self.known = outer
        return self._functions[body][0]

    # Reductions

    def identity(self, node: Scalar) -> str:
        """A new variable in which to accumulate a reduction."""
        start = expressions.literal(scalar.identity(node.attribute.kind, node.dtype))
        return self.let("total", start, value_type(node.dtype))

    def combine(self, kind: ReductionKind, total: str, term: Scalar) -> None:
        """Fold a term into a variable."""
        with self.block(""):
            result = scalar.combine(kind, self.opaque(total, term.dtype), term)
            self.line(f"{total} = {self.value(result)};")

    def opaque(self, text: str, dtype: np.dtype) -> Scalar:
        """The present value of a C expression, as an operand of scalar expressions."""
        node = scalar.node("parameter", dtype, (), self.fresh("opaque"))
        self._define(node, text)
        return node

    def accumulate(self, node: Scalar, total: str, lane: str = "0", lanes: int = 1) -> None:
        """Fold into `total` the terms of a reduction that fall to one of several lanes."""
        kind, axes, guards = node.attribute
        body = scalar.walk(node.args, self.known)
        for inner in body:
            if inner.op == "reduce" and inner.axes <= self._names.keys() - set(axes):
                self.value(inner)

        def add_term(position: str, partial: str) -> None:
            self.bind(axes, position)
            with self.when(self.holds(guards)):
                self.combine(kind, partial, node.args[0])

        length, block = span(axes), SUM_BLOCK * lanes
        is_short = isinstance(length, int) and length <= block
        if is_short or kind != "sum" or not scalar.is_float(node.dtype):
            with self.shared_loop(length, lane, lanes, cost(body)) as position:
                add_term(position, total)
            return
        with self.loop(lane, self.index(length), block) as start:
            partial = self.identity(node)
            end = self.let("end", f"smaller<Index>({start} + {block}, {self.index(length)})")
            with self.loop(start, end, lanes, _unroll(cost(body))) as position:
                add_term(position, partial)
            self.line(f"{total} += {partial};")


def cost(nodes: Sequence[Scalar]) -> int:
    """About how much code a loop's body is. One with a loop of its own is not worth unrolling."""
    return len(nodes) + 2 + sum(MOST_UNROLLED for node in nodes if node.op == "reduce")


def _unroll(body_cost: int) -> int:
    return 8 if body_cost <= 8 else 4 if 4 * body_cost <= MOST_UNROLLED else 1


def _guarded(access: str, condition: str, zero: str) -> str:
    return access if condition == "true" else f"{condition} ? {access} : {zero}"


def _buffer_name(number: int, buffer: Buffer) -> str:
    return f"{'constant' if buffer.constant else 'buffer'}{number}"


def _parameter_name(position: int) -> str:
    return f"parameter{position}"
