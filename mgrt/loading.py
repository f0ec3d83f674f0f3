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
    if not is_saved(source):
        from mgrt import onnx

        return onnx.load(source, device=device, shapes=shapes, trainable=trainable, **graph_options)
    from mgrt.transforms.files.restoring import restore

    if isinstance(source, str | os.PathLike):
        name, content = os.fspath(source), Path(source).read_bytes()
    else:
        name, content = "the saved executable", bytes(source)
    executable = restore(content, device, shapes, graph_options, name)
    if trainable and not executable.state:
        raise GraphError(
            f"the weights of {name} were saved as constants; "
            "load the ONNX model with trainable=True, and save that"
        )
    return executable


def is_saved(source: Any) -> bool:
    """Whether it starts as safetensors do: with a 64-bit length under 2**32, and then JSON."""
    start = b""
    if isinstance(source, bytes | bytearray | memoryview):
        start = bytes(source[:_SIGNATURE_BYTES])
    # What is not a regular file might be read only once.
    elif isinstance(source, str | os.PathLike) and Path(source).is_file():
        with open(source, "rb") as file:
            start = file.read(_SIGNATURE_BYTES)
    return start[4:] == b"\0\0\0\0{"
