# Eager execution. Operands are Tensors, NumPy arrays and scalars, or Python numbers.

cimport cython

from mgrt._core.node cimport CompNode
from mgrt._core.recipes cimport RecipeBook
from mgrt._core.tensor cimport Tensor
from mgrt._core.variants cimport Variants


cdef enum:
    MAX_ENTRIES = 2048
    RECENT_BITS = 9


@cython.final
cdef class Container(RecipeBook):
    cdef dict programs  # of Variants
    cdef dict directs
    cdef list recent    # of `elementwise.Direct`, at the hash of its key; it spares a tuple

    # The programs of `function(*key, *operands)`.
    cdef Variants variants(self, tuple key, object function)


cdef inline Container container_of(CompNode node):
    if node.operators is None:
        node.operators = Container.__new__(Container)
    return <Container>node.operators


# That of the Tensors among them, which must agree; else the host.
cdef CompNode node_of(object primitive, object operands)
cdef Tensor run_operator(object primitive, tuple operands, tuple attributes)
