"""Reading a model, and the files of weights that may lie beside it."""

from __future__ import annotations

import mmap
import os
import re
from io import BufferedReader
from pathlib import Path

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from mgrt._core.errors import ModelError
from mgrt.onnx.protos import ModelProto, TensorProto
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


def open_external(tensor: TensorProto, nbytes: int, model_path: Path | None) -> BufferedReader:
    """The file of a tensor that is stored outside the model, at the tensor's first byte."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _locate(os.fsdecode(entries.get("location", "")), model_path)
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
    except ValueError:
        raise ModelError("the offset or length of its external data is not a number") from None
    if length != nbytes:
        raise ModelError(f"its shape needs {nbytes} bytes, but its external data has {length}")
    if not 0 <= offset <= path.stat().st_size - nbytes:
        raise ModelError(f"its data lies outside {path}, which may be truncated")
    file = path.open("rb")
    file.seek(offset)
    return file


def _locate(location: str, model_path: Path | None) -> Path:
    if model_path is None:
        raise ModelError(f"its data is in the file {location!r}: load the model by its path")
    relative = Path(location)
    path = Path(os.path.realpath(model_path.parent / relative))
    # In Hugging Face's cache the model and its data are links into one folder of blobs.
    beside = (
        path.is_relative_to(model_path.parent.resolve())
        or path.parent == model_path.resolve().parent
    )
    if relative.is_absolute() or ".." in relative.parts or not beside:
        raise ModelError(f"its external data {location!r} leads outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its external data {location!r} is missing from {model_path.parent}")
    return path
