"""mgrt runs tensor programs with next to no overhead, in memory that is known beforehand.

This namespace is an Array API namespace: its functions run at once on a `Tensor` and build a graph
on a `Var`. The compiler, the back ends and the ONNX importer load on first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from mgrt import ops as _ops
from mgrt._core import hooks as _hooks
from mgrt._core.counters import snapshot as counters
from mgrt._core.env import env
from mgrt._core.errors import DeviceError, Error, GraphError, ModelError, OutOfMemoryError
from mgrt._core.executable import Executable
from mgrt._core.node import CompNode
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var
from mgrt.ops import *  # noqa: F403
from mgrt.transforms.captures import constant
from mgrt.transforms.compiled import compile
from mgrt.transforms.control import cond
from mgrt.transforms.explicit import Graph

if _TYPE_CHECKING:
    from mgrt import nn, onnx
    from mgrt.onnx import load

__all__ = [
    "CompNode",
    "DeviceError",
    "Error",
    "Executable",
    "Graph",
    "GraphError",
    "ModelError",
    "OutOfMemoryError",
    "Tensor",
    "Var",
    "compile",
    "cond",
    "constant",
    "counters",
    "env",
    "load",
    "nn",
    "onnx",
]
__all__ += _ops.__all__

_hooks.install(compile="mgrt.transforms.tracing:compile_function")


def __getattr__(name: str) -> _Any:
    if name in ("nn", "onnx"):
        return _import_module(f"mgrt.{name}")
    if name == "load":
        return _import_module("mgrt.onnx").load
    raise AttributeError(f"module 'mgrt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
