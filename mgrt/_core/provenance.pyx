"""Where an operator came from, and how errors say so: its source line and its tags."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF, Py_XINCREF

import os
from bisect import bisect_right
from operator import attrgetter
from typing import Any, NamedTuple

from mgrt._core.tracing cimport current_graph

from mgrt._core import errors

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject:
        PyObject* co_filename
    PyFrameObject* PyEval_GetFrame()
    PyFrameObject* PyFrame_GetBack(PyFrameObject*)
    PyCodeObject* PyFrame_GetCode(PyFrameObject*)
    int PyFrame_GetLasti(PyFrameObject*)
    int PyCode_Addr2Line(PyCodeObject*, int)

cdef str PACKAGE_FOLDER = os.path.dirname(os.path.dirname(errors.__file__)) + os.sep


class Origin(NamedTuple):
    """Where a var comes from."""

    operator: Any
    trackers: tuple
    location: str | None
    forward: Any  # the operator that it helps to differentiate, or None


def producer_of(operators: list, wanted: int):
    """The operator with an output of this id, or None. One is newer than all in its blocks."""
    position = bisect_right(operators, wanted, key=attrgetter("id"))
    if position:
        op = operators[position - 1]
        if wanted < op.id + len(op.outputs):
            return op
    # Constants and captures that a block mentions first come between it and its operator.
    for op in operators[position:]:
        for block in op.attributes:
            if (found := producer_of(getattr(block, "operators", []), wanted)) is not None:
                return found
    return None


cdef object users_code(int* instruction):
    cdef PyFrameObject* frame = PyEval_GetFrame()
    cdef PyFrameObject* caller
    cdef PyCodeObject* code
    found = None
    Py_XINCREF(<PyObject*>frame)
    while frame != NULL:
        code = PyFrame_GetCode(frame)
        caller = NULL
        if (<str>code.co_filename).startswith(PACKAGE_FOLDER):
            caller = PyFrame_GetBack(frame)
        else:
            found, instruction[0] = <object>code, PyFrame_GetLasti(frame)
        Py_XDECREF(<PyObject*>code)
        Py_XDECREF(<PyObject*>frame)
        frame = caller
    return found


cdef str location_of(object code, int instruction):
    if code is None or type(code) is str:
        return code
    return f"{code.co_filename}:{PyCode_Addr2Line(<PyCodeObject*>code, instruction)}"


cdef str users_location():
    cdef int instruction = 0
    code = users_code(&instruction)
    return location_of(code, instruction)


cdef str _tags(tuple trackers):
    return "in " + " > ".join([repr(tag) for tag in trackers])


cdef str _remark(str location, tuple trackers, object forward):
    cdef list parts = [] if location is None else [f"at {location}"]
    if trackers:
        parts.append(_tags(trackers))
    if forward is not None:
        tags = f" {_tags(forward.trackers)}" if forward.trackers else ""
        parts.append(f"in the gradient of {forward.name}{tags}")
    return f" ({', '.join(parts)})" if parts else ""


def located(message: str, source=None) -> str:
    """`message` with the source line and tags of an operator, or of the user's code now running."""
    if source is None:
        graph = current_graph()
        if graph is None:
            return message + _remark(users_location(), (), None)
        source = graph.pending(None)
    return message + _remark(source.location, source.trackers, source.forward)


class _Attributes(dict):
    """An error's, of any class. They pickle without its origin, so that a pool can report it."""

    def __reduce__(self):
        origin = ("operator", "trackers", "forward_trackers")
        return dict, ({name: value for name, value in self.items() if name not in origin},)


def attach_origin(error: Exception, op) -> Exception:
    """`error`, which from now on names the operator `op` in its message and its attributes.

    An error that already has an operator keeps it, as that is the nearer to the cause.
    """
    if getattr(error, "operator", None) is None:
        error.__dict__ = _Attributes(vars(error), operator=op, trackers=op.trackers)
        error.forward_trackers = () if op.forward is None else op.forward.trackers
        remark = located("", op)
        if len(error.args) == 1 and isinstance(error.args[0], str):
            if not error.args[0].endswith(remark):
                error.args = (error.args[0] + remark,)
    return error


def attach_tags(error: Exception, trackers: tuple) -> None:
    """Gives an error the tags of the scopes that it was raised in, unless it has some."""
    if trackers and not getattr(error, "trackers", ()):
        error.__dict__ = _Attributes(vars(error), trackers=trackers)
        if len(error.args) == 1 and _tags(trackers) not in str(error):
            error.args = (f"{error} ({_tags(trackers)})",)
