"""From a program's steps to tasks, and from an order of tasks back to steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mgrt._core.actions import Action, HostCall, Loop, Next
from mgrt._core.errors import GraphError
from mgrt._core.guards import SizeContext
from mgrt._core.lifetimes import lifetimes
from mgrt._core.naming import cuda_module
from mgrt._core.node import CompNode
from mgrt._core.planner import plan_memory
from mgrt._core.program import StepSpec
from mgrt._core.sizes import substitute, symbols_of
from mgrt.compiler.memory.budget import fit
from mgrt.compiler.memory.hoisting import hoist_writes
from mgrt.compiler.memory.schedule import Move, Order, Schedule, Task
from mgrt.kernel import Dim
from mgrt.kernel.estimates import typical

# In the units of a step's work, which are scalar operations.
BYTE_COST = 2
STEP_COST = 2000
ALIGNMENT = 64


def reschedule(
    steps: list[StepSpec],
    temporaries: list[Dim],
    status: int,
    first_temporary: int,
    sizes: SizeContext,
    node: CompNode,
    options: Any,
) -> tuple[list[StepSpec], list[Dim]]:
    """The steps and the bytes of the temporaries, with updates moved up and the budget kept."""
    budget, strategy = options.memory_budget, options.memory_strategy
    nodes = {node, *(step.node or node for step in steps)}
    can_swap = len(nodes) == 1 and not node.addressable
    if strategy == "swap" and not can_swap:
        raise GraphError(
            "memory_strategy='swap' moves values from one GPU stream to the host, but this runs on "
            f"{' and '.join(sorted(map(str, nodes)))}; use 'sublinear', 'dtr' or 'auto'"
        )
    is_limited = budget is not None or strategy == "sublinear"
    if not (is_limited or any(map(_is_gradient, steps))):
        return steps, temporaries
    hinted = [substitute(nbytes, sizes.hints) for nbytes in temporaries]
    if budget is not None:
        if not all(isinstance(nbytes, int) for nbytes in hinted):
            raise GraphError("memory_budget cannot be kept where a size depends on the data")
        # A plan is good for the sizes that it was made for, unless even no reuse at all would fit.
        is_limited = not sizes.holds(budget - sum(temporaries) - ALIGNMENT * len(temporaries))
        for symbol in set().union(*map(symbols_of, temporaries)) if is_limited else ():
            sizes.specialize(symbol)

    numbers = {slot: max(typical(nbytes), 0) for slot, nbytes in enumerate(hinted, first_temporary)}
    units = list(_units(steps, first_temporary))
    tasks = list(_tasks(units, numbers, status, sizes))
    hoisted = hoist_writes(tasks, numbers)
    units = [units[number] for number in hoisted]
    if not is_limited:
        return [step for unit in units for step in unit], temporaries
    schedule = Schedule([tasks[number] for number in hoisted], numbers)

    def laid_out(order: Order) -> tuple[list[StepSpec], list[int]]:
        """The steps, and the slot that each of their temporaries is an instance of."""
        new_steps: list[StepSpec] = []
        originals: dict[int, int] = {}
        parkings: dict[int, Any] = {}
        for each, instances in zip(order, schedule.instances(order), strict=True):
            originals |= {instance: slot for slot, instance in instances.items()}
            slots = {slot: first_temporary + instance for slot, instance in instances.items()}
            for step in (
                [_swap_step(each, numbers, parkings)] if isinstance(each, Move) else units[each]
            ):
                new_steps.append(step._replace(slots=tuple(slots.get(s, s) for s in step.slots)))
        return new_steps, [originals[instance] for instance in range(len(originals))]

    def measure(order: Order) -> int:
        new_steps, originals = laid_out(order)
        nbytes = {new: numbers[old] for new, old in enumerate(originals, first_temporary)}
        return _planned_bytes(new_steps, nbytes, node, options.memory_reuse)

    steps, originals = laid_out(fit(schedule, measure, budget, strategy, can_swap))
    return steps, [temporaries[slot - first_temporary] for slot in originals]


def _swap_step(move: Move, nbytes: dict[int, int], parkings: dict[int, Any]) -> StepSpec:
    if move.buffer not in parkings:
        parkings[move.buffer] = cuda_module("swapping").Parking()
    function = getattr(
        parkings[move.buffer], move.kind if move.kind in ("send", "fetch") else "wait"
    )
    action = HostCall(function, ((np.dtype(np.uint8), 1),), move.kind)
    slots, sizes = (move.buffer,), (nbytes[move.buffer],)
    return StepSpec(move.kind, action, slots, sizes, 0, 0, written=move.kind.startswith("fetch"))


def _is_gradient(step: StepSpec) -> bool:
    return any(op.forward is not None for op in step.operators)


def _units(steps: Sequence[StepSpec], first_temporary: int) -> Iterator[Sequence[StepSpec]]:
    """Each step alone, but a loop as a whole, and so too kernels that fill a temporary in turn."""
    first = depth = 0
    for end, step in enumerate(steps, 1):
        depth += isinstance(step.kernel, Loop) - isinstance(step.kernel, Next)
        if not depth and not (end < len(steps) and _continues(step, steps[end], first_temporary)):
            yield steps[first:end]
            first = end


def _continues(step: StepSpec, following: StepSpec, first_temporary: int) -> bool:
    """A buffer with two writers can be computed again only if both are, as one task."""
    if isinstance(step.kernel, Action) or isinstance(following.kernel, Action):
        return False
    shared = set(step.slots[: step.written]).intersection(following.slots[: following.written])
    return any(slot >= first_temporary for slot in shared)


def _tasks(
    units: Sequence[Sequence[StepSpec]], nbytes: dict[int, int], status: int, sizes: SizeContext
) -> Iterator[Task]:
    stage = priority = 0
    for unit in units:
        writes = {slot: None for step in unit for slot in step.slots[: step.written]}
        reads = {slot: None for step in unit for slot in step.slots if slot not in writes}
        first, earlier = unit[0], priority
        is_pure, is_gradient = not isinstance(first.kernel, Action), any(map(_is_gradient, unit))
        priority = first.operators[0].priority if first.operators else priority
        moved = sum(nbytes.get(slot, 0) for slot in reads | writes)
        work = sum(typical(substitute(step.work, sizes.hints)) + STEP_COST for step in unit)
        cost = work + BYTE_COST * moved
        is_marked = any(v.checkpoint for s in unit for op in s.operators for v in op.outputs)
        stage += priority != earlier
        yield Task(tuple(reads), tuple(writes), cost, is_pure, is_gradient, is_marked, stage)
        # No write may overtake what can raise. A gradient's checks repeat those of its operator.
        stage += not is_pure or (status in reads and not is_gradient)


def _planned_bytes(
    steps: Sequence[StepSpec], nbytes: dict[int, int], home: CompNode, reuse: bool
) -> int:
    """What `Program` will plan for these steps."""
    lives = lifetimes(steps, home, reuse)
    by_node: dict[CompNode, list[tuple[int, int, int]]] = {}
    for slot, size in nbytes.items():
        life = lives[slot]
        by_node.setdefault(life.node, []).append((size, life.first, life.last))
    return sum(plan_memory(buffers)[1] for buffers in by_node.values())
