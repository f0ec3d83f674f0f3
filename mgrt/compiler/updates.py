"""Writes. Tracing made each a new value; here the last value goes back where the first was."""

from __future__ import annotations

from mgrt.compiler.placements import Placement
from mgrt.kernel import Index, scalar
from mgrt.kernel.loops import Nest, Store, index_over
from mgrt.kernel.normal_form import with_buffers
from mgrt.kernel.pieces import without_idle_points
from mgrt.kernel.scalar import Buffer

Update = tuple[Placement, Placement, Index]  # the new value, the old one, and their shape


def write_back(nests: list[Nest], updates: list[Update]) -> list[Nest]:
    """Store each new value in place if nothing still needs the old value; else copy it."""
    last_use = {buffer: place for place, nest in enumerate(nests) for buffer in nest.buffers}
    writers: dict[Buffer, list[int]] = {}
    for place, nest in enumerate(nests):
        for store in nest.stores:
            writers.setdefault(store.buffer, []).append(place)

    forwarded: dict[Buffer, Buffer] = {}
    copies = []
    for new, old, dims in updates:
        index, axes = index_over("i", dims)
        places = writers.get(new.buffer, [])
        if not places:
            continue  # it has no elements
        if (
            new.position(index) == old.position(index)
            and len(places) == 1
            and nests[places[0]].predicate is None
            and last_use.get(old.buffer, 0) <= places[0]
            and _reads_only_what_it_replaces(nests[places[0]], new.buffer, old.buffer)
        ):
            forwarded[new.buffer] = old.buffer
        else:
            value = scalar.load(new.buffer, new.position(index))
            copies.append(Nest(axes, (Store(old.buffer, old.position(index), value),)))
    moved = [
        nest
        if forwarded.keys().isdisjoint(nest.buffers)
        else without_idle_points(with_buffers(nest, forwarded))
        for nest in nests
    ]
    return moved + copies


def _reads_only_what_it_replaces(nest: Nest, new: Buffer, old: Buffer) -> bool:
    (position,) = (store.position for store in nest.stores if store.buffer is new)
    loads = (node for node in nest.nodes if node.op == "load" and node.attribute.buffer is old)
    return all(load.attribute.position == position and not load.args for load in loads)
