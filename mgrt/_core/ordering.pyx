"""Orders runs from different threads when one writes memory that the other uses.

Claims wait only for earlier ones, so none starves or deadlocks. The GIL guards the list.
"""

from mgrt._core.layout cimport overlap

import threading

from mgrt._core import forking

cdef extern from "threads.h" namespace "mgrt":
    size_t thread_identity()

cdef Claim* latest = NULL
cdef int waiting = 0
cdef object someone_left = threading.Condition()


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
    if waiting:
        _wake_waiters()


cdef bint is_idle() noexcept:
    return latest == NULL


cdef int _wait(Claim* claim) except -1:
    global waiting
    waiting += 1
    try:
        with someone_left:
            while _blocked(claim):
                someone_left.wait()
    except BaseException:
        leave(claim)
        raise
    finally:
        waiting -= 1


cdef void _wake_waiters() noexcept:
    with someone_left:
        someone_left.notify_all()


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


def _forget_claims() -> None:
    global latest, waiting, someone_left
    latest = NULL
    waiting, someone_left = 0, threading.Condition()


forking.child_resets.append(_forget_claims)
