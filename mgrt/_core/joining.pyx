"""Joins many Tensors by a copy each. A program would serve only one number of them."""

from libc.stdint cimport int64_t

from mgrt._core.dtypes cimport item_size
from mgrt._core.layout cimport MAX_RANK, Axes
from mgrt._core.tensor cimport Tensor, new_tensor, new_view
from mgrt._core.transfers cimport assign

from mgrt._core.errors import DeviceError, GraphError


def join(list parts not None, int axis, bint stacked) -> Tensor:
    """Tensors of one dtype side by side along an axis, which is a new one if they are `stacked`."""
    cdef Tensor first = <Tensor?>parts[0], part
    cdef Axes extents, steps
    cdef int each, rank = first.rank + stacked
    if not 0 <= axis < rank <= MAX_RANK:
        raise GraphError(f"cannot join arrays with {first.rank} axes along axis {axis}")
    for each in range(first.rank):
        extents[each + (stacked and each >= axis)] = first.extents[each]
    extents[axis] = 0
    for part in parts:
        _check_alike(first, part, axis, stacked)
        extents[axis] += 1 if stacked else part.extents[axis]

    cdef Tensor result = new_tensor(first.device, first.code, rank, extents)
    for each in range(first.rank):
        steps[each] = result.steps[each + (stacked and each >= axis)]
    cdef char* place = result.data
    cdef int64_t stride = result.steps[axis] * item_size(result.code)
    for part in parts if result.count else ():
        assign(new_view(result, place, part.rank, part.extents, steps), part)
        place += stride * (1 if stacked else part.extents[axis])
    return result


cdef int _check_alike(Tensor first, Tensor part, int axis, bint stacked) except -1:
    if part.device is not first.device:
        raise DeviceError(
            f"the operands are on {first.device} and {part.device}; move one with to_device"
        )
    cdef bint fits = part.rank == first.rank
    cdef int each
    for each in range(first.rank if fits else 0):
        fits &= part.extents[each] == first.extents[each] or (each == axis and not stacked)
    if not fits:
        raise GraphError(f"cannot join the shapes {first.shape} and {part.shape} along axis {axis}")
