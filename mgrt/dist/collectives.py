"""The collectives. Every rank calls each, in the same order, on arrays of one shape and dtype."""

from __future__ import annotations

import operator
from typing import Any

from mgrt import ops
from mgrt._core.array import Array
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import graph_of
from mgrt.dist import group
from mgrt.dist.primitive import Collective
from mgrt.ops.arguments import ArrayLike

REDUCTIONS = ("sum", "max", "min", "prod")


def all_reduce(x: Any, op: str = "sum") -> Any:
    """The reduction over all ranks, of an array or of each one in nested tuples, lists and dicts.

    Small arrays of one dtype travel together.
    """
    leaves: list[Any] = []
    structure = flatten(x, leaves)
    call, arrays = _reduction("all_reduce", op), [_numbers("all_reduce", leaf) for leaf in leaves]
    by_node: dict[Any, list[int]] = {}
    for position, array in enumerate(arrays):
        by_node.setdefault(array.device, []).append(position)
    for positions in by_node.values():
        reduced = call.apply_to_all([arrays[position] for position in positions])
        for position, array in zip(positions, reduced, strict=True):
            arrays[position] = array
    return unflatten(structure, tuple(arrays))


def reduce(x: ArrayLike, op: str = "sum", root: int = 0) -> Array:
    """The reduction over all ranks at the root, and zeros elsewhere."""
    return _reducing("reduce", x, op, root)


def reduce_scatter(x: ArrayLike, op: str = "sum") -> Array:
    """This rank's share of the rows of the reduction."""
    return _reducing("reduce_scatter", x, op)


def broadcast(x: ArrayLike, root: int = 0) -> Array:
    """The root's array."""
    return _moving("broadcast", x, root)


def all_gather(x: ArrayLike) -> Array:
    """The rows of all ranks, in order."""
    return _moving("all_gather", x)


def gather(x: ArrayLike, root: int = 0) -> Array:
    """The rows of all ranks at the root, and as many zeros elsewhere."""
    return _moving("gather", x, root)


def scatter(x: ArrayLike, root: int = 0) -> Array:
    """This rank's share of the root's rows."""
    return _moving("scatter", x, root)


def all_to_all(x: ArrayLike) -> Array:
    """This rank's share of the rows of every rank, in order."""
    return _moving("all_to_all", x)


def send(x: ArrayLike, destination: int) -> Array:
    """Waits for the other rank's `recv`. Returns a zero: add it to a loss to get x's gradient."""
    return _moving("send", x, _other(destination))


def recv(like: ArrayLike, source: int) -> Array:
    """What the other rank sends, which has the shape and dtype of `like`."""
    return _moving("recv", like, _other(source))


def barrier() -> None:
    """Waits until every rank has got here."""
    if graph_of(()) is None and not group.has_mpi():
        group.share("the barrier", b"", tuple(range(group.size())))
    else:
        Collective("all_reduce", "max").apply(ops.zeros((0,), dtype="uint8", device="cpu"))


def _reducing(name: str, x: ArrayLike, op: str, root: int = 0) -> Array:
    result: Array = _reduction(name, op, root).apply(_numbers(name, x))
    return result


def _reduction(name: str, op: str, root: int = 0) -> Collective:
    if op not in REDUCTIONS:
        raise ValueError(f"{name}: op must be one of {', '.join(REDUCTIONS)}, got {op!r}")
    return Collective(name, op, _checked(root))


def _numbers(name: str, x: ArrayLike) -> Any:
    array = ops.asarray(x)
    if array.dtype.kind == "b":
        raise TypeError(f"{name} takes numbers, not bool; use astype")
    return array


def _moving(name: str, x: ArrayLike, peer: int = 0) -> Array:
    result: Array = Collective(name, None, _checked(peer)).apply(ops.asarray(x))
    return result


def _checked(rank: int) -> int:
    if not 0 <= operator.index(rank) < group.size():
        raise ValueError(f"there is no rank {rank} in a group of {group.size()}")
    return int(rank)


def _other(rank: int) -> int:
    if rank == group.rank():
        raise ValueError(f"rank {rank} cannot exchange a message with itself")
    return rank
