"""Loads and stores of some lanes only.

Where the machine has no instruction for them, LLVM writes a branch for each lane, and a few dozen
of them take it seconds. So they go through the stack, in a loop over the bits that are set.
"""

from __future__ import annotations

from mgrt.backends.cpu.ir import Function, Value, integer, mangled

FEW_LANES = 4  # their branches are no worse than a loop


def load(
    function: Function, pointer: Value, mask: Value, others: Value, is_native: bool = True
) -> Value:
    _, element, width, _ = others
    if is_native or mask.is_literal or width <= FEW_LANES:
        name = f"llvm.masked.load.{mangled(element, width)}.p0"
        return function.call(name, element, width, pointer, integer(1, "i32"), mask, others)

    def through_stack() -> list[Value]:
        slot = _parked(function, others)
        _copy_lanes(function, slot, pointer, mask, element)
        return [slot]

    (source,) = function.when(_is_partial(function, mask), through_stack, [pointer])
    return function.compute(element, width, f"load {others.type}, {source}, align 1")


def store(
    function: Function, pointer: Value, mask: Value, value: Value, is_native: bool = True
) -> None:
    if is_native or mask.is_literal or value.width <= FEW_LANES:
        name = f"llvm.masked.store.{mangled(value.element, value.width)}.p0"
        function.call(name, "void", 1, value, pointer, integer(1, "i32"), mask)
    else:
        _copy_lanes(function, pointer, _parked(function, value), mask, value.element)


def _parked(function: Function, vector: Value) -> Value:
    slot = Value(function.fresh("%lanes"), "ptr")
    function.slots.append(f"{slot.name} = alloca {vector.type}, align 16")
    function.do(f"store {vector}, {slot}, align 16")
    return slot


def _is_partial(function: Function, mask: Value) -> Value:
    bits = function.packed(mask)
    return function.binary("icmp ne", bits, integer(-1, bits.element))


def _copy_lanes(
    function: Function, target: Value, source: Value, mask: Value, element: str
) -> None:
    bits = function.packed(mask)
    zero, one = (integer(number, bits.element) for number in (0, 1))

    def copy_lowest(carried: list[Value]) -> tuple[Value, list[Value]]:
        (left,) = carried
        lane = function.call(f"llvm.cttz.{left.element}", left.element, 1, left, integer(1, "i1"))
        to, of = (function.offset(base, element, lane) for base in (target, source))
        value = function.compute(element, 1, f"load {element}, {of}, align 1")
        function.do(f"store {value}, {to}, align 1")
        left = function.binary("and", left, function.binary("sub", left, one))
        return function.binary("icmp ne", left, zero), [left]

    function.when(
        function.binary("icmp ne", bits, zero), lambda: function.repeat(copy_lowest, [bits]), [bits]
    )
