"""A node's attributes as Python values, checked against the annotations of their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.errors import ModelError
from mgrt.onnx.model import Body, Subgraph
from mgrt.onnx.protos import AttributeProto, NodeProto
from mgrt.onnx.registry import Floats, Ints, Lengths
from mgrt.onnx.tensors import read_dtype, read_tensor

# The schemas are slow to import, so a test compares them with the converters instead. In a union
# the first of these counts.
_TYPES: dict[Any, int] = {
    bool: AttributeProto.INT,
    int: AttributeProto.INT,
    np.dtype: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Ints: AttributeProto.INTS,
    Lengths: AttributeProto.INTS,
    Floats: AttributeProto.FLOATS,
    Sequence[str]: AttributeProto.STRINGS,
    Constant: AttributeProto.TENSOR,
    Body: AttributeProto.GRAPH,
}


def attribute_type(annotation: Any) -> int | None:
    """The type of the attribute that a parameter takes, or None if it takes only an input."""
    return _TYPES.get(_python_type(annotation))


def _python_type(annotation: Any) -> Any:
    if choices := _choices(annotation):
        return type(choices[0])
    options = [annotation] if annotation in _TYPES else get_args(annotation)
    return next((each for each in _TYPES if each in options), None)


def _choices(annotation: Any) -> tuple[Any, ...]:
    """The values of a `Literal`, which may be optional."""
    literals = (each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal)
    return next(map(get_args, literals), ())


def check_attribute(attribute: AttributeProto, wanted: int | None) -> None:
    if wanted is None:
        raise ModelError(f"the attribute {attribute.name!r} is not supported")
    if attribute.ref_attr_name:
        raise ModelError(f"the attribute {attribute.name!r} refers to a function's, outside one")
    if attribute.type != wanted:
        needed, given = map(AttributeProto.AttributeType.Name, (wanted, attribute.type))
        raise ModelError(f"the attribute {attribute.name!r} must be {needed}, not {given}")


def read_attributes(
    node: NodeProto,
    annotations: Mapping[str, Any],
    bodies: Mapping[str, Subgraph],
    model_path: Path | None,
) -> dict[str, Any]:
    """`bodies` are the graphs among them, which the caller has parsed."""
    readers: dict[int, Callable[[AttributeProto], Any]] = {
        AttributeProto.INT: lambda attribute: attribute.i,
        AttributeProto.INTS: lambda attribute: list(attribute.ints),
        AttributeProto.FLOAT: lambda attribute: attribute.f,
        AttributeProto.FLOATS: lambda attribute: list(attribute.floats),
        AttributeProto.STRING: lambda attribute: attribute.s.decode(errors="replace"),
        AttributeProto.STRINGS: lambda attribute: [
            text.decode(errors="replace") for text in attribute.strings
        ],
        AttributeProto.TENSOR: lambda attribute: read_tensor(attribute.t, model_path),
        AttributeProto.GRAPH: lambda attribute: bodies[attribute.name],
    }
    attributes = {}
    for attribute in node.attribute:
        name, annotation = attribute.name, annotations.get(attribute.name)
        wanted = attribute_type(annotation)
        if name in annotations and wanted is None:
            raise ModelError(f"{name!r} must be an input, not an attribute")
        check_attribute(attribute, wanted)
        if name in attributes:
            raise ModelError(f"the attribute {name!r} is given twice")
        attributes[name] = _as_annotated(name, readers[attribute.type](attribute), annotation)
    return {name: value for name, value in attributes.items() if value is not None}


def _as_annotated(name: str, value: Any, annotation: Any) -> Any:
    """None for the element type 0, which stands for one that is not given."""
    if (choices := _choices(annotation)) and value not in choices:
        raise ModelError(f"{name}={value!r} is not supported")
    if annotation is bool:
        if value not in (0, 1):  # runtimes differ on whether any other number is true
            raise ModelError(f"the attribute {name!r} must be 0 or 1, not {value}")
        return bool(value)
    if _python_type(annotation) is np.dtype:
        return read_dtype(value) if value else None
    return value
