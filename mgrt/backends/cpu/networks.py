"""Bitonic sorting networks over vectors of signed integers.

Each comparison is a minimum and a maximum of two whole registers. So elements do not stay in their
lanes: each register remembers which wires of the network it holds, and is shuffled only when a
stage compares two of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mgrt.backends.cpu.ir import Function, Value


class _Register(NamedTuple):
    value: Value
    wires: list[int]  # one for each lane


def sort_vectors(function: Function, vectors: Sequence[Value]) -> list[Value]:
    """The elements of 2, 4, 8 or more vectors, in ascending order from the first to the last."""
    count, lanes = len(vectors), vectors[0].width
    size = count * lanes
    # Neighbouring wires are compared most often, so they start in different registers.
    registers = [_Register(v, list(range(n, size, count))) for n, v in enumerate(vectors)]
    for difference in _stages(size):
        registers = [
            result
            for pair in _pairs(function, registers, difference)
            for result in _compare(function, *pair)
        ]
    wires = (list(range(first, first + lanes)) for first in range(0, size, lanes))
    return [_gather(function, registers, each).value for each in wires]


def _stages(size: int) -> Iterator[int]:
    """Each stage compares the wires whose numbers differ in these bits."""
    for level in range(1, size.bit_length()):
        yield (1 << level) - 1
        yield from (1 << bit for bit in reversed(range(level - 1)))


def _pairs(
    function: Function, registers: list[_Register], difference: int
) -> Iterator[tuple[_Register, _Register]]:
    """Registers with the two ends of each comparison in the same lane."""
    if registers[0].wires[0] ^ difference in registers[0].wires:
        # Mixing the last stage's pairs moves into the lanes the bit that is needed again latest.
        groups = zip(registers[::2], registers[1::2], strict=True)
        lower = (sorted(w for w in a.wires + b.wires if w < w ^ difference) for a, b in groups)
        firsts = [_gather(function, registers, wires) for wires in lower]
    else:
        # Keeping the lanes of the one whose lowest bits are clear lines up the next stages.
        rank = {wire: f"{each.wires[0]:016b}"[::-1] for each in registers for wire in each.wires}
        firsts = [r for r in registers if rank[r.wires[0]] < rank[r.wires[0] ^ difference]]
    for first in firsts:
        yield first, _gather(function, registers, [wire ^ difference for wire in first.wires])


def _compare(function: Function, first: _Register, second: _Register) -> Iterator[_Register]:
    for name, choose in (("smin", min), ("smax", max)):
        value = function.intrinsic(name, first.value, second.value)
        yield _Register(value, [*map(choose, first.wires, second.wires)])


def _gather(function: Function, registers: list[_Register], wires: list[int]) -> _Register:
    """A register with the given wires."""
    result, *others = (each for each in registers if not set(each.wires).isdisjoint(wires))
    for other in others or [result]:
        lanes = {wire: lane for lane, wire in reversed([*enumerate(result.wires + other.wires)])}
        value = function.shuffle([lanes.get(wire, 0) for wire in wires], result.value, other.value)
        result = _Register(value, [wire if wire in lanes else -1 for wire in wires])
    return result
