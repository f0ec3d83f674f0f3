"""From protos to the records of `model`, finding on the way all that is not supported."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

import mgrt.onnx.converters  # noqa: F401 (fills the registry)
from mgrt._core.errors import ModelError
from mgrt._core.graph import Constant
from mgrt.onnx.known import Edge
from mgrt.onnx.model import Node, Subgraph
from mgrt.onnx.registry import find_converter
from mgrt.onnx.tensors import read_dtype, read_tensor

_NAMES_SHOWN = 3

# The forms that a Constant node's attribute can take, with the dtype of those that have none.
_CONSTANT_DTYPES = {
    "value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def parse_model(model: onnx.ModelProto, path: Path | None) -> Subgraph:
    """The model's graph, which keeps nothing of the proto alive."""
    parser = _Parser(model, path)
    graph = parser.parse_graph(model.graph, ChainMap())
    if parser.refusals:
        lines = [
            f"  {operator}: {reason}; at {_some(names)}"
            for (operator, reason), names in parser.refusals.items()
        ]
        raise ModelError("\n".join([f"cannot import {path or 'the model'}:", *lines]))
    return graph


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _without_trailing_gaps(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


class _Parser:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.path = path
        self.opsets = {_domain(entry.domain): entry.version for entry in model.opset_import}
        # The names of what was refused, by operator and reason.
        self.refusals: dict[tuple[str, str], list[str]] = defaultdict(list)

    def parse_graph(self, graph: onnx.GraphProto, outer: ChainMap[str, None]) -> Subgraph:
        if graph.sparse_initializer:
            raise ModelError("sparse initializers are not supported")
        weights: dict[str, Edge] = {}
        for tensor in graph.initializer:
            try:
                weights[tensor.name] = Constant(read_tensor(tensor, self.path))
            except ModelError as error:
                self.refusals["initializers", str(error)].append(repr(tensor.name))
        defined = outer.new_child(dict.fromkeys(tensor.name for tensor in graph.initializer))
        # Old exporters list the weights among the inputs too.
        inputs = tuple(info.name for info in graph.input if info.name not in weights)
        if len(set(inputs)) < len(inputs):
            raise ModelError(f"two inputs have the same name: {inputs}")
        defined.update(dict.fromkeys(inputs))
        nodes = []
        for position, proto in enumerate(graph.node):
            name = f"node {proto.name!r}" if proto.name else f"node #{position}"
            operator = self._describe(proto)
            bodies = {
                attribute.name: self.parse_graph(attribute.g, defined)
                for attribute in proto.attribute
                if attribute.type == AttributeProto.GRAPH
            }
            _check_defined(filter(None, proto.input), defined, name)
            try:
                if proto.op_type == "Constant" and not _domain(proto.domain):
                    weights.update(dict.fromkeys(proto.output, self._parse_constant(proto)))
                else:
                    nodes.append(self._parse_node(proto, f"{name}, {operator}", bodies))
            except ModelError as error:
                self.refusals[operator, str(error)].append(name)
            for output in filter(None, proto.output):
                if output in defined.maps[0]:
                    raise ModelError(f"{name} defines {output!r}, which is already defined")
                defined[output] = None
        outputs = tuple(info.name for info in graph.output)
        _check_defined(outputs, defined, "the list of outputs")
        return Subgraph(inputs, weights, tuple(nodes), outputs)

    def _describe(self, proto: onnx.NodeProto) -> str:
        domain = _domain(proto.domain)
        prefix = f"{domain}." if domain else ""
        return f"{prefix}{proto.op_type} (opset {self.opsets.get(domain, 'not named')})"

    def _parse_constant(self, proto: onnx.NodeProto) -> Constant:
        attributes = self._parse_attributes(proto, self._schema(proto), {})
        if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_DTYPES.keys():
            raise ModelError(f"the attributes {list(attributes)} are not supported")
        ((form, value),) = attributes.items()
        return Constant(np.asarray(value, _CONSTANT_DTYPES[form]))

    def _parse_node(self, proto: onnx.NodeProto, label: str, bodies: dict[str, Subgraph]) -> Node:
        if _domain(proto.domain):
            raise ModelError("the operator is not supported")
        converter = find_converter(proto.op_type, self.opsets.get("", 0))
        schema = self._schema(proto)
        inputs, outputs = map(_without_trailing_gaps, (proto.input, proto.output))
        if not schema.min_input <= len(inputs) <= schema.max_input:
            raise ModelError(f"it cannot have {len(inputs)} inputs")
        if converter.outputs is not None and len(outputs) > converter.outputs:
            raise ModelError(f"only {converter.outputs} of its {len(outputs)} outputs is supported")
        attributes = self._parse_attributes(proto, schema, bodies)
        if converter.counts_outputs:
            attributes["output_count"] = len(proto.output)
        converter.check(inputs, attributes)
        formal = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(inputs))]
        variables = tuple(each.type_str if each.is_homogeneous else None for each in formal)
        return Node(label, converter, inputs, outputs, attributes, variables)

    def _schema(self, proto: onnx.NodeProto) -> OpSchema:
        try:
            return onnx.defs.get_schema(proto.op_type, min(self.opsets.get("", 0), 2**31 - 1))
        except onnx.defs.SchemaError:
            raise ModelError(f"onnx {onnx.__version__} has no such operator") from None

    def _parse_attributes(
        self, proto: onnx.NodeProto, schema: OpSchema, bodies: dict[str, Subgraph]
    ) -> dict[str, Any]:
        readers: dict[int, Callable[[AttributeProto], Any]] = {
            AttributeProto.INT: lambda attribute: attribute.i,
            AttributeProto.INTS: lambda attribute: list(attribute.ints),
            AttributeProto.FLOAT: lambda attribute: attribute.f,
            AttributeProto.FLOATS: lambda attribute: list(attribute.floats),
            AttributeProto.STRING: lambda attribute: attribute.s.decode(errors="replace"),
            AttributeProto.TENSOR: lambda attribute: read_tensor(attribute.t, self.path),
            AttributeProto.GRAPH: lambda attribute: bodies[attribute.name],
        }
        formal: dict[str, Any] = schema.attributes
        attributes = {}
        for attribute in proto.attribute:
            name = attribute.name
            if name not in formal or formal[name].type.value != attribute.type:
                raise ModelError(f"the opset has no attribute {name!r} of this type")
            if attribute.type not in readers:
                raise ModelError(f"the attribute {name!r} is not supported")
            attributes[name] = readers[attribute.type](attribute)
        if "to" in attributes:
            attributes["to"] = read_dtype(attributes["to"])
        return attributes


def _check_defined(names: Iterable[str], defined: ChainMap[str, None], reader: str) -> None:
    for name in names:
        if name not in defined:
            raise ModelError(f"{reader} reads {name!r}, which nothing before it defines")
