cdef class Expr:
    # An immutable integer polynomial over atoms, never a constant: those are plain ints.
    cdef readonly tuple terms        # ((atom, ...), coefficient), sorted
    cdef readonly object constant
    cdef readonly frozenset symbols
    cdef Py_hash_t hash
    cdef str text
