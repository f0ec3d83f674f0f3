"""Arguments and results nested in tuples, lists and dicts.

A structure is `...` for a leaf, None for None, or (type, children, keys). A dict's children are in
the order of its sorted keys, so that equal dicts give their leaves in the same order. Its keys
come with their types, so that `{1: x}` and `{True: x}` have different structures.
"""

from mgrt._core.keys cimport typed_key

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except 1
    void Py_LeaveRecursiveCall()


cdef object _sorted(tuple keys):
    try:
        return sorted(keys)
    except TypeError:
        return sorted(keys, key=repr)


cdef object _types_of(tuple keys):
    for key in keys:
        if type(key) is not str:
            return typed_key(keys)
    return None


cpdef object flatten(object tree, list leaves):
    """Appends the leaves of `tree` to `leaves`, and returns its structure."""
    cdef tuple keys
    if tree is None:
        return None
    if isinstance(tree, (tuple, list)):
        Py_EnterRecursiveCall(" in a nested argument or result")
        try:
            return type(tree), tuple([flatten(child, leaves) for child in tree]), None
        finally:
            Py_LeaveRecursiveCall()
    if isinstance(tree, dict):
        keys = tuple(tree)
        children = flatten([tree[key] for key in _sorted(keys)], leaves)[1]
        return type(tree), children, (keys, _types_of(keys))
    leaves.append(tree)
    return Ellipsis


cpdef object unflatten(object structure, tuple leaves):
    """The tree of that structure and those leaves."""
    cdef Py_ssize_t taken = 0
    return _build(structure, leaves, &taken)


cdef object _build(object structure, tuple leaves, Py_ssize_t* taken):
    if structure is Ellipsis:
        taken[0] += 1
        return leaves[taken[0] - 1]
    if structure is None:
        return None
    kind, children, keys = <tuple>structure
    cdef list built = [_build(child, leaves, taken) for child in <tuple>children]
    if keys is not None:
        mapping = kind.fromkeys(keys[0])
        mapping.update(zip(_sorted(keys[0]), built))
        return mapping
    if kind is list:
        return built
    if kind is tuple:
        return tuple(built)
    return kind(*built) if hasattr(kind, "_fields") else kind(built)
