"""ONNX Runtime's Python interface, for programs that were written against it."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from mgrt._core.env import env
from mgrt._core.errors import DeviceError, GraphError
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.node import CompNode
from mgrt._core.ports import Port
from mgrt.onnx.files import Source, read_model
from mgrt.onnx.loading import load_proto
from mgrt.onnx.protos import ModelProto, TensorProto
from mgrt.onnx.tensors import element_type

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and not acted on: clients lower it to avoid passes that mgrt does not have."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and not acted on: a model's kernels always run in order."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. The rest tune what mgrt does not have."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """Accepted and not acted on: mgrt logs nothing during a run."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` is like "tensor(float)"."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


class InferenceSession:
    """A model on the first of `providers` that is available: by default, the CPU."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._options = sess_options or SessionOptions()
        self._provider, self._provider_options = _choose_provider(providers, provider_options)
        node = _node_for(self._provider, self._provider_options, self._options)
        proto, path = read_model(path_or_bytes)
        self._metadata = _read_metadata(proto)
        self.executable = load_proto(proto, path, node, None, False, {})
        self._inputs = [port.name for port in self.executable.inputs]
        self._outputs = {info.name: i for i, info in enumerate(proto.graph.output)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[np.ndarray]:
        """The named outputs, or all. Nested lists are cast to the dtype of their input."""
        try:
            arguments = [input_feed[name] for name in self._inputs]
        except KeyError:
            arguments = []
        if not len(arguments) == len(input_feed) == len(self._inputs):
            raise GraphError(f"the inputs are {self._inputs}, but the feed has {list(input_feed)}")
        for position, argument in enumerate(arguments):
            if type(argument) is not np.ndarray:
                check_unmasked(argument)
                dtype = self.executable.inputs[position].dtype
                arguments[position] = np.asarray(
                    argument, dtype if isinstance(argument, list) else None
                )
        results = self.executable(*arguments)
        if not output_names:
            return list(results)
        try:
            return [results[self._outputs[name]] for name in output_names]
        except KeyError as error:
            raise GraphError(f"{error} is not among the outputs {list(self._outputs)}") from None

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_describe, self.executable.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_describe, self.executable.outputs or ()))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: an initializer is always a constant."""
        return []

    def get_providers(self) -> list[str]:
        """The provider in use, and then the CPU's, which ONNX Runtime always lists."""
        return list(dict.fromkeys([self._provider, _CPU]))

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {_CPU: {}, self._provider: dict(self._provider_options)}

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata


def _choose_provider(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> tuple[str, Mapping[str, Any]]:
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, such as [{providers!r}]")
    if options and len(options) != len(providers or ()):
        raise ValueError("provider_options must have one dict for each of providers")
    for position, provider in enumerate(providers or ()):
        if isinstance(provider, str):
            provider = provider, options[position] if options else {}
        if provider[0] == _CPU or (provider[0] == _CUDA and _has_gpu()):
            return provider[0], provider[1]
        message = f"{provider[0]} is not available; there are {get_available_providers()}"
        warnings.warn(message, stacklevel=3)
    return _CPU, {}


def _node_for(provider: str, settings: Mapping[str, Any], options: SessionOptions) -> str:
    if provider == _CUDA:
        return f"gpu{int(settings.get('device_id', 0))}"
    threads = options.intra_op_num_threads
    return f"multithread{threads}" if 0 < threads != env.max_threads else "cpu"


def _read_metadata(model: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
        description=model.doc_string,
        domain=model.domain,
        graph_description=model.graph.doc_string,
        graph_name=model.graph.name,
        producer_name=model.producer_name,
        version=model.model_version,
    )


def _describe(port: Port) -> NodeArg:
    element = TensorProto.DataType.Name(element_type(port.dtype)).lower()
    return NodeArg(port.name, f"tensor({element})", list(port.shape or ()))


@cache
def _has_gpu() -> bool:
    try:
        CompNode("gpu0")
    except DeviceError:
        return False
    return True


def get_available_providers() -> list[str]:
    """CUDA's, if there is a GPU, and the CPU's."""
    return [_CUDA, _CPU] if _has_gpu() else [_CPU]


def get_device() -> str:
    """ "GPU" if there is one, else "CPU"."""
    return "GPU" if _has_gpu() else "CPU"


def disable_telemetry_events() -> None:
    """Does nothing, as mgrt has no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """Does nothing, as a session logs nothing."""
