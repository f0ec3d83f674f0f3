"""From protos to the records of `model`, finding on the way all that is not supported."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.errors import ModelError
from mgrt._core.limits import LimitError, check_extent
from mgrt._core.node import CompNode
from mgrt._core.tracing import untraced
from mgrt.onnx import functions
from mgrt.onnx.attributes import read_attributes
from mgrt.onnx.known import Edge
from mgrt.onnx.model import Builder, Node, Subgraph
from mgrt.onnx.patterns import stabilized
from mgrt.onnx.protos import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto
from mgrt.onnx.registry import Floats, Ints, converters_of
from mgrt.onnx.tensors import read_tensor, read_text
from mgrt.onnx.topology import in_order

Opsets = Mapping[str, int]

_NAMES_SHOWN = 3

# The forms that a Constant node's attribute can take.
_CONSTANT_FORMS = {
    "value": Constant,
    "value_float": float,
    "value_floats": Floats,
    "value_int": int,
    "value_ints": Ints,
}

# ONNX Runtime's own operators for convolutions, whose weights it has laid out for one processor.
_BLOCKED_DOMAIN = "com.microsoft.nchwc"
_BLOCKED_REMEDY = (
    "ONNX Runtime wrote it for one kind of processor; load the original model, "
    "or save it with graph_optimization_level=ORT_ENABLE_EXTENDED"
)


def parse_model(model: ModelProto, path: Path | None, node: CompNode) -> Subgraph:
    """The model's graph, which keeps nothing of the proto alive."""
    parser = _Parser(path, node, model.functions)
    return parser.parse_whole(model.graph, _opsets(model), str(path or "the model"))


def _opsets(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _parse_expansion(
    node: CompNode, opsets: Opsets, graph: GraphProto, function: FunctionProto
) -> Subgraph:
    return _Parser(None, node, ()).parse_whole(graph, {**opsets, **_opsets(function)}, "its body")


def _make_generator(seed: float | None, node: CompNode) -> Any:
    from mgrt.random import default_rng

    with untraced():
        return default_rng(
            None if seed is None else int(np.float64(seed).view(np.uint64)), device=node
        )


def _some(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else read_text(name)


def _without_trailing_gaps(names: Iterable[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


class _Parser:
    def __init__(self, path: Path | None, node: CompNode, local: Iterable[FunctionProto]) -> None:
        self.path, self.node = path, node
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in local}
        # The bodies of local functions, by how they are called, and the functions being parsed.
        self.instances: dict[tuple[Any, ...], Subgraph] = {}
        self.calling: set[tuple[str, str, str]] = set()
        # The names of what was refused, by operator and reason.
        self.refusals: dict[tuple[str, str], list[str]] = defaultdict(list)
        self.depth = self.parsed = 0

    def parse_whole(self, graph: GraphProto, opsets: Opsets, label: str) -> Subgraph:
        try:
            parsed = self._parse_nested(graph, opsets, ChainMap())
        except ModelError as error:
            raise type(error)(f"cannot import {label}: {error}") from None
        if self.refusals:
            lines = [
                f"  {operator}: {reason}; at {_some(names)}"
                for (operator, reason), names in self.refusals.items()
            ]
            raise ModelError("\n".join([f"cannot import {label}:", *lines]))
        return parsed

    def _parse_nested(
        self, graph: GraphProto, opsets: Opsets, outer: ChainMap[str, None]
    ) -> Subgraph:
        """Limits are checked on the way in, and again after, since calls share a parsed body."""
        self.parsed += len(graph.node)
        check_extent(self.parsed, self.depth)
        self.depth += 1
        try:
            parsed = self._parse_graph(graph, opsets, outer)
        finally:
            self.depth -= 1
        check_extent(parsed.size, parsed.depth)
        return parsed

    def _parse_graph(
        self, graph: GraphProto, opsets: Opsets, outer: ChainMap[str, None]
    ) -> Subgraph:
        if graph.sparse_initializer:
            raise ModelError("sparse initializers are not supported")
        weights: dict[str, Edge] = {}
        for tensor in graph.initializer:
            if read_text(tensor.name) in weights:
                raise ModelError(f"two initializers have the name {tensor.name!r}")
            try:
                weights[tensor.name] = read_tensor(tensor, self.path)
            except ModelError as error:
                self.refusals["initializers", str(error)].append(repr(tensor.name))
        defined = outer.new_child(dict.fromkeys(tensor.name for tensor in graph.initializer))
        # Old exporters list the weights among the inputs too.
        inputs = tuple(info.name for info in graph.input if info.name not in weights)
        if len(set(inputs)) < len(inputs):
            raise ModelError(f"two inputs have the same name: {inputs}")
        defined.update(dict.fromkeys(inputs))
        nodes = []
        for position in in_order(protos := list(graph.node)):
            proto = protos[position]
            name = f"node {proto.name!r}" if proto.name else f"node #{position}"
            operator = _describe(proto, opsets)
            bodies = {
                attribute.name: self._parse_nested(attribute.g, opsets, defined)
                for attribute in proto.attribute
                if attribute.type == AttributeProto.GRAPH
            }
            _check_defined(filter(None, proto.input), defined, name)
            try:
                if proto.op_type == "Constant" and not _domain(proto.domain):
                    weights.update(dict.fromkeys(proto.output, self._parse_constant(proto)))
                else:
                    nodes.append(self._parse_node(proto, opsets, f"{name}, {operator}", bodies))
            except LimitError:
                raise
            except ModelError as error:
                self.refusals[operator, str(error)].append(name)
            for output in filter(None, map(read_text, proto.output)):
                if output in defined.maps[0]:
                    raise ModelError(f"{name} defines {output!r}, which is already defined")
                defined[output] = None
        outputs = tuple(info.name for info in graph.output)
        _check_defined(outputs, defined, "the list of outputs")
        if "" in inputs + outputs:
            raise ModelError("an input or output of a graph has no name")
        return Subgraph(inputs, weights, stabilized(nodes), outputs)

    def _parse_constant(self, proto: NodeProto) -> Constant:
        attributes = read_attributes(proto, _CONSTANT_FORMS, {}, self.path)
        if len(attributes) != 1 or proto.input or len(proto.output) != 1:
            raise ModelError("it must have one attribute, one output and no inputs")
        ((form, value),) = attributes.items()
        if form == "value":
            return value
        return Constant(np.asarray(value, np.float32 if "float" in form else np.int64))

    def _parse_node(
        self, proto: NodeProto, opsets: Opsets, label: str, bodies: dict[str, Subgraph]
    ) -> Node:
        domain = _domain(proto.domain)
        local = self.functions.get((domain, proto.op_type, proto.overload))
        if local is not None:
            body = self._instantiate(local, proto, opsets)
            return _call(proto, label, functions.Inlined(), {"body": body})
        if domain == _BLOCKED_DOMAIN:
            raise ModelError(_BLOCKED_REMEDY)
        operator = f"{domain}::{proto.op_type}" if domain else proto.op_type
        opset, options = opsets.get(domain, 0), converters_of(operator)
        if not options:
            schema = functions.find_schema(proto, domain, opset)
            parse = partial(_parse_expansion, self.node, opsets)
            return _call(proto, label, functions.Expansion(schema, proto, opset, parse), {})
        converter = next((each for each in options if opset in each.opsets), None)
        if converter is None:
            first = min(option.opsets[0] for option in options)
            last = max(option.opsets[-1] for option in options)
            raise ModelError(f"the operator is supported in opsets {first} to {last} only")
        inputs, outputs = map(_without_trailing_gaps, (proto.input, proto.output))
        if converter.outputs is not None and len(outputs) > converter.outputs:
            raise ModelError(f"only {converter.outputs} of its {len(outputs)} outputs is supported")
        attributes = read_attributes(proto, converter.annotations, bodies, self.path)
        if converter.takes("output_count"):
            attributes["output_count"] = len(proto.output)
        if converter.takes("generator"):
            seed = attributes.pop("seed", None)
            attributes["generator"] = cache(partial(_make_generator, seed, self.node))
        converter.check(inputs, attributes)
        return Node(operator, label, converter, inputs, outputs, attributes)

    def _instantiate(self, function: FunctionProto, call: NodeProto, opsets: Opsets) -> Subgraph:
        key = (
            (function.domain, function.name, function.overload),
            tuple(attribute.SerializeToString() for attribute in call.attribute),
            *(tuple(map(bool, names)) for names in (call.input, call.output)),
        )
        if key not in self.instances:
            if key[0] in self.calling:
                raise ModelError("the function calls itself")
            self.calling.add(key[0])
            try:
                graph = functions.instantiate(function, call, function.attribute_proto)
                own = {**opsets, **_opsets(function)}
                self.instances[key] = self._parse_nested(graph, own, ChainMap())
            finally:
                self.calling.remove(key[0])
        return self.instances[key]


def _call(proto: NodeProto, label: str, builder: Builder, attributes: dict[str, Any]) -> Node:
    """A node for a function, whose body has only the inputs and outputs that are not omitted."""
    inputs, outputs = (tuple(filter(None, names)) for names in (proto.input, proto.output))
    operator = f"{proto.domain}.{proto.op_type}"  # never that of a converter
    return Node(operator, label, builder, inputs, outputs, attributes)


def _describe(proto: NodeProto, opsets: Opsets) -> str:
    domain = _domain(proto.domain)
    prefix = f"{domain}." if domain else ""
    return f"{prefix}{proto.op_type} (opset {opsets.get(domain, 'not named')})"


def _check_defined(names: Iterable[str], defined: ChainMap[str, None], reader: str) -> None:
    for name in names:
        if name not in defined:
            raise ModelError(f"{reader} reads {name!r}, which nothing before it defines")
