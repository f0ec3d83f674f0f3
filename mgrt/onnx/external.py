"""The files of weights that may lie beside a model."""

from __future__ import annotations

import os
from io import BufferedReader
from pathlib import Path

from mgrt._core.errors import ModelError
from mgrt.onnx.protos import TensorProto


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
