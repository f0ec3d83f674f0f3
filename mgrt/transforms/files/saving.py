"""`Executable.save`, and pickling."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError, ModelError
from mgrt._core.executable import Executable
from mgrt._core.graph import Block, Operator, Value
from mgrt._core.node import CompNode
from mgrt._core.ports import Port
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import untraced
from mgrt.kernel import Dim
from mgrt.ops.primitives.ordering import needed_operators
from mgrt.transforms.captures import overlap, place_of
from mgrt.transforms.files import container
from mgrt.transforms.files.coverage import Trace, cover
from mgrt.transforms.files.decoding import Decoder
from mgrt.transforms.files.encoding import Encoder, Json, array_type, encode_ports
from mgrt.transforms.files.restoring import SavedFunction, restore
from mgrt.transforms.pullbacks import declare_weights, is_weight


def save(executable: Executable, path: str | os.PathLike[str]) -> None:
    """Writes `executable`, with a snapshot of its state, to a file that `mgrt.load` reads."""
    with untraced():
        document, arrays, state = _describe(executable)
        arrays |= {f"state.{i}": tensor.numpy() for i, tensor in enumerate(state)}
    container.write_atomically(path, container.pack(document, arrays))


def reduce(executable: Executable) -> tuple[Any, ...]:
    """The state is pickled as Tensors, so that a copy shares it with whatever else had them."""
    with untraced():
        document, arrays, state = _describe(executable)
    content = b"".join(container.pack(document, arrays))
    return unpickle, (content, executable.node, state, list(filter(is_weight, state)))


def unpickle(
    content: bytes, node: CompNode | None, state: list[Tensor], weights: list[Tensor]
) -> Executable:
    declare_weights(weights)
    return restore(content, node, state=state)


def _describe(executable: Executable) -> tuple[Json, dict[str, Any], list[Tensor]]:
    """The document, the constants by their names in the file, and the live Tensors."""
    function = executable.function
    traces = function.traces if isinstance(function, SavedFunction) else cover(executable)
    state = _State(traces, executable.state)
    encoder = _FileEncoder()
    document = {
        "inputs": encode_ports(executable.inputs or _infer_ports(traces)),
        "outputs": encode_ports(executable.outputs),
        "options": {} if executable.options is None else executable.options.chosen,
        "state": [{"name": name} | array_type(t) for name, t in state.named.items()],
        "traces": [encoder.trace(trace, state) for trace in traces],
    } | encoder.tables()
    _check_readable(document, list(encoder.constants))
    arrays = {f"constant.{i}": constant.array for constant, i in encoder.constants.items()}
    return document, arrays, list(state.named.values())


def _check_readable(document: Json, constants: list[Constant]) -> None:
    try:
        decoder = Decoder(document["sizes"], constants)
        for trace in document["traces"]:
            decoder.read_graph(trace["operators"])
    except ModelError as error:
        raise GraphError(f"cannot save what could not be loaded: {error}") from None


def _infer_ports(traces: Sequence[Trace]) -> list[Port] | None:
    """Declares the arguments of a compiled function, if they are always arrays of one kind."""
    kinds = {tuple((s.dtype, len(s.dims), s.number) for s in trace.specs) for trace in traces}
    if len(kinds) > 1 or any(spec.number for spec in traces[0].specs):
        return None
    ports = []
    for index, spec in enumerate(traces[0].specs):
        shapes = [[_fixed(dim, trace) for dim in trace.specs[index].dims] for trace in traces]
        shape = tuple(
            axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True)
        )
        ports.append(Port(f"input{index}", spec.dtype, shape))
    return ports


def _fixed(size: Dim, trace: Trace) -> int | None:
    """The one value of a size that a trace serves, if there is only one."""
    if isinstance(size, int):
        return size
    conditions = {*trace.guards, *trace.requirements}
    lowest = (size - condition for condition in conditions)
    return next((n for n in lowest if isinstance(n, int) and n - size in conditions), None)


class _State:
    """The live Tensors of all the traces, each once."""

    def __init__(self, traces: Sequence[Trace], named: dict[str, Tensor]) -> None:
        names = {place_of(tensor): name for name, tensor in named.items()}
        tensors = {place_of(tensor): tensor for trace in traces for tensor in trace.traced.state}
        self.positions = {place: position for position, place in enumerate(tensors)}
        self.named: dict[str, Tensor] = {}
        for place, tensor in tensors.items():
            name = names.get(place, f"state{len(self.named)}")
            while name in self.named or (place not in names and name in named):
                name += "_"
            self.named[name] = tensor
        written = {
            place_of(trace.traced.state[index - len(trace.specs)])
            for trace in traces
            for index in trace.traced.updates
            if index >= len(trace.specs)
        }
        # Within one trace such Tensors are already views of one. The snapshot would part them.
        for a, b in combinations(tensors, 2) if written and len(traces) > 1 else ():
            if (a in written or b in written) and overlap(tensors[a], tensors[b]):
                raise GraphError(
                    "cannot save a function that, depending on its sizes, uses different views of "
                    "a Tensor that it writes to; take the views from the whole Tensor inside it"
                )


class _FileEncoder(Encoder):
    """Leaves out what is not needed to run, and refuses what cannot be read back."""

    def trace(self, trace: Trace, state: _State) -> Json:
        traced = trace.traced
        self._caller = traced.inputs[0].op.location if trace.specs else None
        self._constants: dict[Operator, None] = {}
        roots = [*traced.inputs, *traced.outputs, *traced.updates.values()]
        needed = self._needed(traced.graph, None, roots)
        operators = self.operators(op for op in needed if op.primitive is not CONSTANT)
        arguments, captured = traced.inputs[: len(trace.specs)], traced.inputs[len(trace.specs) :]
        return {
            "arguments": [
                {"value": value.id, "number": spec.number, "size": self.dim(spec.size)}  # type: ignore[arg-type]
                for value, spec in zip(arguments, trace.specs, strict=True)
            ],
            "state": [
                [value.id, state.positions[place_of(tensor)]]
                for value, tensor in zip(captured, traced.state, strict=True)
            ],
            "guards": [self.dim(dim) for dim in trace.guards],
            "requirements": [self.dim(dim) for dim in trace.requirements],
            "operators": self.operators(self._constants) + operators,
            "results": [value.id for value in traced.outputs],
            "updates": [[traced.inputs[i].id, value.id] for i, value in traced.updates.items()],
        }

    def _needed(self, graph: Any, block: Block | None, roots: Sequence[Value]) -> list[Operator]:
        needed = set(needed_operators(graph, block, roots, effects=True))
        operators = [
            op
            for op in (graph if block is None else block).operators
            if op in needed or (block is not None and op.primitive.kind is Kind.LEAF)
        ]
        # Constants belong to the top level, even if only a block reads them.
        read = [*roots, *(value for op in operators for value in op.inputs + op.dependencies)]
        self._constants |= {value.op: None for value in read if value.op.primitive is CONSTANT}
        return operators

    def contents(self, block: Block, op: Operator) -> Iterable[Operator]:
        return self._needed(op.graph, block, block.results)

    def location(self, op: Operator) -> str | None:
        # An imported model's operators have only the line that is saving them.
        location = super().location(op)
        return None if location in (None, self._caller) else os.path.basename(str(location))

    def opaque(self, item: Any, op: Operator) -> Json:
        raise GraphError(f"cannot save {op.describe()}: a file holds no code, and it has {item!r}")
