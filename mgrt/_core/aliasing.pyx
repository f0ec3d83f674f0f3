"""Which Tensors share memory, and what a trace needs to alias exactly where they would."""

from libc.stdint cimport int64_t

from mgrt._core.dtypes cimport item_size
from mgrt._core.guards cimport SizeContext
from mgrt._core.layout cimport Span, overlap
from mgrt._core.tensor cimport Tensor, new_view

import operator


def may_overlap(Tensor left not None, Tensor right not None) -> bool:
    """Whether their ranges of addresses meet."""
    cdef Span first = left.span(), second = right.span()
    return overlap(&first, &second)


def overlaps_itself(Tensor tensor not None) -> bool:
    """Whether two indices may name one element: some axis does not step over the denser ones."""
    if tensor.contiguous:
        return False
    reach = 0
    for step, extent in sorted(zip(map(operator.abs, tensor.strides), tensor.shape)):
        if extent > 1 and step <= reach:
            return True
        reach += step * (extent - 1)
    return False


def span(Tensor tensor not None, int64_t first, int64_t count) -> Tensor:
    """A flat view of `count` elements of a tensor's storage, from the element `first`."""
    cdef int size = item_size(tensor.code)
    return new_view(tensor, tensor.data + <int64_t>(first - tensor._offset) * size, 1, &count, NULL)


cdef class Layout:
    """The strides that a Var would have as a Tensor, which decide whether a reshape is a view.

    Its methods mirror the view methods of `Tensor`, over run-time sizes.
    """

    cdef SizeContext sizes
    cdef tuple dims
    cdef tuple strides

    def __init__(self, SizeContext sizes not None, tuple dims not None, tuple strides=None):
        self.sizes, self.dims = sizes, dims
        self.strides = _row_major(dims) if strides is None else strides

    def _transposed(self, order: tuple) -> Layout:
        dims = tuple([self.dims[axis] for axis in order])
        return Layout(self.sizes, dims, tuple([self.strides[axis] for axis in order]))

    def _sliced(self, starts: tuple, steps: tuple, dims: tuple) -> Layout:
        return Layout(self.sizes, dims, tuple([a * b for a, b in zip(self.strides, steps)]))

    def _broadcast(self, dims: tuple) -> Layout:
        kept = [0 if dim == 1 else stride for dim, stride in zip(self.dims, self.strides)]
        return Layout(self.sizes, dims, (0,) * (len(dims) - len(kept)) + tuple(kept))

    def _reshaped(self, dims: tuple) -> Layout | None:
        """None if no strides give that shape."""
        if 0 in dims or self.strides == _row_major(self.dims):
            return Layout(self.sizes, dims)
        if [dim for dim in dims if dim != 1] != [dim for dim in self.dims if dim != 1]:
            if any([self.sizes.equal(dim, 0) for dim in dims]):
                return Layout(self.sizes, dims)
            return self.regrouped(dims)
        kept = iter([stride for dim, stride in zip(self.dims, self.strides) if dim != 1])
        return Layout(self.sizes, dims, tuple([0 if dim == 1 else next(kept) for dim in dims]))

    cdef Layout regrouped(self, tuple dims):
        """From the innermost axis out, each new axis must lie within one evenly spaced run."""
        cdef list runs = []  # [count, stride], outermost first
        for dim, stride in zip(self.dims, self.strides):
            if self.sizes.equal(dim, 1):
                continue
            if runs and self.sizes.equal(runs[-1][1], dim * stride):
                runs[-1] = [runs[-1][0] * dim, stride]
            else:
                runs.append([dim, stride])
        cdef list strides = []
        covered = 1
        for dim in reversed(dims):
            if not runs:
                strides.append(0)
                continue
            count, stride = runs[-1]
            strides.append(stride * covered)
            covered = covered * dim
            if self.sizes.equal(covered, count):
                runs.pop()
                covered = 1
        return None if runs else Layout(self.sizes, dims, tuple(reversed(strides)))


cdef tuple _row_major(tuple dims):
    stride = 1
    cdef list strides = []
    for dim in reversed(dims):
        strides.append(stride)
        stride = stride * dim
    return tuple(reversed(strides))
