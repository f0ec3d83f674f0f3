"""Each node's operator container: the one-operator programs behind eager execution.

Their sizes are symbolic, so a program serves every call with its dtypes and class of layout.
"""

cimport cython

from mgrt._core.node cimport HOST, CompNode
from mgrt._core.recipes cimport RecipeBook, run_program
from mgrt._core.tensor cimport Tensor
from mgrt._core.tracing cimport current_graph
from mgrt._core.variants cimport Variants, remember

import re
from functools import partial

from mgrt._core.errors import DeviceError
from mgrt._core.program import Results


@cython.final
cdef class Container(RecipeBook):
    def __cinit__(self):
        self.programs, self.directs = {}, {}
        self.recent = [None] * (1 << RECENT_BITS)

    cdef Variants variants(self, tuple key, object function):
        variants = self.programs.get(key)
        if variants is None:
            variants = Variants(partial(_trace, function, *key), None, True, True)
            remember(self.programs, key, variants, MAX_ENTRIES)
        return variants


def _trace(function, *arguments):
    """An eager call has no symbols that its caller knows of, so errors give their values."""
    try:
        return function(*arguments)
    except Exception as error:
        if len(error.args) == 1 and type(error.args[0]) is str:
            values = {str(name): str(hint) for name, hint in current_graph().sizes.hints.items()}
            message, at, origin = error.args[0].partition(" (at ")
            message = re.sub(r"\w+", lambda word: values.get(word[0], word[0]), message)
            error.args = (message + at + origin,)
        raise


def apply_primitive(primitive, attributes, *operands):
    return Results((primitive.apply(operands, attributes),), Ellipsis)


cdef CompNode node_of(object primitive, object operands):
    cdef CompNode node = None
    for operand in operands:
        if type(operand) is Tensor:
            if node is not None and (<Tensor>operand).device is not node:
                raise DeviceError(
                    f"{primitive.name}: the operands are on {node} and {operand.device}; "
                    "move one with to_device"
                )
            node = (<Tensor>operand).device
    return HOST if node is None else node


cdef Tensor run_operator(object primitive, tuple operands, tuple attributes):
    cdef CompNode node = node_of(primitive, operands)
    cdef Variants variants = container_of(node).variants((primitive, attributes), apply_primitive)
    return run_program(variants, node, operands)[0]
