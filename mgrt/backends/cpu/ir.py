"""Writing LLVM IR as text, which is ten times as fast as building it from objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, zip_longest
from typing import Any, NamedTuple

ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Value(NamedTuple):
    name: str
    element: str
    width: int = 1  # 1 is a plain scalar
    is_literal: bool = False

    @property
    def type(self) -> str:
        return type_of(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def mangled(element: str, width: int) -> str:
    """A type as it appears in the name of an intrinsic."""
    short = {"float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return short if width == 1 else f"v{width}{short}"


def integer(number: int, element: str = "i64") -> Value:
    return Value(str(number), element, 1, True)


def integers(numbers: Sequence[int], element: str) -> Value:
    if len(numbers) == 1:
        return integer(int(numbers[0]), element)
    items = ", ".join(f"{element} {int(number)}" for number in numbers)
    return Value(f"<{items}>", element, len(numbers), True)


class Function:
    """One function being written.

    `known` maps any key to a value that is available at the current place; loops and branches
    forget what was learnt inside them.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.slots: list[str] = []
        self.globals: dict[str, None] = {}
        self.known: dict[Any, Value] = {}
        self.block = "entry"
        # For each loop's counter: the line just before the loop, and what is known there.
        self._entrances: dict[Value, tuple[int, dict[Any, Value]]] = {}
        self._numbers = count()

    def text(self, signature: str) -> str:
        body = "\n".join((*self.slots, *self.lines))
        return "\n\n".join(
            (*self.globals, f"define {signature} {ATTRIBUTES} {{\nentry:\n{body}\n}}")
        )

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def compute(self, element: str, width: int, instruction: str) -> Value:
        """An instruction whose result depends on where it stands, such as a load."""
        name = self.fresh("%v")
        self.lines.append(f"{name} = {instruction}")
        return Value(name, element, width)

    def pure(self, element: str, width: int, instruction: str) -> Value:
        """An instruction that need not be repeated."""
        if instruction not in self.known:
            self.known[instruction] = self.compute(element, width, instruction)
        return self.known[instruction]

    def call(self, name: str, element: str, width: int, *args: Value) -> Value:
        result = type_of(element, width)
        if name.startswith("llvm."):
            self.globals[f"declare {result} @{name}({', '.join(arg.type for arg in args)})"] = None
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if element == "void":
            self.do(instruction)
            return Value("", element)
        return self.compute(element, width, instruction)

    def offset(self, pointer: Value, element: str, steps: Value) -> Value:
        """The pointer that is so many elements further on; a vector if either operand is."""
        width = max(pointer.width, steps.width)
        return self.pure("ptr", width, f"getelementptr {element}, {pointer}, {steps}")

    # Vectors

    def splat(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        if value.is_literal:
            return Value(f"splat ({value})", value.element, width, True)
        vector = type_of(value.element, width)
        first = self.pure(value.element, width, f"insertelement {vector} poison, {value}, i32 0")
        return self.shuffle([0] * width, first)

    def alike(self, *values: Value) -> list[Value]:
        """The values, with scalars among vectors spread to all lanes."""
        width = max(value.width for value in values)
        return [self.splat(value, width) for value in values]

    def shuffle(self, picks: Sequence[int], first: Value, second: Value | None = None) -> Value:
        """The given lanes of one vector, or of two laid end to end."""
        if first.width == 1 and second is None:
            return self.splat(first, len(picks))
        if first.width == 1:
            pair = f"insertelement {self.splat(first, 2)}, {second}, i32 1"
            return self.shuffle(picks, self.pure(first.element, 2, pair))
        if list(picks) == list(range(first.width)):
            return first
        if len(picks) == 1:
            source = first if second is None or picks[0] < first.width else second
            lane = picks[0] % first.width
            return self.pure(first.element, 1, f"extractelement {source}, i32 {lane}")
        other = second or f"{first.type} poison"
        instruction = f"shufflevector {first}, {other}, {integers(picks, 'i32')}"
        return self.pure(first.element, len(picks), instruction)

    def join(self, parts: Sequence[Value]) -> Value:
        """Equal vectors, end to end."""
        width = parts[0].width * len(parts)
        while len(parts) > 1:
            everything = range(2 * parts[0].width)
            pairs = zip_longest(parts[::2], parts[1::2], fillvalue=parts[-1])
            parts = [self.shuffle(everything, *pair) for pair in pairs]
        return self.shuffle(range(width), parts[0])

    def binary(self, operation: str, left: Value, right: Value) -> Value:
        left, right = self.alike(left, right)
        element = "i1" if "cmp" in operation else left.element
        return self.pure(element, left.width, f"{operation} {left}, {right.name}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        width = max(condition.width, if_true.width, if_false.width)
        arms = self.splat(if_true, width), self.splat(if_false, width)
        # Without the hint, LLVM makes a branch of a scalar choice that waits for a load.
        hint = ", !unpredictable !{}" if width == 1 and if_true.element != "ptr" else ""
        return self.pure(if_true.element, width, f"select {condition}, {arms[0]}, {arms[1]}{hint}")

    def convert(self, operation: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.pure(
            element, value.width, f"{operation} {value} to {type_of(element, value.width)}"
        )

    def intrinsic(self, name: str, *args: Value) -> Value:
        """A call of an intrinsic whose operands and result have one type."""
        operands = self.alike(*args)
        _, element, width, _ = operands[0]
        return self.call(f"llvm.{name}.{mangled(element, width)}", element, width, *operands)

    def packed(self, mask: Value) -> Value:
        """An integer with a bit for each lane."""
        return self.pure(f"i{mask.width}", 1, f"bitcast {mask} to i{mask.width}")

    def across(self, operation: str, vector: Value) -> Value:
        """The `or` or `umax` of all the lanes."""
        if vector.width == 1:
            return vector
        name = f"llvm.vector.reduce.{operation}.{mangled(vector.element, vector.width)}"
        return self.call(name, vector.element, 1, vector)

    # Control flow

    def _start(self, block: str) -> None:
        self.block = block
        self.do(f"{block}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        outside, self.known = self.known, self.known.copy()
        yield
        self.known = outside

    @contextmanager
    def before_loop(self, counter: Value | None) -> Iterator[None]:
        """Write arithmetic ahead of a counter's loop. LLVM's code generator seldom moves it."""
        if counter not in self._entrances:
            yield
            return
        line, known = self._entrances[counter]
        inside, self.lines, self.known = (self.lines, self.known), [], known
        yield
        inside[0][line] += "".join(f"\n{text}" for text in self.lines)
        self.lines, self.known = inside

    def when(
        self,
        condition: Value,
        body: Callable[[], Sequence[Value] | None],
        otherwise: Sequence[Value] = (),
        *,
        seldom: bool = False,
    ) -> list[Value]:
        """Run `body` if the condition holds. Gives what it returns, or else `otherwise`."""
        before, then, after = self.block, self.fresh("then"), self.fresh("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' if seldom else ""
        self.do(f"br {condition}, label %{then}, label %{after}{weights}")
        self._start(then)
        with self.scope():
            results = body() or ()
        self.do(f"br label %{after}")
        inside = self.block
        self._start(after)
        return [
            self.compute(
                new.element,
                new.width,
                f"phi {new.type} [{new.name}, %{inside}], [{old.name}, %{before}]",
            )
            for new, old in zip(results, otherwise, strict=True)
        ]

    def repeat(
        self, body: Callable[[list[Value]], tuple[Value, list[Value]]], initial: Sequence[Value]
    ) -> list[Value]:
        """`do: again, carried = body(carried)`, `while again`."""
        before, head, after = self.block, self.fresh("loop"), self.fresh("done")
        entrance = len(self.lines), self.known
        self.do("; before the loop")
        self.do(f"br label %{head}")
        self._start(head)
        first_line = len(self.lines)
        current = [self.compute(value.element, value.width, "") for value in initial]
        self._entrances.update(dict.fromkeys(current[:1], entrance))
        with self.scope():
            again, results = body(current)
        self.do(f"br {again}, label %{head}, label %{after}")
        for line, (old, new) in enumerate(zip(initial, results, strict=True), first_line):
            self.lines[line] += (
                f"phi {old.type} [{old.name}, %{before}], [{new.name}, %{self.block}]"
            )
        self._start(after)
        return results

    def loop(
        self,
        start: Value,
        stop: Value,
        body: Callable[[Value, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """`for counter in range(start, stop): carried = body(counter, carried)`."""

        def trip(current: list[Value]) -> tuple[Value, list[Value]]:
            results = body(current[0], current[1:]) or ()
            step = self.binary("add nsw", current[0], integer(1))
            return self.binary("icmp ne", step, stop), [step, *results]

        def at_least_once() -> list[Value]:
            return self.repeat(trip, [start, *carried])[1:]

        if start.is_literal and stop.is_literal:
            return at_least_once() if int(start.name) < int(stop.name) else list(carried)
        return self.when(self.binary("icmp slt", start, stop), at_least_once, carried)


class Parked:
    """Values of one type, in an array on the stack."""

    def __init__(self, function: Function, values: Sequence[Value]) -> None:
        self.function, self.like, self.name = function, values[0], function.fresh("%parked")
        function.slots.append(f"{self.name} = alloca {self.like.type}, i32 {len(values)}")
        for number, value in enumerate(values):
            self.put(number, value)

    def _slot(self, number: Value) -> Value:
        return self.function.offset(Value(self.name, "ptr"), self.like.type, number)

    def put(self, number: int, value: Value) -> None:
        self.function.do(f"store {value}, {self._slot(integer(number))}")

    def get(self, number: Value) -> Value:
        load = f"load {self.like.type}, {self._slot(number)}"
        return self.function.compute(self.like.element, self.like.width, load)
