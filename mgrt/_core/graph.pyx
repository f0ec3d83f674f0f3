"""Graphs of operators over immutable values, checked and de-duplicated as they are inserted."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF, Py_XINCREF

import os
from contextlib import contextmanager
from itertools import count

import numpy as np

from mgrt._core.array cimport swap_current_graph
from mgrt._core.guards cimport SizeContext

from mgrt._core import errors
from mgrt._core.errors import GraphError
from mgrt._core.guards import TraceError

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
# Constants of up to this many bytes are compared by value.
cdef Py_ssize_t SMALL_CONSTANT = 64
cdef object graph_ids = count()

# Every primitive, by name. `primitive.Primitive` adds itself.
primitives: dict = {}


cdef class Constant:
    """Elements that never change, in host memory.

    `derived` is where the compiler keeps folded, packed and uploaded forms of them.
    """

    cdef readonly object tensor
    cdef readonly object array
    cdef readonly dict derived
    cdef object content  # what a small one is compared by
    cdef object __weakref__

    def __init__(self, array):
        from mgrt._core.tensor import from_numpy

        self.hold(from_numpy(np.asarray(array), None, True))

    @staticmethod
    def sharing(tensor) -> Constant:
        """Wraps a host Tensor that nothing will write to, without a copy."""
        cdef Constant constant = Constant.__new__(Constant)
        constant.hold(tensor)
        return constant

    cdef int hold(self, object tensor) except -1:
        # Reading a Tensor is refused while tracing, because most of them can change.
        traced = swap_current_graph(None)
        try:
            array = np.asarray(tensor).view()
        finally:
            swap_current_graph(traced)
        array.flags.writeable = False
        self.tensor, self.array, self.derived = tensor, array, {}
        if array.nbytes <= SMALL_CONSTANT:
            self.content = (array.dtype, array.shape, array.tobytes())
        return 0

    def __hash__(self):
        return id(self) >> 4 if self.content is None else hash(self.content)

    def __eq__(self, other):
        if self is other:
            return True
        if type(other) is not Constant or self.content is None:
            return False
        return self.content == (<Constant>other).content

    def __repr__(self):
        return f"Constant({self.array.dtype}{list(self.array.shape)})"


cdef class Value:
    """One output of an operator."""

    @property
    def name(self) -> str:
        """The name that it was given, or one made from its operator's."""
        if self.given_name is not None:
            return self.given_name
        return self.op.name if len(self.op.outputs) == 1 else f"{self.op.name}.{self.index}"

    @name.setter
    def name(self, str name not None):
        self.given_name = name

    def __repr__(self):
        return f"{self.name}: {self.dtype}{list(self.dims)}"


cdef class Operator:
    """One use of a primitive."""

    @property
    def name(self) -> str:
        """Unique in its graph."""
        return f"{self.primitive.name}_{self.id}"

    @property
    def location(self) -> str | None:
        """The "file:line" of the user's code that inserted it."""
        if self.code is None:
            return None
        line = PyCode_Addr2Line(<PyCodeObject*>self.code, self.instruction)
        return f"{self.code.co_filename}:{line}"

    def __repr__(self):
        arguments = [value.name for value in self.inputs] + [repr(a) for a in self.attributes]
        return f"{self.name}({', '.join(arguments)})"


cdef int _locate(Operator op) except -1:
    """Notes the innermost frame outside this package. Its line is worked out only if asked for."""
    cdef PyFrameObject* frame = PyEval_GetFrame()
    cdef PyFrameObject* caller
    cdef PyCodeObject* code
    Py_XINCREF(<PyObject*>frame)
    while frame != NULL:
        code = PyFrame_GetCode(frame)
        caller = NULL
        if (<str>code.co_filename).startswith(PACKAGE_FOLDER):
            caller = PyFrame_GetBack(frame)
        else:
            op.code, op.instruction = <object>code, PyFrame_GetLasti(frame)
        Py_XDECREF(<PyObject*>code)
        Py_XDECREF(<PyObject*>frame)
        frame = caller
    return 0


def located(message: str, Operator source=None) -> str:
    """`message` with the source line of an operator, or else of the user's code now running."""
    if source is None:
        source = Operator.__new__(Operator)
        _locate(source)
    return message if source.code is None else f"{message} (at {source.location})"


def blame(primitive, error: GraphError, Operator source=None) -> GraphError:
    """An error from a shape rule, with the primitive's name and the user's source line."""
    message = f"{primitive.name}: {error}"
    blamed = type(error)(message if hasattr(error, "primitive") else located(message, source))
    blamed.primitive = primitive
    return blamed


cpdef object typed_key(object item):
    """A key under which 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""
    if type(item) is int or type(item) is str:
        return item
    if isinstance(item, tuple):
        return (type(item), *[typed_key(each) for each in item])
    if isinstance(item, (float, np.floating)):
        return type(item), repr(item)
    return type(item), item


cdef class Block:
    """Operators that run as a part of another, such as one branch of a `cond`."""

    def __init__(self, Block parent):
        self.parent = parent
        self.operators, self.overwritten, self.inserted = [], {}, {}

    def close(self, results) -> tuple:
        """Sets the results. Returns the outer values that it reads, other than constants."""
        cdef Operator op
        cdef Value value
        self.results = tuple(results)
        self.inserted = self.overwritten = None
        read = [value for op in self.operators for value in op.inputs] + list(self.results)
        constant = primitives["constant"]
        return tuple({
            value: None
            for value in read
            if value.op.block is not self and value.op.primitive is not constant
        })


cdef class Graph:
    """Operators in the order of their insertion, so that each comes after its inputs."""

    def __init__(self, SizeContext sizes=None):
        self.id = next(graph_ids)
        self.sizes = SizeContext() if sizes is None else sizes
        self.sizes.graph = self
        self.operators, self.inserted, self.literals = [], {}, {}

    cpdef tuple insert(self, object primitive, tuple inputs, tuple attributes):
        """The outputs of `primitive` on `inputs`."""
        for value in inputs:
            self.check_visible(<Value?>value)
        cdef tuple key = (primitive, inputs, typed_key(attributes) if attributes else None)
        cdef Operator op = self.find(key)
        if op is None:
            try:
                types = primitive.infer(self.sizes, *inputs, *attributes)
            except GraphError as error:
                self.sizes.assumptions.clear()
                raise blame(primitive, error, self.replaying) from None
            types = [
                (self.sizes.settle(tuple(dims)), dtype)
                for dims, dtype in (types if type(types) is list else (types,))
            ]
            op = self.append(key, primitive, inputs, attributes, types, self.block)
        if self.sizes.assumptions:
            op.assumptions += tuple(self.sizes.assumptions)
            self.sizes.assumptions.clear()
        return op.outputs

    cdef Operator find(self, tuple key):
        cdef Block block = self.block
        while block is not None:
            found = block.inserted.get(key)
            if found is not None:
                return <Operator>found
            block = block.parent
        return <Operator>self.inserted.get(key)

    cdef Operator append(
        self, tuple key, object primitive, tuple inputs, tuple attributes, list types, Block block
    ):
        cdef Operator op = Operator.__new__(Operator)
        cdef Value value
        cdef list outputs = []
        op.id, op.graph, op.block, op.assumptions = self.next_id, self, block, ()
        op.primitive, op.inputs, op.attributes = primitive, inputs, attributes
        for dims, dtype in types:
            value = Value.__new__(Value)
            value.id, value.index = op.id + len(outputs), len(outputs)
            value.op, value.dims, value.dtype = op, dims, dtype
            outputs.append(value)
        op.outputs = tuple(outputs)
        self.next_id += max(len(outputs), 1)
        if self.replaying is None:
            _locate(op)
        else:
            op.code, op.instruction = self.replaying.code, self.replaying.instruction
        (self.operators if block is None else block.operators).append(op)
        if key is not None:
            (self.inserted if block is None else block.inserted)[key] = op
        return op

    cpdef int check_visible(self, Value value) except -1:
        if value.op.graph is not self:
            raise TraceError(located(
                f"{value.name} belongs to graph {value.op.graph.id}, not to graph {self.id}"
            ))
        if self.finished:
            raise TraceError(located(
                f"{value.name} was kept from a trace that has ended; return it instead"
            ))
        if value.op.block is not None and not value.op.block.entered:
            raise TraceError(located(
                f"{value.name} was made inside a branch that has ended; return it from there"
            ))
        return 0

    def add_input(self, dims: tuple, dtype) -> Value:
        """A value that comes from outside at each run."""
        types = [(tuple(dims), np.dtype(dtype))]
        return self.append(None, primitives["input"], (), (), types, None).outputs[0]

    cpdef Value add_constant(self, object constant):
        """The value of a `Constant`."""
        cdef Constant known = <Constant?>constant
        cdef tuple key = (known,)
        cdef Operator op = self.inserted.get(key)
        if op is None:
            types = [(known.array.shape, known.array.dtype)]
            op = self.append(key, primitives["constant"], (), key, types, None)
        return op.outputs[0]

    cdef Value literal(self, object number, object dtype):
        # Zeros of either sign are equal, and a NaN is not equal to itself.
        key = (number if number and number == number else repr(number), dtype)
        value = self.literals.get(key)
        if value is None:
            with np.errstate(over="ignore"):
                array = np.array(number, dtype)
            value = self.literals[key] = self.add_constant(Constant(array))
        return value

    def constant(self, Constant constant not None):
        """A Var that starts as `constant`."""
        from mgrt._core.var import Var

        return Var(self.add_constant(constant))

    def lift(self, operand):
        """The Var for any operand: a Var, Tensor, NumPy array or scalar, Python number or Size."""
        from mgrt._core.var import as_var

        return as_var(operand, self)

    def capture(self, array):
        """The Var for an array from outside. A bare graph takes only NumPy's, as constants."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"expected an array or a number, got {type(array).__name__}")
        return self.constant(Constant(array))

    def new_block(self) -> Block:
        """An empty block inside the current one."""
        return Block(self.block)

    @contextmanager
    def tracing(self, Block block=None):
        """Makes operations on this thread insert here, into `block` if one is given."""
        cdef Block outer = self.block
        previous = swap_current_graph(self)
        if block is not None:
            self.block, block.entered = block, True
        try:
            yield self
        finally:
            if block is not None:
                self.block, block.entered = outer, False
                self.epoch += 1
            swap_current_graph(previous)
