"""A node's attributes as Python values, checked against the types that ONNX gives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mgrt._core.errors import ModelError
from mgrt.onnx.model import Subgraph
from mgrt.onnx.protos import AttributeProto, NodeProto
from mgrt.onnx.tensors import read_dtype, read_tensor

# The schemas are slow to import. But in nearly all of them a name has the same type, and a test
# compares this table with them.
_FLAGS = """
    align_corners allowzero antialias ceil_mode center_point_box count_include_pad detect_negative
    detect_positive exclude_outside exclusive fmod input_forget inverse keepdims largest layout
    new_axis noop_with_empty_axes onesided reverse saturate select_last_index
    sorted storage_order training_mode upper"""
_NAMES = {
    AttributeProto.INT: f"""{_FLAGS}
        axis batch_axis batch_dims block_size blocksize dtype end group hidden_size k
        linear_before_reset num_groups num_outputs num_scan_inputs offset_group output_datatype
        output_dtype output_height output_width p precision sampling_ratio size start stash_type
        time_axis to transA transB value_int""",
    AttributeProto.INTS: """
        axes dilations ends kernel_shape output_padding output_shape pads perm scan_input_axes
        scan_input_directions scan_output_axes scan_output_directions shape split starts strides
        value_ints""",
    AttributeProto.FLOAT: """
        alpha beta bias clip cubic_coeff_a epsilon extrapolation_value gamma high low max mean min
        momentum ratio scale seed spatial_scale value_float""",
    AttributeProto.FLOATS: "activation_alpha activation_beta scales value_floats",
    AttributeProto.STRING: """
        approximate auto_pad coordinate_transformation_mode direction equation
        keep_aspect_ratio_policy mode nearest_mode padding_mode reduction round_mode""",
    AttributeProto.STRINGS: "activations",
    AttributeProto.TENSOR: "value",
    AttributeProto.GRAPH: "body else_branch then_branch",
}
_TYPES = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_EXCEPTIONS = {("Dropout", "seed"): AttributeProto.INT, ("Pad", "value"): AttributeProto.FLOAT}

# Attributes that hold an element type. Where one is optional, 0 means that it is not given.
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def attribute_type(operator: str, name: str) -> int | None:
    """The type of an attribute of an operator that has a converter, if ONNX has such a name."""
    return _EXCEPTIONS.get((operator, name), _TYPES.get(name))


def check_attribute(attribute: AttributeProto, wanted: int | None) -> None:
    if wanted is None:
        raise ModelError(f"the attribute {attribute.name!r} is not supported")
    if attribute.ref_attr_name:
        raise ModelError(f"the attribute {attribute.name!r} refers to a function's, outside one")
    if attribute.type != wanted:
        needed, given = map(AttributeProto.AttributeType.Name, (wanted, attribute.type))
        raise ModelError(f"the attribute {attribute.name!r} must be {needed}, not {given}")
    # Runtimes differ on whether any other number is true.
    if attribute.i not in (0, 1) and attribute.name in _FLAGS.split():
        raise ModelError(f"the attribute {attribute.name!r} must be 0 or 1, not {attribute.i}")


def read_attributes(
    node: NodeProto, bodies: Mapping[str, Subgraph], model_path: Path | None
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
        check_attribute(attribute, attribute_type(node.op_type, attribute.name))
        if attribute.name in attributes:
            raise ModelError(f"the attribute {attribute.name!r} is given twice")
        attributes[attribute.name] = readers[attribute.type](attribute)
    for name in _DTYPE_ATTRIBUTES:
        if code := attributes.pop(name, 0):
            attributes[name] = read_dtype(code)
    return attributes
