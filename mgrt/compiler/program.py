"""The pipeline, and the program that it ends in."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from mgrt._core.node import CompNode
from mgrt._core.program import Program
from mgrt.backends import Backend
from mgrt.compiler import cuts, spanning
from mgrt.compiler.building import build_steps, number_slots
from mgrt.compiler.chaining import join_chains
from mgrt.compiler.checks import guard_state
from mgrt.compiler.dumping import Dump
from mgrt.compiler.exchanges import arrange_exchanges
from mgrt.compiler.flow import Traced, flatten
from mgrt.compiler.fusion import fuse
from mgrt.compiler.launches import Launch, Step, launches_of
from mgrt.compiler.linking import link_exchanges, link_libraries
from mgrt.compiler.lowering import Lowering
from mgrt.compiler.memory.steps import reschedule
from mgrt.compiler.placements import place_inputs, place_results, share_placements
from mgrt.compiler.simplifying import simplify


def compile_graph(traced: Traced, node: CompNode, options: Any) -> Program:
    """The program that does on `node` what was traced."""
    sizes, output_count = traced.graph.sizes, len(traced.outputs)
    dump = Dump(traced.graph)
    flow = flatten(traced, selects=options.fusion and options.opt_level > 1)
    spanning.locate_state(flow, traced, node)
    arrange_exchanges(flow, sizes)
    backends: dict[CompNode, Backend] = {
        each: import_module(f"mgrt.backends.{each.backend}").create(each, sizes.hints)
        for each in spanning.nodes_of(flow, node)
    }
    simplify(flow, backends.values(), options)
    spanning.spread(flow, node, traced)

    placements = place_inputs(flow, traced)
    place_results(flow, placements, output_count)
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
    state = {old.buffer for _, old, _ in updates}
    calls: list[Launch | Step] = []
    for segment, cut in cuts.segments(flow, groups):
        stores = updates if cut is None else cuts.updates(cut, placements)
        calls += launches_of(segment, stores, state, lowering, backends, node, owners)
        calls += [] if cut is None else [Step(*cuts.step(cut, placements))]

    outside = [placement.buffer for placement in inputs + results[:output_count]]
    outside.append(lowering.status)
    if options.fusion and options.opt_level > 0:
        calls = list(join_chains(calls, backends, outside, options.memory_budget is not None))
    calls = guard_state(calls, lowering.status, list(backends))
    steps, constants, temporaries = number_slots(build_steps(calls, backends, dump), outside, node)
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
