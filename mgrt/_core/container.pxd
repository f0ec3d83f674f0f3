# Eager execution. Operands are Tensors, NumPy arrays and scalars, or Python numbers.

cimport cython
from cpython.object cimport PyObject

from mgrt._core.node cimport CompNode
from mgrt._core.recipes cimport RecipeBook
from mgrt._core.tensor cimport Tensor
from mgrt._core.variants cimport Variants


@cython.final
cdef class Container(RecipeBook):
    cdef dict programs  # of Variants
    cdef dict directs
    cdef list recent    # of Direct, at the hash of its key; it spares building a tuple

    # The programs of `function(*key, *operands)`.
    cdef Variants variants(self, tuple key, object function)


cdef inline Container container_of(CompNode node):
    if node.operators is None:
        node.operators = Container.__new__(Container)
    return <Container>node.operators


# `primitive` has a `promote`, and takes no attributes.
cdef Tensor run_elementwise(object primitive, PyObject** operands, int count)
cdef Tensor run_operator(object primitive, tuple operands, tuple attributes)
