"""The caching allocator, with the limits and the leak detector, and the owners of its blocks."""

cimport cython
from libc.stdint cimport int64_t

from mgrt._core.accounts cimport Account
from mgrt._core.counters cimport counts
from mgrt._core.env cimport settings
from mgrt._core.node cimport CompNode
from mgrt._core.provenance cimport users_location

import weakref
from typing import NamedTuple

from mgrt._core import session
from mgrt._core.errors import OutOfMemoryError
from mgrt._core.node import drop_idle_arenas, finalized_error

cdef extern from *:
    int leading_zeros "__builtin_clzll" (unsigned long long) nogil

cdef int64_t LARGEST_BLOCK = 1 << 56
cdef int MOST_NESTED_RELEASES = 32

cdef object allocators = weakref.WeakSet()
cdef dict tracked = {}  # the id of a storage -> its Leak
cdef int nested_releases = 0
cdef list postponed_owners = []


class Leak(NamedTuple):
    """A buffer that is still in use."""

    nbytes: int
    node: str
    location: str  # "file:line" of the user's code that allocated it

    def __str__(self) -> str:
        return f"{self.nbytes:,} bytes on {self.node}, allocated at {self.location}"


cdef inline int _size_class(int64_t nbytes) noexcept:
    """Blocks have 64, 128, 192 or 256 bytes, and from there four sizes to each doubling."""
    cdef int64_t last = max(nbytes, 1) - 1
    cdef int shift = 61 - leading_zeros(last | 256)
    return 4 * (shift - 6) + (last >> shift)


cdef inline int64_t _class_bytes(int size_class) noexcept:
    cdef int doublings = max((size_class >> 2) - 1, 0)
    return <int64_t>(size_class - 4 * doublings + 1) << (doublings + 6)


@cython.no_gc
cdef class Heap:
    cdef void* take(self, int64_t nbytes) except? NULL:
        raise NotImplementedError

    cdef void give(self, void* address, int64_t nbytes) noexcept:
        pass

    cdef void trim(self) noexcept:
        pass

    cdef int64_t largest_idle(self) except -1:
        return 0

    cdef void count(self, int64_t nbytes) noexcept:
        counts.system_allocations += nbytes > 0
        self.reserved += nbytes
        self.peak_reserved = max(self.peak_reserved, self.reserved)


@cython.final
@cython.no_gc
cdef class Allocator:
    """Hands out the memory of a heap, and charges it to an account and to that account's group."""

    def __cinit__(self, str name not None, Heap heap not None, Account account not None):
        self.name, self.heap, self.account = name, heap, account

    def __init__(self, *arguments: object) -> None:
        allocators.add(self)

    cdef void* acquire(self, int64_t nbytes) except NULL:
        if not 0 <= nbytes <= LARGEST_BLOCK:
            raise _refusal(self, nbytes)
        if not (_fits(self.account, nbytes) and _fits(self.account.group, nbytes)):
            _make_room(self, nbytes)
        _charge(self, nbytes)  # now, as the heap may let other threads run
        cdef int size_class = _size_class(nbytes)
        cdef void* address
        if self.cached[size_class].empty():
            address = _take_block(self, nbytes)
        else:
            address = self.cached[size_class].back()
            self.cached[size_class].pop_back()
            self.cached_bytes -= _class_bytes(size_class)
        counts.allocations += 1
        self.live_blocks += 1
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return address

    cdef void release(self, void* address, int64_t nbytes) noexcept:
        cdef int size_class = _size_class(nbytes)
        cdef int64_t block_bytes = _class_bytes(size_class)
        self.live_blocks -= 1
        self.live_bytes -= nbytes
        _charge(self, -nbytes)
        if nbytes > self.heap.largest_cached:
            self.heap.give(address, nbytes)
        else:
            if self.cached_bytes + block_bytes > self.heap.cache_limit:
                _empty_classes(self)  # rather than refuse this block, so that old sizes make way
            self.cached[size_class].push_back(address)
            self.cached_bytes += block_bytes
        if self.closed:
            self.trim()

    cpdef void trim(self) noexcept:
        """Give every cached block back to the system."""
        _empty_classes(self)
        self.heap.trim()

    def close(self) -> None:
        """Refuse requests from now on, and keep nothing that is freed."""
        self.closed = True
        self.trim()

    def stats(self) -> dict[str, int]:
        cdef int64_t largest = self.heap.largest_idle()
        cdef int size_class
        for size_class in range(<int>SIZE_CLASS_COUNT):
            if not self.cached[size_class].empty():
                largest = max(largest, _class_bytes(size_class))
        return {
            "live_bytes": self.live_bytes,
            "live_blocks": self.live_blocks,
            "peak_bytes": self.peak_bytes,
            "cached_bytes": self.cached_bytes + self.heap.idle,
            "reserved_bytes": self.heap.reserved,
            "peak_reserved_bytes": self.heap.peak_reserved,
            "largest_free_block": largest,
        }

    def reset_peaks(self) -> None:
        self.peak_bytes, self.heap.peak_reserved = self.live_bytes, self.heap.reserved


cdef inline bint _fits(Account account, int64_t nbytes) noexcept:
    return nbytes <= account.ceiling - account.used


cdef inline void _charge(Allocator allocator, int64_t nbytes) noexcept:
    allocator.account.used += nbytes
    allocator.account.group.used += nbytes


cdef void _empty_classes(Allocator allocator) noexcept:
    cdef void* address
    cdef int size_class
    for size_class in range(<int>SIZE_CLASS_COUNT):
        while not allocator.cached[size_class].empty():
            address = allocator.cached[size_class].back()
            allocator.cached[size_class].pop_back()
            allocator.cached_bytes -= _class_bytes(size_class)
            allocator.heap.give(address, _class_bytes(size_class))  # last: it may release the GIL


cdef int _make_room(Allocator allocator, int64_t nbytes) except -1:
    """Return, with no other thread having run since, only if the limits allow the request."""
    release_idle_memory()
    cdef Account account = allocator.account
    if _fits(account, nbytes):
        account = account.group
    if not _fits(account, nbytes):
        raise OutOfMemoryError(
            f"{allocator.name} cannot allocate {nbytes:,} bytes: {account.describe()}",
            account.ceiling, account.used, nbytes,
        )


cdef bint _is_crowded(Allocator allocator) noexcept:
    """Whether its cache holds memory that a limit means to leave for others."""
    cdef int64_t idle = allocator.cached_bytes + allocator.heap.idle
    return not (_fits(allocator.account, idle) and _fits(allocator.account.group, idle))


cdef void* _take_block(Allocator allocator, int64_t nbytes) except NULL:
    """A block from the heap, for a request that has been charged. If it fails, it refunds."""
    cdef Heap heap = allocator.heap
    cdef bint exact = nbytes > heap.largest_cached
    cdef int64_t block_bytes = nbytes if exact else _class_bytes(_size_class(nbytes))
    cdef void* address = NULL
    try:
        if allocator.closed:
            raise finalized_error(allocator.name)
        if not session.device.is_open:
            session.device.use()
        heap.crowded = _is_crowded(allocator)
        address = heap.take(block_bytes)
        if address == NULL:
            release_idle_memory()
            address = heap.take(block_bytes)
    finally:
        if address == NULL:
            _charge(allocator, -nbytes)
    if address == NULL:
        raise _refusal(allocator, nbytes)
    if _is_crowded(allocator):
        allocator.trim()
    return address


cdef object _refusal(Allocator allocator, int64_t nbytes):
    cdef int64_t used = allocator.account.used
    return OutOfMemoryError(
        f"{allocator.name} cannot allocate {nbytes:,} bytes; mgrt holds {used:,} bytes there",
        None, used, nbytes,
    )


def release_idle_memory() -> None:
    """Give the idle arenas and the cached blocks of every node back to the system."""
    drop_idle_arenas()
    for allocator in list(allocators):
        allocator.trim()


def surviving_buffers() -> list[Leak]:
    """What the leak detector has seen allocated and not freed, oldest first."""
    drop_idle_arenas()
    return list(tracked.values())


cdef int _track(Storage storage) except -1:
    location = users_location() or "no line of Python"
    tracked[<size_t><void*>storage] = Leak(storage.nbytes, storage.allocator.name, location)
    storage.tracked = True


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Storage:
    """The memory behind tensors, NumPy results and arenas."""

    def __dealloc__(self):
        if self.allocator is not None:
            if self.tracked:
                del tracked[<size_t><void*>self]
            self.allocator.release(self.address, self.nbytes)
        elif self.owner is not None:
            _release_owner(self)


cdef inline void _release_owner(Storage storage) noexcept:
    """Memory that is lent back and forth forms a chain, which must not be freed by recursion."""
    global nested_releases
    if nested_releases >= MOST_NESTED_RELEASES:
        postponed_owners.append(storage.owner)
        return
    nested_releases += 1
    storage.owner = None
    while nested_releases == 1 and postponed_owners:
        postponed_owners.pop()
    nested_releases -= 1


cdef inline Storage _allocate(Allocator allocator, int64_t nbytes):
    cdef Storage storage = Storage.__new__(Storage)
    storage.address = <char*>allocator.acquire(nbytes)
    storage.nbytes = nbytes
    storage.allocator = allocator
    if settings.detect_leaks:
        _track(storage)
    return storage


cdef Storage allocate(CompNode node, int64_t nbytes):
    return _allocate(<Allocator>node.allocator, nbytes)


cdef Storage allocate_from(Allocator allocator, int64_t nbytes):
    return _allocate(allocator, nbytes)


cdef Storage borrow(char* address, int64_t nbytes, object owner):
    cdef Storage storage = Storage.__new__(Storage)
    storage.address = address
    storage.nbytes = nbytes
    storage.owner = owner
    return storage


session.device.closers.append(release_idle_memory)
