"""Graphs of operators over immutable values, checked and de-duplicated as they are inserted."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

import operator
from contextlib import contextmanager
from itertools import count

import numpy as np

from mgrt._core.guards cimport SizeContext
from mgrt._core.keys cimport typed_key
from mgrt._core.provenance cimport location_of, users_code
from mgrt._core.sizes cimport Expr
from mgrt._core.tracing cimport current_graph, swap_current_graph

from mgrt._core import errors, hooks
from mgrt._core.constant import Constant
from mgrt._core.errors import GraphError
from mgrt._core.guards import TraceError
from mgrt._core.provenance import Origin, attach_origin, attach_tags, located, producer_of

cdef object graph_ids = count()

# Every primitive, by name. `primitive.Primitive` adds itself.
primitives: dict = {}


cdef class Value:
    """One output of an operator."""

    @property
    def name(self) -> str:
        """The name that it was given, or one made from its operator's."""
        if self.given_name is not None:
            return self.given_name
        return self.op.name if self.op.output is self else f"{self.op.name}.{self.index}"

    @name.setter
    def name(self, str name not None):
        self.given_name = name

    def __repr__(self):
        return f"{self.name}: {self.dtype}{list(self.dims)}"

    @property
    def graph(self) -> Graph:
        """The graph that it belongs to."""
        return self.op.graph


cdef class Scope:
    """The priority and the tags that operators get."""

    def __init__(self, priority: int | None = None, tuple trackers=(), Operator forward=None):
        self.priority, self.trackers, self.forward = priority, trackers, forward


cdef Scope NO_SCOPE = Scope()


cdef Scope _nested(Scope outer, Scope inner):
    if inner is NO_SCOPE or outer is NO_SCOPE:
        return outer if inner is NO_SCOPE else inner
    return Scope(
        outer.priority if inner.priority is None else inner.priority,
        outer.trackers + inner.trackers,
        inner.forward or outer.forward,
    )


@cython.final
cdef class Operator:
    """One use of a primitive."""

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The values that it reads."""
        if self.all_inputs is not None:
            return self.all_inputs
        return (self.left,) if self.right is None else (self.left, self.right)

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The values that it computes."""
        return (self.output,) if self.all_outputs is None else self.all_outputs

    @property
    def priority(self) -> int:
        """Among the operators that are ready, the smallest runs first."""
        return self.scope.priority or 0

    @property
    def trackers(self) -> tuple:
        """The tags of the `tracker` scopes that it was inserted in, outermost first."""
        return self.scope.trackers

    @property
    def forward(self) -> Operator | None:
        """The operator that it helps to differentiate, if it is a part of a gradient."""
        return self.scope.forward

    @property
    def name(self) -> str:
        """Unique in its graph."""
        return f"{self.primitive.name}_{self.id}"

    @property
    def location(self) -> str | None:
        """The "file:line" of the user's code that inserted it."""
        return location_of(self.code, self.instruction)

    def describe(self) -> str:
        """Its name, source line and tags, for a message."""
        return located(self.name, self)

    def to_json(self) -> str:
        """It as JSON, in the form that `Graph.to_json` gives operators."""
        return hooks.to_json(self)

    def __repr__(self):
        arguments = [value.name for value in self.inputs] + [repr(a) for a in self.attributes]
        return f"{self.name}({', '.join(arguments)})"


cdef bint _is_use(Operator op, object primitive, tuple inputs, object detail) except -1:
    if op.primitive is not primitive or op.operand_count != len(inputs) or op.detail != detail:
        return False
    if op.all_inputs is not None:
        return op.all_inputs[: len(inputs)] == inputs
    return not inputs or (inputs[0] is op.left and (len(inputs) == 1 or inputs[1] is op.right))


cdef Py_hash_t _place(dict table, object primitive, tuple inputs, object detail) except? -1:
    """The key under which a table has this operator, or else the one under which to put it."""
    cdef size_t key = <size_t><void*>primitive >> 4
    for value in inputs:
        key = 31 * key + (<Value>value).id
    if detail is not None:
        key += <size_t>hash(detail)
    while (op := table.get(<Py_hash_t>key)) is not None:
        if _is_use(<Operator>op, primitive, inputs, detail):
            break
        key = 5 * key + 1
    return <Py_hash_t>key


cdef int _stamp(Operator op, Graph graph) except -1:
    """Gives `op` the scope and the source line of an insertion that happens now."""
    cdef Operator source = graph.replaying
    op.scope = graph.scope()
    if source is None:
        source = op.scope.forward
    else:
        op.scope = _nested(op.scope, source.scope)
    if source is None:
        op.code = users_code(&op.instruction)
    else:
        op.code, op.instruction = source.code, source.instruction
    return 0


cdef Operator _pending(Graph graph, object primitive):
    cdef Operator op = Operator.__new__(Operator)
    op.primitive, op.graph, op.scope = primitive, graph, NO_SCOPE
    op.all_inputs = op.attributes = op.all_outputs = op.assumptions = op.dependencies = ()
    if graph is None:
        op.code = users_code(&op.instruction)
    else:
        op.id = graph.next_id
        _stamp(op, graph)
    return op


def blame(primitive, error: GraphError, Graph graph=None) -> GraphError:
    """An error from a shape rule, with the primitive's name, the source line and the tags."""
    blamed = type(error)(f"{primitive.name}: {error}")
    blamed.__dict__.update(error.__dict__)
    return attach_origin(blamed, _pending(graph or current_graph(), primitive))


def symbols_in(item: object) -> set:
    """The symbols in a Dim, an Operator or a Block, or in tuples and lists of them."""
    cdef set found = set()
    _add_symbols(item, found)
    return found


cdef int _add_symbols(object item, set found) except -1:
    cdef Operator op
    if type(item) is Expr:
        found.update((<Expr>item).symbols)
    elif type(item) is Operator:
        op = item
        _add_symbols([op.attributes, op.assumptions, *[v.dims for v in op.outputs]], found)
    elif type(item) is Block:
        _add_symbols((<Block>item).operators, found)
    elif isinstance(item, (tuple, list)):
        for part in item:
            _add_symbols(part, found)
    return 0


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
        read = [value for op in self.operators for value in op.inputs + op.dependencies]
        read += self.results
        constant = primitives["constant"]
        return tuple({
            value: None
            for value in read
            if value.op.block is not self and value.op.primitive is not constant
        })


cdef Value _value_of(object var):
    value = getattr(var, "value", var)
    if type(value) is not Value:
        raise TypeError(f"expected a Var, got {type(var).__name__}")
    return value


cdef Value _new_value(Operator op, int index, object dims_and_dtype):
    cdef Value value = Value.__new__(Value)
    value.op, value.id, value.index = op, op.id + index, index
    value.dims, value.dtype = dims_and_dtype
    return value


cdef tuple _shared(tuple dims, tuple inputs):
    """`dims`, as the very tuple of the first input if that is equal: one object less to collect."""
    return (<Value>inputs[0]).dims if inputs and (<Value>inputs[0]).dims == dims else dims


cdef int _claim_assumptions(Operator op, SizeContext sizes) except -1:
    op.assumptions = tuple(dict.fromkeys([*op.assumptions, *sizes.assumptions]))
    sizes.assumptions.clear()
    return 0


cdef class Graph:
    """Operators in the order of their insertion, so that each comes after its inputs."""

    def __init__(self, SizeContext sizes=None):
        self.id = next(graph_ids)
        self.sizes = SizeContext() if sizes is None else sizes
        self.sizes.graph = self
        self.operators, self.inserted, self.literals, self.scopes = [], {}, {}, {}

    cpdef tuple insert(self, object primitive, tuple inputs, tuple attributes):
        """The outputs of `primitive` on `inputs`."""
        for value in inputs:
            self.check_visible(<Value?>value)
        detail = typed_key(attributes) if attributes else None
        cdef Operator op = self.find(primitive, inputs, detail)
        if op is None:
            op = self.check(primitive, inputs, attributes)
            self.share(op, inputs, detail)
        elif self.sizes.assumptions:
            _claim_assumptions(op, self.sizes)
        return op.outputs

    def insert_unique(self, primitive, tuple inputs not None, tuple attributes=()) -> Operator:
        """Inserts an operator that is never merged with an equal one."""
        for value in inputs:
            self.check_visible(<Value?>value)
        return self.check(primitive, inputs, attributes)

    def pending(self, primitive) -> Operator:
        """Stands for an operator that could not be inserted, with the id that it would have."""
        return _pending(self, primitive)

    cdef Operator check(self, object primitive, tuple inputs, tuple attributes):
        try:
            types = primitive.infer(self.sizes, *inputs, *attributes)
        except GraphError as error:
            self.sizes.assumptions.clear()
            raise blame(primitive, error, self) from None
        types = [
            (_shared(self.sizes.settle(tuple(dims)), inputs), dtype)
            for dims, dtype in (types if type(types) is list else (types,))
        ]
        return self.append(primitive, inputs, attributes, types, self.block)

    cdef Operator find(self, object primitive, tuple inputs, object detail):
        cdef Block block = self.block
        cdef dict table
        while True:
            table = self.inserted if block is None else block.inserted
            found = table.get(_place(table, primitive, inputs, detail))
            if found is not None or block is None:
                return <Operator>found
            block = block.parent

    cdef int share(self, Operator op, tuple inputs, object detail) except -1:
        cdef dict table = self.inserted if op.block is None else op.block.inserted
        op.operand_count, op.detail = len(inputs), detail
        table[_place(table, op.primitive, inputs, detail)] = op
        return 0

    cdef Operator append(
        self, object primitive, tuple inputs, tuple attributes, list types, Block block
    ):
        cdef Operator op = Operator.__new__(Operator)
        op.id, op.graph, op.block = self.next_id, self, block
        op.assumptions = op.dependencies = ()
        op.primitive, op.attributes = primitive, attributes
        if 1 <= len(inputs) <= 2:
            op.left, op.right = inputs[0], inputs[1] if len(inputs) == 2 else None
        else:
            op.all_inputs = inputs
        if len(types) == 1:
            op.output = _new_value(op, 0, types[0])
        else:
            op.all_outputs = tuple([_new_value(op, at, types[at]) for at in range(len(types))])
        self.next_id += max(len(types), 1)
        _stamp(op, self)
        if self.sizes.assumptions and primitive.infer is not None:  # a leaf is never replayed
            _claim_assumptions(op, self.sizes)
        if self.on_insert is not None and block is None:
            self.on_insert(op)
        (self.operators if block is None else block.operators).append(op)
        return op

    cpdef int check_visible(self, Value value) except -1:
        if value.op.graph.finished:
            raise TraceError(located(
                f"{value.name} was kept from a trace that has ended, perhaps by a cache; "
                "return it, or make it outside the compiled function"
            ))
        if value.op.graph is not self:
            raise TraceError(located(
                f"{value.name} belongs to graph {value.op.graph.id}, not to graph {self.id}"
            ))
        if value.op.block is not None and not value.op.block.entered:
            raise TraceError(located(
                f"{value.name} was made inside a branch that has ended; return it from there"
            ))
        return 0

    def add_input(self, dims: tuple, dtype) -> Value:
        """A value that comes from outside at each run."""
        types = [(tuple(dims), np.dtype(dtype))]
        return self.append(primitives["input"], (), (), types, None).output

    def restore(
        self, primitive, inputs: tuple, attributes: tuple, types: list, assumptions: tuple,
        location: str | None, Scope scope not None,
    ) -> Operator:
        """Appends an operator as a file describes it. It is checked only when it is replayed."""
        cdef Operator op = self.append(primitive, inputs, attributes, types, self.block)
        op.assumptions, op.code, op.scope = assumptions, location, scope
        return op

    cpdef Value add_constant(self, object constant):
        """The value of a `Constant`."""
        if type(constant) is not Constant:
            raise TypeError(f"expected a Constant, got {type(constant).__name__}")
        cdef Operator op = self.inserted.get(constant)
        if op is None:
            types = [(constant.array.shape, constant.array.dtype)]
            op = self.inserted[constant] = self.append(
                primitives["constant"], (), (constant,), types, None
            )
        return op.output

    cdef Value literal(self, object number, object dtype):
        # Zeros of either sign are equal, and a NaN is not equal to itself.
        key = (number if number and number == number else repr(number), dtype)
        value = self.literals.get(key)
        if value is None:
            with np.errstate(over="ignore"):
                array = np.array(number, dtype)
            value = self.literals[key] = self.add_constant(Constant(array))
        return value

    def _numbers(self) -> dict[Value, object]:
        """The Python number that each literal was rounded from."""
        return {value: number for (number, _), value in self.literals.items()}

    def constant(self, constant: Constant):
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

    cdef Scope scope(self):
        if not self.scopes:
            return NO_SCOPE
        return <Scope>self.scopes.get(PyThread_get_thread_ident(), NO_SCOPE)

    @contextmanager
    def _within(self, Scope inner not None):
        thread, outer = PyThread_get_thread_ident(), self.scope()
        self.scopes[thread] = _nested(outer, inner)
        try:
            yield self
        except errors.Error as error:
            # It may have been raised before there was an operator.
            attach_tags(error, self.scope().trackers)
            raise
        finally:
            if outer is NO_SCOPE:
                del self.scopes[thread]
            else:
                self.scopes[thread] = outer

    def priority(self, priority: int):
        """A scope for this thread. Among ready operators, the smallest number runs first."""
        return self._within(Scope(operator.index(priority)))

    def tracker(self, tag: object):
        """A scope for this thread, whose operators carry `tag`, as do their errors."""
        return self._within(Scope(None, (tag,)))

    def gradient_of(self, Operator forward not None):
        """A scope for this thread, whose operators are the gradient of `forward`."""
        return self._within(Scope(-forward.priority, (), forward))

    def add_dependency(self, var, dependency) -> None:
        """Makes `dependency` be computed whenever `var` is."""
        cdef Value value = _value_of(var), needed = _value_of(dependency)
        self.check_visible(value)
        self.check_visible(needed)
        cdef Block block = value.op.block
        while block is not None and block is not needed.op.block:
            block = block.parent
        if block is not needed.op.block:
            raise TraceError(located(
                f"{value.name} cannot depend on {needed.name}, which only a branch computes"
            ))
        if needed.op is not value.op and needed not in value.op.dependencies:
            value.op.dependencies += (needed,)

    def origin(self, var_or_id) -> Origin:
        """The operator that computes a Var, or the value with an id, and its tags."""
        cdef Operator op
        if isinstance(var_or_id, (int, np.integer)):
            op = producer_of(self.operators, var_or_id)
        else:
            op = _value_of(var_or_id).op
        if op is None or op.graph is not self:
            raise GraphError(f"graph {self.id} has no var {var_or_id!r}")
        return Origin(op, op.trackers, op.location, op.forward)

    def to_json(self) -> str:
        """Its operators as JSON. Constants are described, without their elements."""
        return hooks.to_json(self)

    def to_dot(self) -> str:
        """Its operators in Graphviz's language."""
        return hooks.to_dot(self)

    def __str__(self):
        return hooks.to_text(self)

    def __repr__(self):
        return f"<Graph {self.id} of {len(self.operators)} operators>"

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
