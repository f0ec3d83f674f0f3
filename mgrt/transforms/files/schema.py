"""Whether an operator from a file has operands and attributes of the types that it should."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import Any, Literal

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.errors import ModelError
from mgrt._core.graph import Block, Operator
from mgrt._core.primitive import CONSTANT, INPUT, Elementwise, Kind, Primitive, cast
from mgrt.kernel import Dim, Index
from mgrt.ops.custom.operators import KernelCall
from mgrt.ops.primitives import control
from mgrt.transforms.files import vocabulary

# The attributes of the primitives whose shape rules do not say. All but leaves take any operands.
_ATTRIBUTES: dict[Primitive, Any] = {
    INPUT: tuple[()],
    CONSTANT: tuple[Constant],
    cast: tuple[np.dtype],
    control.cond: tuple[Block, Block],
    control.repeat: tuple[Block],
    control.scan: tuple[Block, int, int, Dim, bool],
    control.host_call: tuple[KernelCall, tuple[tuple[Index, np.dtype]]],
}


def check_schema(op: Operator) -> None:
    if not _suits(op):
        raise ModelError(
            f"{op.primitive.name} cannot take {len(op.inputs)} operands "
            f"and the attributes {op.attributes!r:.200}"
        )
    if op.primitive.kind not in (Kind.CONTROL, Kind.HOST) and len(op.outputs) != 1:
        raise ModelError(f"{op.primitive.name} has one output, not {len(op.outputs)}")


def _suits(op: Operator) -> bool:
    primitive, attributes = op.primitive, op.attributes
    if isinstance(primitive, Elementwise):
        return len(op.inputs) == primitive.arity and not attributes
    if primitive.kind is Kind.COMPOSITE:  # only its block is run
        return bool(attributes) and type(attributes[-1]) is Block
    if primitive in _ATTRIBUTES:
        return _is_a(attributes, _ATTRIBUTES[primitive])
    signature = _signature(primitive)
    try:
        given = signature.bind(None, *op.inputs, *attributes).arguments
    except TypeError:
        return False
    return all(
        _is_a(given.get(each.name, ()), tuple[each.annotation, ...])  # type: ignore[name-defined]
        if each.kind is each.VAR_POSITIONAL
        else _is_a(given.get(each.name, each.default), each.annotation)
        for each in list(signature.parameters.values())[1:]
    )


@cache
def _signature(primitive: Primitive) -> inspect.Signature:
    return inspect.signature(primitive.infer, eval_str=True)


def named_arguments(primitive: Primitive, *arguments: Any) -> dict[str, Any]:
    """Operands and attributes, under the names that the shape rule has for them."""
    return dict(_signature(primitive).bind(None, *arguments).arguments)


def _is_a(item: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return type(item) is str and item in parts
    if origin in (typing.Union, UnionType):
        return any(_is_a(item, part) for part in parts)
    if origin is tuple:
        if type(item) is not tuple:
            return False
        parts = parts[:1] * len(item) if parts[1:] == (...,) else parts
        return len(item) == len(parts) and all(map(_is_a, item, parts))
    if origin is type:
        return isinstance(item, type) and issubclass(item, parts[0])
    if origin is Callable:  # the maker of an error
        return _is_a(item, vocabulary.records()["_Failure"])
    if kind is int:
        return type(item) is int and abs(item) < 2**63
    if kind is Any or not isinstance(item, kind):
        return False
    fields = vocabulary.fields_of(kind) or ()
    return all(_is_a(getattr(item, name), _field_types(kind)[name]) for name in fields)


_field_types = cache(typing.get_type_hints)
