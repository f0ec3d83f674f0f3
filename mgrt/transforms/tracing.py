"""The compile hook: runs a function on Vars, and hands the graph to the compiler."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value
from mgrt._core.guards import SizeContext, TraceError
from mgrt._core.node import CompNode, as_node
from mgrt._core.program import ArgumentSpec, Program, Results
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var
from mgrt.compiler import Traced, compile_graph
from mgrt.transforms.captures import CapturingGraph
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.reporting import log_program
from mgrt.transforms.sanity import check_first_run


def compile_function(
    function: Callable[..., Any],
    specs: Sequence[ArgumentSpec],
    sizes: SizeContext,
    node: CompNode | None,
    options: GraphOptions | None,
) -> Program:
    """The program for calls of `function` whose arguments fit `specs`."""
    traced = trace_function(function, specs, sizes, node)
    try:
        chosen = options or GraphOptions()
        program = compile_graph(traced, traced.graph.device or as_node("cpu"), chosen)
        if options is not None:  # eager operators have none
            log_program(program, traced.graph, options)
            if options.sanity_check:
                check_first_run(program)
        return program
    finally:
        traced.graph.finished = True


def trace_function(
    function: Callable[..., Any],
    specs: Sequence[ArgumentSpec],
    sizes: SizeContext,
    node: CompNode | None,
) -> Traced:
    """What `function` does to arguments that fit `specs`. The graph is left open."""
    graph, traced = _trace(function, specs, sizes, node, [])
    if spans := graph.entangled_spans():
        # Only now is it known that some captured Tensors must see each other's writes.
        graph.finished = True
        graph, traced = _trace(function, specs, sizes, node, spans)
        if graph.entangled_spans():
            raise TraceError("the function captures other views of a Tensor each time it is traced")
    return traced


def _trace(
    function: Callable[..., Any],
    specs: Sequence[ArgumentSpec],
    sizes: SizeContext,
    node: CompNode | None,
    spans: list[Tensor],
) -> tuple[CapturingGraph, Traced]:
    graph = CapturingGraph(sizes, spans)
    graph.device = node
    arguments = [_argument(graph, spec) for spec in specs]
    inputs = [var.value for var in arguments]
    try:
        with graph.tracing():
            returned = function(*arguments)
            results = returned if isinstance(returned, Results) else Results(returned, None)
            outputs = [as_var(result, graph).value for result in results.vars]
        for value in outputs:
            graph.check_visible(value)
    except BaseException as error:
        graph.finished = True
        if isinstance(error, GraphError):
            _note_sizes(error, sizes)
        elif type(error) is ValueError and "read-only" in str(error):  # NumPy's words
            error.add_note(
                "A NumPy array that a compiled function captures is a constant. To change it, pass "
                "it as an argument or make it a Tensor with mgrt.asarray."
            )
        raise
    graph.output_vars = tuple(map(Var, outputs))
    inputs += [state.initial for state in graph.state]
    finals = [var.value for var in (*arguments, *(state.var for state in graph.state))]
    updates: dict[int, Value] = {i: v for i, v in enumerate(finals) if v is not inputs[i]}
    state = [each.tensor for each in graph.state]
    return graph, Traced(graph, inputs, specs, state, outputs, updates, results.structure)


def _note_sizes(error: GraphError, sizes: SizeContext) -> None:
    """Gives the values of the run-time sizes that a message has only as symbols."""
    words = set(re.findall(r"\w+", str(error)))
    named = [f"{symbol} = {value}" for symbol, value in sizes.hints.items() if str(symbol) in words]
    if named:
        error.add_note(f"In this call, {', '.join(named)}.")


def _argument(graph: CapturingGraph, spec: ArgumentSpec) -> Var:
    var = Var(graph.add_input(spec.dims, spec.dtype), weak=spec.number)
    var._strides = spec.strides
    if spec.size is not None:
        var._size = graph.sizes.wrap(spec.size)
    return var
