"""The arrays that a graph holds by value."""

import numpy as np

from mgrt._core.tracing cimport swap_current_graph

from mgrt._core.intake import from_numpy
from mgrt._core.ndarrays import check_unmasked

# Constants of up to this many bytes are compared by value.
cdef Py_ssize_t SMALL_CONSTANT = 64


cdef class Constant:
    """Elements that never change, in host memory.

    `derived` is where the compiler keeps folded, packed and uploaded forms of them.
    """

    cdef readonly object tensor
    cdef readonly object array
    cdef readonly dict derived
    cdef object content  # what a small one is compared by
    cdef object __weakref__

    def __init__(self, array):
        check_unmasked(array)
        self.hold(from_numpy(np.asarray(array), None, True))

    @staticmethod
    def sharing(tensor) -> Constant:
        """Wraps a host Tensor that nothing will write to, without a copy."""
        cdef Constant constant = Constant.__new__(Constant)
        constant.hold(tensor)
        return constant

    cdef int hold(self, object tensor) except -1:
        # Reading a Tensor is refused while tracing, because most of them can change.
        traced = swap_current_graph(None)
        try:
            array = np.asarray(tensor).view()
        finally:
            swap_current_graph(traced)
        array.flags.writeable = False
        self.tensor, self.array, self.derived = tensor, array, {}
        if array.nbytes <= SMALL_CONSTANT:
            self.content = (array.dtype, array.shape, array.tobytes())
        return 0

    def __hash__(self):
        return id(self) >> 4 if self.content is None else hash(self.content)

    def __eq__(self, other):
        if self is other:
            return True
        if type(other) is not Constant or self.content is None:
            return False
        return self.content == (<Constant>other).content

    def __repr__(self):
        return f"Constant({self.array.dtype}{list(self.array.shape)})"
