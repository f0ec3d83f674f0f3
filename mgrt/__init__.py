"""mgrt runs tensor programs with next to no overhead, in memory that is known beforehand.

This namespace is an Array API namespace: its functions run at once on a `Tensor` and build a graph
on a `Var`. Only tensors and nodes load with it: the functions, the transforms, the compiler, the
back ends and the ONNX importer load on first use.
"""

from importlib import import_module as _import_module
from os.path import dirname as _dirname
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from mgrt._core import dtypes as _dtypes
from mgrt._core import hooks as _hooks
from mgrt._core import session
from mgrt._core.counters import snapshot as counters
from mgrt._core.env import env
from mgrt._core.errors import DeviceError, Error, GraphError, ModelError, OutOfMemoryError
from mgrt._core.finalizing import finalize
from mgrt._core.node import CompNode, Event
from mgrt._core.numpy_names import hint as _hint
from mgrt._core.profiling import profiler
from mgrt._core.tensor import Tensor

if _TYPE_CHECKING:
    from mgrt import api, cuda, debug, dist, nn, onnx, random  # noqa: F401
    from mgrt._core.executable import Executable
    from mgrt._core.runs import Run
    from mgrt._core.var import Var
    from mgrt.cli.measuring import benchmark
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

_SUBMODULES = ("api", "cuda", "debug", "dist", "nn", "onnx", "random")
# Where the names are that load on first use.
_HOMES = {
    "Executable": "mgrt._core.executable",
    "Graph": "mgrt.transforms.explicit",
    "Run": "mgrt._core.runs",
    "Var": "mgrt._core.var",
    "benchmark": "mgrt.cli.measuring",
    "checkpoint": "mgrt.transforms.differentiation",
    "compile": "mgrt.transforms.compiled",
    "cond": "mgrt.transforms.control",
    "constant": "mgrt.transforms.captures",
    "define_elementwise": "mgrt.ops.custom.operators",
    "define_host_op": "mgrt.ops.custom.operators",
    "grad": "mgrt.transforms.differentiation",
    "load": "mgrt.loading",
    "load_op_library": "mgrt.ops.custom.libraries",
    "registered_ops": "mgrt.ops.custom.operators",
    "scan": "mgrt.transforms.loops",
    "stop_gradient": "mgrt.transforms.differentiation",
    "switch": "mgrt.transforms.control",
    "value_and_grad": "mgrt.transforms.differentiation",
    "vjp": "mgrt.transforms.differentiation",
    "while_loop": "mgrt.transforms.loops",
    "write_plan": "mgrt.transforms.plans",
}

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
_OWN_NAMES = globals().pop("__all__")  # `__getattr__` adds those of the array functions

_hooks.install(
    compile="mgrt.transforms.tracing:compile_function",
    operator="mgrt.ops:implementation",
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
    if name in _HOMES:
        found = globals()[name] = getattr(_import_module(_HOMES[name]), name)
        return found
    if name == "bfloat16":  # the package that defines it is slow to import
        return _dtypes.bfloat16()
    ops = _import_module("mgrt.ops")
    if name == "__all__":
        return [*_OWN_NAMES, *ops.__all__]
    if name in ops.__all__:
        found = globals()[name] = getattr(ops, name)
        return found
    raise AttributeError(f"module 'mgrt' has no attribute {name!r}{_hint(name)}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_SUBMODULES]
