"""A model's inputs, from the words of a command line."""

from __future__ import annotations

import argparse
import io
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from mgrt._core.dtypes import NAMES
from mgrt._core.errors import Error
from mgrt._core.executable import Executable
from mgrt._core.limits import MAX_BYTES, MAX_RANK
from mgrt._core.ports import Port, convert
from mgrt.loading import load


class UsageError(Error):
    """A command line asks for something that cannot be done."""


def add_inputs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="[NAME=]INPUT",
        help="a .npy file, or a literal such as 2.5, true or [1,2]; "
        "those without a name fill the other inputs in order",
    )


def add_shape_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]AxBxC",
        help=f"the shape of {purpose}; may be repeated, and sizes that are left open are 1",
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file, or one from Executable.save")


def load_model(path: str, device: str) -> Executable:
    """A model that says which inputs it takes."""
    model = load(path, device=device)
    if model.inputs is None:
        raise UsageError(f"{path} declares no inputs, so it can be used only from Python")
    return model


def assign(words: Sequence[str], ports: Sequence[Port]) -> dict[str, str]:
    """The text that each input was given, by name or by position."""
    named: dict[str, str] = {}
    positional = []
    for word in words:
        name = next((port.name for port in ports if word.startswith(f"{port.name}=")), None)
        if name in named:
            raise UsageError(f"the input {name!r} is given twice")
        if name is not None:
            named[name] = word[len(name) + 1 :]
        elif "=" in word and not Path(word).exists():
            raise UsageError(f"{word!r} names no input; the model takes {describe(ports)}")
        else:
            positional.append(word)
    free = [port.name for port in ports if port.name not in named]
    if len(positional) > len(free):
        raise UsageError(f"too many inputs; the model takes {describe(ports)}")
    return named | dict(zip(free, positional, strict=False))


def describe(ports: Sequence[Port]) -> str:
    """Names, dtypes and declared shapes, for a message."""
    described = []
    for port in ports:
        sizes = ["..."] if port.shape is None else ["?" if n is None else n for n in port.shape]
        described.append(f"{port.name} {port.dtype}[{', '.join(map(str, sizes))}]")
    return ", ".join(described) or "none"


def read_inputs(words: Sequence[str], ports: Sequence[Port]) -> dict[str, np.ndarray]:
    """The inputs that the words give, which may not be all."""
    texts = assign(words, ports)
    return {port.name: _read(texts[port.name], port) for port in ports if port.name in texts}


def _read(text: str, port: Port) -> np.ndarray:
    for parse in (json.loads, float):
        try:
            literal = parse(text)
        except (ValueError, RecursionError):
            continue
        if isinstance(literal, int | float | list):
            return convert(literal, port)
    if not Path(text).exists():
        raise UsageError(f"{text!r} is neither a file nor a literal such as 2.5, true or [1,2]")
    try:
        # All at once, as NumPy cannot read from a pipe.
        array = np.lib.format.read_array(io.BytesIO(Path(text).read_bytes()), allow_pickle=False)
    except (ValueError, TokenError) as error:
        raise UsageError(f"cannot read {text} as a .npy file: {error}") from None
    if array.dtype.name not in NAMES:
        raise UsageError(f"{text} holds {array.dtype}, which is not one of mgrt's dtypes")
    return array


def parse_shape(text: str) -> list[int]:
    sizes = text.split("x")
    if not all(map(str.isdecimal, sizes)):
        raise UsageError(f"expected a shape such as 1x3x48x192, got {text!r}")
    shape = [int(size) for size in sizes]
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_BYTES:
        raise UsageError(f"no array can have the shape {text}")
    return shape


def shape_for(port: Port, shapes: Mapping[str, str]) -> list[int]:
    """The shape that the input was given, or else its declared one. Sizes left open are 1."""
    if port.name in shapes:
        return parse_shape(shapes[port.name])
    if port.shape is None:
        raise UsageError(f"the input {port.name!r} declares no shape: give it with --shape")
    return [size if isinstance(size, int) else 1 for size in port.shape]


def make_up(port: Port, shapes: Mapping[str, str], rng: np.random.Generator) -> np.ndarray:
    """Random floats, or zeros, which are safe as indices."""
    shape = shape_for(port, shapes)
    if port.dtype.kind in "biu":
        return np.zeros(shape, port.dtype)
    return rng.standard_normal(shape).astype(port.dtype)
