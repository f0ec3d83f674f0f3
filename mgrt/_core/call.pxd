cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from mgrt._core.layout cimport Span
from mgrt._core.node cimport CompNode, External
from mgrt._core.program cimport Plan


cdef struct Argument:
    # An array or a Python number, as a kernel will see it. Its pointers are borrowed from objects
    # that the caller or `Call.held` keeps alive.
    int64_t value           # the address, or the number's bits
    int64_t nbytes
    const int64_t* extents
    const int64_t* steps    # NULL if contiguous
    int rank
    int code
    bint number
    bint on_host
    bint writable
    Span span               # of `source`
    PyObject* source        # the caller's ndarray, Tensor or number
    PyObject* copy          # the contiguous Tensor that stands in for it, or NULL


@cython.final
cdef class Call:
    # The working space of one call. It is reused, so that a warm call allocates nothing for itself.
    cdef vector[Argument] arguments
    cdef vector[int64_t] signature  # filled by `variants`
    cdef vector[External] externals
    cdef vector[Span] spans
    cdef list held
    cdef tuple ports
    cdef CompNode node              # None if neither the executable nor an argument has one
    cdef bint has_tensors

    # `ports` and `node` are the executable's, or None. Unless `strided`, every array is described
    # as contiguous; the copies that this takes are made by `run`.
    cdef int read(
        self, PyObject** given, Py_ssize_t count, tuple ports, CompNode node, bint strided
    ) except -1
    cdef tuple run(self, Plan plan, object out)
    # How messages refer to an argument.
    cdef str label(self, Py_ssize_t index)


cdef Call begin_call()
cdef void end_call(Call call) noexcept
