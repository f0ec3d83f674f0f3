# Vectorcall for instances of a cdef class, which Cython does not give to `__call__`.

from cpython.object cimport PyObject

ctypedef object (*Vectorcall)(
    PyObject* callable, PyObject** arguments, size_t flags, PyObject* keywords
)

cdef extern from *:
    """
    static inline void mgrt_enable_vectorcall(PyObject* self, void** field, void* function) {
        PyTypeObject* type = Py_TYPE(self);
        *field = function;
        type->tp_vectorcall_offset = (char*)field - (char*)self;
        type->tp_call = PyVectorcall_Call;
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void install_vectorcall "mgrt_enable_vectorcall" (object self, void** field, void* function)
    object call_by_vector "PyVectorcall_Call" (object self, tuple arguments, PyObject* keywords)
    object forward "PyObject_Vectorcall" (object function, PyObject**, size_t flags, PyObject*)
    Py_ssize_t positional_count "PyVectorcall_NARGS" (size_t flags)


# Makes calls of `self` go to `function`. `field` is a member of `self`, whose class is final.
cdef inline void enable_vectorcall(object self, void** field, Vectorcall function) noexcept:
    install_vectorcall(self, field, <void*>function)


# The keyword arguments, whose `values` follow the positional ones. `names` may be NULL.
cdef inline dict by_keyword(PyObject** values, PyObject* names):
    cdef dict keywords = {}
    cdef Py_ssize_t index
    for index in range(0 if names == NULL else len(<tuple>names)):
        keywords[(<tuple>names)[index]] = <object>values[index]
    return keywords
