"""The ONNX importer: a model becomes a function over Vars, which an `Executable` compiles.

`files` reads the bytes, `parsing` turns the protos into the plain records of `model`, and `model`
runs each node's converter whenever a variant is traced. A converter's signature says what it
accepts (`registry`). An operator without one is expanded from its schema (`functions`). Shape
arithmetic never reaches the graph: `folding` does it on `known` values. `session` and `backend` are
the interfaces of ONNX Runtime and of the onnx package, over `load`.
"""

from __future__ import annotations

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from mgrt.onnx import session as _session
from mgrt.onnx.loading import load
from mgrt.onnx.session import *  # noqa: F403

if _TYPE_CHECKING:
    from mgrt.onnx import backend

# The release of ONNX Runtime whose interface this is: clients compare it with theirs.
__version__ = "1.22.0"

__all__ = ["backend", "load"]
__all__ += _session.__all__


def __getattr__(name: str) -> _Any:
    # By its full name, as this package may be in `sys.modules` under another too.
    if name == "backend":
        return _import_module("mgrt.onnx.backend")
    raise AttributeError(f"module 'mgrt.onnx' has no attribute {name!r}")
