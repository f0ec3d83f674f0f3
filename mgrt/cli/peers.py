"""The same work in whichever other packages are installed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import mgrt
from mgrt.cli.timing import Contestant

Model = str | os.PathLike[str] | bytes


def onnxruntime_session(model: Model, threads: int) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or importing it reports over the network
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4  # what goes wrong is raised too
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnxruntime_model(model: Model, inputs: Sequence[np.ndarray], threads: int) -> Contestant:
    session = onnxruntime_session(model, threads)
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    return Contestant(session.run, ([port.name for port in session.get_outputs()], feed))


def with_keywords(function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    """Without any, the function itself, which is not to be slowed by a wrapper."""
    return partial(function, **keywords) if keywords else function


def array_peers(
    name: str, keywords: dict[str, Any], arrays: tuple[np.ndarray, ...], node: mgrt.CompNode
) -> Iterator[tuple[str, Contestant]]:
    """The functions of this name in PyTorch and CuPy, on the node's device."""
    on_gpu = node.backend == "cuda"
    if find_spec("torch") and ((torch := import_module("torch")).cuda.is_available() or not on_gpu):
        torch.set_num_threads(mgrt.env.max_threads)
        function = getattr(torch.nn.functional, name, None) or getattr(torch, name, None)
        device = f"cuda:{node.device_index}" if on_gpu else "cpu"
        renamed = {"dim" if key == "axis" else key: value for key, value in keywords.items()}
        if function and arrays[0].dtype.kind != "V":
            tensors = tuple(torch.from_numpy(each).to(device) for each in arrays)
            finish = partial(torch.cuda.synchronize, device) if on_gpu else None
            yield "PyTorch", Contestant(with_keywords(function, renamed), tensors, finish)
    if on_gpu and find_spec("cupy") and hasattr(cupy := import_module("cupy"), name):
        gpu = cupy.cuda.Device(node.device_index)
        gpu.use()
        function = with_keywords(getattr(cupy, name), keywords)
        yield "CuPy", Contestant(function, tuple(map(cupy.asarray, arrays)), gpu.synchronize)
