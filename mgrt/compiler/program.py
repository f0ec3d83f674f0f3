"""The pipeline, and the program that it ends in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from mgrt._core import counters
from mgrt._core.forking import compiler_lock
from mgrt._core.graph import Constant, Operator
from mgrt._core.node import CompNode, Kernel
from mgrt._core.primitive import INPUT, Kind
from mgrt._core.program import Program, StepSpec
from mgrt._core.sizes import product, substitute
from mgrt._core.tensor import Tensor
from mgrt.backends import Backend
from mgrt.compiler import cuts, rewrites, spanning
from mgrt.compiler.cache import cached
from mgrt.compiler.chaining import ChainingBackend, count_uses, longest_chain
from mgrt.compiler.cuts import Update
from mgrt.compiler.dumping import Dump
from mgrt.compiler.exchanges import arrange_exchanges
from mgrt.compiler.flow import Flow, Node, Traced, flatten
from mgrt.compiler.folding import fold_constants
from mgrt.compiler.fusion import Group, fuse
from mgrt.compiler.invariants import drop_idle_carries, hoist_invariants
from mgrt.compiler.linking import link_exchanges, link_libraries
from mgrt.compiler.lowering import (
    Lowering,
    Placement,
    can_store_anywhere,
    new_placement,
    share_placements,
)
from mgrt.compiler.memory.steps import reschedule
from mgrt.compiler.merging import merge_products
from mgrt.compiler.updates import write_back
from mgrt.kernel.loops import Nest, Rendered, dense_strides
from mgrt.kernel.normal_form import canonical, normalize
from mgrt.kernel.scalar import Buffer


class _Launch(NamedTuple):
    """A kernel call that has yet to be compiled."""

    name: str
    nest: Nest
    operators: tuple[Operator, ...]
    device: CompNode


class _Step(NamedTuple):
    """A step whose slots have yet to be numbered."""

    spec: StepSpec
    buffers: tuple[Buffer, ...]


def compile_graph(traced: Traced, node: CompNode, options: Any) -> Program:
    """The program that does on `node` what was traced."""
    sizes, output_count = traced.graph.sizes, len(traced.outputs)
    dump = Dump(traced.graph)
    flow = flatten(traced, selects=options.fusion and options.opt_level > 1)
    spanning.locate_state(flow, traced, node)
    arrange_exchanges(flow, sizes)
    backends: dict[CompNode, Backend] = {
        each: import_module(f"mgrt.backends.{each.backend}").create(each)
        for each in spanning.nodes_of(flow, node)
    }
    _simplify(flow, backends.values(), options.opt_level)
    # What is moved out of a loop stays in memory throughout it.
    if options.opt_level > 1 and options.memory_budget is None:
        hoist_invariants(flow)
    spanning.spread(flow, node, traced)

    placements = _place_inputs(flow, traced)
    _place_results(flow, placements, output_count)
    cuts.place_operands(flow, placements)
    share_placements(flow, placements)
    cuts.number_stages(flow)
    inputs = [placements[node] for node in flow.inputs]
    results = [placements[node] for node in flow.results]
    updates = [
        (new, inputs[number], flow.inputs[number].dims)
        for new, number in zip(results[output_count:], traced.updates, strict=True)
    ]

    groups = fuse(flow, sizes, set(placements), options.fusion and options.opt_level > 0)
    lowering = Lowering(flow, sizes, placements)
    owners = {placements[x].buffer: x.device for x in flow.inputs if x.device}
    calls: list[_Launch | _Step] = []
    for segment, cut in cuts.segments(flow, groups):
        stores = updates if cut is None else cuts.updates(cut, placements)
        calls += _lower(segment, stores, lowering, backends, node, owners)
        calls += [] if cut is None else [_Step(*cuts.step(cut, placements))]

    outside = [placement.buffer for placement in inputs + results[:output_count]]
    outside.append(lowering.status)
    if options.fusion and options.opt_level > 0:
        calls = list(_chain(calls, backends, outside))
    steps, constants, temporaries = _number_slots(_compile(calls, backends, dump), outside, node)
    nbytes = [buffer.size * buffer.dtype.itemsize for buffer in temporaries]
    status, first = len(outside) - 1, len(outside) + len(constants)
    steps, nbytes = reschedule(steps, nbytes, status, first, sizes, node, options)
    steps = list(link_libraries(steps, status, lowering.errors, node))
    # The sanity check would take a transfer in the background for a kernel's stray writes.
    steps = list(link_exchanges(steps, status, lowering.errors, node, not options.sanity_check))
    return Program(
        node,
        sizes,
        traced.specs,
        traced.state,
        list(traced.updates),
        [(value.dtype, value.dims) for value in traced.outputs],
        constants,
        nbytes,
        steps,
        lowering.errors,
        traced.structure,
        options.memory_reuse,
    )


def _simplify(flow: Flow, backends: Iterable[Backend], level: int) -> None:
    if level > 0:
        rewrites.skip_idle_reshapes(flow)
        drop_idle_carries(flow)
        fold_constants(flow)
    if level > 1:
        rewrites.apply_rewrites(flow, rewrites.SIMPLIFICATIONS)
        if all(isinstance(backend, ChainingBackend) for backend in backends):
            merge_products(flow)
        fold_constants(flow)
        if table_length := min(backend.table_length for backend in backends):
            rewrites.apply_rewrites(flow, [partial(rewrites.look_up_erf, table_length)])
    if any(backend.copies_padding for backend in backends):
        rewrites.apply_rewrites(flow, [rewrites.copy_padding])


def _place_inputs(flow: Flow, traced: Traced) -> dict[Node, Placement]:
    layouts = [(spec.strides, spec.number) for spec in traced.specs]
    layouts += [(tensor.strides, False) for tensor in traced.state]
    return {
        node: Placement(
            Buffer(node.dtype, product(node.dims), immediate=number, aligned=False),
            dense_strides(node.dims) if strides is None else tuple(strides),
        )
        for node, (strides, number) in zip(flow.inputs, layouts, strict=True)
    }


def _place_results(flow: Flow, placements: dict[Node, Placement], output_count: int) -> None:
    """Give each result a buffer of its own, and a copy to fill it if it has another already."""
    # A write is put back by the last kernels, so they have to be the ones that store it.
    is_cut = any(node.kind == Kind.HOST for node in flow.nodes)
    for number, node in enumerate(flow.results):
        is_variable = node.primitive is INPUT and node not in placements
        is_free = is_variable or can_store_anywhere(node, None, placements)
        if not is_free or (is_cut and number >= output_count):
            node = flow.results[number] = node.copy(None)
            flow.nodes.append(node)
        placements[node] = new_placement(node, aligned=False)


def _lower(
    groups: list[Group],
    updates: list[Update],
    lowering: Lowering,
    backends: dict[CompNode, Backend],
    home: CompNode,
    owners: dict[Buffer, CompNode],
) -> Iterator[_Launch]:
    """The kernels between two cuts, and then the stores that the second needs."""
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
        for part in backends[device].prepare(normalize(nest)):
            yield _Launch(name, part, operators, device)


def _chain(
    calls: list[_Launch | _Step], backends: dict[CompNode, Backend], outside: list[Buffer]
) -> Iterator[_Launch | _Step]:
    """Join the launches that their back end will run as one kernel."""
    named = (call.buffers if isinstance(call, _Step) else call.nest.buffers for call in calls)
    uses, position = count_uses([outside, *named]), 0
    while position < len(calls):
        call, length = calls[position], 1
        if isinstance(call, _Launch) and isinstance(own := backends[call.device], ChainingBackend):
            run = _launches_on(call.device, calls[position : position + own.longest_chain])
            if joined := longest_chain([each.nest for each in run], own, uses):
                length = len(joined.links)
                name = "+".join(each.name for each in run[:length])
                operators = dict.fromkeys(op for each in run[:length] for op in each.operators)
                call = _Launch(name, joined, tuple(operators), call.device)
        yield call
        position += length


def _launches_on(device: CompNode, calls: list[_Launch | _Step]) -> list[_Launch]:
    """The calls before the first that is not a launch on a device."""
    launches = takewhile(lambda call: isinstance(call, _Launch) and call.device is device, calls)
    return [call for call in launches if isinstance(call, _Launch)]


def _compile(
    calls: list[_Launch | _Step], backends: dict[CompNode, Backend], dump: Dump
) -> Iterator[_Step]:
    """Build one kernel for all the nests of one structure, and one image for each node."""
    forms = [canonical(call.nest) if isinstance(call, _Launch) else None for call in calls]
    rendered: dict[CompNode, dict[Nest, Rendered]] = {device: {} for device in backends}
    for call, form in zip(calls, forms, strict=True):
        if form and isinstance(call, _Launch) and form[0] not in rendered[call.device]:
            compiler_lock.give_way()
            rendered[call.device][form[0]] = backends[call.device].render(form[0])
    for device, sources in rendered.items():
        dump.add_kernels(device, sources.values())
    kernels = {
        device: dict(zip(sources, _load(list(sources.values()), backends[device]), strict=True))
        for device, sources in rendered.items()
    }
    for call, form in zip(calls, forms, strict=True):
        if isinstance(call, _Step):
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
        yield _Step(spec, (*workspace, *buffers))


def _number_slots(
    steps: Iterable[_Step], outside: list[Buffer], home: CompNode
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


def _load(sources: list[Rendered], backend: Backend) -> list[Kernel]:
    def build() -> bytes:
        for _ in sources:
            counters.count("kernels_built")
        return backend.build(sources)

    if not sources:
        return []
    image = cached([backend.fingerprint, *(kernel.source for kernel in sources)], build)
    return backend.load(image, sources)


def _on_node(constant: Constant, node: CompNode) -> Tensor:
    if node.host_memory:
        return constant.tensor
    if node not in constant.derived:
        constant.derived[node] = constant.tensor.to_device(node)
    tensor: Tensor = constant.derived[node]
    return tensor
