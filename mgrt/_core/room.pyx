"""Tests a whole run against the memory limits, so that a refusal can say what the run needs.

It only looks ahead. The allocator still tests each request, which is what holds among threads.
"""

from libc.stdint cimport int64_t

from mgrt._core.accounts cimport Account
from mgrt._core.program cimport Plan, Program
from mgrt._core.sequencer cimport Script

from mgrt._core.errors import OutOfMemoryError
from mgrt._core.memory import release_idle_memory

cdef int64_t MOST_BYTES = 1 << 62  # so that the sum cannot overflow


cdef int check_limits(Plan plan, Account account, bint with_results) except -1:
    cdef Program program = plan.program
    cdef int64_t arena = plan.totals[0].nbytes, results = 0
    for form in program.result_forms:
        if with_results and not form.late:
            results += min(plan.sizes[form.sizes], MOST_BYTES - results)
    if arena + results - _idle_arena(program, arena) <= _room(_tighter(account)):
        return 0
    release_idle_memory()
    account = _tighter(account)
    if arena + results > max(_room(account), 0):
        raise plan.blame_largest(OutOfMemoryError(
            f"{program.node} cannot allocate {arena + results:,} bytes for a run's arena "
            f"({arena:,}) and results ({results:,}): {account.describe()}",
            account.ceiling, account.used, arena + results,
        ))


cdef inline int64_t _room(Account account) noexcept:
    return account.ceiling - account.used


cdef inline Account _tighter(Account account):
    return account if _room(account) <= _room(account.group) else account.group


cdef int64_t _idle_arena(Program program, int64_t needed) noexcept:
    """The bytes of an arena that the run would take over or replace."""
    if program.script is not None:
        return 0 if (<Script>program.script).idle is None else needed
    if program.idle is None or program.idle.arena is None:
        return 0
    return program.idle.arena.nbytes
