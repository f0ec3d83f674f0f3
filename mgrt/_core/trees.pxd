# Appends the leaves of nested tuples, lists and dicts to `leaves`. Returns a hashable structure.
cpdef object flatten(object tree, list leaves)
cpdef object unflatten(object structure, tuple leaves)
