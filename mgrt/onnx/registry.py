"""The table of converters.

A converter is a plain function, and its signature is all that the importer knows about it. The
node's inputs are passed by position and its attributes by name, so one parameter can serve for what
an early opset made an attribute and a later one an input. An input arrives as a Var unless its
annotation is one of those below. A `Literal` lists the supported values of an attribute.
"""

from __future__ import annotations

import inspect
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

import numpy as np

from mgrt._core.errors import ModelError
from mgrt.onnx import known
from mgrt.onnx.known import Edge, Known
from mgrt.ops.arguments import Array, Length

NEWEST_OPSET = 29

Unread = Annotated[Edge, lambda edge: edge]
Operand = Annotated[Array | Known, known.as_operand]
Lengths = Annotated[Sequence[Length], known.as_lengths]
Ints = Annotated[Sequence[int], known.as_ints]
Floats = Annotated[Sequence[float], known.as_floats]

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    """How one operator is built in some opsets."""

    function: Callable[..., Any]
    opsets: range
    outputs: int | None  # the most that it makes; None for any number
    counts_outputs: bool  # whether it takes the node's number of outputs as `output_count`
    fold: Callable[..., Any] | None  # the same on one known integer from each input
    fold_dtype: np.dtype | None

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def check(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
        """Refuses a node that this converter would not understand in full."""
        try:
            arguments = self._signature.bind(*inputs, **attributes).arguments
        except TypeError as error:
            raise ModelError(f"its inputs or attributes are not supported ({error})") from None
        for position, name in enumerate(inputs):
            parameter = self._parameter(position)
            if not name and parameter.default is not None:
                raise ModelError(f"its input {parameter.name!r} is missing")
        for name in attributes:
            annotation = self._signature.parameters[name].annotation
            choices = typing.get_args(annotation)
            if typing.get_origin(annotation) is Literal and arguments[name] not in choices:
                raise ModelError(f"{name}={arguments[name]!r} is not supported")

    def reads_floats(self, position: int) -> bool:
        """Whether an input is floating-point, yet has to be known while tracing."""
        return self._reader(position) is known.as_floats

    def __call__(self, inputs: Sequence[Edge | None], attributes: Mapping[str, Any]) -> list[Edge]:
        if self.fold is not None:
            folded = known.fold(self.fold, typing.cast(Sequence[Edge], inputs), self.fold_dtype)
            if folded is not None:
                return [folded]
        arguments = [self._read(position, edge) for position, edge in enumerate(inputs)]
        results = self.function(*arguments, **attributes)
        return list(results) if isinstance(results, tuple | list) else [results]

    def _parameter(self, position: int) -> inspect.Parameter:
        parameters = self._signature.parameters.values()
        positional = [each for each in parameters if each.kind is not each.KEYWORD_ONLY]
        return positional[min(position, len(positional) - 1)]

    def _reader(self, position: int) -> Callable[[Edge], Any]:
        annotation = self._parameter(position).annotation
        for option in (annotation, *typing.get_args(annotation)):
            if typing.get_origin(option) is Annotated:
                return typing.cast(Callable[[Edge], Any], option.__metadata__[0])
        return known.as_var

    def _read(self, position: int, edge: Edge | None) -> Any:
        try:
            return None if edge is None else self._reader(position)(edge)
        except ModelError as error:
            raise ModelError(f"input {self._parameter(position).name!r}: {error}") from None


CONVERTERS: dict[str, list[Converter]] = defaultdict(list)


def converter(
    operator: str,
    *,
    since: int,
    until: int = NEWEST_OPSET,
    outputs: int | None = 1,
    counts_outputs: bool = False,
    fold: Callable[..., Any] | None = None,
    fold_dtype: type | None = None,
) -> Callable[[Function], Function]:
    """Registers a function for an operator, from one opset to another inclusive."""

    def register(function: Function) -> Function:
        dtype = None if fold_dtype is None else np.dtype(fold_dtype)
        opsets = range(since, until + 1)
        CONVERTERS[operator].append(
            Converter(function, opsets, outputs, counts_outputs, fold, dtype)
        )
        return function

    return register


def find_converter(operator: str, opset: int) -> Converter:
    """The converter for an operator of the default domain."""
    options = CONVERTERS.get(operator)
    if not options:
        raise ModelError("the operator is not supported")
    for option in options:
        if opset in option.opsets:
            return option
    first = min(option.opsets[0] for option in options)
    last = max(option.opsets[-1] for option in options)
    raise ModelError(f"the operator is supported in opsets {first} to {last} only")
