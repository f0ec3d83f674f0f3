"""The base of the callables that stand in for a Python function, to spare its frame."""

from cpython.object cimport PyObject

from mgrt._core.vectorcall cimport call_by_vector

from functools import update_wrapper


cdef class Shortcut:
    """It has the function's name and docstring, and is pickled by name as that would be."""

    def __init__(self, function):
        self.function = function
        update_wrapper(self, function)

    def __call__(self, /, *arguments, **keywords):
        return call_by_vector(self, arguments, <PyObject*>keywords)

    def __reduce__(self):
        return self.__qualname__

    def __repr__(self):
        return f"<function {self.__name__}>"
