"""What `mgrt bench` is to time, and the same work in whichever other packages are installed."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import mgrt
from mgrt._core.call import convert
from mgrt._core.dtypes import NAMES, as_dtype
from mgrt.cli.inputs import UsageError, assign, load_model, make_up, parse_shape, read_inputs
from mgrt.cli.timing import Contestant
from mgrt.ops.custom.operators import defined


class Subject(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    expected: Any  # None if there is nothing to check against
    peers: dict[str, Contestant]


def find_operator(name: str) -> Callable[..., Any] | None:
    for namespace in (mgrt.ops, mgrt.nn):
        found = getattr(namespace, name) if name in namespace.__all__ else None
        if callable(found):
            return found
    return defined.get(name)


def operator(options: argparse.Namespace, shapes: list[str]) -> Subject:
    """The answer is NumPy's if it has the function, and else that of mgrt's eager CPU kernels."""
    if options.inputs or not shapes:
        raise UsageError(f"give {options.target} a --shape for each input, such as --shape 16x384")
    name, node, rng = options.target, mgrt.CompNode(options.device), np.random.default_rng(0)
    if options.dtype not in (None, *NAMES):
        raise UsageError(f"--dtype must be one of {', '.join(NAMES)}; got {options.dtype!r}")
    dtype, keywords = as_dtype(options.dtype or "float32"), dict(map(_keyword, options.set))
    # Inside the domain of nearly every function.
    low, high = (1.0, 8.0) if dtype.kind in "iu" else (0.1, 0.9)
    arrays = tuple(rng.uniform(low, high, parse_shape(shape)).astype(dtype) for shape in shapes)
    found = find_operator(name)
    assert found is not None
    function = partial(found, **keywords)
    try:
        expected = function(*map(mgrt.asarray, arrays))
    except TypeError as error:
        raise UsageError(f"{name} does not take these inputs and keywords: {error}") from None
    peers = {}
    with suppress(AttributeError, TypeError), np.errstate(all="ignore"):
        numpy = Contestant(_with(getattr(np, name), keywords), arrays)
        wide = dtype.itemsize == 2 and dtype.kind not in "iu"  # NumPy would sum in half precision
        expected = numpy.function(*(each.astype(np.float32) if wide else each for each in arrays))
        peers["NumPy"] = numpy
    if not options.alone:
        peers.update(_array_peers(name, keywords, arrays, node))
    label = f"{name} {', '.join(shapes)}"
    return Subject(
        label,
        mgrt.compile(function, device=node),
        _on(node, arrays),
        expected,
        {} if options.alone else peers,
    )


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"expected --set KEY=VALUE, got {text!r}")
    try:
        return key, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return key, value


def _with(function: Callable[..., Any], keywords: dict[str, Any]) -> Callable[..., Any]:
    return partial(function, **keywords) if keywords else function


def _on(node: mgrt.CompNode, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(mgrt.asarray(each, device=node) for each in arrays)


def _array_peers(
    name: str, keywords: dict[str, Any], arrays: tuple[np.ndarray, ...], node: mgrt.CompNode
) -> Iterator[tuple[str, Contestant]]:
    on_gpu = node.backend == "cuda"
    if find_spec("torch") and ((torch := import_module("torch")).cuda.is_available() or not on_gpu):
        torch.set_num_threads(mgrt.env.max_threads)
        function = getattr(torch.nn.functional, name, None) or getattr(torch, name, None)
        device = f"cuda:{node.device_index}" if on_gpu else "cpu"
        renamed = {"dim" if key == "axis" else key: value for key, value in keywords.items()}
        if function and arrays[0].dtype.kind != "V":
            tensors = tuple(torch.from_numpy(each).to(device) for each in arrays)
            finish = partial(torch.cuda.synchronize, device) if on_gpu else None
            yield "PyTorch", Contestant(_with(function, renamed), tensors, finish)
    if on_gpu and find_spec("cupy") and hasattr(cupy := import_module("cupy"), name):
        gpu = cupy.cuda.Device(node.device_index)
        gpu.use()
        function = _with(getattr(cupy, name), keywords)
        yield "CuPy", Contestant(function, tuple(map(cupy.asarray, arrays)), gpu.synchronize)


def model(options: argparse.Namespace, shapes: list[str]) -> Subject:
    """It takes and gives NumPy arrays, so a time on a GPU includes both transfers."""
    if options.dtype or options.set:
        raise UsageError("--dtype and --set are for an operator")
    loaded = load_model(options.target, options.device)
    given = read_inputs(options.inputs, loaded.inputs)
    assigned = assign(shapes, [port for port in loaded.inputs if port.name not in given])
    rng, feed = np.random.default_rng(0), {}
    for port in loaded.inputs:
        value = given[port.name] if port.name in given else make_up(port, assigned, rng)
        feed[port.name] = value if isinstance(value, np.ndarray) else convert(value, port)
    peers = {} if options.alone else dict(_model_peers(options.target, feed))
    label = ", ".join(f"{name} {array.shape}" for name, array in feed.items())
    expected = next((peer.function(*peer.arguments) for peer in peers.values()), None)
    return Subject(label, loaded, tuple(feed.values()), expected, peers)


def _model_peers(path: str, feed: dict[str, np.ndarray]) -> Iterator[tuple[str, Contestant]]:
    if not find_spec("onnxruntime"):
        return
    onnxruntime = import_module("onnxruntime")
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = mgrt.env.max_threads, 4
    with suppress(Exception):  # its errors share no other base; a saved file is one of them
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        session.run(None, feed)
        yield "ONNX Runtime", Contestant(session.run, (None, feed))
