"""From the bytes of a saved file to an Executable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError, ModelError
from mgrt._core.executable import Executable, Port
from mgrt._core.graph import Constant, located
from mgrt._core.guards import as_dim
from mgrt._core.node import CompNode, as_node
from mgrt._core.program import ArgumentSpec
from mgrt._core.sizes import Expr, substitute
from mgrt._core.tensor import Tensor, from_numpy
from mgrt._core.var import Var, graph_of, untraced
from mgrt.compiler import Traced
from mgrt.kernel import Dim
from mgrt.transforms.differentiation import declare_weights
from mgrt.transforms.files import container
from mgrt.transforms.files.coverage import Trace
from mgrt.transforms.files.decoding import Decoder, decode_dtype
from mgrt.transforms.files.encoding import Json
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.ports import pinned
from mgrt.transforms.replay import Recording

# What a document that has the right checksum and the wrong content leads to.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def restore(
    content: bytes,
    device: CompNode | str | None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    chosen: Mapping[str, Any] | None = None,
    source: str = "the saved executable",
) -> Executable:
    """The Executable in a file. The `chosen` options override those that it was saved with."""
    node = None if device is None else as_node(device)
    try:
        with untraced():
            document, arrays = container.unpack(content)
            function = _read_function(document, arrays, node)
        inputs, outputs = _read_ports(document["inputs"]), _read_ports(document["outputs"])
        options = GraphOptions(**document["options"])
    except _MALFORMED as error:
        problem = error if isinstance(error, ModelError) else f"it is malformed ({error!r})"
        raise ModelError(f"cannot load {source}: {problem}") from error
    for name, value in (chosen or {}).items():
        setattr(options, name, value)
    return Executable(
        function,
        node=node,
        inputs=pinned(inputs or (), shapes) if shapes else inputs,
        outputs=outputs,
        options=options,
        graph=function.traces[0].traced.graph,
    )


def _read_ports(ports: Json) -> tuple[Port, ...] | None:
    if ports is None:
        return None
    return tuple(
        Port(p["name"], decode_dtype(p["dtype"]), None if p["shape"] is None else tuple(p["shape"]))
        for p in ports
    )


def _read_function(document: Json, arrays: dict[str, Any], node: CompNode | None) -> SavedFunction:
    def read(table: str, prefix: str) -> list[np.ndarray]:
        return [
            np.frombuffer(arrays.pop(f"{prefix}.{i}"), decode_dtype(a["dtype"])).reshape(a["shape"])
            for i, a in enumerate(document[table])
        ]

    state = [from_numpy(array, node, True) for array in read("state", "state")]
    declare_weights(state)
    decoder = Decoder(document["sizes"], list(map(Constant, read("constants", "constant"))))
    traces = list(map(partial(_read_trace, decoder, state), document["traces"]))
    if not traces:
        raise ModelError("it holds no graph")
    names = [each["name"] for each in document["state"]]
    return SavedFunction(traces, dict(zip(names, state, strict=True)))


def _read_trace(decoder: Decoder, state: list[Tensor], encoded: Json) -> Trace:
    graph, values = decoder.read_graph(encoded["operators"]), decoder.values
    inputs = [values[each["value"]] for each in encoded["arguments"]]
    specs = tuple(
        ArgumentSpec(value.dtype, value.dims, None, each["number"], decoder.attribute(each["size"]))
        for value, each in zip(inputs, encoded["arguments"], strict=True)
    )
    inputs += [values[number] for number, _ in encoded["state"]]
    positions = {value: position for position, value in enumerate(inputs)}
    traced = Traced(
        graph,
        inputs,
        specs,
        [state[position] for _, position in encoded["state"]],
        [values[number] for number in encoded["results"]],
        {positions[values[written]]: values[final] for written, final in encoded["updates"]},
    )
    guards, requirements = (list(map(decoder.dim, encoded[k])) for k in ("guards", "requirements"))
    return Trace(specs, traced, guards, requirements)


class SavedFunction:
    """The function over Vars that a file stands for: it replays the trace that suits them."""

    def __init__(self, traces: list[Trace], state: dict[str, Tensor]) -> None:
        self.traces, self.named_state = traces, state

    @property
    def output_vars(self) -> tuple[Var, ...]:
        return tuple(map(Var, self.traces[0].traced.outputs))

    def __call__(self, *arguments: Var) -> list[Var]:
        graph = graph_of(arguments)
        assert graph is not None
        nearest = None
        for trace in self.traces:
            sizes = _bind(trace.specs, arguments)
            if sizes is not None and _hold(graph, trace.guards, sizes):
                if _hold(graph, trace.requirements, sizes):
                    return _recording(trace).replay(arguments, sizes)
                nearest = nearest or (trace, sizes)
        given = ", ".join(_describe(var, graph.sizes.hints) for var in arguments)
        refusal = f"the saved executable does not serve the arguments ({given})"
        if nearest is not None:
            try:
                _recording(nearest[0]).replay(arguments, nearest[1])
            except GraphError as error:  # an operator can say what is wrong with them
                error.args = (f"{refusal}: {error}",)
                raise
        raise GraphError(located(f"{refusal}; if the original does, call it so and save it again"))


def _bind(specs: Sequence[ArgumentSpec], arguments: Sequence[Var]) -> dict[Expr, Dim] | None:
    """What each symbol stands for, or None if these are other kinds of argument."""
    if [(s.dtype, len(s.dims), s.number) for s in specs] != [
        (var.dtype, var.ndim, var.weak) for var in arguments
    ]:
        return None
    sizes: dict[Any, Dim] = {}
    for spec, var in zip(specs, arguments, strict=True):
        for declared, dim in zip(spec.dims, var.dims, strict=True):
            if isinstance(declared, Expr):
                sizes[declared] = dim
            elif not var.graph.sizes.require_equal(declared, dim):
                return None
        if spec.size is not None:
            if var._size is None:
                return None
            sizes[spec.size] = as_dim(var)
    return sizes


def _hold(graph: Any, conditions: Sequence[Dim], sizes: dict[Expr, Dim]) -> bool:
    return all(graph.sizes.require(substitute(dim, sizes)) for dim in conditions)


def _describe(var: Var, hints: dict[Expr, int]) -> str:
    if var.weak:
        return "a Python number" if var._size is None else str(substitute(as_dim(var), hints))
    return f"{var.dtype}{[substitute(dim, hints) for dim in var.dims]}"


def _recording(trace: Trace) -> Recording:
    traced, count = trace.traced, len(trace.specs)
    return Recording(
        traced.graph,
        traced.inputs[:count],
        dict(zip(traced.inputs[count:], traced.state, strict=True)),
        traced.outputs,
        {traced.inputs[position]: value for position, value in traced.updates.items()},
    )
