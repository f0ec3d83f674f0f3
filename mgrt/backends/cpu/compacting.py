"""The true positions of a mask, from words with a bit for each element."""

from __future__ import annotations

from mgrt._core.sizes import maximum, minimum
from mgrt.backends.cpu.callees import Callee, Code
from mgrt.backends.cpu.ir import Value, integer
from mgrt.backends.cpu.quicksort import split_order
from mgrt.backends.cpu.target import Target
from mgrt.kernel import Dim, routines
from mgrt.kernel.loops import Nest, index_over
from mgrt.kernel.procedures import Array, Procedure
from mgrt.kernel.routines import COMPACT_CHUNK, ranks_of_chunk
from mgrt.kernel.scalar import BOOL

WORD = 64
DENSE = 12  # with this many bits set, a word is quicker to look up a few lanes at a time


def compact(target: Target, result: Array, mask: Array, totals: Array, count: Dim) -> list[Nest]:
    if not (mask.is_dense and result.is_dense and mask.buffer.dtype == BOOL):
        return routines.compact(result, mask, totals, count)
    (chunk,), axes = index_over("chunk", [totals.dims[0] - 1])
    code, first = Procedure(), chunk * COMPACT_CHUNK
    rank, end = ranks_of_chunk(totals, chunk, count)
    with code.when(rank < end):
        stop = maximum(minimum(first + COMPACT_CHUNK, mask.dims[0]), first)
        output = result.pointer([rank], writable=True), end - rank
        code.call(Callee(_list_positions, target.lanes(8)), mask.pointer([0]), first, stop, *output)
    return [code.nest(axes, result, 4 * COMPACT_CHUNK)]


def _list_positions(
    code: Code, lanes: int, mask: Value, first: Value, stop: Value, output: Value, room: Value
) -> None:
    """Write at most `room` positions: what follows belongs to another task."""

    def by_table(at: Value, word: Value, rank: Value) -> list[Value]:
        for start in range(0, WORD, lanes):
            bits = code.apply("and", code.apply("lshr", word, start), (1 << lanes) - 1)
            order = code.convert("zext", split_order(code, bits, lanes, 1), "i64")
            code.store(output, rank, code.add(order, code.add(code.splat(at, lanes), start)))
            rank = code.add(rank, code.intrinsic("ctpop", bits))
        return [integer(0), rank]

    def by_bits(at: Value, word: Value, rank: Value) -> Value:
        def remains(word: Value, rank: Value) -> Value:
            return code.binary("and", code.apply("icmp ne", word, 0), code.less(rank, room))

        def take_one(word: Value, rank: Value) -> list[Value]:
            code.store(output, rank, code.add(at, code.lowest_bit(word)))
            return [code.apply("and", word, code.subtract(word, 1)), code.add(rank, 1)]

        return code.repeat_while(remains, take_one, word, rank)[1]

    def whole_word(at: Value, rank: Value) -> list[Value]:
        word = code.bits(code.read(mask, at, BOOL, WORD))
        found = code.intrinsic("ctpop", word)
        has_room = code.less(code.add(code.add(rank, found), lanes - 1), room)
        is_dense = code.binary("and", code.less(DENSE - 1, found), has_room)
        rest = code.when(is_dense, lambda: by_table(at, word, rank), [word, rank])
        return [code.add(at, WORD), by_bits(at, *rest)]

    def add_bit(place: Value, word: list[Value]) -> list[Value]:
        bit = code.convert("zext", code.read(mask, place, BOOL), "i64")
        return [code.apply("or", word[0], code.apply("shl", bit, code.subtract(place, at)))]

    at, rank = code.repeat_while(
        lambda at, _: code.less(code.add(at, WORD - 1), stop), whole_word, first, integer(0)
    )
    by_bits(at, code.loop(at, stop, add_bit, [integer(0)])[0], rank)
