"""Operators that are defined by a body of other operators: a model's own, or a schema's."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from mgrt._core.errors import ModelError
from mgrt.onnx.attributes import check_attribute
from mgrt.onnx.known import Edge, dtype_of, shape_of
from mgrt.onnx.model import Subgraph
from mgrt.onnx.protos import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto
from mgrt.onnx.tensors import element_type

if TYPE_CHECKING:
    from onnx.defs import OpSchema

# A schema's body exists only once the types of its inputs are known, which is too late to learn
# from it which input decides a shape.
_DECIDING_INPUTS = {
    "AffineGrid": 1,
    "BlackmanWindow": 0,
    "CenterCropPad": 1,
    "HammingWindow": 0,
    "HannWindow": 0,
    "Unpack": 1,
}
_MAX_BODIES = 8


def is_expanded(schema: OpSchema) -> bool:
    """Whether an operator has a body to stand in for a converter."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def find_schema(call: NodeProto, domain: str, opset: int) -> OpSchema:
    """The schema of an operator that has no converter, if it has a body and suits the node."""
    from onnx import defs

    try:
        schema = defs.get_schema(call.op_type, min(max(opset, 0), 2**31 - 1), domain)
    except (defs.SchemaError, TypeError):
        raise ModelError("the operator is not supported") from None
    if not is_expanded(schema):
        raise ModelError("the operator is not supported")
    if not schema.min_input <= len(call.input) <= schema.max_input:
        raise ModelError(f"it cannot have {len(call.input)} inputs")
    formal: dict[str, Any] = schema.attributes
    for attribute in call.attribute:
        known = formal.get(attribute.name)
        check_attribute(attribute, known and known.type.value)
    given = {attribute.name for attribute in call.attribute}
    if missing := [name for name, each in formal.items() if each.required and name not in given]:
        raise ModelError(f"it lacks the attributes {missing}")
    return schema


class Inlined:
    """Builds a call of a local function, whose body is the node's one attribute."""

    def __call__(self, inputs: Sequence[Edge | None], attributes: Mapping[str, Any]) -> list[Edge]:
        return list(attributes["body"](*inputs))

    def decides(self, position: int) -> bool:
        return False

    def reads_floats(self, position: int) -> bool:
        return False


class Expansion:
    """Builds an operator from its schema's body, which may depend on the types of its inputs."""

    def __init__(
        self,
        schema: OpSchema,
        call: NodeProto,
        opset: int,
        parse: Callable[[GraphProto, FunctionProto], Subgraph],
    ) -> None:
        self.schema: Any = schema
        self.call = NodeProto.FromString(call.SerializeToString())  # apart from its model
        self.opset, self.parse = opset, parse
        self.body_for = lru_cache(_MAX_BODIES)(self._body_for)

    def __call__(self, inputs: Sequence[Edge | None], attributes: Mapping[str, Any]) -> list[Edge]:
        given = [edge for edge in inputs if edge is not None]
        types = iter(map(_type_of, given))
        body = self.body_for(tuple(next(types) if name else b"" for name in self.call.input))
        return body.build(ChainMap(), *given)

    def decides(self, position: int) -> bool:
        return _DECIDING_INPUTS.get(self.call.op_type) == position

    def reads_floats(self, position: int) -> bool:
        return False

    def _body_for(self, types: tuple[bytes, ...]) -> Subgraph:
        schema = self.schema
        try:
            if schema.has_context_dependent_function:
                opset = self._nearest(schema.context_dependent_function_opset_versions)
                encoded = schema.get_context_dependent_function_with_opset_version(
                    opset, self.call.SerializeToString(), list(types)
                )
            else:
                opset = self._nearest(schema.function_opset_versions)
                encoded = schema.get_function_with_opset_version(opset)
        except RuntimeError as error:
            raise ModelError(f"onnx cannot expand it: {error}") from None
        function = FunctionProto.FromString(encoded)
        if not function.node:
            raise ModelError("its schema has no body for these inputs and attributes")
        defaults = [each.default_value for each in schema.attributes.values()]
        return self.parse(instantiate(function, self.call, defaults), function)

    def _nearest(self, opsets: Sequence[int]) -> int:
        return max((opset for opset in opsets if opset <= self.opset), default=min(opsets))


def _type_of(edge: Edge) -> bytes:
    proto = TypeProto()
    proto.tensor_type.elem_type = element_type(dtype_of(edge))
    proto.tensor_type.shape.SetInParent()
    for size in shape_of(edge):
        proto.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)
    return bytes(proto.SerializeToString())


def instantiate(
    function: FunctionProto, call: NodeProto, defaults: Iterable[AttributeProto]
) -> GraphProto:
    """The body as one call sees it: with its attributes, and without what it omits."""
    graph = GraphProto()
    graph.node.extend(function.node)
    for formal, actual, kept in (
        (function.input, call.input, graph.input),
        (function.output, call.output, graph.output),
    ):
        if any(actual[len(formal) :]):
            raise ModelError(f"it names {list(actual)} where its function has {list(formal)}")
        for name, given in zip(formal, actual, strict=False):
            if given:
                kept.add(name=name)
    values = {each.name: each for each in (*defaults, *call.attribute) if each.type}
    _bind(graph, values, set(function.input) - {info.name for info in graph.input})
    return graph


def _bind(graph: GraphProto, values: Mapping[str, AttributeProto], omitted: set[str]) -> None:
    for node in graph.node:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for position in reversed(range(len(node.attribute))):
            attribute = node.attribute[position]
            name, reference = attribute.name, attribute.ref_attr_name
            if reference in values:
                attribute.CopyFrom(values[reference])
                attribute.name = name
            elif reference:
                del node.attribute[position]
            elif attribute.type == AttributeProto.GRAPH:
                _bind(attribute.g, values, omitted)
