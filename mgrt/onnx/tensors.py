"""ONNX's element types, tensors and declared shapes, in mgrt's terms."""

from __future__ import annotations

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from mgrt._core.errors import ModelError
from mgrt._core.executable import Port
from mgrt.onnx.files import read_external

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
    TensorProto.BFLOAT16: ml_dtypes.bfloat16,
    TensorProto.FLOAT: np.float32,
    TensorProto.DOUBLE: np.float64,
}


def read_dtype(code: int) -> np.dtype:
    """The dtype for one of `TensorProto`'s element types."""
    if code not in _DTYPES:
        named = code in TensorProto.DataType.values()
        raise ModelError(
            f"the element type {TensorProto.DataType.Name(code) if named else code} "
            "is not supported"
        )
    return np.dtype(_DTYPES[code])


def read_tensor(tensor: TensorProto, model_path: Path | None) -> np.ndarray:
    """A tensor's elements, from the proto or from a file beside the model."""
    dtype, shape = read_dtype(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ModelError(f"the shape {shape} has a negative size")
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        data = read_external(tensor, math.prod(shape) * dtype.itemsize, model_path)
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, OSError) as error:
        raise ModelError(f"cannot read the tensor: {error}") from None


def read_port(info: onnx.ValueInfoProto) -> Port:
    """A declared input or output. A size that is absent, negative or "?" is any size."""
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        raise ModelError(f"{info.name!r} must be a tensor, but is declared as {kind or 'nothing'}")
    declared = info.type.tensor_type
    try:
        dtype = read_dtype(declared.elem_type)
    except ModelError as error:
        raise ModelError(f"{info.name!r}: {error}") from None
    shape = tuple(map(_read_size, declared.shape.dim)) if declared.HasField("shape") else None
    return Port(info.name, dtype, shape)


def _read_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if dim.dim_param not in ("", "?") else None
