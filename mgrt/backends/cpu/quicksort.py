"""A vectorised quicksort of signed integers, in place.

Ranges are partitioned a vector at a time until they fit in the registers, where a network sorts
them. The pivot is the median of a sample. After an uneven cut it is the middle of the range's
values instead, which can happen only once for each bit of a key: so no input takes quadratic time.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from mgrt.backends.cpu.callees import Callee, Code
from mgrt.backends.cpu.ir import Value, integer, type_of
from mgrt.backends.cpu.networks import sort_vectors

BLOCK = 4  # vectors that a partition reads from one end before it chooses an end again
MOST_TABLED_LANES = 8
UNEVEN = 8  # a cut that leaves less than one in this many keys on a side


class Keys(NamedTuple):
    bits: int
    lanes: int
    registers: int  # how many the largest network sorts; at least 2 * BLOCK

    @property
    def few(self) -> int:
        return self.registers * self.lanes

    @property
    def element(self) -> str:
        return f"i{self.bits}"


def quicksort(code: Code, keys: Keys, start: Value, count: Value, by_value: Value) -> None:
    """`by_value` is 1 after an uneven cut."""

    def sort_both_sides() -> None:
        rest = code.subtract(count, cut)
        is_uneven = code.less(code.apply("mul", code.least(cut, rest), UNEVEN), count)
        again = code.select(is_uneven, code.subtract(1, by_value), integer(0))
        code.callee.call(code, start, cut, again)
        code.callee.call(code, code.advance(start, keys.element, cut), rest, again)

    def sort_few() -> None:
        Callee(_sort_few, keys).call(code, start, count)

    cut = Callee(divide, keys).call(code, start, count, by_value)
    code.when(code.less(0, cut), sort_both_sides)
    code.when(code.less(count, keys.few + 1), sort_few)


def divide(code: Code, keys: Keys, start: Value, count: Value, by_value: Value) -> Value:
    """Put smaller keys before a cut and larger ones after it. It is 0 for few or sorted keys."""

    def partition() -> list[Value]:
        low, median, high = _sample(code, keys, start, count)
        is_by_value = code.less(0, by_value)

        def from_extremes() -> list[Value]:
            least, most = _extremes(code, keys, start, count)
            half = code.binary("lshr", code.subtract(most, least), integer(1, keys.element))
            return [code.select(is_by_value, code.add(least, half), median), most]

        is_blind = code.binary("or", is_by_value, code.binary("icmp eq", low, high))
        pivot, high = code.when(is_blind, from_extremes, [median, high], seldom=True)
        # Equal keys go left, so something must be larger.
        pivot = code.least(pivot, code.subtract(high, integer(1, keys.element)))
        return [_Partition(code, keys, start, pivot).write(count)]

    def unless_sorted() -> list[Value]:
        return code.when(_has_descent(code, keys, start, count), partition, [integer(0)])

    return code.when(code.less(keys.few, count), unless_sorted, [integer(0)])[0]


def _sort_few(code: Code, keys: Keys, start: Value, count: Value) -> None:
    """By the smallest network that has room. The largest key fills its spare wires."""
    lanes, largest = keys.lanes, integer((1 << keys.bits - 1) - 1, keys.element)

    def sort(capacity: int, filled: int) -> None:
        places = range(0, capacity, lanes)
        masks = [
            code.first_lanes(count, lanes, at) if at + lanes > filled else None for at in places
        ]
        vectors = [
            code.load_some(start, at, mask, largest)
            if mask
            else code.load(start, at, keys.element, lanes)
            for at, mask in zip(places, masks, strict=True)
        ]
        for at, vector, mask in zip(places, sort_vectors(code, vectors), masks, strict=True):
            code.store(start, at, vector, mask)

    filled = 1
    for level in range(1, keys.registers.bit_length()):
        capacity = lanes << level
        fits = code.binary("and", code.less(filled, count), code.less(count, capacity + 1))
        code.when(fits, partial(sort, capacity, filled))
        filled = capacity


def _has_descent(code: Code, keys: Keys, start: Value, count: Value) -> Value:
    last = code.subtract(count, keys.lanes + 1)

    def look(carried: list[Value]) -> tuple[Value, list[Value]]:
        at = code.least(carried[0], last)
        here, after = (code.load(start, code.add(at, n), keys.element, keys.lanes) for n in (0, 1))
        found = code.across("or", code.less(after, here))
        again = code.select(found, integer(0, "i1"), code.less(at, last))
        return again, [code.add(carried[0], keys.lanes), found]

    return code.repeat(look, [integer(0), integer(0, "i1")])[1]


def _sample(code: Code, keys: Keys, start: Value, count: Value) -> tuple[Value, Value, Value]:
    """The least, the median and the greatest of two vectors of medians of three."""
    step = code.apply("udiv", count, 7)
    places = (code.apply("mul", step, number) for number in range(1, 7))
    found = [code.load(start, at, keys.element, keys.lanes) for at in places]
    medians = [
        code.intrinsic("smax", code.least(a, b), code.least(code.intrinsic("smax", a, b), c))
        for a, b, c in (found[::2], found[1::2])
    ]
    lower, upper = sort_vectors(code, medians)
    last = [keys.lanes - 1]
    return code.shuffle([0], lower), code.shuffle(last, lower), code.shuffle(last, upper)


def _extremes(code: Code, keys: Keys, start: Value, count: Value) -> tuple[Value, Value]:
    def include(number: Value, carried: list[Value]) -> list[Value]:
        vector = code.load(start, code.apply("mul", number, keys.lanes), keys.element, keys.lanes)
        return [code.least(carried[0], vector), code.intrinsic("smax", carried[1], vector)]

    last = code.load(start, code.subtract(count, keys.lanes), keys.element, keys.lanes)
    low, high = code.loop(integer(0), code.apply("udiv", count, keys.lanes), include, [last, last])
    return code.across("smin", low), code.across("smax", high)


class _Partition:
    """Keys are read from both ends and written back to both, the larger ones to the right.

    Two blocks wait in registers, which leaves room to store whole vectors. Each new block is read
    from the end that has less room.
    """

    def __init__(self, code: Code, keys: Keys, start: Value, pivot: Value) -> None:
        self.code, self.keys, self.start = code, keys, start
        self.pivot = code.splat(pivot, keys.lanes)

    def write(self, count: Value) -> Value:
        code, lanes = self.code, self.keys.lanes
        size = BLOCK * lanes

        def has_block(first: Value, last: Value, *_: Value) -> Value:
            return code.less(size - 1, code.subtract(last, first))

        def step(first: Value, last: Value, left: Value, right: Value, *held: Value) -> list[Value]:
            from_left = code.less(code.subtract(first, left), code.subtract(right, last))
            earlier = code.subtract(last, size)
            new = self.block(code.select(from_left, first, earlier))
            first = code.select(from_left, code.add(first, size), first)
            last = code.select(from_left, last, earlier)
            return [first, last, *self.place(held[:BLOCK], left, right), *held[BLOCK:], *new]

        last = code.subtract(count, size)
        initial = [
            integer(size),
            last,
            integer(0),
            count,
            *self.block(integer(0)),
            *self.block(last),
        ]
        first, last, left, right, *held = code.repeat_while(has_block, step, *initial)
        for number, vector in enumerate(self.block(first)):
            unread = code.first_lanes(code.subtract(last, first), lanes, number * lanes)
            goes_left = code.binary("and", self.is_small(vector), unread)
            goes_right = code.binary("xor", goes_left, unread)
            code.store(self.start, left, self.split(vector, goes_left))
            stays = code.binary("xor", goes_right, integer(-1, "i1"))
            code.store(self.start, code.subtract(right, lanes), self.split(vector, stays))
            left = code.add(left, self.population(goes_left))
            right = code.subtract(right, self.population(goes_right))
        return self.place(held, left, right)[0]

    def block(self, first: Value) -> list[Value]:
        code, (_, lanes, _), element = self.code, self.keys, self.keys.element
        pointer = code.advance(self.start, element, first)
        return [code.load(pointer, number * lanes, element, lanes) for number in range(BLOCK)]

    def is_small(self, vector: Value) -> Value:
        return self.code.binary("icmp sle", vector, self.pivot)

    def population(self, mask: Value) -> Value:
        return self.code.intrinsic("ctpop", self.code.bits(mask))

    def place(self, vectors: Sequence[Value], left: Value, right: Value) -> tuple[Value, Value]:
        code = self.code
        for vector in vectors:
            goes_left = self.is_small(vector)
            ordered, small = self.split(vector, goes_left), self.population(goes_left)
            right = code.subtract(right, self.keys.lanes)
            code.store(self.start, left, ordered)
            code.store(self.start, right, ordered)
            left, right = code.add(left, small), code.add(right, small)
        return left, right

    def split(self, vector: Value, mask: Value) -> Value:
        """The lanes where the mask is set, and then the others."""
        code, (bits, lanes, _) = self.code, self.keys
        if lanes > MOST_TABLED_LANES:
            compress = partial(code.call, "llvm.x86.avx512.mask.compress.v16i32", "i32", lanes)
            others = compress(vector, vector, code.binary("xor", mask, integer(-1, "i1")))
            return compress(vector, code.shuffle(range(lanes)[::-1], others), mask)

        # Machines permute 128 bits by bytes, and more by words. LLVM finds that in these moves.
        unit = 8 if bits * lanes == 128 else 32
        element, width = f"i{unit}", bits * lanes // unit
        picks = code.convert(
            "zext", split_order(code, code.bits(mask), lanes, width // lanes), element
        )
        units = code.pure(element, width, f"bitcast {vector} to {type_of(element, width)}")
        moved = Value("poison", element, width)
        for lane in range(width):
            taken = code.pure(element, 1, f"extractelement {units}, {code.shuffle([lane], picks)}")
            moved = code.pure(element, width, f"insertelement {moved}, {taken}, i32 {lane}")
        return code.pure(vector.element, lanes, f"bitcast {moved} to {vector.type}")


def split_order(code: Code, bits: Value, lanes: int, units: int) -> Value:
    """Bytes that number the units of the lanes whose bits are set, and then those of the others."""
    table = "".join(
        f"\\{lane * units + unit:02X}"
        for mask in range(1 << lanes)
        for wanted in (1, 0)
        for lane in range(lanes)
        if mask >> lane & 1 == wanted
        for unit in range(units)
    )
    name, width = f"@orders.{lanes}.{units}", lanes * units
    code.globals[f'{name} = internal constant [{width << lanes} x i8] c"{table}"'] = None
    return code.load(Value(name, "ptr"), code.apply("mul", bits, width), "i8", width)
