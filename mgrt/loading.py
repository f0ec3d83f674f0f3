"""`mgrt.load`: tells a saved executable from an ONNX model, and imports only what reads it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.node import CompNode

_SIGNATURE_BYTES = 9


def load(
    source: Any,
    *,
    device: CompNode | str = "cpu",
    shapes: Mapping[str, Sequence[int]] | None = None,
    trainable: bool = False,
    **graph_options: Any,
) -> Executable:
    """Reads an ONNX model (a path, bytes or a `ModelProto`), or what `Executable.save` wrote.

    The first call compiles it. `shapes` pins the shapes of inputs, by name. `trainable` makes an
    ONNX model's weights live state. A model that cannot be read is a `ModelError`.
    """
    content = _saved_content(source)
    if content is None:
        from mgrt import onnx

        return onnx.load(source, device=device, shapes=shapes, trainable=trainable, **graph_options)
    from mgrt.transforms.files.restoring import restore

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the saved executable"
    executable = restore(content, device, shapes, graph_options, name)
    if trainable and not executable.state:
        raise GraphError(
            f"the weights of {name} were saved as constants; "
            "load the ONNX model with trainable=True, and save that"
        )
    return executable


def _saved_content(source: Any) -> bytes | None:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source) if _is_safetensors(bytes(source[:_SIGNATURE_BYTES])) else None
    # What is not a regular file might be read only once.
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        with open(source, "rb") as file:
            if _is_safetensors(file.read(_SIGNATURE_BYTES)):
                file.seek(0)
                return file.read()
    return None


def _is_safetensors(start: bytes) -> bool:
    """It starts with a 64-bit length, whose four high bytes are zero, and then JSON."""
    return start[4:] == b"\0\0\0\0{"
