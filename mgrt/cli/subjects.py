"""What `mgrt bench` is to time: an operator or a model, with its inputs, answer and peers."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import mgrt
from mgrt._core.dtypes import NAMES, as_dtype
from mgrt.cli.inputs import UsageError, assign, load_model, make_up, parse_shape, read_inputs
from mgrt.cli.measuring import first_line
from mgrt.cli.peers import array_peers, onnxruntime_model, with_keywords
from mgrt.cli.tables import printable
from mgrt.cli.timing import Contestant
from mgrt.loading import is_saved
from mgrt.ops.custom.operators import defined

ONNX_RUNTIME = "ONNX Runtime"


class Subject(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    expected: Any  # None if there is nothing to check against
    peers: dict[str, Contestant]
    left_out: dict[str, str]  # the peers that cannot even be set up, and why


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
    parts = expected if isinstance(expected, tuple | list) else [expected]
    if not all(isinstance(part, mgrt.Tensor) for part in parts):
        raise UsageError(f"{name} computes no array, so there is nothing to time")
    peers = {}
    with suppress(AttributeError, TypeError), np.errstate(all="ignore"):
        numpy = Contestant(with_keywords(getattr(np, name), keywords), arrays)
        wide = dtype.itemsize == 2 and dtype.kind not in "iu"  # NumPy would sum in half precision
        expected = numpy.function(*(each.astype(np.float32) if wide else each for each in arrays))
        peers["NumPy"] = numpy
    peers = {} if options.alone else peers | dict(array_peers(name, keywords, arrays, node))
    tensors = tuple(mgrt.asarray(each, device=node) for each in arrays)
    compiled = mgrt.compile(function, device=node)
    return Subject(f"{name} {', '.join(shapes)}", compiled, tensors, expected, peers, {})


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"expected --set KEY=VALUE, got {text!r}")
    try:
        return key, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        return key, value


def model(options: argparse.Namespace, shapes: list[str]) -> Subject:
    """It takes and gives NumPy arrays, so a time on a GPU includes both transfers."""
    if options.dtype or options.set:
        raise UsageError("--dtype and --set are for an operator")
    loaded = load_model(options.target, options.device)
    given = read_inputs(options.inputs, loaded.inputs)
    assigned = assign(shapes, [port for port in loaded.inputs if port.name not in given])
    rng = np.random.default_rng(0)
    feed = {
        port.name: given[port.name] if port.name in given else make_up(port, assigned, rng)
        for port in loaded.inputs
    }
    label = printable(", ".join(f"{name} {array.shape}" for name, array in feed.items()))
    subject = Subject(label, loaded, tuple(feed.values()), None, {}, {})
    if options.alone or is_saved(options.target) or not find_spec("onnxruntime"):
        return subject
    try:
        peer = onnxruntime_model(options.target, subject.arguments, mgrt.env.max_threads)
        return subject._replace(expected=peer.answer(), peers={ONNX_RUNTIME: peer})
    except Exception as failure:  # its errors share no other base
        return subject._replace(left_out={ONNX_RUNTIME: printable(first_line(failure))})
