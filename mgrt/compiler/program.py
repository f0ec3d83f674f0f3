"""The pipeline, and the program that it ends in."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from mgrt._core import counters
from mgrt._core.graph import Constant
from mgrt._core.node import CompNode, Kernel
from mgrt._core.program import Program, StepSpec
from mgrt._core.sizes import product, substitute
from mgrt._core.tensor import Tensor
from mgrt.backends import Backend
from mgrt.compiler import rewrites
from mgrt.compiler.cache import cached
from mgrt.compiler.flow import Flow, Node, Traced, flatten
from mgrt.compiler.folding import fold_constants
from mgrt.compiler.fusion import Group, fuse
from mgrt.compiler.lowering import (
    Lowering,
    Placement,
    can_store_anywhere,
    dense_strides,
    new_placement,
    share_placements,
)
from mgrt.compiler.updates import write_back
from mgrt.kernel.loops import Nest, Rendered
from mgrt.kernel.normal_form import canonical, normalize
from mgrt.kernel.scalar import Buffer


def compile_graph(traced: Traced, node: CompNode, options: Any) -> Program:
    """The program that does on `node` what was traced."""
    backend: Backend = import_module(f"mgrt.backends.{node.backend}").create(node)
    optimize = options is None or options.opt_level > 0
    sizes, output_count = traced.graph.sizes, len(traced.outputs)

    flow = flatten(traced)
    _simplify(flow, backend, optimize)
    placements = _place_inputs(flow, traced)
    _place_results(flow, placements, output_count)
    share_placements(flow, placements)
    inputs = [placements[node] for node in flow.inputs]
    results = [placements[node] for node in flow.results]

    groups = fuse(flow, sizes, set(placements), optimize)
    lowering = Lowering(flow, sizes, placements)
    nests = [lowering.lower(group) for group in groups]
    updates = [
        (new, inputs[number], flow.inputs[number].dims)
        for new, number in zip(results[output_count:], traced.updates, strict=True)
    ]
    nests = write_back(nests, updates)
    names = [_name(group) for group in groups] + ["write"] * (len(nests) - len(groups))
    named = [
        (name, part)
        for name, nest in zip(names, nests, strict=True)
        for part in backend.prepare(normalize(nest))
    ]

    outside = [placement.buffer for placement in inputs + results[:output_count]]
    outside.append(lowering.status)
    steps, constants, temporaries = _build_steps(named, outside, backend)
    return Program(
        node,
        sizes,
        traced.specs,
        traced.state,
        list(traced.updates),
        [(value.dtype, value.dims) for value in traced.outputs],
        [_on_node(buffer.constant, node) for buffer in constants],
        [buffer.size * buffer.dtype.itemsize for buffer in temporaries],
        steps,
        lowering.errors,
        traced.structure,
    )


def _simplify(flow: Flow, backend: Backend, optimize: bool) -> None:
    if optimize:
        fold_constants(flow)
        rewrites.apply_rewrites(flow, rewrites.SIMPLIFICATIONS)
        fold_constants(flow)
    if backend.copies_padding:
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
    for number, node in enumerate(flow.results):
        if not can_store_anywhere(node, None, placements):
            node = flow.results[number] = node.copy(None)
            flow.nodes.append(node)
        placements[node] = new_placement(node, aligned=False)


def _name(group: Group) -> str:
    names = dict.fromkeys(node.primitive.name for node in reversed(group.computed))
    return "+".join(names)


def _build_steps(
    named: list[tuple[str, Nest]], outside: list[Buffer], backend: Backend
) -> tuple[list[StepSpec], list[Buffer], list[Buffer]]:
    """The steps, then the constants and the temporaries in the order of their slots."""
    calls = [(name, *canonical(nest)) for name, nest in named]
    rendered = {nest: backend.render(nest) for nest in dict.fromkeys(call[1] for call in calls)}
    kernels = dict(zip(rendered, _load(list(rendered.values()), backend), strict=True))

    known = set(outside)
    inside = [b for b in dict.fromkeys(b for call in calls for b in call[2]) if b not in known]
    constants = [buffer for buffer in inside if buffer.constant is not None]
    temporaries = [buffer for buffer in inside if buffer.constant is None]
    slots = {buffer: slot for slot, buffer in enumerate(outside + constants + temporaries)}
    steps = []
    for name, nest, buffers, sizes in calls:
        actual = dict(zip(nest.sizes, sizes, strict=True))
        steps.append(
            StepSpec(
                name,
                kernels[nest],
                tuple(slots[buffer] for buffer in buffers),
                sizes,
                substitute(rendered[nest].tasks, actual),
                substitute(nest.work, actual),
                nest.predicate is not None,
            )
        )
    return steps, constants, temporaries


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
