"""A loop nest: the unit that the compiler hands to a back end, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mgrt._core import sizes
from mgrt._core.sizes import Expr, extent_of, is_axis, product, substitute, symbols_of
from mgrt.kernel import Dim, Index, scalar
from mgrt.kernel.scalar import Buffer, Scalar

Renaming = Mapping[Expr, tuple[Expr, ...]]  # the axes to loop over in place of each


class Store(NamedTuple):
    buffer: Buffer
    position: Dim
    value: Scalar


@dataclass(frozen=True)
class Nest:
    """For every point of `axes`, in any order: evaluate all the values, then store them.

    No point reads what another stores. `axes` run from the outermost in memory to the innermost.
    Reductions may nest, and one that ignores some axes is meant to be computed once, outside them;
    all such reductions in a nest depend on the same axes.
    """

    axes: tuple[Expr, ...]
    stores: tuple[Store, ...]
    # A bool; if it is false, the nest is not run.
    predicate: Buffer | None = None

    @cached_property
    def nodes(self) -> list[Scalar]:
        return scalar.walk(store.value for store in self.stores)

    @cached_property
    def reductions(self) -> list[Scalar]:
        return [node for node in self.nodes if node.op == "reduce"]

    @cached_property
    def all_axes(self) -> tuple[Expr, ...]:
        """Its own axes, then those of its reductions."""
        inner = (axis for node in self.reductions for axis in node.attribute.axes)
        return tuple(dict.fromkeys((*self.axes, *inner)))

    @cached_property
    def dims(self) -> list[Dim]:
        """Every position, guard and other index expression."""
        return [store.position for store in self.stores] + [d for n in self.nodes for d in n.dims]

    @cached_property
    def written(self) -> tuple[Buffer, ...]:
        """The buffers that it stores to, other than the status of a check."""
        statements = (n.attribute.buffer for n in self.nodes if n.op in ("write", "target"))
        return tuple(dict.fromkeys((*(store.buffer for store in self.stores), *statements)))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The kernel's first arguments: the stored buffers, the others, and last the predicate."""
        found = [*self.written, *(n.attribute[0] for n in self.nodes if n.op in scalar.ACCESSES)]
        return (*dict.fromkeys(found), *([self.predicate] if self.predicate else []))

    @cached_property
    def sizes(self) -> tuple[Expr, ...]:
        """The kernel's remaining arguments: the run-time sizes that it uses."""
        dims = [*self.dims, *map(extent_of, self.all_axes)]
        return tuple(sorted({s for d in dims for s in symbols_of(d) if not is_axis(s)}, key=repr))

    @cached_property
    def work(self) -> Dim:
        """Roughly how many scalar operations it does."""
        if self.stores[0].value.op == "procedure":
            each: Dim = self.stores[0].value.attribute
            return product(map(extent_of, self.axes)) * each
        loops = [node.axes.union(node.attribute.axes) for node in self.reductions]
        total = product(map(extent_of, self.axes)) * len(
            scalar.walk((store.value for store in self.stores), into_reductions=False)
        )
        for node, axes in zip(self.reductions, loops, strict=True):
            terms = product(map(extent_of, axes))
            if pair := factors(node):
                # Its operands are read once, and then multiplied in registers, which is cheap.
                total += terms // 4 + sum(product(map(extent_of, load.axes)) for load in pair)
            else:
                total += terms * (len(scalar.walk(node.args, into_reductions=False)) + 1)
        return total

    def replacing(self, old: Scalar, new: Scalar) -> Nest:
        """The same nest, with another node in place of one."""
        return self.rewrite(replace=lambda node: new if node is old else node)

    def rewrite(
        self,
        values: Mapping[Expr, Dim] | None = None,
        axes: Renaming | None = None,
        replace: Callable[[Scalar], Scalar] | None = None,
    ) -> Nest:
        """Substitute `values` for symbols, and loop over `axes[a]` wherever it looped over `a`.

        `replace` sees each node once its operands and indices are rewritten.
        """
        given, renamed = dict(values or {}), axes or {}
        done = _rewrite_all(self.nodes, given, renamed, replace)
        stores = (
            Store(s.buffer, substitute(s.position, given), done[s.value]) for s in self.stores
        )
        return Nest(_renamed(self.axes, renamed), tuple(stores), self.predicate)


def rewritten(root: Scalar, values: dict[Expr, Dim], axes: Renaming | None = None) -> Scalar:
    """`Nest.rewrite`, for one value."""
    return _rewrite_all(scalar.walk([root]), values, axes or {}, None)[root]


def _rewrite_all(
    nodes: list[Scalar],
    values: dict[Expr, Dim],
    axes: Renaming,
    replace: Callable[[Scalar], Scalar] | None,
) -> dict[Scalar, Scalar]:
    done: dict[Scalar, Scalar] = {}
    for old in nodes:
        new = _rebuild(old, tuple(done[arg] for arg in old.args), values, axes)
        done[old] = replace(new) if replace else new
    return done


def _renamed(old: tuple[Expr, ...], axes: Renaming) -> tuple[Expr, ...]:
    return tuple(new for axis in old for new in axes.get(axis, (axis,)))


def _rebuild(
    old: Scalar, args: tuple[Scalar, ...], values: dict[Expr, Dim], axes: Renaming
) -> Scalar:
    dims = [substitute(dim, values) for dim in old.dims]
    match old.op:
        case "index":
            return scalar.index(dims[0])
        case "inside":
            return scalar.inside(dims)
        case "load":
            return scalar.load(old.attribute.buffer, dims[0], dims[1:], *args)
        case "checked":
            check = scalar.Check(old.attribute.status, dims[0], dims[1], tuple(dims[2:]))
            return scalar.checked(args[0], check)
        case "reduce":
            return scalar.reduce(
                old.attribute.kind, _renamed(old.attribute.axes, axes), args[0], dims
            )
        case "procedure":
            return scalar.node(old.op, old.dtype, args, dims[0])
        case "select":
            return scalar.select(*args)
    return old if args == old.args else scalar.node(old.op, old.dtype, args, old.attribute)


def factors(node: Scalar) -> tuple[Scalar, Scalar] | None:
    """The two loads that a reduction multiplies and sums, if that is all it does."""
    if node.op != "reduce" or node.attribute.kind != "sum" or node.args[0].op != "mul":
        return None
    left, right = map(_under_conversions, node.args[0].args)
    plain = all(side.op == "load" and not side.args for side in (left, right))
    return (left, right) if plain and left is not right else None


def _under_conversions(node: Scalar) -> Scalar:
    while node.op in ("convert", "bitcast") or (node.op == "shl" and node.args[1].op == "const"):
        node = node.args[0]
    return node


def index_over(name: str, extents: Sequence[Dim]) -> tuple[Index, tuple[Expr, ...]]:
    """An index that covers a shape, and its loop variables: an extent of 1 needs none."""
    index = tuple(0 if n == 1 else sizes.axis(f"{name}{i}", n) for i, n in enumerate(extents))
    return index, variables_in(index)


def variables_in(index: Iterable[Dim]) -> tuple[Expr, ...]:
    return tuple(at for at in index if isinstance(at, Expr))


def dense_strides(dims: Index, order: Sequence[int] | None = None) -> Index:
    """The strides of an array whose axes lie in memory in the given order, outermost first."""
    strides: list[Dim] = [0] * len(dims)
    step: Dim = 1
    for axis in reversed(range(len(dims)) if order is None else order):
        strides[axis], step = step, step * dims[axis]
    return tuple(strides)


def row_major(index: Sequence[Dim], dims: Sequence[Dim]) -> Dim:
    """The position of an element in a contiguous array."""
    position: Dim = 0
    for at, dim in zip(index, dims, strict=True):
        position = position * dim + at
    return position


class Rendered(NamedTuple):
    """A nest as source text, in which the kernel is called `ENTRY`."""

    source: str
    tasks: Dim  # of the nest's sizes: the range that CPU threads share, or CUDA blocks
    block_threads: int = 0
    workspace: Dim = 0  # bytes of a temporary that the step gets before its other arguments
    library: Any = None  # how a vendor library can do the same, for the back end's `load`


ENTRY = "MGRT_ENTRY"
