"""Keys for caches of traces, which must tell apart what Python's `==` does not."""

import numpy as np


cpdef object typed_key(object item):
    """A key under which 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    if type(item) is int or type(item) is str:
        return item
    if isinstance(item, tuple):
        return (type(item), *[typed_key(each) for each in item])
    if isinstance(item, (float, complex, np.inexact)):
        return type(item), repr(item)
    if type(item) is frozenset:
        return frozenset([typed_key(each) for each in item])
    if hasattr(type(item), "__dataclass_fields__"):
        return item, *[_field_key(getattr(item, name, None)) for name in item.__dataclass_fields__]
    return type(item), item


cdef object _field_key(object field):
    key = typed_key(field)
    try:
        hash(key)
    except TypeError:  # its class leaves it out of comparisons, or goes by identity
        return type(field)
    return key
