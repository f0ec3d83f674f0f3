"""The table of converters.

A converter is a plain function, and its signature is all that the importer knows about it. The
node's inputs are passed by position and its attributes by name, so one parameter can serve for what
an early opset made an attribute and a later one an input. An input arrives as a Var unless its
annotation is one of those below; it may be omitted if that allows None, and must be if it is None.
An attribute's annotation gives its type (`attributes`), and a `Literal` lists the values that are
supported. A keyword named `output_count` is given the node's number of outputs, and one named
`generator` a function that gives its random generator.

An operator outside the default domain is named `domain::operator`.
"""

from __future__ import annotations

import importlib
import inspect
import sys
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Annotated, Any, TypeVar

import numpy as np

from mgrt._core.errors import ModelError
from mgrt.onnx import folding, known
from mgrt.onnx.converters import FAMILIES
from mgrt.onnx.known import Edge, Known
from mgrt.ops.arguments import Array, Length
from mgrt.ops.custom.operators import defined

NEWEST_OPSET = 29
ALL = slice(None)

Unread = Annotated[Edge, lambda edge: edge]
Operand = Annotated[Array | Known, known.as_operand]
Decisive = Annotated[Array | Known, known.as_known]
Lengths = Annotated[Sequence[Length], known.as_lengths]
Ints = Annotated[Sequence[int], known.as_ints]
Floats = Annotated[Sequence[float], known.as_floats]

_DECIDING = (known.as_known, known.as_lengths, known.as_ints, known.as_floats)
_SUPPLIED = ("output_count", "generator")

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """How one operator is built in some opsets."""

    function: Callable[..., Any]
    opsets: range
    outputs: int | None = 1  # the most that it makes; None for any number
    alike: slice | None = None  # the inputs that must have one dtype, where functions would promote
    fold: Callable[..., Any] | None = None  # the same on one known integer from each input
    fold_dtype: np.dtype | None = None
    folds_floats: bool = False  # whether `fold` holds for whole floats too

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def takes(self, keyword: str) -> bool:
        return keyword in self._signature.parameters

    @cached_property
    def annotations(self) -> dict[str, Any]:
        """Those of the parameters that a node may name."""
        named = {
            name: parameter.annotation
            for name, parameter in self._signature.parameters.items()
            if name not in _SUPPLIED and parameter.kind is not parameter.VAR_POSITIONAL
        }
        return {**named, "seed": float} if self.takes("generator") else named

    def check(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
        """Refuses a node that this converter would not understand in full."""
        try:
            self._signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ModelError(f"its inputs or attributes are not supported ({error})") from None
        for position, name in enumerate(inputs):
            parameter = self._parameter(position)
            if parameter.annotation is None:
                if name:
                    raise ModelError(f"its input {parameter.name!r} is not supported")
            elif not name and NoneType not in typing.get_args(parameter.annotation):
                raise ModelError(f"its input {parameter.name!r} is missing")

    def reads_floats(self, position: int) -> bool:
        """Whether an input is floating-point, yet has to be known while tracing."""
        return self._reader(position) is known.as_floats

    def decides(self, position: int) -> bool:
        """Whether the elements of an input decide a shape, or what is compiled."""
        return self._reader(position) in _DECIDING

    def __call__(self, inputs: Sequence[Edge | None], attributes: Mapping[str, Any]) -> list[Edge]:
        if self.alike is not None:
            given = [edge for edge in inputs[self.alike] if isinstance(edge, Edge)]
            dtypes = [dtype.name for dtype in dict.fromkeys(map(known.dtype_of, given))]
            if len(dtypes) > 1:
                raise ModelError(f"expected inputs of one dtype, got {', '.join(dtypes)}")
        if self.fold is not None:
            edges = typing.cast(Sequence[Edge], inputs)
            folded = folding.fold(self.fold, edges, self.fold_dtype, self.folds_floats)
            if folded is not None:
                return [folded]
        arguments = [self._read(position, edge) for position, edge in enumerate(inputs)]
        results = self.function(*arguments, **attributes)
        return list(results) if isinstance(results, tuple | list) else [results]

    @cached_property
    def _positional(self) -> list[inspect.Parameter]:
        parameters = self._signature.parameters.values()
        return [each for each in parameters if each.kind < each.KEYWORD_ONLY]

    @cached_property
    def _readers(self) -> list[Callable[[Edge], Any]]:
        return [_reader_for(parameter.annotation) for parameter in self._positional]

    def _parameter(self, position: int) -> inspect.Parameter:
        return self._positional[min(position, len(self._positional) - 1)]

    def _reader(self, position: int) -> Callable[[Edge], Any]:
        return self._readers[min(position, len(self._readers) - 1)]

    def _read(self, position: int, edge: Edge | None) -> Any:
        try:
            return None if edge is None else self._reader(position)(edge)
        except ModelError as error:
            raise ModelError(f"input {self._parameter(position).name!r}: {error}") from None


def _reader_for(annotation: Any) -> Callable[[Edge], Any]:
    for option in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(option) is Annotated:
            return typing.cast(Callable[[Edge], Any], option.__metadata__[0])
    return known.as_var


_CONVERTERS: dict[str, list[Converter]] = defaultdict(list)


def converter(
    operator: str,
    *,
    since: int,
    until: int = NEWEST_OPSET,
    outputs: int | None = 1,
    alike: slice | None = None,
    fold: Callable[..., Any] | None = None,
    fold_dtype: type | None = None,
    folds_floats: bool = False,
) -> Callable[[Function], Function]:
    """Registers a function for an operator, from one opset to another inclusive."""

    def register(function: Function) -> Function:
        dtype: np.dtype | None = None if fold_dtype is None else np.dtype(fold_dtype)
        opsets = range(since, until + 1)
        _CONVERTERS[operator].append(
            Converter(function, opsets, outputs, alike, fold, dtype, folds_floats)
        )
        return function

    return register


def attributes_of(target: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declares that a function passes its `**` keywords to `target`, so that they are checked."""

    def extend(function: Function) -> Function:
        own, passed = (inspect.signature(f, eval_str=True).parameters for f in (function, target))
        kept = [each for each in own.values() if each.kind is not each.VAR_KEYWORD]
        kept += (p for name, p in passed.items() if p.kind is p.KEYWORD_ONLY and name not in own)
        function.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
        return function

    return extend


def converters_of(operator: str) -> list[Converter]:
    """An operator's converters, if any. Families load until one has it."""
    for custom in defined.values():
        if custom.onnx_name == operator:
            return [Converter(_by_position(custom), range(sys.maxsize))]
    for family in FAMILIES:
        importlib.import_module(f"mgrt.onnx.converters.{family}")
        if operator in _CONVERTERS:
            return _CONVERTERS[operator]
    return []


def registered() -> set[str]:
    """The operators of the families that have been loaded."""
    return set(_CONVERTERS)


def _by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: function(*inputs)
