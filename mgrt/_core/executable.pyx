"""`Executable`: a function over Vars, compiled on demand and called on arrays."""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.sequence cimport PySequence_Fast_ITEMS

from mgrt._core.array cimport Array
from mgrt._core.call cimport Call, begin_call, end_call
from mgrt._core.clock cimport now
from mgrt._core.node cimport CompNode, as_node
from mgrt._core.program cimport Plan
from mgrt._core.tensor cimport Tensor
from mgrt._core.tracing cimport is_tracing
from mgrt._core.tuples cimport tuple_of
from mgrt._core.variants cimport Variants
from mgrt._core.vectorcall cimport by_keyword, enable_vectorcall, positional_count

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from mgrt._core import hooks
from mgrt._core.errors import GraphError
from mgrt._core.ports import Port, check_port, convert, declared_shape, placeholder
from mgrt._core.program import Results
from mgrt._core.runs import Pending, Run

cdef object executable_ids = itertools.count()
cdef double BRIEF_SECONDS = 20e-6  # reading the clock twice would show in a run shorter than this


cdef class Executable:
    """A program that takes arrays by position or name, and returns a tuple of arrays.

    `function` takes one Var for each argument, and returns a sequence of Vars. `outputs` and
    `graph` may be callables, which are called when first needed. With `symbolic`, sizes are open
    from the first call. With `strided`, kernels read any layout, where otherwise it is copied.
    """

    def __cinit__(self):
        self.id, self.seconds = next(executable_ids), -1
        if type(self) is Executable:
            enable_vectorcall(self, &self.vectorcall, _vectorcall)

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        node: CompNode | str | None,
        inputs: Sequence[Port] | None = None,
        outputs: Sequence[Port] | Callable[[], Sequence[Port]] | None = None,
        options: Any = None,
        graph: Any = None,
        symbolic: bool = False,
        strided: bool = False,
    ) -> None:
        self.function, self.options = function, options
        self.node = None if node is None else as_node(node)
        self.inputs = None if inputs is None else tuple(inputs)
        self.declared_outputs, self.source_graph = outputs, graph
        self.variants = Variants(function, options, symbolic, strided)

    def __call__(self, /, *arguments: Any, out: Any = None, **named: Any) -> tuple[Any, ...]:
        """Run, or inline when given Vars. `out` takes arrays to write the results into."""
        arguments = _in_order(self, arguments, named)
        return _call(self, PySequence_Fast_ITEMS(arguments), len(arguments), out)

    cdef tuple run(self, PyObject** arguments, Py_ssize_t count, object out, PyObject** structure):
        cdef Call call = begin_call()
        cdef Plan plan
        try:
            plan = _plan(self, <Variants>self.variants, call, arguments, count)
            self.run_id += 1
            if plan.serial == self.brief_plan:
                results = call.run(plan, out)
            else:
                results = _run_timed(self, call, plan, out)
        finally:
            end_call(call)
        if structure != NULL:
            Py_INCREF(plan.program.structure)
            structure[0] = <PyObject*>plan.program.structure
        return results

    def execute(self, /, *arguments: Any, out: Any = None, **named: Any) -> Run:
        """Start a run. Bad inputs raise here; an error in the run itself is kept in the `Run`."""
        program = self.prepare(*arguments, **named).program
        run = Run(program.nodes, lambda: self(*arguments, out=out, **named))
        if self.unfinished is None:
            self.unfinished = Pending()
        self.unfinished.add(run)
        self.latest_run, self.brief_plan = run.progress, 0
        return run

    def wait(self) -> Executable:
        """Wait for all its runs, and raise the first error that nobody has seen."""
        if self.unfinished is not None:
            self.unfinished.wait()
        for program in self.variants.programs():
            program.node.synchronize()
        return self

    @property
    def prev_exec_time(self) -> float | None:
        """The seconds that the latest run took; None before the first.

        After `execute`, this waits and asks the node. A plain call is timed on the host, and one of
        under 20 microseconds stands for those after it that have the same shapes.
        """
        if self.latest_run is not None:
            return self.latest_run.seconds()
        return None if self.seconds < 0 else self.seconds

    def prepare(self, /, *arguments: Any, **named: Any) -> Plan:
        """Compile and plan for arguments like these, without running."""
        cdef Plan plan = _prepare(self, self.variants, _in_order(self, arguments, named))
        if getattr(self.options, "allocate_at_compile", False):
            plan.program.reserve(plan)
        return plan

    def memory_plan(self, *shapes: Sequence[int] | float) -> Plan:
        """The plan for inputs of these shapes; with none, for the latest or the declared ones.

        An argument that is a Python number is given as that number.
        """
        cdef Plan latest = (<Variants>self.variants).latest
        if not shapes and latest is not None:
            return latest
        described = latest.program.specs if self.inputs is None and latest else self.inputs
        if described is None:
            raise GraphError("the dtypes of the arguments are not known before the first call")
        if not shapes:
            shapes = tuple([declared_shape(port, None) for port in described])
        if len(shapes) != len(described):
            raise TypeError(f"expected {len(described)} shapes, got {len(shapes)}")
        return _prepare(self, self.variants, tuple(map(placeholder, shapes, described)))

    def allocate(self, *shapes: Sequence[int] | float) -> None:
        """Allocate the arenas of `memory_plan(*shapes)` now, rather than in the first run."""
        plan = self.memory_plan(*shapes)
        plan.program.reserve(plan)

    @property
    def static_sources(self) -> tuple[Any, ...]:
        """The inputs that the plan depends on, by name or else by position.

        They are the arrays with run-time sizes, and the Python ints that are used as sizes.
        """
        if self.inputs is not None:
            return tuple([
                port.name for port in self.inputs
                if port.shape is None or not all([isinstance(dim, int) for dim in port.shape])
            ])
        program = self.memory_plan().program
        return tuple([
            position for position, spec in enumerate(program.specs)
            if spec.dims or spec.size in program.used_symbols
        ])

    @property
    def ops(self) -> tuple[str, ...]:
        """The names of the kernels that the latest call ran, in order."""
        cdef Variants variants = self.variants
        cdef Plan plan = variants.latest
        if plan is None and self.inputs is not None:
            # Apart, so that the first real call still gets its exact variant.
            variants = Variants(self.function, self.options, variants.symbolic, variants.strided)
            plan = _prepare(self, variants, tuple([
                placeholder(declared_shape(port, 2), port) for port in self.inputs
            ]))
        return tuple([step.name for step in (plan or self.memory_plan()).program.steps])

    @property
    def outputs(self) -> tuple[Port, ...] | None:
        """The name, dtype and shape of each result, if they are declared."""
        if callable(self.declared_outputs):
            self.declared_outputs = self.declared_outputs()
        return None if self.declared_outputs is None else tuple(self.declared_outputs)

    @property
    def graph(self) -> Any:
        """The unoptimised graph."""
        if callable(self.source_graph):
            self.source_graph = self.source_graph()
        return self.source_graph

    @property
    def state(self) -> dict[str, Tensor]:
        """The live Tensors, by the names that a model gives them or else as `state0` and so on."""
        cdef dict state = dict(getattr(self.function, "named_state", {}))
        cdef set known = set(map(id, state.values()))
        for program in self.variants.programs():
            for tensor in program.state:
                if id(tensor) not in known:
                    known.add(id(tensor))
                    state[f"state{len(state)}"] = tensor
        return state

    @property
    def output_vars(self) -> tuple[Any, ...]:
        """The Vars of `graph` that it computes."""
        graph = self.graph  # first, as a model builds it only now
        return tuple(getattr(self.function, "output_vars", getattr(graph, "output_vars", ())))

    def to_json(self) -> str:
        """Its graph, inputs and outputs, without the elements of large constants."""
        return hooks.to_json(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it, with a snapshot of its state, to a file that `mgrt.load` opens."""
        hooks.save(self, path)

    def __reduce__(self):
        return hooks.reduce(self)

    def clear_device_memory(self) -> None:
        """Give the idle arenas back to the system. The next run allocates again."""
        for program in self.variants.programs():
            program.drop_contexts()
            for node in program.nodes:
                node.allocator.trim()

    def __repr__(self) -> str:
        names = "..." if self.inputs is None else ", ".join([port.name for port in self.inputs])
        return f"<Executable({names})" + (">" if self.node is None else f" on {self.node}>")


cdef tuple _run_timed(Executable self, Call call, Plan plan, object out):
    cdef double start = now()
    cdef tuple results = call.run(plan, out)
    self.seconds, self.latest_run = now() - start, None
    # How long a loop or a callback takes is not up to the plan.
    cdef bint brief = self.seconds < BRIEF_SECONDS and plan.program.script is None
    self.brief_plan = plan.serial if brief else 0
    return results


cdef object _vectorcall(PyObject* callee, PyObject** arguments, size_t flags, PyObject* keywords):
    cdef Executable self = <Executable>callee
    cdef Py_ssize_t count = positional_count(flags)
    if keywords == NULL:
        return _call(self, arguments, count, None)
    if <tuple>keywords == ("out",):
        return _call(self, arguments, count, <object>arguments[count])
    cdef dict named = by_keyword(arguments + count, keywords)
    out = named.pop("out", None)
    ordered = _in_order(self, tuple_of(arguments, count), named)
    return _call(self, PySequence_Fast_ITEMS(ordered), len(ordered), out)


cdef inline tuple _call(Executable self, PyObject** arguments, Py_ssize_t count, object out):
    cdef bint traced = is_tracing()
    cdef Py_ssize_t index
    for index in range(count):
        traced |= type(<object>arguments[index]) is not Tensor and isinstance(
            <object>arguments[index], Array
        )
    if traced:
        return _inline(self, tuple_of(arguments, count), out)
    return Executable.run(self, arguments, count, out, NULL)


cdef tuple _inline(Executable self, tuple arguments, object out):
    from mgrt._core.var import as_var, graph_of  # which reach this module through their operators

    graph = graph_of(arguments)
    _check_count(self, len(arguments))
    cdef list variables = []
    for index, argument in enumerate(arguments):
        port = None if self.inputs is None else self.inputs[index]
        if port is not None and type(argument) in (bool, int, float, list, tuple):
            argument = convert(argument, port)
        variable = as_var(argument, graph)
        if port is not None:
            variable = variable.astype(port.dtype) if variable.weak else variable
            check_port(port, variable.dtype, variable.dims)
        variables.append(variable)
    results = self.function(*variables)
    # Copies, because results alias nothing. They cost no kernel.
    results = [
        as_var(result, graph).copy()
        for result in (results.vars if isinstance(results, Results) else results)
    ]
    if out is None:
        return tuple(results)
    targets = tuple(out) if isinstance(out, (tuple, list)) else (out,)
    if [(target.dtype, target.shape) for target in targets] != [
        (result.dtype, result.shape) for result in results
    ]:
        raise GraphError("out= must have one array for each result, of its dtype and shape")
    for target, result in zip(targets, results):
        as_var(target, graph)._assign(result)
    return targets


cdef inline int _check_count(Executable self, Py_ssize_t count) except -1:
    if self.inputs is not None and count != len(self.inputs):
        names = ", ".join([port.name for port in self.inputs])
        raise TypeError(f"expected {len(self.inputs)} inputs ({names}), got {count}")


cdef tuple _in_order(Executable self, tuple arguments, dict named):
    if not named:
        return arguments
    cdef list names = [port.name for port in self.inputs or ()]
    cdef list remaining = names[len(arguments):]
    for name in named:
        if name not in remaining:
            problem = "was given twice" if name in names else f"is not among {names}"
            raise TypeError(f"the input {name!r} {problem}")
    if len(named) < len(remaining):
        raise TypeError(f"missing inputs: {[name for name in remaining if name not in named]}")
    return arguments + tuple([named[name] for name in remaining])


cdef inline Plan _plan(
    Executable self, Variants variants, Call call, PyObject** arguments, Py_ssize_t count
):
    if variants is None:
        raise TypeError("this Executable was never initialised")
    _check_count(self, count)
    call.read(arguments, count, self.inputs, <CompNode>self.node, variants.strided)
    return variants.plan_for(call)


cdef Plan _prepare(Executable self, Variants variants, tuple arguments):
    cdef Call call = begin_call()
    try:
        return _plan(self, variants, call, PySequence_Fast_ITEMS(arguments), len(arguments))
    finally:
        end_call(call)
