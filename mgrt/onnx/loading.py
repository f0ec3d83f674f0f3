"""`load`: from a file to an Executable."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable, Port
from mgrt._core.graph import Constant
from mgrt._core.node import CompNode
from mgrt._core.sizes import symbol
from mgrt._core.tensor import from_numpy
from mgrt.kernel.scalar import is_float
from mgrt.onnx.files import Source, read_model
from mgrt.onnx.model import Subgraph
from mgrt.onnx.parsing import parse_model
from mgrt.onnx.tensors import read_port
from mgrt.transforms.explicit import Graph
from mgrt.transforms.options import GraphOptions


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
    node = CompNode(device) if isinstance(device, str) else device
    options = GraphOptions(**graph_options)
    proto, path = read_model(source)
    model = parse_model(proto, path)
    declared = [read_port(info) for info in proto.graph.input if info.name in model.inputs]
    inputs = _pinned(declared, shapes or {})
    if trainable:
        _make_weights_live(model, node)
    return Executable(
        model,
        node=node,
        inputs=inputs,
        outputs=tuple(map(read_port, proto.graph.output)),
        options=options,
        graph=partial(_as_graph, model, inputs, graph_options),
    )


def _pinned(declared: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> tuple[Port, ...]:
    ports = {port.name: port for port in declared}
    for name, sizes in shapes.items():
        if name not in ports:
            raise GraphError(f"`shapes` names {name!r}, but the inputs are {list(ports)}")
        shape, allowed = tuple(map(operator.index, sizes)), ports[name].shape
        if min(shape, default=0) < 0 or not _admits(allowed, shape):
            raise GraphError(f"input {name!r} is declared as {allowed}, so it cannot be {shape}")
        ports[name] = Port(name, ports[name].dtype, shape)
    return tuple(ports.values())


def _admits(declared: Sequence[int | str | None] | None, shape: Sequence[int]) -> bool:
    return declared is None or (
        len(declared) == len(shape)
        and all(a == b for a, b in zip(declared, shape, strict=True) if isinstance(a, int))
    )


def _make_weights_live(model: Subgraph, node: CompNode) -> None:
    """A weight is a float tensor with an axis. Scalars and Resize's scales are mere settings."""
    settings = {
        name
        for graph in model.nested()
        for reader in graph.nodes
        for position, name in enumerate(reader.inputs)
        if reader.converter.reads_floats(position)
    }
    for graph in model.nested():
        for name, weight in graph.weights.items():
            if isinstance(weight, Constant) and name not in settings:
                array = weight.array
                if is_float(array.dtype) and array.ndim and array.size:
                    graph.weights[name] = from_numpy(array, node, True)


def _as_graph(model: Subgraph, inputs: Sequence[Port], options: Mapping[str, Any]) -> Graph:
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
        model(*arguments)
    return graph
