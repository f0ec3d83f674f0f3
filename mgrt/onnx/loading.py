"""`load`: from a file to an Executable."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.intake import from_numpy
from mgrt._core.node import CompNode
from mgrt._core.ports import Port
from mgrt._core.sizes import symbol
from mgrt._core.var import Var
from mgrt.kernel.scalar import is_float
from mgrt.onnx.files import Source, read_model
from mgrt.onnx.model import Subgraph
from mgrt.onnx.parsing import parse_model
from mgrt.onnx.protos import ModelProto
from mgrt.onnx.settings import Specializing, find_settings
from mgrt.onnx.tensors import read_output, read_port
from mgrt.transforms.explicit import Graph
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.ports import pinned
from mgrt.transforms.pullbacks import declare_weights


def load(
    source: Source,
    *,
    device: CompNode | str = "cpu",
    shapes: Mapping[str, Sequence[int]] | None = None,
    trainable: bool = False,
    **graph_options: Any,
) -> Executable:
    """Reads an ONNX model from a path, bytes or a `ModelProto`. The first call compiles it.

    `shapes` pins the shapes of inputs, by name. `trainable` makes the weights live state.
    Whatever the model uses that is not supported is reported in one `ModelError`.
    """
    return load_proto(*read_model(source), device, shapes, trainable, graph_options)


def load_proto(
    proto: ModelProto,
    path: Path | None,
    device: CompNode | str,
    shapes: Mapping[str, Sequence[int]] | None,
    trainable: bool,
    graph_options: Mapping[str, Any],
) -> Executable:
    """`load`, for what `read_model` gave."""
    node = CompNode(device) if isinstance(device, str) else device
    options = GraphOptions(**graph_options)
    model = parse_model(proto, path, node)
    declared = [read_port(info) for info in proto.graph.input if info.name in model.inputs]
    inputs = pinned(declared, shapes or {})
    if trainable:
        _make_weights_live(model, node)
    settings = find_settings(model, inputs)
    trace = partial(_trace, model, inputs, graph_options)
    kind = partial(Specializing, settings) if settings else Executable
    return kind(
        model,
        node=node,
        inputs=inputs,
        outputs=partial(_completed, list(map(read_output, proto.graph.output)), trace),
        options=options,
        graph=lambda: trace()[0],
    )


def _completed(
    declared: Sequence[Port | str], trace: Callable[[], tuple[Graph, list[Var]]]
) -> list[Port]:
    """People expose a value by adding its bare name to the outputs. Only a trace has its dtype."""
    results = cache(lambda: trace()[1])
    return [
        Port(port, results()[position].dtype, None) if isinstance(port, str) else port
        for position, port in enumerate(declared)
    ]


def _make_weights_live(model: Subgraph, node: CompNode) -> None:
    """A weight is a float tensor with an axis. Scalars and Resize's scales are mere settings."""
    settings = {
        name
        for graph in model.nested()
        for reader in graph.nodes
        for position, name in enumerate(reader.inputs)
        if reader.builder.reads_floats(position)
    }
    for graph in model.nested():
        for name, weight in graph.weights.items():
            if isinstance(weight, Constant) and name not in settings:
                array = weight.array
                if is_float(array.dtype) and array.ndim and array.size:
                    graph.weights[name] = from_numpy(array, node, True)
    declare_weights(model.named_state.values())


def _trace(
    model: Subgraph, inputs: Sequence[Port], options: Mapping[str, Any]
) -> tuple[Graph, list[Var]]:
    """The model with each open size as a symbol of at least 2, as in its general variant."""
    graph, arguments = Graph(**options), []
    for name, dtype, shape in inputs:
        if shape is None:
            raise GraphError(f"input {name!r} declares no shape: pin it with `shapes`")
        dims: list[Any] = [
            size if isinstance(size, int) else symbol(size or f"{name}.shape[{axis}]", 2)
            for axis, size in enumerate(shape)
        ]
        arguments.append(graph.input(name, dims, dtype))
    with graph.tracing():
        return graph, model(*arguments)
