"""`mgrt.compile`. The part that runs at every call is `mgrt._core.dispatch`."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, overload

from mgrt._core.bindings import Binding
from mgrt._core.dispatch import CompiledFunction, NeedsStrides
from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.forking import compiler_lock
from mgrt._core.graph import Graph
from mgrt._core.guards import TraceError
from mgrt._core.node import CompNode, as_node
from mgrt._core.program import Results
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import Var, as_var, graph_of
from mgrt.ops.arguments import Device, copied
from mgrt.transforms.captures import CapturingGraph
from mgrt.transforms.freezing import Freezer
from mgrt.transforms.options import GraphOptions

Function = Callable[..., Any]
# The position or keyword of each static argument of a call, with its value.
Static = tuple[tuple[int | str, Any], ...]


@overload
def compile(
    fn: Function,
    *,
    device: Device = None,
    static_argnames: str | Iterable[str] = (),
    **options: Any,
) -> CompiledFunction: ...


@overload
def compile(
    *, device: Device = None, static_argnames: str | Iterable[str] = (), **options: Any
) -> Callable[[Function], CompiledFunction]: ...


def compile(
    fn: Function | None = None,
    *,
    device: Device = None,
    static_argnames: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """`fn`, traced and compiled when it is first called. Also a decorator, with options or not.

    The result does what `fn` does on Tensors, or raises. `device` defaults to that of the Tensors
    that it is given or captures. The arguments in `static_argnames` stay Python objects, and each
    value of them is traced apart. `options` are those of `Graph`.
    """
    if fn is None:
        return functools.partial(compile, device=device, static_argnames=static_argnames, **options)
    if not callable(fn):
        raise TypeError(f"compile takes a function, got {type(fn).__name__}")
    names = frozenset([static_argnames] if isinstance(static_argnames, str) else static_argnames)
    return Source(
        fn, None if device is None else as_node(device), names, GraphOptions(**options)
    ).compiled()


def _parameters(function: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a native function, which takes whatever it takes
        return []


class Source:
    """A function with the options that it is compiled under."""

    def __init__(
        self,
        function: Function,
        node: CompNode | None,
        static_names: frozenset[str],
        options: GraphOptions,
    ) -> None:
        self.function, self.node, self.options = function, node, options
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.instance: Callable[[], Any] | None = None
        self.owner_class: type | tuple[()] = ()  # for `isinstance`: that of a method
        self._unbound: Source | None = None
        self._methods: dict[int, CompiledFunction] = {}
        parameters = _parameters(function)
        unknown = static_names - {each.name for each in parameters}
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            raise GraphError(f"{self.name} has no parameter {min(unknown)!r} to make static")
        self.static_names = static_names
        self.static_positions = tuple(
            position
            for position, each in enumerate(parameters)
            if each.name in static_names and each.kind <= each.POSITIONAL_OR_KEYWORD
        )
        self.takes_out = any(each.name == "out" for each in parameters)

    def compiled(self) -> CompiledFunction:
        compiled = CompiledFunction(self, is_method=self.instance is not None)
        functools.update_wrapper(compiled, self.function, updated=())
        return compiled

    def bind(self, instance: Any) -> CompiledFunction:
        """The method of one instance, which has traces of its own for as long as that lives."""
        if self._unbound is not None:
            return self._unbound.bind(instance)
        method = self._methods.get(id(instance))
        if method is None:
            source = copy.copy(self)
            source._unbound = self
            source.static_positions = tuple(p - 1 for p in self.static_positions if p)
            try:
                source.instance = weakref.ref(instance)
                weakref.finalize(instance, self._methods.pop, id(instance), None)
            except TypeError:  # it has slots, and none for weak references
                source.instance = lambda: instance
            method = self._methods.setdefault(id(instance), source.compiled())
        return method

    def reduce(self, compiled: CompiledFunction) -> str | tuple[Any, ...]:
        """For pickle and `copy`: its name if it has one, or else how to compile it again."""
        found: Any = sys.modules.get(getattr(compiled, "__module__", ""))
        for part in self.name.split("."):
            found = getattr(found, part, None)
        if found is compiled:
            return self.name
        settings = {"device": self.node, "static_argnames": self.static_names}
        return functools.partial(compile, **settings, **self.options.chosen), (self.function,)

    def leading(self) -> list[Any]:
        """The arguments that come before the caller's."""
        return [] if self.instance is None else [self.instance()]

    def check_argument(self, leaf: Any) -> None:
        if not any(
            hasattr(leaf, way) for way in ("__dlpack__", "__array__", "__array_interface__")
        ):
            raise TypeError(
                f"{self.name} takes arrays and numbers, in tuples, lists and dicts, but got "
                f"{type(leaf).__name__}; to pass anything else, name it in static_argnames"
            )

    def executable(
        self, structure: Any, static: Static, watched: list[Binding], strided: bool
    ) -> Executable:
        """Serves the calls of one structure (None: flat) and one set of static arguments."""
        tracer = _Tracer(self, structure, static, watched, strided)
        return Executable(
            tracer,
            node=self.node,
            options=self.options,
            graph=lambda: tracer.graph,
            strided=strided,
        )

    def inline(self, graph: Graph, arguments: list[Any], keywords: dict[str, Any], out: Any) -> Any:
        """A call from inside a trace. Its results alias nothing, as at the top level."""
        results: list[Any] = []
        with graph.tracing():
            structure = flatten(self.function(*self.leading(), *arguments, **keywords), results)
            results = [copied(as_var(result, graph)) for result in results]
            if out is not None:
                targets: list[Any] = []
                flatten(out, targets)
                if len(targets) != len(results):
                    raise GraphError(f"out= has {len(targets)} arrays for {len(results)} results")
                for target, result in zip(targets, results, strict=True):
                    as_var(target, graph)._assign(result)
                results = targets
        return unflatten(structure, tuple(results))


class _Tracer:
    """The function over flat Vars that an Executable traces for each of its variants."""

    def __init__(
        self, source: Source, structure: Any, static: Static, watched: list[Binding], strided: bool
    ) -> None:
        self.source, self.structure, self.static = source, structure, static
        self.watched, self.strided = watched, strided
        self.freezer = Freezer()
        self.graph: Graph | None = None  # the latest, which keeps the constants for the next

    def __call__(self, *leaves: Var) -> Results:
        # Imported here, as it is slow to import and many programs only load models.
        from mgrt.transforms.staleness import watched_call

        graph, source = graph_of(leaves), self.source
        assert isinstance(graph, CapturingGraph)
        given = [*source.leading(), *(value for _, value in self.static), self.structure]
        # One trace of a function at a time, so that what it changes is put down to the right one.
        with compiler_lock.reserving(source.function), graph.tracing():
            results = watched_call(
                self._call, leaves, source.function, given, self.freezer, self.watched
            )
        if not self.strided and any(leaf._assumed_contiguous for leaf in leaves):
            raise NeedsStrides(
                "whether a reshape of an argument sees a write depends on that argument's strides; "
                "call the compiled function, not its executable"
            )
        self.graph = graph
        return results

    def _call(self, *leaves: Var) -> Results:
        graph, source = graph_of(leaves), self.source
        assert graph is not None
        nested: Any = (
            (list(leaves), {}) if self.structure is None else unflatten(self.structure, leaves)
        )
        containers = [*nested[0], *(nested[1] or {}).values()]
        arguments, keywords = nested[0], nested[1] or {}
        for place, value in self.static:
            (arguments if isinstance(place, int) else keywords)[place] = value
        results: list[Any] = []
        with compiler_lock.released():  # it may take long, or wait for another thread
            returned = source.function(*source.leading(), *arguments, **keywords)
        structure = flatten(returned, results)
        # The lists and dicts are copies, so a new item must reach the caller as a result.
        held: list[Any] = []
        flatten(containers, held)
        if not set(map(id, held)) <= set(map(id, (*leaves, *results))):
            raise TraceError(
                f"{source.name} puts a new item in a list or dict that it was given, which its "
                "caller would not see; return the item, or write in place, as in `p[key] -= step`"
            )
        results = [as_var(result, graph) for result in results]
        for result in results:
            graph.check_visible(result.value)
        return Results(results, structure)
