"""Whether a program of small kernels gains from threads, found by trying now and then.

That depends on what the cores share: across two dies, handing the data over takes longer than the
arithmetic, and in a virtual machine the cores move. The results are the same either way.
"""

from libc.stdint cimport INT64_MAX, int64_t

cimport cython

cdef enum:
    SAMPLES = 4  # the first runs after a change wake workers and refill caches
    SHORTEST_INTERVAL = 32
    LONGEST_INTERVAL = 4096


@cython.final
cdef class Pace:
    def __cinit__(self):
        self.interval = self.remaining = SHORTEST_INTERVAL
        self.usual = self.tried = INT64_MAX

    cpdef void record(self, int64_t nanoseconds) noexcept:
        if self.remaining <= 0:
            self.tried = min(self.tried, nanoseconds)
        elif self.remaining <= SAMPLES:
            self.usual = min(self.usual, nanoseconds)
        self.remaining -= 1
        if self.remaining == 0:
            self.alone = not self.alone
        elif self.remaining == -SAMPLES:
            # Threads have to save a tenth, as they take cores from other work.
            if self.tried < self.usual * (1 / 0.9 if self.alone else 0.9):
                self.interval = SHORTEST_INTERVAL
            else:
                self.alone = not self.alone
            self.remaining = self.interval = min(4 * self.interval, <int>LONGEST_INTERVAL)
            self.usual = self.tried = INT64_MAX
