from cpython.object cimport PyObject

from mgrt._core.node cimport CompNode
from mgrt._core.tensor cimport Tensor


cdef enum:
    MAX_OPERANDS = 4  # of an elementwise primitive

# The dtypes that the operands are cast to, and the result's.
cdef tuple promoted_types(object primitive, list operands)
# The operands are Tensors and Python numbers. If there is a node, the host's Tensors go to it.
cdef Tensor run_broadcast(object primitive, PyObject** operands, int count, CompNode given_node)
