cdef class Shortcut:
    # A final subclass gives `vectorcall` a function that does the calls it can, and forwards the
    # rest to `function`.
    cdef void* vectorcall
    cdef object function
    cdef dict __dict__
    cdef object __weakref__
