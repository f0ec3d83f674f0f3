# cython: boundscheck=False, wraparound=False
"""Eager elementwise work on operands of any shapes and strides, over as few axes as they allow."""

from cpython.object cimport PyObject
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t
from libc.string cimport memcpy

from mgrt._core.container cimport container_of, node_of
from mgrt._core.dtypes cimport BFLOAT16, FLOAT16, FLOAT32, dtype_code
from mgrt._core.env cimport settings
from mgrt._core.extents cimport as_tuple
from mgrt._core.intake cimport as_tensor
from mgrt._core.layout cimport Axes, collapse
from mgrt._core.node cimport CompNode
from mgrt._core.recipes cimport (
    Recipe,
    Signature,
    add_layout,
    add_number,
    add_operand,
    begin,
    look_up,
    new_recipe,
    run_program,
)
from mgrt._core.tensor cimport Tensor, new_tensor, new_view
from mgrt._core.variants cimport Variants

import numpy as np

from mgrt._core.container import apply_primitive
from mgrt._core.env import env
from mgrt._core.errors import GraphError


cdef tuple promoted_types(object primitive, list operands):
    return tuple(primitive.promote(*[
        type(operand) if type(operand) in (bool, int, float) else operand.dtype
        for operand in operands
    ]))


cdef Tensor run_broadcast(object primitive, PyObject** operands, int count, CompNode given_node):
    cdef Signature signature
    cdef CompNode node = given_node
    cdef bint describable = True
    cdef int index
    begin(&signature, <void*>primitive, settings.fingerprint)
    for index in range(count):
        operand = <object>operands[index]
        if type(operand) is Tensor and (node is None or node is (<Tensor>operand).device):
            node = (<Tensor>operand).device
            add_layout(&signature, <Tensor>operand)
            add_operand(&signature, operands[index], <int64_t>(<Tensor>operand).data)
        else:
            describable &= add_number(&signature, operand)
    describable &= node is not None
    cdef Recipe recipe = look_up(container_of(node), &signature) if describable else None
    if recipe is not None:
        return <Tensor>recipe.follow(&signature)
    cdef list given = [<object>operands[index] for index in range(count)]
    recipe = new_recipe(node_of(primitive, given) if given_node is None else given_node)
    result = _learn(primitive, given, recipe)
    if describable and recipe.plan is not None:  # its program is for other views of the operands
        container_of(node).add(recipe, &signature, primitive)
    return result


cdef Tensor _learn(object primitive, list operands, Recipe recipe):
    cdef CompNode node = recipe.node
    if any([type(operand) is int for operand in operands]):
        _check_ints(primitive, operands)
    cdef Axes extents
    cdef int rank = _broadcast(primitive, operands, extents), axis
    for axis in range(rank):
        if extents[axis] == 0:
            code = dtype_code(promoted_types(primitive, operands)[1])
            code = FLOAT32 if code in (FLOAT16, BFLOAT16) and env.precision_boost else code
            return new_tensor(node, code, rank, extents)
    cdef Variants variants = container_of(node).variants((primitive, ()), apply_primitive)
    collapsed = _collapsed(operands, rank, extents)
    return recipe.learn_program(variants, collapsed, 0, as_tuple(extents, rank))


cdef int _check_ints(object primitive, list operands) except -1:
    """Raise OverflowError for ints that do not fit, and make arrays of those beyond int64."""
    dtypes, result = promoted_types(primitive, operands)
    for index, dtype in enumerate(dtypes):
        if type(operands[index]) is int:
            if result.kind == "b" and dtype.kind == "i" and operands[index] > INT64_MAX:
                dtype = np.uint64  # a comparison takes any pair of integers
            array = np.asarray(operands[index], dtype)
            if not INT64_MIN <= operands[index] <= INT64_MAX:
                operands[index] = as_tensor(array)


cdef int _broadcast(object primitive, list operands, int64_t* extents) except -1:
    """Fill in the result's extents, and return its rank."""
    cdef list tensors = [operand for operand in operands if type(operand) is Tensor]
    cdef Tensor tensor
    cdef int rank = 0, axis
    cdef int64_t* extent
    for tensor in tensors:
        rank = max(rank, tensor.rank)
    for axis in range(rank):
        extents[axis] = 1
    for tensor in tensors:
        for axis in range(tensor.rank):
            extent = &extents[rank - tensor.rank + axis]
            if extent[0] == 1:
                extent[0] = tensor.extents[axis]
            elif tensor.extents[axis] not in (1, extent[0]):
                shapes = " and ".join([str(each.shape) for each in tensors])
                raise GraphError(f"{primitive.name}: the shapes {shapes} do not broadcast together")
    return rank


cdef tuple _collapsed(list operands, int rank, const int64_t* shape):
    """The operands broadcast to `shape`, with as few axes as their layouts allow."""
    cdef Axes extents
    cdef Axes[MAX_OPERANDS] steps
    cdef Tensor tensor
    cdef int index, axis, own
    memcpy(extents, shape, rank * sizeof(int64_t))
    for index, operand in enumerate(operands):
        tensor = operand if type(operand) is Tensor else None
        for axis in range(rank):
            own = -1 if tensor is None else axis - rank + tensor.rank
            steps[index][axis] = tensor.steps[own] if own >= 0 and tensor.extents[own] != 1 else 0
    rank = collapse(rank, extents, steps, len(operands))
    cdef list views = list(operands)
    for index, operand in enumerate(operands):
        if type(operand) is Tensor:
            tensor = operand
            # A single element stays one, which is all that another node has to be sent.
            own = 0 if tensor.count == 1 else rank
            views[index] = new_view(tensor, tensor.data, own, extents, steps[index])
    return tuple(views)


def copy_by_kernel(Tensor target not None, Tensor source not None) -> None:
    """Copy between tensors of one node, shape and dtype that do not overlap."""
    operands = _collapsed([target, source], target.rank, target.extents)
    run_program(container_of(target.device).variants((), _assign), target.device, operands)


def _assign(target, source):
    target._assign(source)
    return ()
