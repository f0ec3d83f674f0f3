"""From the bytes of a saved file to an Executable."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from json import JSONDecodeError
from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.executable import Executable
from mgrt._core.guards import as_dim
from mgrt._core.intake import from_numpy
from mgrt._core.limits import check_bools
from mgrt._core.node import CompNode, as_node
from mgrt._core.ports import Port
from mgrt._core.primitive import INPUT
from mgrt._core.program import ArgumentSpec
from mgrt._core.provenance import located
from mgrt._core.sizes import Expr, substitute
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import untraced
from mgrt._core.var import Var, graph_of
from mgrt.compiler import Traced
from mgrt.kernel import Dim
from mgrt.transforms.files import container
from mgrt.transforms.files.checking import CheckedReplay, check_defined
from mgrt.transforms.files.coverage import Trace
from mgrt.transforms.files.decoding import Decoder, decode_dtype, entry, expect
from mgrt.transforms.files.encoding import Json
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.ports import pinned
from mgrt.transforms.pullbacks import declare_weights
from mgrt.transforms.replay import Recording

Ports = tuple[Port, ...] | None

# What a document that has the right checksum and the wrong content leads to.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def restore(
    content: bytes,
    device: CompNode | str | None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    chosen: Mapping[str, Any] | None = None,
    source: str = "the saved executable",
    state: list[Tensor] | None = None,
) -> Executable:
    """The Executable in a file. The `chosen` options override its own, and so does `state`."""
    node = None if device is None else as_node(device)
    try:
        with untraced():
            document, arrays = container.unpack(content)
            function = _read_function(document, arrays, node, state)
        inputs, outputs = _read_ports(document["inputs"]), _read_ports(document["outputs"])
        options = GraphOptions(**document["options"])
        for trace in function.traces:
            _check_ports(trace, inputs, outputs)
    except _MALFORMED as error:
        raise _refusal(f"cannot load {source}", error) from error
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


def _refusal(what: str, error: Exception) -> ModelError:
    if isinstance(error, KeyError):
        return ModelError(f"{what}: it is malformed (it lacks {error})")
    if isinstance(error, JSONDecodeError | UnicodeDecodeError):
        return ModelError(f"{what}: its header is not valid JSON ({error})")
    is_own = isinstance(error, ModelError)
    return ModelError(f"{what}: {error}" if is_own else f"{what}: it is malformed ({error})")


def _check_ports(trace: Trace, inputs: Ports, outputs: Ports) -> None:
    for ports, values in ((inputs, trace.specs), (outputs, trace.traced.outputs)):
        if ports is not None and len(ports) != len(values):
            raise ModelError(f"it declares {len(ports)} ports where its graph has {len(values)}")


def _read_ports(ports: Json) -> Ports:
    if ports is None:
        return None
    return tuple(
        Port(expect(p["name"], str), decode_dtype(p["dtype"]), _read_shape(p["shape"]))
        for p in expect(ports, list)
    )


def _read_shape(shape: Json) -> tuple[Any, ...] | None:
    return None if shape is None else tuple(expect(size, int, str, None) for size in shape)


def _read_function(
    document: Json, arrays: dict[str, Any], node: CompNode | None, state: list[Tensor] | None
) -> SavedFunction:
    def read(table: str, prefix: str) -> Iterator[np.ndarray]:
        for position, array in enumerate(document[table]):
            data = np.frombuffer(arrays.pop(f"{prefix}.{position}"), decode_dtype(array["dtype"]))
            yield check_bools(data).reshape(expect(array["shape"], list))

    if state is None:
        state = [from_numpy(array, node, True) for array in read("state", "state")]
        declare_weights(state)
    decoder = Decoder(document["sizes"], list(map(Constant, read("constants", "constant"))))
    traces = list(map(partial(_read_trace, decoder, state), document["traces"]))
    if not traces:
        raise ModelError("it holds no graph")
    names = [expect(each["name"], str) for each in document["state"]]
    return SavedFunction(traces, dict(zip(names, state, strict=True)))


def _read_trace(decoder: Decoder, state: list[Tensor], encoded: Json) -> Trace:
    graph, value = decoder.read_graph(encoded["operators"]), decoder.value
    arguments = [value(each["value"]) for each in encoded["arguments"]]
    specs = tuple(
        ArgumentSpec(x.dtype, x.dims, None, expect(each["number"], bool), _read_size(decoder, each))
        for x, each in zip(arguments, encoded["arguments"], strict=True)
    )
    live = {value(number): entry("state", state, position) for number, position in encoded["state"]}
    inputs = [*arguments, *live]
    leaves = [op.outputs[0] for op in graph.operators if op.primitive is INPUT]
    if len(inputs) != len(leaves) or set(inputs) != set(leaves):
        raise ModelError("its arguments and state are not the inputs of its graph")
    if any((x.dims, x.dtype) != (tensor.dims, tensor.dtype) for x, tensor in live.items()):
        raise ModelError("its state has other types than its graph reads")
    positions = {x: position for position, x in enumerate(inputs)}
    updates = {positions[value(written)]: value(final) for written, final in encoded["updates"]}
    results = list(map(value, encoded["results"]))
    traced = Traced(graph, inputs, specs, list(live.values()), results, updates)
    guards, requirements = (list(map(decoder.dim, encoded[k])) for k in ("guards", "requirements"))
    given = {size for spec in specs for size in (*spec.dims, spec.size)}
    check_defined([*guards, *requirements, *given], given)
    return Trace(specs, traced, guards, requirements)


def _read_size(decoder: Decoder, argument: Json) -> Any:
    return None if argument["size"] is None else expect(decoder.dim(argument["size"]), Expr)


class SavedFunction:
    """The function over Vars that a file stands for: it replays the trace that suits them."""

    def __init__(self, traces: list[Trace], state: dict[str, Tensor]) -> None:
        self.traces, self.named_state = traces, state

    @property
    def output_vars(self) -> tuple[Var, ...]:
        return tuple(map(Var, self.traces[0].traced.outputs))

    def __call__(self, *arguments: Var) -> list[Var]:
        try:
            return self._replay(arguments)
        except GraphError:
            raise
        except _MALFORMED as error:
            raise _refusal("cannot run the saved executable", error) from error

    def _replay(self, arguments: Sequence[Var]) -> list[Var]:
        graph = graph_of(arguments)
        assert graph is not None
        nearest = None
        for trace in self.traces:
            sizes = _bind(trace.specs, arguments)
            if sizes is not None and _hold(graph, trace.guards, sizes):
                if _hold(graph, trace.requirements, sizes):
                    return _recording(trace).replay(arguments, sizes, CheckedReplay)
                nearest = nearest or (trace, sizes)
        given = ", ".join(_describe(var, graph.sizes.hints) for var in arguments)
        refusal = f"the saved executable does not serve the arguments ({given})"
        if nearest is not None:
            try:
                _recording(nearest[0]).replay(arguments, nearest[1], CheckedReplay)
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
