"""Writes one kernel: its statements, their scopes, and the values that each scope has at hand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from math import prod

import numpy as np

from mgrt._core.sizes import Expr, ceil_div, extent_of, symbols_of
from mgrt.backends.cuda import expressions
from mgrt.backends.cuda.code import Code
from mgrt.backends.cuda.expressions import all_of, memory_type, value_type
from mgrt.backends.cuda.geometry import (
    MOST_UNROLLED,
    SUM_BLOCK,
    cost,
    is_wide,
    is_wide_load,
    is_wide_reduction,
    span,
    vector_width,
)
from mgrt.kernel import Dim, scalar
from mgrt.kernel.chains import stages_of
from mgrt.kernel.loops import ENTRY, Nest, Store
from mgrt.kernel.scalar import Buffer, ReductionKind, Scalar

LARGEST_32_BIT_INDEX = 1 << 30  # leaves room for a last block that runs past the end


class KernelWriter:
    """Until `await_inputs` has been called, it refuses to name any memory but constants."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self._lines: list[str] = []
        self._depth = 1
        self._numbers = count()
        self._awaited = False
        self._shared_bytes = 0
        self._functions: dict[Scalar, tuple[str, str]] = {}  # the name and source of each body
        self._names: dict[Expr, str] = {size: f"size{n}" for n, size in enumerate(nest.sizes)}
        self.known: dict[Scalar, str] = {}  # the values that have a name in the current scope
        # Buffers of which the block holds a stretch in shared memory: its array, and its start.
        self.staged: dict[Buffer, tuple[str, str]] = {}

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def fresh(self, hint: str) -> str:
        return f"{hint}{next(self._numbers)}"

    def let(self, hint: str, text: str, ctype: str = "const Index") -> str:
        name = self.fresh(hint)
        self.line(f"{ctype} {name} = {text};")
        return name

    def array(self, hint: str, dtype: np.dtype, *extents: int) -> str:
        """An array of zeros in registers."""
        name = self.fresh(hint)
        self.line(f"{value_type(dtype)} {name}{_bounds(extents)} = {{}};")
        return name

    def shared(self, hint: str, dtype: np.dtype, *extents: int) -> str:
        """An uninitialised array in shared memory."""
        name = self.fresh(hint)
        self.line(f"alignas(16) __shared__ {memory_type(dtype)} {name}{_bounds(extents)};")
        self._shared_bytes += ceil_div(prod(extents) * dtype.itemsize, 16) * 16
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
    def shared_loop(
        self, length: Dim, lane: str, lanes: int, cost: int, width: int = 1
    ) -> Iterator[str]:
        """A lane's turns of `width` among `length` iterations, each of about `cost` operations."""
        start, step, cost = f"{lane} * {width}", lanes * width, cost * width
        trips = ceil_div(length, step)
        if isinstance(trips, int) and trips * cost <= max(MOST_UNROLLED, cost):
            with self.unrolled(trips) as trip:
                position = self.let("at", f"{trip} * {step} + {start}")
                with self.when(self.below(position, length, step)):
                    yield position
        else:
            with self.loop(start, self.index(length), step, _unroll(cost)) as position:
                yield position

    def await_inputs(self) -> None:
        """Wait for the kernel before, on every path; then stop if the nest is not to run."""
        assert self._depth == 1 and not self._awaited
        self._awaited = True
        self.line("await_inputs();")
        if self.nest.predicate is not None:
            self.line(f"if (!{self.value(scalar.load(self.nest.predicate, 0))}) return;")

    def finish(self, blocks: Dim, threads: int) -> Code:
        assert self._awaited
        parameters = [self._parameter(*numbered) for numbered in enumerate(self.nest.buffers)]
        parameters += [f"i64 {self._names[size]}" for size in self.nest.sizes]
        functions = "".join(f"{source}\n" for _, source in self._functions.values())
        body = "\n".join([f"    using Index = {self._index_type()};", *self._lines, ""])
        return Code(functions, tuple(parameters), body, blocks, threads, self._shared_bytes)

    # Indices

    def index(self, dim: Dim) -> str:
        return expressions.index(dim, self._names)

    def holds(self, guards: Iterable[Dim]) -> str:
        return all_of(f"{self.index(guard)} >= 0" for guard in guards)

    def below(self, position: str, limit: Dim, multiple: int) -> str:
        """The test that a position, which runs to a multiple of something, is within its limit."""
        return "true" if limit % multiple == 0 else f"{position} < {self.index(limit)}"

    def clamped(self, position: str, limit: Dim, multiple: int, width: int = 1) -> str:
        """Such a position, held to the start of the last `width` items within the limit."""
        last = self.index(limit - width)
        return position if limit % multiple == 0 else f"smaller<Index>({position}, {last})"

    def digits(self, flat: str, extents: Sequence[Dim]) -> list[str]:
        """The index of a position in row-major order."""
        if len(extents) > 1 and extents[0] == 1:  # which the compiler cannot tell to be zero
            return ["0", *self.digits(flat, extents[1:])]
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
        loops = [stage.axes for stage in stages_of(nest)]
        loops += [node.attribute.axes for node in nest.reductions]
        bounds = map(expressions.magnitude, [*nest.dims, *map(span, loops)])
        return "i64" if nest.sizes or max(bounds) > LARGEST_32_BIT_INDEX else "i32"

    # Memory

    def _parameter(self, number: int, buffer: Buffer) -> str:
        # Never `const __restrict__`: that would let the compiler move loads above the wait.
        ctype = "i64" if buffer.immediate else f"{memory_type(buffer.dtype)}*"
        return f"{ctype} {_buffer_name(number, buffer)}"

    def parameter_for(self, buffer: Buffer) -> str:
        """Only to pass on to a function that does its own waiting."""
        return _buffer_name(self.nest.buffers.index(buffer), buffer)

    def _buffer(self, buffer: Buffer) -> str:
        assert self._awaited or buffer.constant, "only constants may be read before the wait"
        return self.parameter_for(buffer)

    def element(self, buffer: Buffer, offset: str) -> str:
        if buffer in self.staged:
            array, start = self.staged[buffer]
            return f"{array}[{offset} - {start}]"
        return f"{self._buffer(buffer)}[{offset}]"

    def vector_address(self, buffer: Buffer, offset: str) -> str:
        """The arguments that tell a wide access where to go, and whether that is aligned."""
        # A constant may lie anywhere on the host, but its copy on the device has a block to itself.
        is_ours = buffer.aligned or buffer.constant or buffer in self.staged
        aligned = "true" if is_ours else f"is_aligned({self._buffer(buffer)})"
        return f"&{self.element(buffer, offset)}, {aligned}"

    def wide_load(self, node: Scalar, function: str, ctype: str) -> str:
        """A call that reads from where a load does, or zeros where its guards fail."""
        buffer, position, guards = node.attribute
        call = f"{function}({self.vector_address(buffer, self.index(position))})"
        return _guarded(call, self.holds(guards), ctype + "{}")

    def store(self, store: Store, value: str) -> None:
        self.store_at(store.buffer, self.index(store.position), value)

    def store_at(self, buffer: Buffer, offset: str, value: str) -> None:
        self.line(f"{self.element(buffer, offset)} = {value};")

    def store_point(self, stores: Sequence[Store]) -> None:
        """Compute all the values at the current point, then store them."""
        values = [self.value(store.value) for store in stores]
        for store, value in zip(stores, values, strict=True):
            self.store(store, value)

    def store_points(
        self,
        stores: Sequence[Store],
        axes: Sequence[Expr],
        width: int,
        given: Mapping[Scalar, str],
    ) -> None:
        """The same for `width` steps along the last axis. `given` has arrays of some values."""
        vectors = [
            self.let("result", "{}", f"Vector<{memory_type(store.buffer.dtype)}, {width}>")
            for store in stores
        ]
        with self.across_vector(axes, [store.value for store in stores], width, given) as step:
            for store, vector in zip(stores, vectors, strict=True):
                self.line(f"{vector}.at[{step}] = {self.value(store.value)};")
        for store, vector in zip(stores, vectors, strict=True):
            if width > 1 and is_wide(store.position, axes[-1], width):
                address = self.vector_address(store.buffer, self.index(store.position))
                self.line(f"store_vector({vector}, {address});")
            else:
                with self.across_vector(axes, [], width) as step:
                    self.store(store, f"{vector}.at[{step}]")

    @contextmanager
    def across_vector(
        self,
        axes: Sequence[Expr],
        roots: Iterable[Scalar],
        width: int,
        given: Mapping[Scalar, str] | None = None,
    ) -> Iterator[str]:
        """`width` steps along the last axis from where it is, with wide loads where possible."""
        arrays = dict(given or {})
        for node in scalar.walk(roots, {*self.known, *arrays}, into_reductions=False):
            if width > 1 and is_wide_load(node, axes[-1], width):
                ctype = f"Vector<{memory_type(node.dtype)}, {width}>"
                text = self.wide_load(node, f"load_vector<{width}>", ctype)
                arrays[node] = self.let("wide", text, f"const {ctype}") + ".at"
            elif width > 1 and is_wide_reduction(node, axes[-1]):
                arrays[node] = self._reduce_across(node, axes, width)
        with self.unrolled(width) as step:
            if width > 1:
                self.bind(axes[-1:], f"{self._names[axes[-1]]} + {step}")
            for node, array in arrays.items():
                self._define(node, f"{array}[{step}]")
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
                element = self.element(buffer, " + ".join([self.index(position), *args]))
                return _guarded(element, self.holds(guards), "0")
            case "checked":
                status, code, limit, guards = node.attribute
                details = self.index(limit), self.holds(guards), self._buffer(status)
                return f"checked({args[0]}, {', '.join(details)}, {self.index(code)})"
            case "rarely":
                condition, usual, *operands = args
                return f"{condition} ? {self._outlined(node)}({', '.join(operands)}) : {usual}"
        if cheaper := expressions.on_float16(node):
            return f"{cheaper[0]}({', '.join(map(self.value, cheaper[1]))})"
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

    def _reduce_across(self, node: Scalar, outer: Sequence[Expr], width: int) -> str:
        """An array of a short reduction's values, for `width` steps along the last outer axis."""
        kind, axes, guards = node.attribute
        totals = self.array("totals", node.dtype, width)
        with self.unrolled(width) as step:
            self.line(f"{totals}[{step}] = {self.identity(node)};")
        with self.shared_loop(span(axes), "0", 1, width * cost(scalar.walk(node.args))) as position:
            self.bind(axes, position)
            with self.when(self.holds(guards)), self.across_vector(outer, node.args, width) as step:
                self.combine(kind, f"{totals}[{step}]", node.args[0])
        return totals

    def accumulate(self, node: Scalar, total: str, lane: str = "0", lanes: int = 1) -> None:
        """Fold into `total` the terms of a reduction that fall to one of several lanes."""
        kind, axes, guards = node.attribute
        body = scalar.walk(node.args, self.known)
        for inner in body:
            if inner.op == "reduce" and inner.axes <= self._names.keys() - set(axes):
                self.value(inner)

        is_cut = any(axes[-1] in symbols_of(guard) for guard in guards)
        width = 1 if is_cut else vector_width(axes, node.args, lanes)

        def add_terms(position: str, partial: str) -> None:
            self.bind(axes, position)
            with self.when(self.holds(guards)), self.across_vector(axes, node.args, width):
                self.combine(kind, partial, node.args[0])

        length, block = span(axes), SUM_BLOCK * lanes
        is_short = isinstance(length, int) and length <= block
        if is_short or kind != "sum" or not scalar.is_float(node.dtype):
            with self.shared_loop(length, lane, lanes, cost(body), width) as position:
                add_terms(position, total)
            return
        with self.loop(f"{lane} * {width}", self.index(length), block) as start:
            partial = self.identity(node)
            end = self.let("end", f"smaller<Index>({start} + {block}, {self.index(length)})")
            with self.loop(start, end, lanes * width, _unroll(cost(body))) as position:
                add_terms(position, partial)
            self.line(f"{total} += {partial};")


def _unroll(body_cost: int) -> int:
    return 8 if body_cost <= 8 else 4 if 4 * body_cost <= MOST_UNROLLED else 1


def _bounds(extents: Sequence[int]) -> str:
    return "".join(f"[{extent}]" for extent in extents)


def _guarded(access: str, condition: str, zero: str) -> str:
    return access if condition == "true" else f"{condition} ? {access} : {zero}"


def _buffer_name(number: int, buffer: Buffer) -> str:
    return f"{'constant' if buffer.constant else 'buffer'}{number}"


def _parameter_name(position: int) -> str:
    return f"parameter{position}"
