"""The ONNX importer: a model becomes a function over Vars, which an `Executable` compiles.

`files` reads the bytes, `parsing` turns the protos into the plain records of `model`, and `model`
runs each node's converter whenever a variant is traced. A converter's signature says what it
accepts (`registry`). Shape arithmetic never reaches the graph: it is done on `known` values.
"""

from __future__ import annotations

try:
    from mgrt.onnx.loading import load
except ModuleNotFoundError as error:
    if error.name != "onnx":
        raise
    raise ModuleNotFoundError(
        "reading ONNX models needs the onnx package: pip install 'mgrt[onnx]'", name="onnx"
    ) from None

__all__ = ["load"]
