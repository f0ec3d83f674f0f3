"""Vars: what a traced function sees in place of Tensors.

A write gives a Var a new value, so the graph itself has no side effects. A write to a view goes
back through each view's `write_back` to the root, and the root's other views are derived again
when they are next read. So writes take effect in program order, as they do on Tensors.
"""

cimport cython
from cpython.object cimport PyObject

import numpy as np

from mgrt._core.array cimport Array
from mgrt._core.graph cimport Block, Graph, Value
from mgrt._core.guards cimport Size, as_dim
from mgrt._core.tracing cimport current_graph

from mgrt._core import hooks, numbers, numpy_names
from mgrt._core.aliasing import Layout
from mgrt._core.array import set_traced_type
from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError
from mgrt._core.graph import primitives
from mgrt._core.guards import TraceError
from mgrt._core.node import as_node
from mgrt._core.provenance import located

cdef object BOOL = np.dtype(np.bool_)
cdef object INT64 = np.dtype(np.int64)
cdef object FLOAT64 = np.dtype(np.float64)


@cython.final
@cython.trashcan(True)
cdef class Var(Array):
    """An array in a graph. It has a shape and a dtype, but no elements until the graph runs."""

    def __init__(self, Value value not None, *, bint weak=False):
        self.graph, self.held, self.is_weak = value.op.graph, value, weak
        # Inputs are there from the start, wherever they are first mentioned.
        self.home = None if value.op.primitive is primitives["input"] else self.graph.block

    cdef Value read(self):
        if self.borrows:
            _check_lender(self)
        if self.parent is not None and self.epoch != self.graph.epoch:
            _refresh(self)
        return self.held

    @property
    def value(self) -> Value:
        """What it holds at this point of the program."""
        return self.read()

    @property
    def constant(self) -> Constant | None:
        """The Constant that it holds, if it holds one."""
        op = self.read().op
        return op.attributes[0] if op.primitive is primitives["constant"] else None

    @property
    def op(self):
        """The operator that computes it."""
        return self.read().op

    @property
    def id(self) -> int:
        """Unique among the values of its graph."""
        return self.read().id

    @property
    def name(self) -> str:
        """The name that it was given, or one made from its operator's."""
        return self.read().name

    @name.setter
    def name(self, name):
        self.read().name = name

    @property
    def dims(self) -> tuple:
        """The shape, as ints and `Expr`s."""
        return self.held.dims

    @property
    def shape(self) -> tuple:
        """The shape, as ints and `Size`s."""
        return tuple([self.graph.sizes.wrap(dim) for dim in self.held.dims])

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.held.dims)

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self.held.dtype

    @property
    def device(self):
        """The node that its graph will run on, or None if that is not yet known."""
        return self.graph.device

    @property
    def weak(self) -> bool:
        """Whether it stands for a Python number, and so takes the dtype of the array it meets."""
        return self.is_weak

    def numpy(self) -> np.ndarray:
        """A copy of its elements, which it has only in an eager graph."""
        if self.graph.on_insert is None:
            raise _no_value("a NumPy array")
        return self.graph.on_insert.read(self.read())

    def to_device(self, device, /, *, stream=None) -> Var:
        """Its elements on a node, where what is computed from them runs too."""
        if stream is not None:
            raise TraceError(located("a graph orders its own copies, so it takes no stream"))
        node = as_node(device)
        moved = primitives["transfer"].apply((self,), (node,))
        # A Tensor that is already there is not copied.
        if self.graph.device is None or self.graph.device is node:
            moved._read_only = "the result of to_device, which may or may not be a copy"
        return moved

    def __copy__(self):
        return self if self.is_weak else self.copy()

    def __deepcopy__(self, memo):
        return self.__copy__()

    def to_json(self) -> str:
        """Its id, name, dtype, shape and operator as JSON."""
        return hooks.to_json(self.read())

    def __repr__(self):
        return f"Var({self.held.name}, shape={self.held.dims}, dtype={self.held.dtype})"

    def __bool__(self):
        raise TraceError(located(
            "cannot branch on a Var, which has no value until the graph runs: use mgrt.cond or "
            "mgrt.where, or name the argument in static_argnames"
        ))

    def __index__(self):
        if self._size is None:
            raise _no_value("an int")
        return self._size.__index__()

    def __int__(self):
        return self.__index__()

    def __float__(self):
        raise _no_value("a float")

    def __array__(self, dtype=None, copy=None):
        raise _no_value("a NumPy array")

    def __array_function__(self, function, types, arguments, keywords):
        # Not left to `__array__`: `np.array_equal` would swallow its error and answer False.
        if function not in numpy_names.DESCRIBING:
            raise _not_for_numpy(function.__name__)
        return function.__wrapped__(*arguments, **keywords)

    def __array_ufunc__(self, ufunc, method, *operands, **options):
        if method != "__call__":
            raise _not_for_numpy(f"{ufunc.__name__}.{method}")
        if ufunc not in numpy_names.OPERATORS:
            raise _not_for_numpy(ufunc.__name__)
        if "out" in options:  # also from `array += var`
            raise TraceError(located(
                "NumPy cannot store a Var, which has no value until the graph runs: make the "
                "target with mgrt's functions, and write to it with `+=` or `[...] =`"
            ))
        return Array.__array_ufunc__(self, ufunc, method, *operands, **options)

    @staticmethod
    def _operate(function, tuple operands):
        """A Python operator on operands of which one, at least, is weak."""
        return numbers.operate(function, operands)

    def _assign(self, source) -> None:
        """Writes `source`, of the same dtype, broadcast to this shape."""
        cdef Var new = as_var(source, self.graph)
        cdef Value value = new.read()
        if value.dtype != self.held.dtype:
            raise GraphError(located(f"cannot write {value.dtype} into {self.held.dtype}"))
        self.graph.check_visible(value)
        self.graph.check_visible(self.read())
        if _same_view(self, new):
            return  # as at the end of `x[i] += y`, which has already written to the view
        if value.dims != self.held.dims:
            value = primitives["broadcast"].apply((new_var(value),), (self.held.dims,)).value
        _write(self, value)

    def _rebind(self, Value value not None) -> None:
        """Gives a root another value, noting the earlier one in the block that is being traced."""
        cdef Block block = self.graph.block
        if block is not None and block is not self.home:
            block.overwritten.setdefault(id(self), (self, self.held))
        self._restore(value)

    def _restore(self, Value value not None) -> None:
        """Gives a root another value, with no note of it."""
        self.held, self.number, self._size = value, None, None
        self.graph.epoch += 1

    def _borrow(self, array: np.ndarray) -> None:
        """Notes that, as a Tensor, this constant would share the memory of a writable array."""
        self.lender, self.borrows = array, True

    def _view(self, primitive, tuple attributes not None) -> Var:
        """A Var that aliases this one through a primitive that has a `write_back`."""
        return new_view(self, primitive, attributes)


set_traced_type(Var)


cdef object _no_value(str wanted):
    return TraceError(located(
        f"cannot turn a Var into {wanted}: it has no value until the graph runs. Use mgrt's "
        "functions on it, or name the argument in static_argnames"
    ))


cdef object _not_for_numpy(str name):
    return TraceError(located(
        f"NumPy's {name} cannot take a Var, which has no value until the graph runs: "
        f"{numpy_names.remedy(name)}"
    ))


cdef Var new_var(Value value):
    cdef Var var = Var.__new__(Var)
    var.graph, var.held, var.home = value.op.graph, value, value.op.graph.block
    return var


cdef Var new_view(Var parent, object primitive, tuple attributes):
    cdef Value source = parent.read()
    cdef Var view = new_var(parent.graph.insert(primitive, (source,), attributes)[0])
    if not parent.is_weak:
        view.parent, view.primitive, view.attributes = parent, primitive, attributes
        view.derived_from, view.epoch = source, parent.graph.epoch
        view.borrows = parent.borrows
    return view


cdef int _check_lender(Var var) except -1:
    cdef Var root = _lineage(var)[0]
    if root.lender is None:
        var.borrows = False
    elif root.lender.tobytes() != root.held.op.attributes[0].array.tobytes():
        raise TraceError(located(
            "a NumPy array has been written to since this array was made from it, which a trace "
            "cannot follow; write first, or use mgrt.asarray(array, copy=True)"
        ))
    elif _is_last_holder(<PyObject*>root.lender):
        root.lender = root._read_only = None  # nobody can miss a write, as in asarray(np.zeros(3))
    return 0


cdef bint _is_last_holder(PyObject* array) except -1:
    """Whether one reference is all that there is to an array, and to those that it is a view of."""
    while array.ob_refcnt == 1:
        if not isinstance((<object>array).base, np.ndarray):
            return True
        base = (<object>array).base
        array, base = <PyObject*>base, None
    return False


# Views


cdef list _lineage(Var var):
    """The root, and the views that lead from it to `var`."""
    cdef list lineage = []
    while var is not None:
        lineage.append(var)
        var = var.parent
    lineage.reverse()
    return lineage


cdef list _aliases(Var var):
    """`_lineage`, once each reshape that a Tensor would have copied has become a root.

    Deciding that may take guards, so it is put off until a write makes it matter.
    """
    cdef list lineage = _lineage(var)
    cdef Var root = lineage[0], view
    sizes = var.graph.sizes
    layout = Layout(sizes, root.held.dims, root._strides)
    for view in lineage[1:]:
        if view._strides is not None:
            layout = Layout(sizes, view.held.dims, view._strides)
            continue
        layout = getattr(layout, view.primitive.on_tensor.__name__)(*view.attributes)
        if _regroups(view):
            root._assumed_contiguous = True
        if layout is None:
            root, view.parent, view.derived_from = view, None, None
            layout = Layout(sizes, view.held.dims)
    return _lineage(var)


cdef bint _regroups(Var view) except -1:
    """Whether it is a reshape that some strides would not allow."""
    if view.primitive is not primitives["reshape"]:
        return False
    merged = [dim for dim in view.parent.held.dims if dim != 1]
    return len(merged) > 1 and merged != [dim for dim in view.held.dims if dim != 1]


cdef bint _same_view(Var one, Var other) except -1:
    """Whether two Vars come from one by the same steps, and the first can be written."""
    while one._read_only is None and one is not other:
        if one.parent is None or other.parent is None or one.primitive.write_back is None:
            return False
        if one.primitive is not other.primitive or one.attributes != other.attributes:
            return False
        one, other = one.parent, other.parent
    return one is other and all([(<Var>var)._read_only is None for var in _lineage(one)])


cdef bint _is_current(Var view) except -1:
    cdef Block block = view.held.op.block
    return view.derived_from is view.parent.held and (block is None or block.entered)


cdef int _refresh(Var var) except -1:
    cdef Graph graph = var.graph
    cdef Var view
    if not all([_is_current(view) for view in _lineage(var)[1:]]):
        for view in _aliases(var)[1:]:
            if not _is_current(view):
                view.derived_from = view.parent.held
                (view.held,) = graph.insert(view.primitive, (view.derived_from,), view.attributes)
    var.epoch = graph.epoch
    return 0


cdef int _write(Var var, Value value) except -1:
    cdef list lineage = _aliases(var)
    cdef Var view
    for view in lineage:
        if view._read_only is not None:
            raise TraceError(located(f"cannot write to {view._read_only}"))
        if view.parent is not None and view.primitive.write_back is None:
            raise TraceError(located(f"cannot write through a {view.primitive.name}"))
    cdef list written = []
    for view in reversed(lineage[1:]):
        written.append(value)
        whole = view.primitive.write_back(
            new_var(view.parent.read()), new_var(value), *view.attributes
        )
        value = (<Var?>whole).read()
    lineage[0]._rebind(value)
    # What was written is what these views now hold: there is no need to read it back.
    for view in lineage[1:]:
        view.held, view.derived_from = written.pop(), view.parent.held
    return 0


# Operands


cpdef Graph graph_of(object operands):
    """The graph that an operation on these belongs to, or None if it runs at once."""
    graph = current_graph()
    if graph is not None:
        return graph
    for operand in operands:
        if type(operand) is Var:
            return (<Var>operand).graph
        if type(operand) is Size:
            return (<Size>operand).context.graph
    return None


cpdef Var as_var(object operand, Graph graph=None):
    """The Var for an operand in `graph`, by default the one being traced."""
    if type(operand) is Var:
        return operand
    if graph is None:
        graph = graph_of((operand,))
    if graph is None:
        raise TraceError("a Var can be made only while a function is being traced")
    cdef Var var
    if isinstance(operand, (list, tuple)):  # which may hold arrays
        return hooks.operator("as_array")(operand, graph)
    if isinstance(operand, np.generic):
        return new_var(graph.add_constant(Constant(operand)))
    if type(operand) is Size:
        if (<Size>operand).context is not graph.sizes:
            raise TraceError(located(f"the size {operand} belongs to another graph"))
        var = new_var(graph.insert(primitives["size_value"], (), (as_dim(operand),))[0])
        var._size = operand
    elif isinstance(operand, (int, float)):
        dtype = BOOL if type(operand) is bool else INT64 if isinstance(operand, int) else FLOAT64
        var = new_var(graph.literal(operand, dtype))
        var.number = operand
        var._size = int(operand) if dtype is INT64 else None
    else:
        return graph.capture(operand)
    var.is_weak = True
    return var


cdef Value converted(Var var, object dtype):
    cdef Value value = var.read()
    if value.dtype is dtype or value.dtype == dtype:
        return value
    if var.number is not None and (dtype.kind not in "iu" or isinstance(var.number, int)):
        return var.graph.literal(var.number, dtype)
    if var._size is not None and dtype.kind in "iu":
        _check_fits(var, dtype)
    return var.graph.insert(primitives["cast"], (value,), (dtype,))[0]


cdef int _check_fits(Var var, object dtype) except -1:
    limits, sizes, dim = np.iinfo(dtype), var.graph.sizes, as_dim(var._size)
    if not (
        sizes.require(dim - limits.min) and (dtype.itemsize == 8 or sizes.require(limits.max - dim))
    ):
        raise OverflowError(f"Python integer {sizes.specialize(dim)} out of bounds for {dtype}")
    return 0
