"""Linking: an exchange, or on a CPU node a library's operator, becomes a kernel like any other.

So it needs no Python, can be queued, and leaves the program a straight line.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from mgrt._core.actions import Action, Exchange, HostCall, Phase
from mgrt._core.node import CompNode
from mgrt._core.program import StepSpec
from mgrt.compiler.flow import raised_by
from mgrt.kernel.bodies import ErrorMaker
from mgrt.kernel.estimates import typical
from mgrt.ops.custom.libraries import LibraryKernel
from mgrt.ops.custom.operators import KernelCall

UNKNOWN_WORK = 1 << 40  # so that a run lets go of the GIL; one task is never shared out
WORK_BETWEEN_POLLS = 1 << 16  # a poll then costs about a hundredth


def link_exchanges(
    steps: Sequence[StepSpec], status: int, errors: list[ErrorMaker], home: CompNode, overlap: bool
) -> Iterator[StepSpec]:
    """The steps, with exchanges replaced. With `overlap`, kernels run during those that allow it.

    A transfer must not outlive its memory. So it is waited for before the next use of its buffer,
    which leaves the plan as it was, and before any step that could end the run.
    """
    last_uses = {slot: place for place, step in enumerate(steps) for slot in step.slots}
    started: list[StepSpec] = []
    unpolled = 0

    def linked(step: StepSpec, phase: Phase) -> StepSpec:
        return _link_exchange(step, phase, status, errors, home)

    def can_start(place: int) -> bool:
        call, slots = steps[place].kernel, steps[place].slots
        is_packable = overlap and isinstance(call, Exchange) and call.packing_key is not None
        return is_packable and (slots[0] < status or last_uses[slots[0]] > place)

    def must_wait_before(place: int) -> bool:
        if place == len(steps):
            return True
        step = steps[place]
        if isinstance(step.kernel, Action):
            stays = can_start(place)
        else:
            stays = status not in step.slots and (step.node or home) is home
        return not stays or any(each.slots[0] in step.slots for each in started)

    for place, step in enumerate(steps):
        if can_start(place):
            started.append(step)
        waits = bool(started) and must_wait_before(place + 1)
        if isinstance(step.kernel, Exchange):
            if waits and len(started) == 1:
                started.clear()
            yield linked(step, "start" if started else "whole")
        else:
            yield step
            unpolled += typical(step.work) if started and home.addressable else 0
        if started and waits:
            yield linked(started[-1], "wait")
            started.clear()
        elif started and unpolled >= WORK_BETWEEN_POLLS:
            yield linked(started[-1], "poll")
            unpolled = 0


def _link_exchange(
    step: StepSpec, phase: Phase, status: int, errors: list[ErrorMaker], home: CompNode
) -> StepSpec:
    """Its arguments are a `Call` of dist/calls.pxd. The result fills the slots that are unused."""
    call, (y, x, *_) = step.kernel, step.slots
    assert isinstance(call, Exchange)
    kernel, words = call.kernel(phase, home)
    moves_data = phase in ("whole", "start")
    predicated = step.predicated and moves_data
    reports = home.addressable and phase in ("whole", "wait")  # on a GPU, the kernel raises
    if reports:
        errors.append(partial(raised_by, step.operators[0], call.error))
    return step._replace(
        name=call.name if phase == "whole" else f"{phase}_{call.name}",
        kernel=kernel,
        slots=(y, x, status if reports else y, step.slots[-1] if predicated else y),
        sizes=(int(predicated), len(errors), *words, *(step.sizes if moves_data else ())),
        tasks=1,
        work=0 if phase == "poll" else UNKNOWN_WORK,
        predicated=predicated,
    )


def link_libraries(
    steps: Iterable[StepSpec], status: int, errors: list[ErrorMaker], home: CompNode
) -> Iterator[StepSpec]:
    """The steps, with calls of libraries replaced. Their failures are added to `errors`."""
    for step in steps:
        call = step.kernel
        if (
            isinstance(call, HostCall)
            and isinstance(call.function, KernelCall)
            and isinstance(kernel := call.function.kernel, LibraryKernel)
            and (step.node or home).backend == "cpu"
        ):
            from mgrt.backends.cpu.adapters import adapter  # a program for a GPU does without LLVM

            errors.append(partial(raised_by, step.operators[0], kernel.error_at))
            count = len(call.types)
            step = step._replace(
                name=kernel.name,
                kernel=adapter(tuple(rank for _, rank in call.types), step.predicated),
                slots=(*step.slots[:count], status, *step.slots[count:]),
                sizes=(kernel.cpu, len(errors), *step.sizes),
                tasks=1,
                work=UNKNOWN_WORK,
            )
        yield step
