"""`mgrt.Graph`: a graph that is built by hand, and then compiled for any of its outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mgrt._core.dtypes import as_dtype
from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.graph import Value, symbols_in
from mgrt._core.guards import SizeContext, TraceError, as_dim
from mgrt._core.intake import from_numpy
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.node import as_node
from mgrt._core.ports import Port
from mgrt._core.provenance import located
from mgrt._core.sizes import Expr, symbol
from mgrt._core.tensor import Tensor
from mgrt._core.tracing import untraced
from mgrt._core.var import Var, as_var, graph_of
from mgrt.kernel import Dim
from mgrt.ops.arguments import Device, DTypeLike
from mgrt.transforms import host
from mgrt.transforms.captures import CapturingGraph
from mgrt.transforms.evaluation import Evaluation, Inference, infer
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.parts import Part, compile_parts
from mgrt.transforms.replay import Recording

Callback = Callable[[np.ndarray], Any]


class Graph(CapturingGraph):
    """Operators on the Vars from `input` are added to it. The keywords become its `options`.

    An `eager` graph also runs each operator as it is inserted, so its Vars have `numpy()`.
    """

    follows_eager = False

    def __init__(self, *, eager: bool = False, **options: Any) -> None:
        super().__init__(SizeContext())
        self.options = GraphOptions(**options)
        self.on_insert = Evaluation(self) if eager else None
        self._inputs: dict[str, tuple[Value, Var]] = {}

    @property
    def eager(self) -> bool:
        """Whether operators run as they are inserted."""
        return self.on_insert is not None

    def input(
        self,
        name: str,
        shape: Sequence[int | str | None],
        dtype: DTypeLike,
        device: Device = None,
        *,
        value: Any = None,
    ) -> Var:
        """A new input. A str or None in `shape` is a run-time size; equal names are equal sizes.

        What is computed from it runs on `device`. An eager graph computes with a copy of `value`.
        """
        if not isinstance(name, str):
            raise TypeError(f"an input's name must be a str, got {type(name).__name__}")
        if name in self._inputs:
            raise GraphError(f"the graph already has an input named {name!r}")
        node = None if device is None else as_node(device)
        if self.eager == (value is None):
            need = "needs a value, as the graph is" if self.eager else "takes a value only if"
            raise GraphError(f"the input {name!r} {need} eager")
        dims = tuple(_dim(size, f"{name}.shape[{axis}]") for axis, size in enumerate(shape))
        dtype = as_dtype(dtype)
        if self.eager:
            tensor = _snapshot(name, value, dtype, self.device or node)
            self.on_insert.sizes = _bound(name, dims, tensor.dims, self.on_insert.sizes)
        declared = self.add_input(dims, dtype)
        declared.name, self.device = name, self.device or node
        if self.eager:
            self.on_insert.tensors[declared] = tensor
        self._inputs[name] = declared, Var(declared)
        if node in (None, self.device):
            return self._inputs[name][1]
        moved = Var(declared).to_device(node)
        moved._read_only = f"an input on {node}, in a graph whose first node is {self.device}"
        return moved

    def infer(self, var: Var, shapes: Mapping[str, Sequence[int]] | None = None) -> Inference:
        """When the shape and the value of `var` are known, and what they are for these inputs."""
        self.check_visible(var.value)
        sizes: dict[Expr, Dim] = {}
        for name, shape in (shapes or {}).items():
            if name not in self._inputs:
                raise GraphError(f"`shapes` names {name!r}, but the inputs are {[*self._inputs]}")
            sizes = _bound(name, self._inputs[name][0].dims, tuple(map(as_dim, shape)), sizes)
        declared = symbols_in([value.dims for value, _ in self._inputs.values()])
        return infer(var.value, declared, sizes)

    def compile(
        self,
        outputs: Var | Iterable[Var],
        callbacks: Mapping[int, Callback] | Iterable[tuple[Var | int, Callback]] = (),
    ) -> Executable:
        """An Executable for `outputs`, and for every write so far to an input or a Tensor.

        It takes the inputs that these depend on, in the order of their declaration. `callbacks`
        pairs outputs, or their positions, with functions that get their elements at each run.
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
        recording = Recording(self, [], {}, results, updates)
        needed = {value for op in recording.operators for value in op.outputs}
        inputs = self._inputs_for(needed, symbols_in(recording.operators))
        recording.inputs = list(inputs.values())
        recording.state = {s.initial: s.tensor for s in self.state if s.initial in needed}
        executable = Executable(
            _Function(recording, list(inputs), _by_position(callbacks, results)),
            node=self.device,
            inputs=tuple(_port(name, value) for name, value in inputs.items()),
            outputs=tuple(_port(value.name, value) for value in results),
            options=copy.copy(self.options),
            graph=self,
        )
        fixed = all(isinstance(dim, int) for value in inputs.values() for dim in value.dims)
        if fixed and self.options.allocate_at_compile:
            executable.allocate()
        return executable

    def compile_parts(self, parts: Iterable[Var | Iterable[Var]]) -> tuple[Part, ...]:
        """A callable for each list of outputs. They run in order, and share work and one arena."""
        return compile_parts(self, parts)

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


def _snapshot(name: str, value: Any, dtype: np.dtype, node: Device) -> Tensor:
    with untraced():
        array = value.numpy() if isinstance(value, Tensor) else value
        check_unmasked(array)
        if not hasattr(array, "dtype"):
            array = np.array(array, dtype)
        if array.dtype != dtype:
            raise GraphError(f"input {name!r} must have dtype {dtype}, not {array.dtype}")
        return from_numpy(np.asarray(array), None if node is None else as_node(node), True)


def _bound(
    name: str, declared: Sequence[Dim], given: Sequence[Dim], sizes: dict[Expr, Dim]
) -> dict[Expr, Dim]:
    """`sizes`, and what the symbols of one more input stand for."""
    sizes = dict(sizes)
    pairs = zip(declared, given, strict=False)
    wanted = [sizes.setdefault(d, size) if isinstance(d, Expr) else d for d, size in pairs]
    if len(declared) != len(given) or wanted != list(given):
        raise GraphError(located(f"the input {name!r} expects the shape {declared}, got {given}"))
    return sizes


def _by_position(callbacks: Any, results: list[Value]) -> list[tuple[int, Callback]]:
    positions = {value: position for position, value in enumerate(results)}
    found: list[tuple[Any, Callback]] = []
    for output, function in callbacks.items() if isinstance(callbacks, Mapping) else callbacks:
        if not callable(function):
            raise TypeError(f"a callback must be a function, got {type(function).__name__}")
        position = positions.get(output.value) if isinstance(output, Var) else output
        if position not in range(len(results)):
            raise GraphError(f"there is a callback for {output}, which is not among the outputs")
        found.append((position, function))
    return found


class _Function:
    """The function over Vars that a compiled graph stands for."""

    def __init__(
        self, recording: Recording, names: list[str], callbacks: list[tuple[int, Callback]]
    ) -> None:
        self.recording, self.names, self.callbacks = recording, names, callbacks
        self.output_vars = tuple(map(Var, recording.results))
        self.named_state = {value.name: tensor for value, tensor in recording.state.items()}

    def __call__(self, *arguments: Any) -> list[Var]:
        graph = graph_of(arguments)
        assert graph is not None
        given = [as_var(each, graph) for each in arguments]
        sizes: dict[Expr, Dim] = {}
        for name, declared, var in zip(self.names, self.recording.inputs, given, strict=True):
            _bind_sizes(name, declared, var, sizes)
        results = self.recording.replay(given, sizes)
        for position, function in self.callbacks:
            host.callback(function, results[position])
        return results


def _bind_sizes(name: str, declared: Value, given: Var, sizes: dict[Expr, Dim]) -> None:
    """Notes what each symbol of an input stands for, and checks the input against them."""
    fits = given.dtype == declared.dtype and given.ndim == len(declared.dims)
    for wanted, dim in zip(declared.dims, given.dims, strict=False):
        expected = sizes.setdefault(wanted, dim) if isinstance(wanted, Expr) else wanted
        fits = fits and given.graph.sizes.require_equal(expected, dim)
    if not fits:
        wants, got = f"{declared.dtype} {declared.dims}", f"{given.dtype} {given.dims}"
        raise GraphError(located(f"the input {name!r} expects {wants}, got {got}"))
