"""Orders runs from different threads when one writes memory that the other uses.

Claims wait only for earlier ones, so none starves or deadlocks. The GIL guards the list.
"""

from mgrt._core.layout cimport overlap

import threading

from mgrt._core import forking

cdef extern from "threads.h" namespace "mgrt":
    size_t thread_identity()

cdef Claim* latest = NULL
# A held lock for each thread that waits. Releasing one runs no Python code, in which a pending
# Ctrl-C would be raised and lost.
cdef list gates = []


cdef int enter(Claim* claim) except -1:
    global latest
    claim.earlier = latest
    claim.later = NULL
    latest = claim
    claim.thread = thread_identity()
    if claim.earlier != NULL:
        claim.earlier.later = claim
        if _blocked(claim):
            _wait(claim)


cdef void leave(Claim* claim) noexcept:
    global latest
    if claim.earlier != NULL:
        claim.earlier.later = claim.later
    if claim.later != NULL:
        claim.later.earlier = claim.earlier
    else:
        latest = claim.earlier
    while gates:
        gates.pop().release()


cdef bint is_idle() noexcept:
    return latest == NULL


cdef int _wait(Claim* claim) except -1:
    try:
        while True:
            gate = threading.Lock()  # first, as making it may let other threads run
            if not _blocked(claim):
                return 0
            gate.acquire()
            gates.append(gate)
            gate.acquire()
    except BaseException:
        leave(claim)
        raise


cdef bint _blocked(const Claim* claim) noexcept:
    cdef const Claim* other = claim.earlier
    while other != NULL:
        if other.thread != claim.thread and (_disturbs(claim, other) or _disturbs(other, claim)):
            return True
        other = other.earlier
    return False


cdef bint _disturbs(const Claim* writer, const Claim* user) noexcept:
    cdef int written, used
    for written in range(writer.count if writer.writes else 0):
        if writer.spans[written].written:
            for used in range(user.count):
                if overlap(&writer.spans[written], &user.spans[used]):
                    return True
    return False


def _forget_other_threads() -> None:
    """The thread that forked keeps its own claims: it may be inside a host callback."""
    cdef Claim* claim = latest
    gates.clear()
    while claim != NULL:
        if claim.thread != thread_identity():
            leave(claim)
        claim = claim.earlier


forking.child_resets.append(_forget_other_threads)
