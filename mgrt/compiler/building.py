"""From launches to the steps of a program: machine code for each, and slots for its buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from mgrt._core import counters
from mgrt._core.constant import Constant
from mgrt._core.forking import compiler_lock
from mgrt._core.node import CompNode, Kernel
from mgrt._core.program import StepSpec
from mgrt._core.sizes import substitute
from mgrt._core.tensor import Tensor
from mgrt.backends import Backend
from mgrt.compiler.cache import cached
from mgrt.compiler.dumping import Dump
from mgrt.compiler.launches import Launch, Step
from mgrt.kernel.loops import Nest, Rendered
from mgrt.kernel.normal_form import canonical
from mgrt.kernel.scalar import Buffer


def build_steps(
    calls: list[Launch | Step], backends: dict[CompNode, Backend], dump: Dump
) -> Iterator[Step]:
    """Build one kernel for all the nests of one structure, and one image for each node."""
    forms = [canonical(call.nest) if isinstance(call, Launch) else None for call in calls]
    rendered: dict[CompNode, dict[Nest, Rendered]] = {device: {} for device in backends}
    for call, form in zip(calls, forms, strict=True):
        if form and isinstance(call, Launch) and form[0] not in rendered[call.device]:
            compiler_lock.give_way()
            rendered[call.device][form[0]] = backends[call.device].render(form[0])
    for device, sources in rendered.items():
        dump.add_kernels(device, sources.values())
    kernels = {
        device: dict(zip(sources, _load(list(sources.values()), backends[device]), strict=True))
        for device, sources in rendered.items()
    }
    for call, form in zip(calls, forms, strict=True):
        if isinstance(call, Step):
            yield call
            continue
        assert form is not None
        nest, buffers, sizes = form
        actual = dict(zip(nest.sizes, sizes, strict=True))
        source = rendered[call.device][nest]
        nbytes = substitute(source.workspace, actual)
        workspace = () if nbytes == 0 else (Buffer(np.dtype(np.uint8), nbytes),)
        spec = StepSpec(
            call.name,
            kernels[call.device][nest],
            (),
            sizes,
            substitute(source.tasks, actual),
            substitute(nest.work, actual),
            nest.predicate is not None,
            len(workspace) + len(nest.written),
            call.operators,
            call.device,
        )
        yield Step(spec, (*workspace, *buffers))


def _load(sources: list[Rendered], backend: Backend) -> list[Kernel]:
    def build() -> bytes:
        for _ in sources:
            counters.count("kernels_built")
        return backend.build(sources)

    if not sources:
        return []
    image = cached([backend.fingerprint, *(kernel.source for kernel in sources)], build)
    return backend.load(image, sources)


def number_slots(
    steps: Iterable[Step], outside: list[Buffer], home: CompNode
) -> tuple[list[StepSpec], list[Tensor], list[Buffer]]:
    """The steps, then the constants and the temporaries in the order of their slots."""
    # Each node has its own copy of a constant.
    keyed = [
        (spec, [(b, (spec.node or home) if b.constant is not None else None) for b in buffers])
        for spec, buffers in steps
    ]
    known = dict.fromkeys((buffer, None) for buffer in outside)
    inside = dict.fromkeys(key for _, keys in keyed for key in keys if key not in known)
    constants = [(buffer, node) for buffer, node in inside if node is not None]
    temporaries = [(buffer, node) for buffer, node in inside if node is None]
    slots = {key: slot for slot, key in enumerate([*known, *constants, *temporaries])}
    return (
        [spec._replace(slots=tuple(slots[key] for key in keys)) for spec, keys in keyed],
        [_on_node(buffer.constant, node) for buffer, node in constants],
        [buffer for buffer, _ in temporaries],
    )


def _on_node(constant: Constant, node: CompNode) -> Tensor:
    if node.host_memory:
        return constant.tensor
    if node not in constant.derived:
        constant.derived[node] = constant.tensor.to_device(node)
    tensor: Tensor = constant.derived[node]
    return tensor
