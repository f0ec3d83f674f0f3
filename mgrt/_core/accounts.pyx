"""Memory limits, and the counters that they are checked against."""

cimport cython
from libc.stdint cimport INT64_MAX

import operator

cdef dict accounts = {}


@cython.final
@cython.no_gc
cdef class Account:
    """How many bytes are live in one place, and how many may be."""

    @property
    def limit(self) -> int | None:
        return None if self.ceiling == INT64_MAX else self.ceiling

    @limit.setter
    def limit(self, nbytes: int | None) -> None:
        if nbytes is not None and operator.index(nbytes) < 0:
            raise ValueError(f"the memory limit of {self.name} cannot be {nbytes}")
        self.ceiling = INT64_MAX if nbytes is None else min(nbytes, INT64_MAX)

    def describe(self) -> str:
        """Its limit and what is left of it, for a refusal."""
        return (
            f"the limit of {self.name} is {self.ceiling:,} bytes and {self.used:,} are in use, "
            f"which leaves {max(self.ceiling - self.used, 0):,}"
        )


cpdef Account open_account(str name, str group=None):
    cdef Account account = accounts.get(name)
    if account is None:
        account = Account.__new__(Account)
        account.name, account.ceiling = name, INT64_MAX
        account.group = None if group is None else open_account(group)
    return accounts.setdefault(name, account)
