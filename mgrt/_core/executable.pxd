from cpython.object cimport PyObject


cdef class Executable:
    cdef void* vectorcall
    cdef readonly object function
    cdef readonly object node     # None: that of the Tensors it is given or captures
    cdef readonly tuple inputs    # of Port; None if anything goes
    cdef readonly object options
    cdef public object user_data
    cdef object declared_outputs  # this and the next may still be callables
    cdef object source_graph
    cdef object variants          # its `variants.Variants`
    cdef object __weakref__

    # Runs on real arrays and numbers (no Vars), and returns the flat results. `out` is None, or an
    # array or a sequence of arrays for them. Unless `structure` is NULL, `structure[0]` becomes a
    # NEW reference to the structure that the function gave to `program.Results`, or to None.
    cdef tuple run(self, PyObject** arguments, Py_ssize_t count, object out, PyObject** structure)
