"""Sequential code, for the few operators whose elements cannot be computed one by one.

A procedure is a nest whose one value is a `procedure` node: at each point it runs statements in
order. They are nodes too, so that every pass over nests works on them, but each statement
evaluates its operands afresh.

| op | args | attribute | meaning |
|---|---|---|---|
| `procedure` | *statements | Dim | run them; the Dim is roughly their work |
| `variable` | | number | its current value |
| `let` | variable, value | | assign it |
| `write` | offset, value | `Address` | `buffer[offset] = value` |
| `when` `while` | condition, *statements | | as in C |
| `call` | *arguments | callee | the int64 that a back end's own function returns |
| `source` `target` | offset | `Address` | a pointer, through which a callee reads, or also writes |

Until a back end prepares it, an operator that needs several nests is one nest with a `routine`
node, whose operands name the buffers that it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from mgrt._core.sizes import Expr, product
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.estimates import stride
from mgrt.kernel.loops import Nest, Store, dense_strides, index_over
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.scalar import BOOL, INT64, Address, Buffer, Check, ReductionKind, Scalar

Position = Scalar | Dim
Body = Callable[..., list[Nest]]


def _as_scalar(position: Position) -> Scalar:
    return position if isinstance(position, Scalar) else scalar.index(position)


@dataclass
class Array:
    """A strided array in a buffer."""

    buffer: Buffer
    dims: Index
    strides: Index

    @staticmethod
    def scratch(dtype: np.dtype, dims: Index) -> Array:
        return Array(Buffer(dtype, product(dims)), dims, dense_strides(dims))

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow each other in row-major order."""
        steps = zip(self.dims, self.strides, dense_strides(self.dims), strict=True)
        return all(dim == 1 or step == dense for dim, step, dense in steps)

    def locate(self, index: Sequence[Position]) -> tuple[Dim, Scalar | None]:
        """An element's position, as an expression and a computed part."""
        known: Dim = 0
        computed = None
        for at, step in zip(index, self.strides, strict=True):
            if isinstance(at, Scalar):
                term = at if step == 1 else at * scalar.index(step)
                computed = term if computed is None else computed + term
            else:
                known += at * step
        return known, computed

    def __call__(self, *index: Position) -> Scalar:
        known, computed = self.locate(index)
        return scalar.load(self.buffer, known, (), computed)

    def offset(self, index: Sequence[Position]) -> Scalar:
        known, computed = self.locate(index)
        return scalar.index(known) if computed is None else computed + scalar.index(known)

    def pointer(self, index: Sequence[Position], *, writable: bool = False) -> Scalar:
        op = "target" if writable else "source"
        return scalar.node(op, INT64, (self.offset(index),), Address(self.buffer, 0, ()))


def fill(array: Array, element: Callable[[Index], Scalar]) -> Nest:
    """The nest that stores `element(index)` at each index."""
    index, axes = index_over("i", array.dims)
    position, _ = array.locate(index)
    in_memory_order = tuple(sorted(axes, key=lambda axis: -stride(position, axis)))
    return normalize(Nest(in_memory_order, (Store(array.buffer, position, element(index)),)))


class Rows:
    """The lines of an array along one axis. `others` is an index over the remaining axes."""

    def __init__(self, dims: Index, axis: int) -> None:
        self.dims, self.axis, self.length = dims, axis, dims[axis]
        self.shape = self.others_in(dims)
        self.others, self.axes = index_over("row", self.shape)

    def others_in(self, index: Index) -> Index:
        return index[: self.axis] + index[self.axis + 1 :]

    def at(self, place: Position, others: Index | None = None) -> tuple[Position, ...]:
        """The whole index of a place in the row."""
        others = self.others if others is None else others
        return (*others[: self.axis], place, *others[self.axis :])

    def scratch(self, dtype: np.dtype) -> Array:
        """An array of the same shape, in which each row is contiguous."""
        order = sorted(range(len(self.dims)), key=lambda axis: axis == self.axis)
        return Array(Buffer(dtype, product(self.dims)), self.dims, dense_strides(self.dims, order))

    def reduce(self, kind: ReductionKind, term: Callable[[Any], Scalar], others: Index) -> Scalar:
        """`term(index)` combined along one row."""
        (place,), axes = index_over("along", [self.length])
        return scalar.reduce(kind, axes, term(self.at(place, others)))


class Procedure:
    """Collects statements."""

    def __init__(self) -> None:
        self._statements: list[Scalar] = []
        self._numbers = count()

    def variable(self, value: Position) -> Scalar:
        """A new variable, for the rest of the enclosing block."""
        value = _as_scalar(value)
        variable = scalar.node("variable", value.dtype, (), next(self._numbers))
        self.let(variable, value)
        return variable

    def let(self, variable: Scalar, value: Scalar) -> None:
        self._statements.append(scalar.node("let", BOOL, (variable, value)))

    def write(self, array: Array, index: Sequence[Position], value: Scalar) -> None:
        address = Address(array.buffer, 0, ())
        self._statements.append(scalar.node("write", BOOL, (array.offset(index), value), address))

    def call(self, callee: Hashable, *arguments: Position) -> Scalar:
        """Call a back end's own function now. Gives a variable with its result."""
        return self.variable(scalar.node("call", INT64, tuple(map(_as_scalar, arguments)), callee))

    @contextmanager
    def _block(self, op: str, condition: Scalar) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        outer.append(scalar.node(op, BOOL, (condition, *self._statements)))
        self._statements = outer

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        with self._block("when", condition):
            yield

    @contextmanager
    def repeat_while(self, condition: Scalar) -> Iterator[None]:
        with self._block("while", condition):
            yield

    @contextmanager
    def over(self, start: Position, stop: Position) -> Iterator[Scalar]:
        counter = self.variable(start)
        with self.repeat_while(counter < _as_scalar(stop)):
            yield counter
            self.let(counter, counter + 1)

    def nest(self, axes: Sequence[Expr], result: Array, work: Dim) -> Nest:
        """The nest that runs the statements at each point of the axes, `work` operations each."""
        root = scalar.node("procedure", BOOL, tuple(self._statements), work)
        return Nest(tuple(axes), (Store(result.buffer, 0, root),))


def statements(nest: Nest) -> tuple[Scalar, ...] | None:
    """A procedure's statements; None for any other nest."""
    root = nest.stores[0].value
    return root.args if root.op == "procedure" else None


@dataclass
class Result(Array):
    """What a routine fills, and through which it reports an index that is out of range."""

    check: Check

    def checked(self, index: Scalar, limit: Dim) -> Scalar:
        return scalar.checked(index, self.check._replace(limit=limit))


def routine(
    body: Body,
    result: Result,
    operands: Sequence[Array],
    attributes: tuple[Any, ...],
    in_place: bool,
) -> Nest:
    """The one nest that stands for `body(result, *operands, *attributes)` until `expand`.

    `in_place` says that the result may take the first operand's buffer.
    """
    # With a computed offset, a load may read anywhere in its buffer.
    anywhere = scalar.const(0, INT64)
    uses = [
        scalar.node("load", x.buffer.dtype, (anywhere,), Address(x.buffer, 0, ())) for x in operands
    ]
    if in_place and operands[0].strides == result.strides:
        uses[0] = scalar.node("load", uses[0].dtype, (), uses[0].attribute)
    layouts = tuple((array.dims, array.strides) for array in (result, *operands))
    args = (scalar.checked(anywhere, result.check), *uses)
    root = scalar.node("routine", result.buffer.dtype, args, (body, layouts, attributes))
    return Nest((), (Store(result.buffer, 0, root),))


def expand(nest: Nest, bodies: Mapping[Body, Body] | None = None) -> list[Nest]:
    """The nests and procedures that a routine stands for; any other nest as it is.

    `bodies` has a back end's own version of some routines' portable bodies.
    """
    buffer, _, root = nest.stores[0]
    if root.op != "routine":
        return [nest]
    (check, *uses), (body, (layout, *layouts), attributes) = root.args, root.attribute
    # A rewrite turns the load of an empty buffer into a constant.
    buffers = (use.attribute.buffer if use.op == "load" else Buffer(use.dtype, 0) for use in uses)
    operands = [Array(each, *x) for each, x in zip(buffers, layouts, strict=True)]
    body = (bodies or {}).get(body, body)
    parts = body(Result(buffer, layout[0], layout[1], check.attribute), *operands, *attributes)
    return [replace(part, predicate=nest.predicate) for part in parts]
