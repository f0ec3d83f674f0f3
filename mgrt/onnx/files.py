"""Reading a model's bytes, and saying what they are if they are no model."""

from __future__ import annotations

import mmap
import os
import re
from pathlib import Path

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from mgrt._core.errors import ModelError
from mgrt.onnx.protos import ModelProto
from mgrt.onnx.wire import without_weights

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

# What people mistake for a model, by how it starts.
_IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the model)",
    rb"PK\x03\x04": "a zip archive, perhaps a PyTorch checkpoint",
    rb"\x1f\x8b": "a gzip archive",
    rb"\x93NUMPY": "a NumPy array",
    rb"GGUF": "a GGUF file",
    rb"\x89HDF": "an HDF5 file",
    rb".\0\0\0ORTM": "in ONNX Runtime's own .ort format; load the model that it was made from",
    rb".\0\0\0TFL3": "a TensorFlow Lite model",
    rb"(\xef\xbb\xbf)?\s*<": "an HTML or XML page",
    rb"(\xef\xbb\xbf)?\s*\{": "a JSON file",
}
_START_BYTES = 256
_UNREADABLE = "is truncated, corrupt, nested too deeply or not an ONNX model"


def read_model(source: Source) -> tuple[ModelProto, Path | None]:
    """The model, and its path if it came from a file."""
    path = None
    # By name, since protobuf may make the class anew when the onnx package is imported.
    if isinstance(source, Message) and source.DESCRIPTOR.full_name == "onnx.ModelProto":
        label, model = "the model", source
    elif isinstance(source, bytes | bytearray | memoryview):
        label = "the model"
        model = _decode(bytes(source), label)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        label = str(path)
        model = _decode(_read_structure(path), label)
    else:
        raise TypeError(f"expected a path, bytes or a ModelProto, got {type(source).__name__}")
    if not model.HasField("graph"):
        raise ModelError(f"{label} holds no graph: it is truncated, or not an ONNX model")
    if not model.opset_import:
        raise ModelError(f"{label} names no opset: it is truncated, or not an ONNX model")
    return model, path


def _read_structure(path: Path) -> bytes:
    """The file's bytes, with large tensors left in it as if they were external data."""
    if path.is_dir():
        raise ModelError(f"{path} is a folder, not a model: name the file in it")
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
        _check_start(start, str(path))
        try:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            return start + file.read()  # a pipe
    with mapped:
        try:
            return without_weights(mapped, path.name)
        except (ValueError, IndexError):
            raise ModelError(f"{path} {_UNREADABLE}") from None


def _check_start(start: bytes, label: str) -> None:
    if not start:
        raise ModelError(f"{label} is empty")
    for signature, kind in _IMPOSTORS.items():
        if re.match(signature, start, re.DOTALL):
            raise ModelError(f"{label} is not an ONNX model but {kind}")


def _decode(data: bytes, label: str) -> ModelProto:
    _check_start(data[:_START_BYTES], label)
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise ModelError(f"{label} {_UNREADABLE}") from None
