"""mgrt runs tensor programs with next to no overhead, in memory that is known beforehand.

This namespace is an Array API namespace: its functions run at once on a `Tensor` and build a graph
on a `Var`. The compiler, the back ends and the ONNX importer load on first use.
"""

from importlib import import_module as _import_module
from os.path import dirname as _dirname
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from mgrt import ops as _ops
from mgrt._core import dtypes as _dtypes
from mgrt._core import hooks as _hooks
from mgrt._core import session
from mgrt._core.counters import snapshot as counters
from mgrt._core.env import env
from mgrt._core.errors import DeviceError, Error, GraphError, ModelError, OutOfMemoryError
from mgrt._core.executable import Executable
from mgrt._core.node import CompNode, Event, finalize
from mgrt._core.profiling import profiler
from mgrt._core.runs import Run
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var
from mgrt.loading import load
from mgrt.ops import *  # noqa: F403
from mgrt.ops.custom.libraries import load_op_library
from mgrt.ops.custom.operators import define_elementwise, define_host_op, registered_ops
from mgrt.transforms.captures import constant
from mgrt.transforms.compiled import compile
from mgrt.transforms.control import cond, switch
from mgrt.transforms.differentiation import checkpoint, grad, stop_gradient, value_and_grad, vjp
from mgrt.transforms.explicit import Graph
from mgrt.transforms.loops import scan, while_loop
from mgrt.transforms.plans import write_plan

if _TYPE_CHECKING:
    from mgrt import api, cuda, debug, dist, nn, onnx, random  # noqa: F401
    from mgrt.cli.measuring import benchmark

_SUBMODULES = ("api", "cuda", "debug", "dist", "nn", "onnx", "random")

__all__ = [
    "CompNode",
    "DeviceError",
    "Error",
    "Event",
    "Executable",
    "Graph",
    "GraphError",
    "ModelError",
    "OutOfMemoryError",
    "Run",
    "Tensor",
    "Var",
    "benchmark",
    "bfloat16",  # noqa: F405
    "checkpoint",
    "compile",
    "cond",
    "constant",
    "counters",
    "define_elementwise",
    "define_host_op",
    "env",
    "finalize",
    "get_include",
    "grad",
    "load",
    "load_op_library",
    "profiler",
    "registered_ops",
    "scan",
    "session",
    "stop_gradient",
    "switch",
    "value_and_grad",
    "vjp",
    "while_loop",
    "write_plan",
]
__all__ += _ops.__all__

_hooks.install(
    compile="mgrt.transforms.tracing:compile_function",
    reduce="mgrt.transforms.files.saving:reduce",
    save="mgrt.transforms.files.saving:save",
    to_dot="mgrt.transforms.describing:to_dot",
    to_json="mgrt.transforms.describing:to_json",
    to_text="mgrt.transforms.describing:to_text",
)


def get_include() -> str:
    """The folder in which Cython finds `mgrt.api`, and a C compiler `<mgrt/op.h>`."""
    return _dirname(_dirname(__file__))


def __getattr__(name: str) -> _Any:
    if name in _SUBMODULES:
        return _import_module(f"mgrt.{name}")
    if name == "benchmark":
        return _import_module("mgrt.cli.measuring").benchmark
    if name == "bfloat16":  # the package that defines it is slow to import
        return _dtypes.bfloat16()
    raise AttributeError(f"module 'mgrt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
