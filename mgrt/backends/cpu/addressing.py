"""Indices, masks, loads and stores, for vectors whose lanes may span several axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import product as combinations

from mgrt._core import sizes
from mgrt._core.sizes import Expr, coefficient, nonnegative, substitute, symbols_of
from mgrt.backends.cpu import masking
from mgrt.backends.cpu.arithmetic import element_of
from mgrt.backends.cpu.ir import Function, Value, integer, integers, mangled
from mgrt.backends.cpu.target import Target
from mgrt.kernel import Dim, scalar
from mgrt.kernel.estimates import length_of, power_of_two
from mgrt.kernel.scalar import BOOL, Buffer, Guards

# The variables that count through a vector; the last varies fastest.
Lanes = tuple[Expr, ...]

ZEROS = "@zeros = internal constant [8192 x i8] zeroinitializer, align 64"
SHORTEST_RUN = 4  # shorter runs of consecutive elements are not worth an access each
MAX_SPAN = 8  # vectors to load and pick from, rather than gather


@cache
def lane_values(lanes: Lanes) -> list[tuple[int, ...]]:
    """The values of the lane variables in each lane."""
    return list(combinations(*(range(length_of(lane)) for lane in lanes)))


@lru_cache(maxsize=4096)
def spread(dim: Dim, lanes: Lanes) -> tuple[Dim, list[int] | None]:
    """A Dim's value in the first lane, and each lane's distance from it if those are constants."""
    first = substitute(dim, dict.fromkeys(lanes, 0))
    steps = [coefficient(dim, lane) for lane in lanes]
    if all(isinstance(step, int) for step in steps):
        return first, [sum(map(int.__mul__, steps, values)) for values in lane_values(lanes)]
    if None not in steps:
        return first, None
    at_lanes = (dict(zip(lanes, values, strict=True)) for values in lane_values(lanes))
    distances = [substitute(dim, values) - first for values in at_lanes]
    return first, distances if all(isinstance(d, int) for d in distances) else None


def _used(lanes: Lanes, dims: Sequence[Dim]) -> Lanes:
    return tuple(lane for lane in lanes if any(lane in symbols_of(dim) for dim in dims))


def _unit_stride_last(lanes: Lanes, position: Dim) -> Lanes:
    return tuple(sorted(lanes, key=lambda lane: coefficient(position, lane) == 1))


def _picks(source: Lanes, target: Lanes) -> list[int]:
    """The shuffle from a vector over some lane variables to one over these, or more, reordered."""
    kept = [target.index(lane) for lane in source]
    numbers = {values: number for number, values in enumerate(lane_values(source))}
    return [numbers[tuple(values[k] for k in kept)] for values in lane_values(target)]


class Addressing:
    def __init__(self, function: Function, target: Target) -> None:
        self.function, self.target = function, target
        self.variables: dict[Expr, Value] = {}
        self.ages: dict[Expr, int] = {}  # of loop counters; an inner loop's is larger
        self.bases: dict[Buffer, Value] = {}

    def counter(self, value: Value, count: Dim) -> Expr:
        """A variable for a value that is below `count`."""
        variable = sizes.axis(self.function.fresh("t"), count)
        self.variables[variable], self.ages[variable] = value, len(self.ages) + 1
        return variable

    def loop(
        self,
        count: Dim,
        body: Callable[[Dim, list[Value]], Sequence[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """`for number in range(count): carried = body(number, carried)`."""
        if count == 1:
            return list(body(0, list(carried)) or ())
        return self.function.loop(
            integer(0),
            self.dim(count),
            lambda number, values: body(self.counter(number, count), values),
            carried,
        )

    def dim(self, dim: Dim, lanes: Lanes = ()) -> Value:
        """An int64: a vector if it depends on the lanes."""
        if isinstance(dim, int):
            return integer(dim)
        if dim in lanes:
            return integers([values[lanes.index(dim)] for values in lane_values(lanes)], "i64")
        if dim in self.variables:
            return self.variables[dim]
        function = self.function
        if (dim, lanes) not in function.known:
            total = None
            # Outer loops' parts first, so that they can be computed outside the inner ones.
            for atoms, factor in sorted(dim.terms, key=lambda term: self._depth(term[0])):
                ordered = sorted(atoms, key=lambda atom: self._depth([atom]))
                parts = [self._atom(atom, lanes) for atom in ordered]
                term = parts[0]
                for part in parts[1:] + [integer(factor)] * (factor != 1):
                    term = function.binary("mul", term, part)
                total = term if total is None else function.binary("add", total, term)
            assert total is not None
            if dim.constant:
                total = function.binary("add", total, integer(dim.constant))
            function.known[dim, lanes] = total
        return function.known[dim, lanes]

    def _depth(self, atoms: Sequence[sizes.Atom]) -> int:
        """How recent the newest loop counter in a product is."""
        return max(self.ages.get(symbol, 0) for atom in atoms for symbol in atom.expr.symbols)

    def _atom(self, atom: sizes.Atom, lanes: Lanes) -> Value:
        if atom.kind == "symbol":
            return self.dim(atom.expr, lanes) if atom.expr in lanes else self.variables[atom.expr]
        function = self.function
        left, right = self.dim(atom.left, lanes), self.dim(atom.right, lanes)
        if atom.kind == "max":
            return function.intrinsic("smax", left, right)
        if not nonnegative(atom.right - 1):
            right = function.intrinsic("smax", right, integer(1))
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            return function.binary("ashr", left, integer(atom.right.bit_length() - 1))
        if nonnegative(atom.left):
            return function.binary("udiv", left, right)
        # For a negative a, a // b is ~(~a // b).
        sign = function.binary("ashr", left, integer(63))
        quotient = function.binary("udiv", function.binary("xor", left, sign), right)
        return function.binary("xor", quotient, sign)

    def mask(self, guards: Sequence[Dim], lanes: Lanes) -> Value:
        """Where all the guards hold: a scalar if that is the same in every lane."""
        function = self.function
        result = integer(-1, "i1")
        for number, guard in enumerate(guards):
            first, distances = spread(guard, lanes)
            if distances is None or not any(distances):
                holds = function.binary("icmp sge", self.dim(guard, lanes), integer(0))
            elif isinstance(first, int):
                holds = integers([-(first + distance >= 0) for distance in distances], "i1")
            else:
                # Clamped, the comparison fits in 32 bits, and so in one vector.
                needed = function.intrinsic("smax", self.dim(-first), integer(min(distances)))
                needed = function.intrinsic("smin", needed, integer(max(distances) + 1))
                if max(map(abs, distances)) < 1 << 30:
                    needed = function.convert("trunc", needed, "i32")
                holds = function.binary("icmp sge", integers(distances, needed.element), needed)
            result = function.binary("and", result, holds) if number else holds
        return result

    def pointer(self, buffer: Buffer, position: Dim, offset: Value | None = None) -> Value:
        """In steps: what the innermost loop leaves alone, what it changes, and a constant."""
        constant = position if isinstance(position, int) else position.constant
        newest = sorted(symbols_of(position) & self.ages.keys(), key=self.ages.__getitem__)[-1:]
        fixed = substitute(position, dict.fromkeys(newest, 0))
        fixed -= fixed if isinstance(fixed, int) else fixed.constant
        with self.function.before_loop(self.variables[newest[0]] if newest else None):
            pointer = self._advance(buffer, self.bases[buffer], self.dim(fixed))
        for step in (offset, self.dim(position - fixed - constant), integer(constant)):
            pointer = self._advance(buffer, pointer, step)
        return pointer

    def _advance(self, buffer: Buffer, pointer: Value, step: Value | None) -> Value:
        if step is None or step.name == "0":
            return pointer
        return self.function.offset(pointer, _stored_as(buffer), step)

    # Loads

    def load(
        self, buffer: Buffer, position: Dim, guards: Guards, lanes: Lanes, offset: Value | None
    ) -> Value:
        """Zero where a guard fails. A scalar if every lane would hold the same."""
        function, element = self.function, _stored_as(buffer)
        if buffer.immediate:
            bits = self.bases[buffer]
            value = function.convert(
                "bitcast" if buffer.dtype.itemsize == 8 else "trunc", bits, element
            )
        elif offset is not None and offset.width > 1:
            value = self._gather(buffer, position, guards, lanes, offset)
        else:
            used = _unit_stride_last(_used(lanes, (position, *guards)), position)
            value = self._load(buffer, position, guards, used, offset)
            if used:
                value = function.shuffle(_picks(used, lanes), value)
        if buffer.dtype == BOOL:
            return function.binary("icmp ne", value, integer(0, element))
        return value

    def _load(
        self, buffer: Buffer, position: Dim, given: Guards, lanes: Lanes, offset: Value | None
    ) -> Value:
        function, element, width = self.function, _stored_as(buffer), length_of(*lanes)
        guards = scalar.open_guards(given)
        if guards is None:
            return Value("zeroinitializer", element, width)
        first, distances = spread(position, lanes)
        least = min(distances or [0])
        picks = [distance - least for distance in distances or ()]
        span, varies = max(picks, default=MAX_SPAN * width) + 1, bool(_used(lanes, guards))
        if span > width and _has_runs(position, lanes):
            parts = [
                self._load(buffer, *part, lanes[1:], offset)
                for part in _parts(position, guards, lanes)
            ]
            return function.join(parts)
        if span > MAX_SPAN * width or (varies and len(set(picks)) < width):
            return self._gather(buffer, position, guards, lanes, offset)

        pointer, whole = self.pointer(buffer, first + least, offset), _rounded(span, width)
        can_mask = self.target.can_mask(buffer.dtype.itemsize)
        if not (can_mask or varies):
            whole = span
        if not varies and guards:
            function.globals[ZEROS] = None
            pointer = function.select(self.mask(guards, ()), pointer, Value("@zeros", "ptr"))
        if varies or whole > span:
            mask = self._in_memory_order(self.mask(guards if varies else (), lanes), picks, whole)
            zeros = Value("zeroinitializer", element, whole)
            loaded = masking.load(function, pointer, mask, zeros, can_mask)
            # For AVX2, LLVM 22 drops the mask of a whole register that it finds to be all false.
            if whole * buffer.dtype.itemsize > 32 and (idle := _idle_lanes(guards, lanes)):
                picks = [whole if lane in idle else pick for lane, pick in enumerate(picks)]
                return function.shuffle(picks, loaded, zeros)
        else:
            vector = Value("", element, whole).type
            loaded = function.compute(element, whole, f"load {vector}, {pointer}, align 1")
        return function.shuffle(picks, loaded)

    def _in_memory_order(self, mask: Value, picks: list[int], length: int) -> Value:
        """A mask over lanes as a mask over `length` elements, of which the lanes take `picks`."""
        if mask.width == 1 and mask.is_literal:
            return integers([-(element in picks) for element in range(length)], "i1")
        width = len(picks)
        lanes = [picks.index(element) if element in picks else width for element in range(length)]
        nothing = Value("zeroinitializer", "i1", width)
        return self.function.shuffle(lanes, self.function.splat(mask, width), nothing)

    def _scattered(
        self, buffer: Buffer, position: Dim, guards: Guards, lanes: Lanes, offset: Value | None
    ) -> tuple[Value, Value, Value]:
        """The pointers, alignment and mask of a gather or scatter."""
        function, width = self.function, length_of(*lanes)
        first, distances = spread(position, lanes)
        if distances is not None and offset is None and max(map(abs, distances)) < 1 << 28:
            steps = integers(distances, "i32")
        else:
            steps = self.dim(position - first, lanes)
            steps = steps if offset is None else function.binary("add", steps, offset)
        pointers = self._advance(buffer, self.pointer(buffer, first), function.splat(steps, width))
        alignment = integer(buffer.dtype.itemsize, "i32")
        return pointers, alignment, function.splat(self.mask(guards, lanes), width)

    def _gather(
        self, buffer: Buffer, position: Dim, guards: Guards, lanes: Lanes, offset: Value | None
    ) -> Value:
        element, width = _stored_as(buffer), length_of(*lanes)
        name = f"llvm.masked.gather.{mangled(element, width)}.{mangled('ptr', width)}"
        where = self._scattered(buffer, position, guards, lanes, offset)
        return self.function.call(
            name, element, width, *where, Value("zeroinitializer", element, width)
        )

    # Stores

    def store_at(self, buffer: Buffer, offset: Value, value: Value) -> None:
        """One element, at a computed position."""
        value = self.function.convert("zext", value, _stored_as(buffer))
        self.function.do(f"store {value}, {self.pointer(buffer, 0, offset)}, align 1")

    def store(
        self, buffer: Buffer, position: Dim, given: Guards, lanes: Lanes, value: Value
    ) -> None:
        guards = scalar.open_guards(given)
        if guards is None:
            return
        function, element, width = self.function, _stored_as(buffer), length_of(*lanes)
        value = function.splat(function.convert("zext", value, element), width)
        ordered = _unit_stride_last(lanes, position)
        value, lanes = function.shuffle(_picks(lanes, ordered), value), ordered
        first, distances = spread(position, lanes)
        picks = [distance - min(distances) for distance in distances] if distances else []
        span = max(picks, default=0) + 1
        if (span != width or distances is None) and _has_runs(position, lanes):
            part_width = width // length_of(lanes[0])
            for number, part in enumerate(_parts(position, guards, lanes)):
                taken = range(number * part_width, (number + 1) * part_width)
                self.store(buffer, *part, lanes[1:], function.shuffle(taken, value))
        elif distances is None or span > 2 * width or len(set(picks)) < width:
            name = f"llvm.masked.scatter.{mangled(element, width)}.{mangled('ptr', width)}"
            function.call(
                name, "void", 1, value, *self._scattered(buffer, position, guards, lanes, None)
            )
        else:
            pointer, whole = self.pointer(buffer, first + min(distances)), _rounded(span, width)
            order = [picks.index(element) if element in picks else 0 for element in range(whole)]
            value = function.shuffle(order, value)
            if width == 1 and guards:
                function.when(
                    self.mask(guards, ()), lambda: function.do(f"store {value}, {pointer}, align 1")
                )
            elif guards or whole > width:
                mask = self._in_memory_order(self.mask(guards, lanes), picks, whole)
                masking.store(
                    function, pointer, mask, value, self.target.can_mask(buffer.dtype.itemsize)
                )
            else:
                function.do(f"store {value}, {pointer}, align 1")


def _idle_lanes(guards: Guards, lanes: Lanes) -> set[int]:
    """The lanes in which a guard is known to fail."""
    spreads = (spread(guard, lanes) for guard in guards)
    return {
        lane
        for first, distances in spreads
        if isinstance(first, int)
        for lane, distance in enumerate(distances or ())
        if first + distance < 0
    }


def _rounded(span: int, width: int) -> int:
    """The length of the vector through which to reach `span` elements."""
    return span if span == width else power_of_two(span)


def _stored_as(buffer: Buffer) -> str:
    return "i8" if buffer.dtype == BOOL else element_of(buffer.dtype)


def _has_runs(position: Dim, lanes: Lanes) -> bool:
    """Whether the lanes fall into several runs of consecutive elements, each worth an access."""
    return (
        len(lanes) > 1
        and coefficient(position, lanes[-1]) == 1
        and length_of(lanes[-1]) >= SHORTEST_RUN
    )


def _parts(position: Dim, guards: Guards, lanes: Lanes) -> list[tuple[Dim, Guards]]:
    """The position and guards for each value of the slowest lane variable."""
    return [
        (substitute(position, values), tuple(substitute(guard, values) for guard in guards))
        for values in ({lanes[0]: number} for number in range(length_of(lanes[0])))
    ]
