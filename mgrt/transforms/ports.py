"""The declared inputs of a model."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

from mgrt._core.errors import GraphError
from mgrt._core.ports import Port


def pinned(declared: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> tuple[Port, ...]:
    """The ports, with those that `shapes` names held to one shape."""
    ports = {port.name: port for port in declared}
    for name, sizes in shapes.items():
        if name not in ports:
            raise GraphError(f"`shapes` names {name!r}, but the inputs are {list(ports)}")
        shape, allowed = tuple(map(operator.index, sizes)), ports[name].shape
        if min(shape, default=0) < 0 or not _admits(allowed, shape):
            raise GraphError(f"input {name!r} is declared as {allowed}, so it cannot be {shape}")
        ports[name] = Port(name, ports[name].dtype, shape)
    return tuple(ports.values())


def _admits(declared: Sequence[int | str | None] | None, shape: Sequence[int]) -> bool:
    return declared is None or (
        len(declared) == len(shape)
        and all(a == b for a, b in zip(declared, shape, strict=True) if isinstance(a, int))
    )
