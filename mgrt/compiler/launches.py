"""From fused groups to the nests that their back ends will run, in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mgrt._core.forking import compiler_lock
from mgrt._core.graph import Operator
from mgrt._core.node import CompNode
from mgrt._core.program import StepSpec
from mgrt.backends import Backend
from mgrt.compiler.fusion import Group
from mgrt.compiler.lowering import Lowering
from mgrt.compiler.updates import Update, write_back
from mgrt.kernel.loops import Nest
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.packing import stored_apart
from mgrt.kernel.scalar import Buffer, Scalar


class Launch(NamedTuple):
    """A kernel call that has yet to be compiled."""

    name: str
    nest: Nest
    operators: tuple[Operator, ...]
    device: CompNode
    can_fail: bool = False  # it makes a check that none before it has made
    writes_state: bool = False


class Step(NamedTuple):
    """A step whose slots have yet to be numbered."""

    spec: StepSpec
    buffers: tuple[Buffer, ...]


def launches_of(
    groups: list[Group],
    updates: list[Update],
    state: set[Buffer],
    lowering: Lowering,
    backends: dict[CompNode, Backend],
    home: CompNode,
    owners: dict[Buffer, CompNode],
) -> Iterator[Launch]:
    """The kernels between two cuts, and then the stores that the second needs.

    `state` has the caller's arrays that the program writes, which a failed check must not spoil.
    """
    nests = write_back([lowering.lower(group) for group in groups], updates)
    for position, nest in enumerate(nests):
        compiler_lock.give_way()
        name, operators = "write", tuple[Operator, ...]()
        if position < len(groups):
            nodes = groups[position].computed
            name = "+".join(dict.fromkeys(node.primitive.name for node in reversed(nodes)))
            operators = tuple(dict.fromkeys(node.origin for node in nodes if node.origin))
            device = groups[position].stored[0].device or home
        else:
            device = owners.get(nest.stores[0].buffer, home)
        # A routine checks all its indices before it writes. Any other nest would store as it goes.
        checks_apart = not state.isdisjoint(nest.written) and nest.stores[0].value.op != "routine"
        for check in lowering.new_checks(nest) if checks_apart else ():
            for part in backends[device].prepare(normalize(_alone(check, nest))):
                yield Launch("check", part, (), device, can_fail=True)
        for part in backends[device].prepare(normalize(nest)):
            can_fail = not checks_apart and bool(lowering.new_checks(part))
            writes_state = not state.isdisjoint(part.written)
            yield Launch(name, part, operators, device, can_fail, writes_state)


def _alone(check: Scalar, nest: Nest) -> Nest:
    """A nest that only makes one of another's checks."""
    return stored_apart(nest, tuple(axis for axis in nest.all_axes if axis in check.axes), check)[0]
