from cpython.object cimport PyObject

from mgrt._core.tensor cimport Tensor


# `primitive` has a `promote`, and takes no attributes.
cdef Tensor run_elementwise(object primitive, PyObject** operands, int count)
# Whether it ran the primitive on the two with `target` as the result, which needs no other memory.
cdef bint run_in_place(object primitive, Tensor target, object other) except -1
