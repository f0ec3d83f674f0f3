"""Running a primitive's body for one element, whether to see what it reads or to build it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mgrt._core import sizes
from mgrt._core.guards import SizeContext
from mgrt._core.primitive import Kind
from mgrt._core.sizes import Expr, is_axis, symbols_of
from mgrt.compiler.flow import Node
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.bodies import ErrorMaker
from mgrt.kernel.loops import index_over
from mgrt.kernel.scalar import Guards, Scalar


class Access(NamedTuple):
    """Which element of a node a kernel reads at each point of its loops."""

    index: Index  # type: ignore[assignment]
    loops: tuple[Expr, ...]  # the axes that enclose the read, outermost first
    guards: Guards = ()
    direct: bool = False  # the reader needs a load from memory, not a computed value

    @property
    def axes(self) -> frozenset[Expr]:
        """The loops on which the element depends."""
        dims = (*self.index, *self.guards)
        return frozenset(s for dim in dims for s in symbols_of(dim) if is_axis(s))

    def hoisted(self) -> Access:
        """The same read, moved out of the innermost loops that it ignores."""
        loops, needed = list(self.loops), self.axes
        while loops and loops[-1] not in needed:
            loops.pop()
        return self._replace(loops=tuple(loops))


class Reader(ABC):
    """Supplies the operands of bodies."""

    def __init__(self, size_context: SizeContext, positions: dict[Node, int]) -> None:
        self.sizes, self.positions = size_context, positions

    @abstractmethod
    def read(self, node: Node, access: Access) -> Scalar:
        """An element of an operand."""

    @abstractmethod
    def check(self, node: Node, value: Scalar, limit: Dim, error: ErrorMaker, at: Access) -> Scalar:
        """See `Site.checked`."""

    def operand_access(self, operand: Node, access: Access, dims: Sequence[Dim]) -> Access:
        """The access to an operand that is broadcast to `dims`."""
        if operand.dims == dims:
            return access
        skipped = len(dims) - len(operand.dims)
        index = tuple(
            0 if own == 1 or (own != dim and self.is_one(own)) else at
            for own, dim, at in zip(
                operand.dims, dims[skipped:], access.index[skipped:], strict=True
            )
        )
        # A single element is always there to read.
        guards = access.guards if any(at != 0 for at in index) or 0 in operand.dims else ()
        return access._replace(index=index, guards=guards).hoisted()

    def is_one(self, dim: Dim) -> bool:
        """A size that depends on data has no hint, and is never broadcast."""
        return sizes.substitute(dim, self.sizes.hints) == 1 and self.sizes.equal(dim, 1)

    def element(self, node: Node, access: Access) -> Scalar:
        """An element of a node, from its operands."""
        if node.kind != Kind.ELEMENTWISE:
            site = _Site(self, node, access, access.loops)
            operands = [_Operand(site, operand) for operand in node.inputs]
            result: Scalar = node.primitive.body(site, *operands, *node.attributes)
            return result
        values = [self.read(x, self.operand_access(x, access, node.dims)) for x in node.inputs]
        body = node.body or node.primitive.body
        return scalar.cast(body(*map(scalar.widen, values)) if body else values[0], node.dtype)


@dataclass
class _Site:
    reader: Reader
    node: Node
    access: Access
    loops: tuple[Expr, ...]

    @property
    def index(self) -> Index:
        return self.access.index

    @property
    def dims(self) -> Index:
        return self.node.dims

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    def axes(self, name: str, extents: Sequence[Dim]) -> tuple[Index, tuple[Expr, ...]]:
        index, variables = index_over(f"{name}{self.reader.positions[self.node]}_", extents)
        # A reduction is computed outside the loops that it ignores.
        needed = self.access.axes
        self.loops = (*(axis for axis in self.access.loops if axis in needed), *variables)
        return index, variables

    def checked(self, value: Scalar, limit: Dim, error: ErrorMaker) -> Scalar:
        return self.reader.check(self.node, value, limit, error, self.access)


@dataclass
class _Operand:
    site: _Site
    node: Node

    @property
    def dims(self) -> Index:
        return self.node.dims

    @property
    def dtype(self) -> np.dtype:
        # A contraction widens narrow operands for itself.
        return self.site.dtype if self.site.node.kind == Kind.CONTRACTION else self.node.dtype

    def _access(self, index: Sequence[Dim], guards: Iterable[Dim] = ()) -> Access | None:
        outer, kind = self.site.access, self.site.node.kind
        kept = scalar.open_guards(guards)
        if kept is None or 0 in self.dims:
            return None
        direct = kind == Kind.CONTRACTION or (kind == Kind.VIEW and outer.direct)
        return Access(tuple(index), self.site.loops, outer.guards + kept, direct).hoisted()

    def _read(self, access: Access | None) -> Scalar:
        value = self.site.reader.read(self.node, access) if access else None
        return scalar.const(0, self.dtype) if value is None else scalar.cast(value, self.dtype)

    def at(self, index: Sequence[Dim], guards: Iterable[Dim] = ()) -> Scalar:
        return self._read(self._access(index, guards))

    def broadcast_at(self, index: Sequence[Dim], dims: Sequence[Dim]) -> Scalar:
        access = self._access(index)
        return self._read(access and self.site.reader.operand_access(self.node, access, dims))

    def gather(self, before: Index, position: Scalar, after: Index) -> Scalar:
        extent = self.dims[len(before)]
        stand_in = sizes.axis("gathered", extent)
        # The size may be zero only when the program runs; then there is nothing to read.
        access = self._access((*before, stand_in, *after), [extent - 1])
        found = self._read(access and access._replace(direct=True))
        nodes: dict[Scalar, Scalar] = {}
        for node in scalar.walk([found]):
            args = tuple(nodes[arg] for arg in node.args)
            nodes[node] = _at_position(node, args, stand_in, position)
        # The check must happen even if the element turns out not to depend on the position.
        result = nodes[found]
        if position in scalar.walk([result]):
            return result
        # Never chosen, but it has to differ, or the choice would be folded away.
        other = scalar.const(int(result is scalar.const(0, self.dtype)), self.dtype)
        return scalar.select(position >= 0, result, other)


def _at_position(node: Scalar, args: tuple[Scalar, ...], axis: Expr, position: Scalar) -> Scalar:
    """A node, with a computed position in place of an axis."""
    if axis not in node.axes:
        return node
    if node.op == "index":
        return scalar.evaluate(node.attribute, {axis: position})
    if node.op != "load":
        return scalar.node(node.op, node.dtype, args, node.attribute)
    buffer, address, guards = node.attribute
    start = sizes.substitute(address, {axis: 0})
    return scalar.load(buffer, start, guards, scalar.evaluate(address - start, {axis: position}))
