"""Checking a file's operators: as they are read, and as they are copied for the sizes of a call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

from mgrt._core.errors import GraphError, ModelError
from mgrt._core.graph import Block, Operator, Value, symbols_in
from mgrt._core.guards import SizeContext
from mgrt._core.limits import check_shape
from mgrt._core.primitive import CONSTANT, Kind
from mgrt.ops.primitives.control import define_size
from mgrt.transforms.files.preconditions import check_preconditions
from mgrt.transforms.files.schema import check_schema
from mgrt.transforms.replay import Replay


def check_declared(op: Operator) -> None:
    """As much as can be told without the run-time sizes."""
    check_schema(op)
    for value in op.outputs:
        check_shape(value.dims, value.dtype.itemsize)
    is_plain = op.primitive.kind not in (Kind.COMPOSITE, Kind.CONTROL, Kind.LEAF, Kind.HOST)
    if op.primitive is CONSTANT:
        array = op.attributes[0].array
        inferred = (array.shape, array.dtype)
    elif not is_plain or symbols_in([op, *(value.dims for value in op.inputs)]):
        return
    else:
        try:
            check_preconditions(sizes := SizeContext(), op.primitive, op.inputs, op.attributes)
            inferred = op.primitive.infer(sizes, *op.inputs, *op.attributes)
        except GraphError as error:
            raise ModelError(f"it is inconsistent: {error}") from None
    if (tuple(inferred[0]), inferred[1]) != (op.outputs[0].dims, op.outputs[0].dtype):
        raise _mismatch(op, [inferred])


class CheckedReplay(Replay):
    """Copies operators that no function of mgrt's need have made."""

    def _copy_checked(self, op: Operator) -> None:
        used = () if op.primitive is define_size else _without_blocks(op.attributes)
        check_defined([*used, *op.assumptions], self.sizes)
        super()._copy_checked(op)

    def _copy(self, op: Operator) -> Iterable[Value]:
        inputs, attributes = tuple(map(self.value, op.inputs)), self.resized(op.attributes)
        check_preconditions(self.graph.sizes, op.primitive, inputs, attributes)
        copies = list(super()._copy(op))
        if [(len(v.dims), v.dtype) for v in copies] != [(len(v.dims), v.dtype) for v in op.outputs]:
            raise _mismatch(op, [(value.dims, value.dtype) for value in copies])
        for value in copies:
            check_shape(value.dims, value.dtype.itemsize)
        return copies


def check_defined(items: Sequence[Any], known: Container[object]) -> None:
    if unknown := [size for size in symbols_in(items) if size not in known]:
        raise ModelError(f"nothing gives the size {str(unknown[0])!r} its value")


def _without_blocks(attributes: tuple[Any, ...]) -> list[Any]:
    return [item for item in attributes if type(item) is not Block]


def _mismatch(op: Operator, found: Iterable[tuple[Any, Any]]) -> ModelError:
    declared = [(value.dims, value.dtype) for value in op.outputs]
    said, real = (", ".join(f"{t}{list(dims)}" for dims, t in each) for each in (declared, found))
    return ModelError(f"it is inconsistent: {op.primitive.name} gives {real}, not {said}")
