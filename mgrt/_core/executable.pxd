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
    cdef readonly object variants  # its `variants.Variants`
    cdef readonly long id
    cdef readonly long run_id     # how many runs have started
    cdef double seconds           # of the latest call that was timed; negative if there is none
    cdef long brief_plan          # the serial of a plan that has proved too brief to time again
    cdef object latest_run        # the `runs.Progress` of an `execute`, if that was the latest call
    cdef object unfinished        # a `runs.Pending` once there has been an `execute`
    cdef object __weakref__

    # Runs on real arrays and numbers (no Vars), and returns the flat results. `out` is None, or an
    # array or a sequence of arrays for them. Unless `structure` is NULL, `structure[0]` becomes a
    # NEW reference to the structure that the function gave to `program.Results`, or to None.
    cdef tuple run(self, PyObject** arguments, Py_ssize_t count, object out, PyObject** structure)
