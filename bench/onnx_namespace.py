"""Just enough of an array namespace to write the array programs down as ONNX models."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mgrt.cli.programs import ArrayProgram


class Recorder:
    """The namespace. It records a node for each operation."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def apply(self, operator: str, *operands: Any) -> Symbol:
        result = Symbol(self, f"value{len(self.nodes)}")
        self.nodes.append(helper.make_node(operator, map(self._name, operands), [result.name]))
        return result

    def _name(self, operand: Any) -> str:
        if isinstance(operand, Symbol):
            return operand.name
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
        name = f"constant{len(self.initializers)}"
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name

    def exp(self, x: Symbol) -> Symbol:
        return self.apply("Exp", x)

    def sin(self, x: Symbol) -> Symbol:
        return self.apply("Sin", x)

    def tanh(self, x: Symbol) -> Symbol:
        return self.apply("Tanh", x)


def _both_ways(operator: str) -> tuple[Callable[..., Symbol], Callable[..., Symbol]]:
    return (
        lambda self, other: self.recorder.apply(operator, self, other),
        lambda self, other: self.recorder.apply(operator, other, self),
    )


@dataclass
class Symbol:
    """An array of the namespace."""

    recorder: Recorder
    name: str

    __add__, __radd__ = _both_ways("Add")
    __sub__, __rsub__ = _both_ways("Sub")
    __mul__, __rmul__ = _both_ways("Mul")
    __truediv__, __rtruediv__ = _both_ways("Div")
    __matmul__, __rmatmul__ = _both_ways("MatMul")

    def __neg__(self) -> Symbol:
        return self.recorder.apply("Neg", self)

    def __getitem__(self, index: tuple[slice, ...]) -> Symbol:
        bounds = [(s.start, s.stop, axis) for axis, s in enumerate(index) if s != slice(None)]
        return self.recorder.apply("Slice", self, *np.array(bounds, np.int64).T)


def export(program: ArrayProgram) -> onnx.ModelProto:
    """The program as a model with fixed shapes."""
    recorder = Recorder()
    shapes = {f"input{position}": shape for position, shape in enumerate(program.input_shapes)}
    results = program.function(recorder)(*(Symbol(recorder, name) for name in shapes))
    outputs = {each.name: None for each in (results if isinstance(results, tuple) else [results])}
    ports = (
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in side.items()]
        for side in (shapes, outputs)
    )
    graph = helper.make_graph(recorder.nodes, program.name, *ports, recorder.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
