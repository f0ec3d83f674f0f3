"""ONNX's message classes, without the rest of the onnx package, whose import takes far longer."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

_NAME = "onnx.onnx_ml_pb2"


def _load_messages() -> ModuleType:
    package = importlib.util.find_spec("onnx")
    if package is None or package.origin is None:
        raise ModuleNotFoundError(
            "reading ONNX models needs the onnx package: pip install 'mgrt[onnx]'", name="onnx"
        )
    path = Path(package.origin).with_name("onnx_ml_pb2.py")
    spec = importlib.util.spec_from_file_location(_NAME, path)
    if "onnx" in sys.modules or not path.is_file() or spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    # It stays out of `sys.modules`, so that a later `import onnx` goes as it always does.
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        TensorProto,
        TensorShapeProto,
        TypeProto,
        ValueInfoProto,
    )
else:
    globals().update(
        (name, value) for name, value in vars(_load_messages()).items() if name.endswith("Proto")
    )

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "TensorProto",
    "TensorShapeProto",
    "TypeProto",
    "ValueInfoProto",
]
