"""ONNX's element types, tensors and declared shapes, in mgrt's terms."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.dtypes import bfloat16, is_bfloat16
from mgrt._core.errors import ModelError
from mgrt._core.intake import empty
from mgrt._core.limits import MAX_RANK, check_bools, check_limit
from mgrt._core.node import CompNode
from mgrt._core.ports import Port
from mgrt.onnx.external import open_external
from mgrt.onnx.protos import TensorProto, TensorShapeProto, ValueInfoProto

_DTYPES: dict[int, type] = {
    TensorProto.BOOL: np.bool_,
    TensorProto.INT8: np.int8,
    TensorProto.INT16: np.int16,
    TensorProto.INT32: np.int32,
    TensorProto.INT64: np.int64,
    TensorProto.UINT8: np.uint8,
    TensorProto.UINT16: np.uint16,
    TensorProto.UINT32: np.uint32,
    TensorProto.UINT64: np.uint64,
    TensorProto.FLOAT16: np.float16,
    TensorProto.FLOAT: np.float32,
    TensorProto.DOUBLE: np.float64,
}


_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    "uint32": "uint64_data",
    "uint64": "uint64_data",
}


def read_text(text: str | bytes) -> str:
    """A string field. Protobuf gives bytes for one that it cannot decode."""
    if isinstance(text, bytes):
        raise ModelError(f"the name {text!r} is not valid UTF-8")
    return text


def read_dtype(code: int) -> np.dtype:
    """The dtype for one of `TensorProto`'s element types."""
    if code == TensorProto.BFLOAT16:
        return bfloat16()
    if code not in _DTYPES:
        named = code in TensorProto.DataType.values()
        raise ModelError(
            f"the element type {TensorProto.DataType.Name(code) if named else code} "
            "is not supported"
        )
    return np.dtype(_DTYPES[code])


def element_type(dtype: np.dtype) -> int:
    """The inverse of `read_dtype`."""
    if is_bfloat16(dtype):
        return TensorProto.BFLOAT16
    return next(code for code, known in _DTYPES.items() if dtype == known)


def read_tensor(tensor: TensorProto, model_path: Path | None) -> Constant:
    """A tensor's elements, from the proto or from a file beside the model."""
    dtype, shape = read_dtype(tensor.data_type), tuple(tensor.dims)
    check_limit(len(shape), MAX_RANK, "axes")
    if min(shape, default=0) < 0:
        raise ModelError(f"the shape {shape} has a negative size")
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            elements = _inline_elements(tensor, dtype)
            if elements.size != math.prod(shape):
                raise ModelError(f"it has the shape {shape}, but {elements.size} elements")
            return Constant(check_bools(elements).reshape(shape))
        with open_external(tensor, math.prod(shape) * dtype.itemsize, model_path) as file:
            # Straight into the one copy that is kept.
            storage = empty(shape, dtype, CompNode("cpu"))
            place = np.asarray(storage).reshape(-1).view(np.uint8)
            if file.readinto(place.data) != place.size:
                raise ModelError("its file was cut short while it was being read")
        check_bools(place.view(dtype))
        return Constant.sharing(storage)
    except (ValueError, OverflowError, OSError) as error:
        raise ModelError(f"cannot read the tensor: {error}") from None


def _inline_elements(tensor: TensorProto, dtype: np.dtype) -> np.ndarray:
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype)
    if dtype.name in _FIELDS:
        return np.array(getattr(tensor, _FIELDS[dtype.name]), dtype)
    # The narrow types are kept in int32s, and half floats as their bits.
    return np.array(tensor.int32_data, np.int32).astype(f"u{dtype.itemsize}").view(dtype)


def read_port(info: ValueInfoProto) -> Port:
    """A declared input or output. A size that is absent, negative or "?" is any size."""
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        raise ModelError(f"{info.name!r} must be a tensor, but is declared as {kind or 'nothing'}")
    declared = info.type.tensor_type
    try:
        dtype = read_dtype(declared.elem_type)
        check_limit(len(declared.shape.dim), MAX_RANK, "axes")
    except ModelError as error:
        raise ModelError(f"{info.name!r}: {error}") from None
    shape = tuple(map(_read_size, declared.shape.dim)) if declared.HasField("shape") else None
    return Port(read_text(info.name), dtype, shape)


def read_output(info: ValueInfoProto) -> Port | str:
    """A declared output, or just the name of one that has no type."""
    may_be_tensor = info.type.WhichOneof("value") in (None, "tensor_type")
    if may_be_tensor and not info.type.tensor_type.elem_type:
        return read_text(info.name)
    return read_port(info)


def _read_size(dim: TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return read_text(dim.dim_param) if dim.dim_param not in ("", "?") else None
