"""Keeps what is computed after a failed check out of the caller's arrays that a program writes.

A kernel goes on with element 0 in place of a bad index. A CPU node stops after that kernel, and a
GPU runs the rest. Either goes on with what is queued after a cut.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mgrt._core.actions import Exchange
from mgrt._core.node import CompNode
from mgrt.compiler import cuts
from mgrt.compiler.launches import Launch, Step
from mgrt.compiler.spanning import wait_for
from mgrt.kernel import scalar
from mgrt.kernel.loops import Nest, Store
from mgrt.kernel.scalar import Buffer


def guard_state(
    calls: list[Launch | Step], status: Buffer, nodes: Sequence[CompNode]
) -> list[Launch | Step]:
    """The calls, with what makes their writes to state depend on the checks before them."""
    home, *others = nodes
    if others or home.host_memory or not any(_writes_state(call) for call in calls):
        return calls  # `spanning` has several nodes wait for each other
    start = max((place for place, call in enumerate(calls, 1) if _ends_launch(call)), default=0)
    before, last = calls[:start], calls[start:]  # state is written after the last cut
    if any(isinstance(call, Launch) and call.can_fail for call in before):
        before.append(Step(*cuts.step(wait_for(nodes), {})))
    return before + (last if home.addressable else list(_predicated(last, status)))


def _predicated(calls: list[Launch | Step], status: Buffer) -> Iterator[Launch | Step]:
    """The status is in the host's memory, so one thread turns it into a predicate on the device.

    It does so straight after the check, as no write can be moved up past it.
    """
    needed = _last_checks_before_writes(calls, status)
    passed = None
    for place, call in enumerate(calls):
        if isinstance(call, Launch) and passed and _needs_predicate(call, status):
            yield call._replace(nest=replace(call.nest, predicate=passed))
        else:
            yield call
        if isinstance(call, Launch) and place in needed:
            passed = Buffer(scalar.BOOL, 1)
            store = Store(passed, 0, scalar.equal(scalar.load(status, 0), 0))
            yield Launch("checks_passed", Nest((), (store,)), (), call.device)


def _last_checks_before_writes(calls: list[Launch | Step], status: Buffer) -> set[int]:
    found: set[int] = set()
    latest = None
    for place, call in enumerate(calls):
        if isinstance(call, Launch):
            if latest is not None and _needs_predicate(call, status):
                found.add(latest)
            latest = place if call.can_fail else latest
    return found


def _needs_predicate(launch: Launch, status: Buffer) -> bool:
    """A scatter looks at the status for itself."""
    loads = (node for node in launch.nest.nodes if node.op == "load")
    return launch.writes_state and all(load.attribute.buffer is not status for load in loads)


def _writes_state(call: Launch | Step) -> bool:
    return isinstance(call, Launch) and call.writes_state


def _ends_launch(call: Launch | Step) -> bool:
    """Whether the kernels after it have a status of their own. An exchange becomes a kernel."""
    return isinstance(call, Step) and not isinstance(call.spec.kernel, Exchange)
