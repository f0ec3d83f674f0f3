"""Functions that procedures call, for the vector code that the scalar language cannot express."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from mgrt.backends.cpu import masking
from mgrt.backends.cpu.arithmetic import element_of, evaluate
from mgrt.backends.cpu.ir import Function, Value, integer, integers, type_of
from mgrt.kernel import scalar
from mgrt.kernel.scalar import BOOL, Scalar

Number = Value | int


def _int64(number: Number) -> Value:
    return integer(number) if isinstance(number, int) else number


class Callee(NamedTuple):
    """`write(code, settings, *parameters)` writes its body, and gives its int64 result if any."""

    write: Callable[..., Value | None]
    settings: Hashable

    def call(self, caller: Function, *arguments: Number) -> Value:
        values = [*map(_int64, arguments)]
        name = f'"{self.write.__module__}.{self.write.__name__} {self.settings}"'
        if not (isinstance(caller, Code) and caller.callee == self):
            caller.globals[_definition(self, name, tuple(v.element for v in values))] = None
        return caller.call(name, "i64", 1, *values)


@cache
def _definition(callee: Callee, name: str, elements: tuple[str, ...]) -> str:
    code = Code(callee)
    parameters = [Value(f"%p{number}", element) for number, element in enumerate(elements)]
    code.do(f"ret {callee.write(code, callee.settings, *parameters) or integer(0)}")
    return code.text(f"internal i64 @{name}({', '.join(map(str, parameters))})")


class Code(Function):
    """The body of a callee. A Python int stands for an int64."""

    def __init__(self, callee: Callee) -> None:
        super().__init__()
        self.callee = callee

    def apply(self, operation: str, left: Number, right: Number) -> Value:
        return self.binary(operation, _int64(left), _int64(right))

    def add(self, left: Number, right: Number) -> Value:
        return self.apply("add", left, right)

    def subtract(self, left: Number, right: Number) -> Value:
        return self.apply("sub", left, right)

    def less(self, left: Number, right: Number) -> Value:
        return self.apply("icmp slt", left, right)

    def least(self, left: Number, right: Number) -> Value:
        return self.intrinsic("smin", _int64(left), _int64(right))

    def express(self, function: Callable[..., Scalar], dtype: np.dtype, *values: Value) -> Value:
        """A function in the scalar language, of values of one dtype."""
        parameters = (scalar.node("parameter", dtype, (), n) for n in range(len(values)))
        return evaluate(self, function(*parameters), values)

    def repeat_while(
        self,
        condition: Callable[..., Value],
        body: Callable[..., Sequence[Value]],
        *initial: Value,
    ) -> list[Value]:
        """`while condition(*carried): carried = body(*carried)`."""

        def trip(current: list[Value]) -> tuple[Value, list[Value]]:
            results = list(body(*current))
            return condition(*results), results

        return self.when(condition(*initial), lambda: self.repeat(trip, initial), initial)

    # Masks

    def first_lanes(self, count: Value, lanes: int, skipped: int = 0) -> Value:
        """The mask of the lanes that are among the first `count`, after `skipped` others."""
        numbers = integers(range(skipped, skipped + lanes), "i32")
        return self.less(numbers, self.convert("trunc", count, "i32"))

    def bits(self, mask: Value) -> Value:
        """An int64 with a bit for each lane."""
        return self.convert("zext", self.packed(mask), "i64")

    def lowest_bit(self, bits: Value) -> Value:
        return self.call("llvm.cttz.i64", "i64", 1, bits, integer(0, "i1"))

    # Memory

    def advance(self, pointer: Value, element: str, steps: Number) -> Value:
        return self.offset(pointer, element, _int64(steps))

    def load(self, pointer: Value, at: Number, element: str, lanes: int = 1) -> Value:
        source = self.advance(pointer, element, at)
        return self.compute(element, lanes, f"load {type_of(element, lanes)}, {source}, align 1")

    def read(self, pointer: Value, at: Number, dtype: np.dtype, lanes: int = 1) -> Value:
        """`load`, as the scalar language holds a dtype."""
        if dtype == BOOL:
            return self.binary("icmp ne", self.load(pointer, at, "i8", lanes), integer(0, "i8"))
        return self.load(pointer, at, element_of(dtype), lanes)

    def load_some(self, pointer: Value, at: Number, mask: Value, others: Value) -> Value:
        source = self.advance(pointer, others.element, at)
        return masking.load(self, source, mask, self.splat(others, mask.width))

    def store(self, pointer: Value, at: Number, value: Value, mask: Value | None = None) -> None:
        target = self.advance(pointer, value.element, at)
        if mask is None:
            self.do(f"store {value}, {target}, align 1")
        else:
            masking.store(self, target, mask, value)
