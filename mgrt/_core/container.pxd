# Eager execution. Operands are Tensors, NumPy arrays and scalars, or Python numbers.

from cpython.object cimport PyObject

from mgrt._core.tensor cimport Tensor


# `primitive` has a `promote`, and takes no attributes.
cdef Tensor run_elementwise(object primitive, PyObject** operands, int count)
cdef Tensor run_operator(object primitive, tuple operands, tuple attributes)
