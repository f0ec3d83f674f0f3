"""mgrt as an `onnx.backend.base.Backend`. This module is one too, as ONNX's test runner expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from mgrt._core.errors import DeviceError, ModelError
from mgrt._core.executable import Executable
from mgrt._core.node import CompNode
from mgrt.onnx.loading import load

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A loaded model."""

    def __init__(self, executable: Executable, names: Sequence[str]) -> None:
        self.executable = executable
        self._results = base.namedtupledict("Outputs", list(names))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for a list or dict of inputs or for a single one."""
        if isinstance(inputs, Mapping):
            results = self.executable(**{name: _as_array(x) for name, x in inputs.items()})
        else:
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            results = self.executable(*map(_as_array, listed))
        return tuple.__new__(self._results, results)


class Backend(base.Backend):
    """A device is "CPU", "CUDA" or "CUDA:1". Other keywords are those of `mgrt.load`."""

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model loads."""
        try:
            cls.prepare(model, device, **kwargs)
        except (ModelError, DeviceError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # The test runner passes its own tolerances along.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        executable = load(model, device=device.lower(), **options)
        return BackendRep(executable, [info.name for info in model.graph.output])

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset or in `opset_version`."""
        arrays = dict(zip(filter(None, node.input), map(_as_array, inputs), strict=True))
        graph = onnx.GraphProto(node=[node])
        for name, array in arrays.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in filter(None, node.output))
        version = kwargs.pop("opset_version", None)
        if version is None:
            version = onnx.defs.get_schema(node.op_type, domain=node.domain).since_version
        opset = onnx.helper.make_opsetid(node.domain, version)
        model = onnx.ModelProto(graph=graph, opset_import=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            CompNode(device.lower())
        except (DeviceError, ValueError):
            return False
        return True


def _as_array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
