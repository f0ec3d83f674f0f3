from libc.stdint cimport INT64_MAX

from mgrt._core.accounts cimport Account
from mgrt._core.memory cimport Allocator
from mgrt._core.program cimport Plan


cdef int check_limits(Plan plan, Account account, bint with_results) except -1


# Refuses a run, before it allocates anything, if a limit leaves too little for it.
cdef inline int check_room(Plan plan, bint with_results) except -1:
    if (
        (<Allocator>plan.program.node.allocator).account.ceiling
        & (<Allocator>plan.program.node.allocator).account.group.ceiling
    ) == INT64_MAX:
        return 0
    return check_limits(plan, (<Allocator>plan.program.node.allocator).account, with_results)
