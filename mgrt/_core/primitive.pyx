"""The operator record, and the choice between running a primitive and inserting it in a graph."""

cimport cython
from cpython.object cimport PyObject, PyTypeObject

import enum
import inspect
import operator

import numpy as np

from mgrt._core.container cimport run_operator
from mgrt._core.elementwise cimport run_elementwise, run_in_place
from mgrt._core.graph cimport Block, Graph, Operator, Value
from mgrt._core.guards cimport Size, SizeContext, as_dim
from mgrt._core.intake cimport as_tensor
from mgrt._core.keys cimport typed_key
from mgrt._core.tensor cimport Tensor
from mgrt._core.tracing cimport is_tracing
from mgrt._core.tuples cimport tuple_of
from mgrt._core.var cimport Var, as_var, converted, graph_of, new_var, new_view
from mgrt._core.vectorcall cimport call_by_vector, enable_vectorcall, positional_count

from mgrt._core.env import env
from mgrt._core.errors import GraphError
from mgrt._core.graph import blame, primitives
from mgrt._core.stretching import stretched_together, stretched_towards


class Kind(enum.Enum):
    """The families of primitives, which is all that most passes need to know of one."""

    LEAF = enum.auto()
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()
    MOVEMENT = enum.auto()
    REDUCTION = enum.auto()
    CONTRACTION = enum.auto()
    ROUTINE = enum.auto()
    COMPOSITE = enum.auto()
    CONTROL = enum.auto()
    HOST = enum.auto()


# Shape rules run eagerly too, where every size is an int and nothing is ever guarded.
cdef SizeContext EXACT_SIZES = SizeContext()
cdef object FLOAT32 = np.dtype(np.float32)
# Reading a member of an enum is slow.
cdef tuple ACCUMULATING = (Kind.REDUCTION, Kind.CONTRACTION)
cdef object CONTROL_KIND = Kind.CONTROL
# What Python's int arithmetic does, so that an int argument can still be used as a size after it.
cdef dict SIZE_ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "negative": operator.neg,
}


cdef class Primitive:
    """Everything that is known about one operator.

    `infer(sizes, *inputs, *attributes)` gives the result's dims and dtype, and `body` one element.
    A view has `on_tensor`, the Tensor method that makes it, and `write_back(parent, new,
    *attributes)`, which gives the parent after a write to the view.

    `vjp(grad, *inputs, output, *attributes)` gives the gradient of each input from that of the
    output, over Vars: one of them, or a tuple. None, or a missing entry, stands for zero. The
    caller sums each over the axes along which its input was broadcast, and casts it.
    """

    cdef readonly str name
    cdef readonly object kind
    cdef readonly object infer
    cdef readonly object body
    cdef readonly object vjp
    cdef readonly object on_tensor
    cdef readonly object write_back
    cdef readonly bint keeps_elements
    cdef readonly object inner_axis

    def __init__(
        self,
        str name not None,
        kind: Kind,
        infer,
        body=None,
        *,
        vjp=None,
        on_tensor=None,
        write_back=None,
        bint keeps_elements=False,
        inner_axis: int | None = None,
    ):
        if name in primitives:
            raise ValueError(f"there is already a primitive named {name!r}")
        self.name, self.kind, self.infer, self.body = name, kind, infer, body
        self.vjp, self.on_tensor, self.write_back = vjp, on_tensor, write_back
        self.keeps_elements, self.inner_axis = keeps_elements, inner_axis
        primitives[name] = self

    def __repr__(self):
        return f"<primitive {self.name}>"

    def apply(self, tuple operands not None, tuple attributes=()):
        """Inserts it into the operands' graph, or runs it at once if they have none."""
        cdef list sizes = []
        if attributes:
            attributes = _with_dims(attributes, sizes)
        cdef Graph graph = graph_of((*operands, *sizes) if sizes else operands)
        if graph is None:
            return self.run(operands, attributes)
        for size in sizes:
            if (<Size>size).context is not graph.sizes:
                raise blame(self, GraphError(f"the size {size} belongs to another graph"))
        return self.trace(graph, operands, attributes)

    cdef object run(self, tuple operands, tuple attributes):
        if self.on_tensor is None:
            return run_operator(self, operands, attributes)
        (operand,) = operands
        cdef Tensor tensor = as_tensor(
            np.asarray(operand) if isinstance(operand, (int, float, np.generic)) else operand
        )
        try:
            self.infer(EXACT_SIZES, tensor, *attributes)
        except GraphError as error:
            raise blame(self, error) from None
        return self.on_tensor(tensor, *attributes)

    cdef object trace(self, Graph graph, tuple operands, tuple attributes):
        cdef list vars = [as_var(operand, graph) for operand in operands]
        if self.on_tensor is not None:
            graph.check_visible((<Var>vars[0]).read())
            if self.name == "broadcast" and graph.sizes.has_dynamic():
                vars[0] = stretched_towards(vars[0], *attributes)
            return new_view(vars[0], self, attributes)
        cdef tuple inputs = _values(vars)
        if self.kind in ACCUMULATING:
            inputs = tuple([converted(var, _boosted((<Var>var).held.dtype)) for var in vars])
        if self.name == "matmul" and graph.sizes.has_dynamic():
            inputs = stretched_together(graph, inputs, own=2)
        cdef tuple outputs = graph.insert(self, inputs, attributes)
        if self.kind is CONTROL_KIND:
            return tuple([new_var(value) for value in outputs])
        return new_var(outputs[0])


cdef object _boosted(object dtype):
    """The dtype to compute in: float32 for a half type, if `env.precision_boost` says so."""
    if dtype is FLOAT32:
        return dtype
    is_half = dtype.itemsize == 2 and dtype.kind not in "iu"
    return FLOAT32 if is_half and env.precision_boost else dtype


cdef tuple _values(list vars):
    return tuple([(<Var>var).read() for var in vars])


cdef object _with_dims(object item, list sizes):
    """An attribute with Dims for its sizes, which are added to `sizes`."""
    if type(item) is Var and (<Var>item)._size is not None:
        item = (<Var>item)._size
    if type(item) is Size:
        sizes.append(item)
        return as_dim(item)
    if isinstance(item, tuple):
        parts = [_with_dims(part, sizes) for part in item]
        return tuple(parts) if type(item) is tuple else type(item)(*parts)
    return int(item) if isinstance(item, np.integer) else item


@cython.final
cdef class Elementwise(Primitive):
    """A primitive that works element by element, and is also its own public function.

    `promote(*operand_types)` gives the dtypes to cast the operands to, and the result's. The type
    of a weak operand is the class bool, int or float. On weak operands alone, `apply` gives a weak
    result, and a call gives an array.
    """

    cdef void* vectorcall
    cdef readonly int arity
    cdef readonly object promote
    cdef dict promotions
    cdef tuple latest_types, latest_promotion
    cdef dict __dict__
    cdef object __weakref__

    def __init__(self, str name not None, int arity, promote, body, *, vjp=None):
        Primitive.__init__(self, name, Kind.ELEMENTWISE, self._infer, body, vjp=vjp)
        self.arity, self.promote, self.promotions = arity, promote, {}
        self.__name__ = self.__qualname__ = name
        enable_vectorcall(self, &self.vectorcall, _call_elementwise)

    def __call__(self, *operands):
        return call_by_vector(self, operands, NULL)

    def __reduce__(self):
        return _named, (self.name,)

    @property
    def __signature__(self) -> inspect.Signature:
        names = ["x"] if self.arity == 1 else [f"x{number + 1}" for number in range(self.arity)]
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def _updated(self, Tensor target not None, other) -> bool:
        """Whether it did `target = self(target, other)` in the target's own memory."""
        return not is_tracing() and run_in_place(self, target, other)

    def _infer(self, sizes, *inputs):
        dtype = self.promoted(tuple([value.dtype for value in inputs]))[1]
        return sizes.broadcast(*[value.dims for value in inputs]), dtype

    cdef tuple promoted(self, tuple types):
        if _are_identical(types, self.latest_types):
            return self.latest_promotion
        # A dtype is equal to the Python class that it is the default for, so the key holds ids.
        key = tuple([id(kind) if type(kind) is type else kind for kind in types])
        found = self.promotions.get(key)
        if found is None:
            found = self.promotions[key] = tuple(self.promote(*types))
        self.latest_types, self.latest_promotion = types, found
        return found

    cdef object run(self, tuple operands, tuple attributes):
        return self(*operands)

    cdef object trace(self, Graph graph, tuple operands, tuple attributes):
        cdef list types = [], given = [], inputs = []
        cdef bint weak = True
        cdef Py_ssize_t position
        cdef Var var
        for operand in operands:
            if type(operand) is float or type(operand) is int or type(operand) is bool:
                types.append(type(operand))
            else:
                operand = var = as_var(operand, graph)
                dtype = var.held.dtype
                types.append(_weak_type(dtype) if var.is_weak else _boosted(dtype))
                weak &= var.is_weak
            given.append(operand)
        dtypes, dtype = self.promoted(tuple(types))
        for position in range(len(given)):
            operand, wanted = given[position], dtypes[position]
            if type(operand) is Var:
                graph.check_visible((<Var>operand).read())
                inputs.append(converted(<Var>operand, wanted))
            elif type(operand) is int and operand >= 2**63 and dtype.kind + wanted.kind == "bi":
                inputs.append(graph.literal(operand, np.dtype(np.uint64)))  # it is only compared
            else:
                inputs.append(graph.literal(operand, wanted))
        var = new_var(self.insert(graph, tuple(inputs), dtype))
        var.is_weak = weak
        if weak and self.name in SIZE_ARITHMETIC:
            var._size = _size_result(SIZE_ARITHMETIC[self.name], given)
        return var

    cdef Value insert(self, Graph graph, tuple inputs, object dtype):
        """`graph.insert`, without the shape rule where each shape is the end of the longest."""
        cdef tuple dims = (), other
        for value in inputs:
            other = (<Value>value).dims
            if len(other) > len(dims):
                dims, other = other, dims
            if other is not dims and other != dims[len(dims) - len(other):]:
                if graph.sizes.has_dynamic():
                    inputs = stretched_together(graph, inputs)
                return graph.insert(self, inputs, ())[0]
        cdef Operator op = graph.find(self, inputs, None)
        if op is None:
            op = graph.append(self, inputs, (), [(dims, dtype)], graph.block)
            graph.share(op, inputs, None)
        return op.output


cdef inline bint _are_identical(tuple items, tuple others) noexcept:
    cdef Py_ssize_t position
    if others is None or len(items) != len(others):
        return False
    for position in range(len(items)):
        if items[position] is not others[position]:
            return False
    return True


def _named(name: str) -> Primitive:
    return primitives[name]


cdef object _weak_type(object dtype):
    return bool if dtype.kind == "b" else int if dtype.kind in "iu" else float


cdef object _size_result(object operation, list operands):
    sizes = [(<Var>each)._size if type(each) is Var else each for each in operands]
    if all([type(size) is int or type(size) is Size for size in sizes]):
        try:
            return operation(*sizes)
        except ZeroDivisionError:
            pass  # It has a value as an array, but none as a size.
    return None


cdef object _call_elementwise(
    PyObject* callable, PyObject** arguments, size_t flags, PyObject* keywords
):
    cdef Elementwise primitive = <Elementwise>callable
    cdef Py_ssize_t count = positional_count(flags), position
    cdef PyTypeObject* kind
    if count != primitive.arity or (keywords != NULL and <tuple>keywords):
        raise TypeError(
            f"{primitive.name}() takes {primitive.arity} positional arguments and no others"
        )
    cdef bint traced = is_tracing()
    for position in range(count):
        kind = arguments[position].ob_type
        traced |= kind == <PyTypeObject*>Var or kind == <PyTypeObject*>Size
    if not traced:
        return run_elementwise(primitive, arguments, count)
    cdef tuple operands = tuple_of(arguments, count)
    cdef Var result = primitive.trace(graph_of(operands), operands, ())
    result.is_weak, result._size = False, None
    return result


@cython.final
cdef class Composite(Primitive):
    """One node that stands for `decompose(*vars, *attributes)`, until the compiler expands it.

    The node's last attribute is the `Block` that holds the decomposition. Its inputs are the
    operands, and then any other outer values that the block reads. Without a `vjp`, which
    is given the operands alone, it is differentiated through the block.
    """

    cdef readonly object decompose

    def __init__(self, str name not None, decompose, *, vjp=None):
        Primitive.__init__(self, name, Kind.COMPOSITE, _infer_composite, vjp=vjp)
        self.decompose = decompose

    cdef object trace(self, Graph graph, tuple operands, tuple attributes):
        cdef list vars = [as_var(operand, graph) for operand in operands]
        cdef tuple inputs = _values(vars)
        for value in inputs:
            graph.check_visible(value)
        cdef tuple detail = (typed_key(attributes), *[var.weak for var in vars])
        cdef Operator op = graph.find(self, inputs, detail)
        cdef Block block
        if op is None:
            block = graph.new_block()
            try:
                with graph.tracing(block):
                    # New handles, so that the decomposition cannot write to the caller's.
                    vars = [var if var.weak else new_var(var.value) for var in vars]
                    arguments = [_with_sizes(item, graph.sizes) for item in attributes]
                    value = as_var(self.decompose(*vars, *arguments), graph).read()
            except GraphError as error:
                raise blame(self, error) from None
            reads = tuple([read for read in block.close([value]) if read not in inputs])
            types = [(value.dims, value.dtype)]
            op = graph.append(self, inputs + reads, (*attributes, block), types, graph.block)
            graph.share(op, inputs, detail)
        return new_var(op.output)


cdef object _with_sizes(object item, SizeContext sizes):
    """The reverse of `_with_dims`."""
    if isinstance(item, tuple):
        parts = [_with_sizes(part, sizes) for part in item]
        return tuple(parts) if type(item) is tuple else type(item)(*parts)
    return sizes.wrap(item)


def _infer_composite(sizes, *arguments):
    (result,) = arguments[-1].results
    return result.dims, result.dtype


@cython.final
cdef class Cast(Primitive):
    """cast(x; dtype). The result aliases nothing, and a cast that changes nothing is no node."""

    cdef object trace(self, Graph graph, tuple operands, tuple attributes):
        cdef Var var = as_var(operands[0], graph)
        graph.check_visible(var.read())
        return new_var(converted(var, attributes[0]))


def _infer_cast(sizes, x, dtype):
    return x.dims, dtype


cast = Cast("cast", Kind.ELEMENTWISE, _infer_cast, vjp=lambda grad, x, y, dtype: grad)
# Leaves have no shape rule: `Graph.add_input` and `Graph.add_constant` make them.
INPUT = Primitive("input", Kind.LEAF, None)
CONSTANT = Primitive("constant", Kind.LEAF, None)
