"""`mgrt.Graph`: a graph that is built by hand, and then compiled for any of its outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mgrt._core.dtypes import as_dtype
from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable, Port
from mgrt._core.graph import Block, Operator, Value, located
from mgrt._core.guards import SizeContext, TraceError, as_dim
from mgrt._core.node import as_node
from mgrt._core.sizes import Expr, symbol
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.arguments import Device, DTypeLike
from mgrt.transforms.captures import CapturingGraph
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.replay import Replay, needed_operators


class Graph(CapturingGraph):
    """Operators on the Vars from `input` are added to it. The keywords become its `options`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(SizeContext())
        self.options = GraphOptions(**options)
        self._inputs: dict[str, tuple[Value, Var]] = {}

    def input(
        self, name: str, shape: Sequence[int | str | None], dtype: DTypeLike, device: Device = None
    ) -> Var:
        """A new input. A str or None in `shape` is a run-time size; equal names are equal sizes."""
        if name in self._inputs:
            raise GraphError(f"the graph already has an input named {name!r}")
        node = None if device is None else as_node(device)
        if node is not None and self.device not in (None, node):
            raise GraphError(f"the input {name!r} is on {node}, but the graph is on {self.device}")
        dims = tuple(_dim(size, f"{name}.shape[{axis}]") for axis, size in enumerate(shape))
        value = self.add_input(dims, as_dtype(dtype))
        value.name, self.device = name, node or self.device
        self._inputs[name] = value, Var(value)
        return self._inputs[name][1]

    def compile(self, outputs: Var | Iterable[Var]) -> Executable:
        """An Executable for `outputs`, and for every write so far to an input or a Tensor.

        It takes the inputs that these depend on, in the order of their declaration.
        """
        results = [as_var(each, self).value for each in _listed(outputs)]
        for value in results:
            self.check_visible(value)
        if self.entangled_spans():
            raise TraceError(
                "the graph writes to a Tensor and also uses another view of its memory; "
                "take the views from graph.capture(tensor) instead"
            )
        roots = [*self._inputs.values(), *((each.initial, each.var) for each in self.state)]
        updates = {first: var.value for first, var in roots if var.value is not first}
        operators = needed_operators([*results, *updates, *updates.values()])
        needed = {value for op in operators for value in op.outputs}
        inputs = self._inputs_for(needed, set(_symbols_of(operators)))
        state = {each.initial: each.tensor for each in self.state if each.initial in needed}
        return Executable(
            _Replayer(inputs, state, results, updates),
            node=self.device,
            inputs=tuple(_port(name, value) for name, value in inputs.items()),
            outputs=tuple(_port(value.name, value) for value in results),
            options=copy.copy(self.options),
            graph=self,
        )

    def _inputs_for(self, needed: set[Value], symbols: set[Expr]) -> dict[str, Value]:
        """The inputs whose elements are needed, and those that alone can give a needed size."""
        declared = {name: value for name, (value, _) in self._inputs.items()}
        chosen = set()
        for value in sorted(declared.values(), key=lambda each: each not in needed):
            if value in needed or not symbols.isdisjoint(value.dims):
                chosen.add(value)
                symbols = symbols.difference(value.dims)
        return {name: value for name, value in declared.items() if value in chosen}


def _listed(outputs: Var | Iterable[Var]) -> list[Var]:
    return [outputs] if isinstance(outputs, Var) else list(outputs)


def _dim(size: int | str | None, place: str) -> Dim:
    if size is None or isinstance(size, str):
        return symbol(size or place)
    dim = as_dim(size)
    if dim < 0 if isinstance(dim, int) else dim.symbols != {dim}:
        raise GraphError(f"{place} must be a size of 0 or more, a name or None, got {size}")
    return dim


def _port(name: str, value: Value) -> Port:
    return Port(name, value.dtype, tuple(d if isinstance(d, int) else str(d) for d in value.dims))


def _symbols_of(item: Any) -> Iterator[Expr]:
    if isinstance(item, Expr):
        yield from item.symbols
    elif isinstance(item, Block):
        yield from _symbols_of(needed_operators(item.results, item))
    elif isinstance(item, Operator):
        yield from _symbols_of((item.attributes, item.assumptions))
    elif isinstance(item, tuple | list):
        for part in item:
            yield from _symbols_of(part)


class _Replayer:
    """The function over Vars that a compiled graph stands for."""

    def __init__(
        self,
        inputs: dict[str, Value],
        state: dict[Value, Tensor],
        results: list[Value],
        updates: dict[Value, Value],
    ) -> None:
        self.inputs, self.state, self.results, self.updates = inputs, state, results, updates

    def __call__(self, *arguments: Any) -> list[Var]:
        graph = graph_of(arguments)
        assert graph is not None
        given = zip(self.inputs.values(), arguments, strict=True)
        roots = {value: as_var(each, graph) for value, each in (*given, *self.state.items())}
        sizes: dict[Expr, Dim] = {}
        for name, declared in self.inputs.items():
            _bind_sizes(name, declared, roots[declared], sizes)
        replay = Replay(graph, {value: var.value for value, var in roots.items()}, sizes)
        with graph.tracing():
            copies = list(map(Var, replay.run([*self.results, *self.updates.values()])))
        for written, final in zip(self.updates, copies[len(self.results) :], strict=True):
            roots[written]._assign(final)
        return copies[: len(self.results)]


def _bind_sizes(name: str, declared: Value, given: Var, sizes: dict[Expr, Dim]) -> None:
    """Notes what each symbol of an input stands for, and checks the input against them."""
    fits = given.dtype == declared.dtype and given.ndim == len(declared.dims)
    for wanted, dim in zip(declared.dims, given.dims, strict=False):
        expected = sizes.setdefault(wanted, dim) if isinstance(wanted, Expr) else wanted
        fits = fits and given.graph.sizes.require_equal(expected, dim)
    if not fits:
        wants, got = f"{declared.dtype} {declared.dims}", f"{given.dtype} {given.dims}"
        raise GraphError(located(f"the input {name!r} expects {wants}, got {got}"))
