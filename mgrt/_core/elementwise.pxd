from cpython.object cimport PyObject

from mgrt._core.tensor cimport Tensor


# `primitive` has a `promote`, and takes no attributes.
cdef Tensor run_elementwise(object primitive, PyObject** operands, int count)
