"""The static memory planner.

The best placement is NP-hard, so this tries cheap ones, stops at one that meets the lower bound,
and otherwise keeps the smallest. A sweep through time always takes O(n log n). Largest-first is
usually tighter, but each of its rounds costs as much as there are pairs of buffers that are live
together.
"""

from cython.operator cimport dereference, predecrement
from libc.stdint cimport int64_t
from libcpp.algorithm cimport reverse, rotate, sort
from libcpp.map cimport map
from libcpp.set cimport set
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from collections.abc import Iterable

from mgrt._core.errors import OutOfMemoryError

ctypedef pair[int64_t, int64_t] Pair

cdef int64_t ALIGNMENT = 64
cdef int64_t LARGEST_ARENA = 1 << 56
cdef int64_t PAIRS_PER_BUFFER = 256  # what largest-first may cost, over all its rounds
cdef int64_t MAX_ROUNDS = 24


cdef struct Event:
    int buffer
    bint starts


cdef Arena place(const vector[Buffer]& buffers, vector[int64_t]& offsets) except *:
    cdef vector[int64_t] sizes, other
    cdef int64_t total = 0
    cdef size_t index
    for index in range(buffers.size()):
        if not 0 <= buffers[index].nbytes <= LARGEST_ARENA - total:
            raise OutOfMemoryError("the intermediates of this run are too large to address")
        sizes.push_back((buffers[index].nbytes + ALIGNMENT - 1) & -ALIGNMENT)
        total += sizes.back()

    cdef vector[Event] events = _timeline(buffers)
    cdef Arena arena = Arena(0, 0)
    cdef int64_t live_bytes = 0, live = 0, pairs = 0, nbytes
    for event in events:
        pairs += live if event.starts else 0
        live += 1 if event.starts else -1
        live_bytes += sizes[event.buffer] if event.starts else -sizes[event.buffer]
        arena.lower_bound = max(arena.lower_bound, live_bytes)

    arena.nbytes = _sweep(events, sizes, offsets)
    if arena.nbytes > arena.lower_bound:
        nbytes = _sweep(_backwards(events), sizes, other)
        _keep_smaller(&arena, offsets, nbytes, other)
    cdef int64_t rounds = PAIRS_PER_BUFFER * <int64_t>(sizes.size() + 4096) // (pairs + 1)
    if arena.nbytes > arena.lower_bound and rounds:
        _largest_first(events, sizes, min(rounds, MAX_ROUNDS), &arena, offsets)
    return arena


cdef void _keep_smaller(
    Arena* arena, vector[int64_t]& offsets, int64_t nbytes, const vector[int64_t]& other
) except *:
    if nbytes < arena.nbytes:
        arena.nbytes = nbytes
        offsets.assign(other.const_begin(), other.const_end())


cdef vector[Event] _timeline(const vector[Buffer]& buffers) except *:
    """When buffers that are not empty start and end. At one step, all starts come first."""
    cdef vector[Pair] timed
    cdef size_t index
    for index in range(buffers.size()):
        if buffers[index].nbytes:
            timed.push_back(Pair(2 * <int64_t>buffers[index].first, index))
            timed.push_back(Pair(2 * <int64_t>buffers[index].last + 1, index))
    sort(timed.begin(), timed.end())
    cdef vector[Event] events
    for entry in timed:
        events.push_back(Event(entry.second, not entry.first & 1))
    return events


cdef vector[Event] _backwards(vector[Event] events) except *:
    cdef size_t index
    reverse(events.begin(), events.end())
    for index in range(events.size()):
        events[index].starts = not events[index].starts
    return events


cdef int64_t _sweep(
    vector[Event] events, const vector[int64_t]& sizes, vector[int64_t]& offsets
) except -1:
    """Allocate in order of time, each buffer in the smallest hole that fits."""
    cdef map[int64_t, int64_t] holes  # start -> size; all below `top`
    cdef set[Pair] by_size            # (size, start) of the same holes
    cdef map[int64_t, int64_t].iterator neighbour
    cdef int64_t top = 0, peak = 0, start, size
    cdef Pair hole
    offsets.assign(sizes.size(), 0)
    for event in events:
        size = sizes[event.buffer]
        if event.starts:
            fit = by_size.lower_bound(Pair(size, 0))
            if fit == by_size.end():
                offsets[event.buffer] = top
                top += size
                peak = max(peak, top)
                continue
            hole = dereference(fit)
            offsets[event.buffer] = hole.second
            _fill(holes, by_size, hole.second)
            start, size = hole.second + size, hole.first - size
        else:
            start = offsets[event.buffer]
            if holes.count(start + size):
                size += _fill(holes, by_size, start + size)
            neighbour = holes.lower_bound(start)
            if neighbour != holes.begin():
                hole = dereference(predecrement(neighbour))
                if hole.first + hole.second == start:
                    start = hole.first
                    size += _fill(holes, by_size, start)
        if start + size == top:
            top = start
        elif size:
            holes[start] = size
            by_size.insert(Pair(size, start))
    return peak


cdef int64_t _fill(map[int64_t, int64_t]& holes, set[Pair]& by_size, int64_t start) except -1:
    """Forget a hole, and return its size."""
    cdef int64_t size = holes[start]
    holes.erase(start)
    by_size.erase(Pair(size, start))
    return size


cdef int _largest_first(
    vector[Event] events, const vector[int64_t]& sizes, int64_t rounds, Arena* arena,
    vector[int64_t]& offsets,
) except -1:
    """Place from large to small; then, in each further round, the one that ended highest first."""
    cdef vector[vector[int]] rivals = vector[vector[int]](sizes.size())
    cdef vector[Pair] order
    cdef set[int] live
    cdef int rival
    for event in events:
        if event.starts:
            for rival in live:
                rivals[event.buffer].push_back(rival)
                rivals[rival].push_back(event.buffer)
            live.insert(event.buffer)
            order.push_back(Pair(-sizes[event.buffer], event.buffer))
        else:
            live.erase(event.buffer)
    sort(order.begin(), order.end())

    cdef vector[int64_t] trial
    cdef int highest, buffer
    for _ in range(rounds):
        highest = _first_fit(order, rivals, sizes, trial)
        buffer = order[highest].second
        _keep_smaller(arena, offsets, trial[buffer] + sizes[buffer], trial)
        if arena.nbytes == arena.lower_bound:
            break
        rotate(order.begin(), order.begin() + highest, order.begin() + highest + 1)


cdef int _first_fit(
    vector[Pair]& order, vector[vector[int]]& rivals, const vector[int64_t]& sizes,
    vector[int64_t]& offsets,
) except -1:
    """Put each buffer as low as its rivals allow. Returns the place in `order` of the highest."""
    cdef vector[char] placed = vector[char](sizes.size())
    cdef vector[Pair] taken
    cdef int64_t peak = 0, start
    cdef int highest = 0, position, buffer, rival
    offsets.assign(sizes.size(), 0)
    for position in range(<int>order.size()):
        buffer, start = order[position].second, 0
        taken.clear()
        for rival in rivals[buffer]:
            if placed[rival]:
                taken.push_back(Pair(offsets[rival], offsets[rival] + sizes[rival]))
        sort(taken.begin(), taken.end())
        for block in taken:
            if block.first - start >= sizes[buffer]:
                break
            start = max(start, block.second)
        offsets[buffer], placed[buffer] = start, True
        if start + sizes[buffer] > peak:
            peak, highest = start + sizes[buffer], position
    return highest


def plan_memory(buffers: Iterable[tuple[int, int, int]]) -> tuple[list[int], int, int]:
    """The offsets of buffers given as (bytes, first step, last step), the total and its bound."""
    cdef vector[Buffer] native
    cdef vector[int64_t] offsets
    for nbytes, first, last in buffers:
        if nbytes < 0 or first > last:
            raise ValueError(f"no buffer has {nbytes} bytes from step {first} to step {last}")
        native.push_back(Buffer(nbytes, first, last))
    cdef Arena arena = place(native, offsets)
    return offsets, arena.nbytes, arena.lower_bound
