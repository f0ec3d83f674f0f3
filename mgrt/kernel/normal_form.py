"""The normal form of a nest: positions affine where they can be, over as few axes as possible."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from mgrt._core import sizes
from mgrt._core.sizes import Expr, coefficient, extent_of, substitute, symbols_of
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import main_position, stride
from mgrt.kernel.loops import Nest, Store, factors
from mgrt.kernel.scalar import Buffer, Scalar

Run = tuple[Expr, ...]


def normalize(nest: Nest) -> Nest:
    """Split the axes that are divided, then merge the ones that are contiguous everywhere."""
    while found := next(_splits(nest), None):
        axis, inner_extent = found
        outer = sizes.axis(f"{axis}o", extent_of(axis) // inner_extent)
        inner = sizes.axis(f"{axis}i", inner_extent)
        nest = nest.rewrite({axis: outer * inner_extent + inner}, {axis: (outer, inner)})
    if any(len(node.attribute.axes) > 1 and not factors(node) for node in nest.reductions):
        nest = nest.rewrite(replace=_in_memory_order)
    loops = [nest.axes, *(node.attribute.axes for node in nest.reductions)]
    return merge(nest, [run for axes in loops for run in contiguous_runs(nest, axes)])


def _splits(nest: Nest) -> Iterator[tuple[Expr, Dim]]:
    """Axes, each with the extent of an inner part, whose splitting removes a quotient."""
    pending = list(nest.dims)
    while pending:
        dim = pending.pop()
        for atom in (a for atoms, _ in getattr(dim, "terms", ()) for a in atoms):
            if atom.kind != "floordiv":
                continue
            pending.append(atom.left)
            for axis in nest.all_axes:
                step = coefficient(atom.left, axis)
                if step is None or step == 0 or (isinstance(step, Expr) and step.atom is None):
                    continue
                inner = atom.right // (abs(step) if isinstance(step, int) else step)
                extent = extent_of(axis)
                proper = inner not in (0, 1, extent) and atom.right % step == 0
                if proper and extent % inner == 0 and symbols_of(inner).isdisjoint(nest.all_axes):
                    yield axis, inner


def _in_memory_order(node: Scalar) -> Scalar:
    """A reduction with its axes in the order in which its widest operand lies in memory."""
    if node.op != "reduce" or factors(node):
        return node
    position = main_position(node)
    kind, axes, guards = node.attribute
    ordered = sorted(axes, key=lambda axis: -stride(position, axis))
    return scalar.reduce(kind, ordered, node.args[0], guards)


def contiguous_runs(nest: Nest, axes: Sequence[Expr], ignoring: Scalar | None = None) -> list[Run]:
    """`axes`, cut wherever some index does not step evenly from one into the next."""
    dims = [store.position for store in nest.stores]
    dims += [dim for node in nest.nodes if node is not ignoring for dim in node.dims]
    runs = [[axis] for axis in axes[:1]]
    for outer, inner in pairwise(axes):
        steps = ((coefficient(dim, outer), coefficient(dim, inner)) for dim in dims)
        if all(small is not None and large == small * extent_of(inner) for large, small in steps):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return [tuple(run) for run in runs]


def merged_axis(run: Run) -> Expr:
    """The axis that `merge` puts in place of a run."""
    return run[0] if len(run) == 1 else sizes.axis(f"{run[0]}m", sizes.product(map(extent_of, run)))


def merge(nest: Nest, runs: Sequence[Run]) -> Nest:
    """Loop over each contiguous run of axes as one."""
    values: dict[Expr, Dim] = {}
    axes: dict[Expr, Run] = {}
    for run in runs:
        if len(run) > 1:
            values |= dict.fromkeys(run, 0) | {run[-1]: merged_axis(run)}
            axes |= dict.fromkeys(run, ()) | {run[-1]: (merged_axis(run),)}
    return nest.rewrite(values, axes) if values else nest


@cache
def _placeholder(position: int, dtype: np.dtype, **traits: Any) -> Buffer:
    return Buffer(dtype, 1, **traits)


def canonical(nest: Nest) -> tuple[Nest, tuple[Buffer, ...], tuple[Expr, ...]]:
    """The nest with standard names, so that nests of one structure are equal.

    Also gives the original's buffers and sizes, in the order of the new nest's arguments.
    """
    names: dict[Expr, Dim] = {}
    for number, size in enumerate(nest.sizes):
        assert size.atom is not None
        names[size] = sizes.symbol(f"s{number:03}", size.atom.left)
    axes = {
        axis: sizes.axis(f"i{number}", substitute(extent_of(axis), names))
        for number, axis in enumerate(nest.all_axes)
    }
    buffers = {
        buffer: _placeholder(
            number,
            buffer.dtype,
            constant=buffer.constant is not None or None,
            immediate=buffer.immediate,
            aligned=buffer.aligned,
            padded=buffer.padded,
        )
        for number, buffer in enumerate(nest.buffers)
    }
    new = nest.rewrite(names | axes, {old: (axis,) for old, axis in axes.items()})
    new = with_buffers(new, buffers)
    original_buffers = {standard: buffer for buffer, standard in buffers.items()}
    original_sizes = {standard: size for size, standard in names.items()}
    return (
        new,
        tuple(original_buffers[buffer] for buffer in new.buffers),
        tuple(original_sizes[size] for size in new.sizes),
    )


def with_buffers(nest: Nest, buffers: dict[Buffer, Buffer]) -> Nest:
    """The same nest on other buffers."""

    def move(node: Scalar) -> Scalar:
        if node.op not in scalar.ACCESSES or node.attribute[0] not in buffers:
            return node
        attribute = node.attribute._make((buffers[node.attribute[0]], *node.attribute[1:]))
        return scalar.node(node.op, node.dtype, node.args, attribute)

    nest = nest.rewrite(replace=move)
    stores = tuple(Store(buffers.get(s.buffer, s.buffer), *s[1:]) for s in nest.stores)
    predicate = nest.predicate and buffers.get(nest.predicate, nest.predicate)
    return replace(nest, stores=stores, predicate=predicate)
