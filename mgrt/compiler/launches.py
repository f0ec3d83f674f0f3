"""From fused groups to the nests that their back ends will run, in order."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from mgrt._core.forking import compiler_lock
from mgrt._core.graph import Operator
from mgrt._core.node import CompNode
from mgrt._core.program import StepSpec
from mgrt.backends import Backend
from mgrt.compiler.chaining import ChainingBackend, count_uses, longest_chain
from mgrt.compiler.fusion import Group
from mgrt.compiler.lowering import Lowering
from mgrt.compiler.updates import Update, checks_of, write_back
from mgrt.kernel.loops import Nest
from mgrt.kernel.normal_form import normalize
from mgrt.kernel.scalar import Buffer


class Launch(NamedTuple):
    """A kernel call that has yet to be compiled."""

    name: str
    nest: Nest
    operators: tuple[Operator, ...]
    device: CompNode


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
        # Only a CPU node stops at the kernel that failed.
        is_guarded = device.addressable and not state.isdisjoint(nest.written)
        for step in (*(checks_of(nest) if is_guarded else ()), nest):
            for part in backends[device].prepare(normalize(step)):
                yield Launch(name, part, operators, device)


def join_chains(
    calls: list[Launch | Step], backends: dict[CompNode, Backend], outside: list[Buffer]
) -> Iterator[Launch | Step]:
    """Join the launches that their back end will run as one kernel."""
    named = (call.buffers if isinstance(call, Step) else call.nest.buffers for call in calls)
    uses, position = count_uses([outside, *named]), 0
    while position < len(calls):
        call, length = calls[position], 1
        if isinstance(call, Launch) and isinstance(own := backends[call.device], ChainingBackend):
            run = _launches_on(call.device, calls[position : position + own.longest_chain])
            if joined := longest_chain([each.nest for each in run], own, uses):
                length = len(joined.links)
                name = "+".join(each.name for each in run[:length])
                operators = dict.fromkeys(op for each in run[:length] for op in each.operators)
                call = Launch(name, joined, tuple(operators), call.device)
        yield call
        position += length


def _launches_on(device: CompNode, calls: list[Launch | Step]) -> list[Launch]:
    """The calls before the first that is not a launch on a device."""
    launches = takewhile(lambda call: isinstance(call, Launch) and call.device is device, calls)
    return [call for call in launches if isinstance(call, Launch)]
