from libc.stdint cimport int64_t
from libcpp.vector cimport vector


cdef struct Buffer:
    int64_t nbytes
    int first  # the steps from `first` to `last`, both included, need it
    int last


cdef struct Arena:
    int64_t nbytes
    int64_t lower_bound  # the most bytes that are live at one step


# Gives each buffer an offset, a multiple of 64, so that no two overlap while both are live.
cdef Arena place(const vector[Buffer]& buffers, vector[int64_t]& offsets) except *
