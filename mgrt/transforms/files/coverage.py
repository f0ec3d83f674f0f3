"""Traces a function with every size open, once for each way that its sizes can lead it.

A trace serves the sizes that pass its guards. Made-up sizes give the first trace. Then each size
that a guard mentions is moved until it passes the guards of no trace so far, which gives the next.
What made-up sizes cannot trace, such as `int(size)`, is traced for the calls that were really made.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.evaluator import Evaluator
from mgrt._core.executable import Executable
from mgrt._core.forking import compiler_lock
from mgrt._core.graph import Operator
from mgrt._core.guards import SizeContext
from mgrt._core.ports import Port
from mgrt._core.primitive import Kind
from mgrt._core.program import ArgumentSpec
from mgrt._core.sizes import Expr, substitute, symbol, symbols_of
from mgrt.compiler import Traced
from mgrt.kernel import Dim
from mgrt.transforms.tracing import trace_function

MAX_TRACES = 32  # with made-up sizes, for one list of dtypes and ranks
_TYPICAL_SIZE = 960  # divides often, and is still above 1 after many halvings
# Dense among small sizes, then 4% apart. Sizes of 1 and 0 come last, as they make special traces.
_PROBES = [*range(2, 64), *(int(64 * 1.04**step) for step in range(440)), 1, 0]

Specs = tuple[ArgumentSpec, ...]
Point = dict[Expr, int]


@dataclass
class Trace:
    """What the function does where all of `guards` and `requirements` are at least 0."""

    specs: Specs
    traced: Traced
    guards: list[Dim]  # they chose its path
    requirements: list[Dim]  # its operators need them


def cover(executable: Executable) -> list[Trace]:
    """Traces that serve every call so far, and as many other sizes as can be found."""
    calls: dict[Specs, list[Point]] = {}
    ports = executable.inputs
    if ports is not None and all(port.shape is not None for port in ports):
        calls[_open(((port.dtype, len(port.shape or ()), False) for port in ports), ports)] = []
    for program in executable.variants.programs():
        specs = _open(((s.dtype, len(s.dims), s.number) for s in program.specs), ports)
        made = (substitute(size, program.hints) for size in _sizes(program.specs))
        point = {s: size for s, size in zip(_sizes(specs), made, strict=True) if type(s) is Expr}
        calls.setdefault(specs, []).append(point)
    if not calls:
        raise GraphError("the ranks of the inputs are not known: call it once before saving it")
    with compiler_lock:
        found = [_Search(executable, specs).run(points) for specs, points in calls.items()]
    return [trace for traces in found for trace in traces]


def _open(types: Iterable[tuple[np.dtype, int, bool]], ports: Sequence[Port] | None) -> Specs:
    """Arguments with a symbol of its own for each size that is not declared."""
    specs = []
    for index, (dtype, rank, number) in enumerate(types):
        name = f"input{index}" if ports is None else ports[index].name
        declared = (None if ports is None else ports[index].shape) or (None,) * rank
        dims = tuple(
            size if isinstance(size, int) else symbol(f"{name}.shape[{axis}]")
            for axis, size in enumerate(declared)
        )
        value = symbol(name, None) if number and dtype.kind == "i" else None
        specs.append(ArgumentSpec(np.dtype(dtype), dims, None, number, value))
    return tuple(specs)


def _sizes(specs: Sequence[ArgumentSpec]) -> Iterator[Any]:
    for spec in specs:
        yield from spec.dims if spec.size is None else (spec.size,)


class _Region:
    """The sizes at which all of some Dims are at least 0."""

    def __init__(self, symbols: Sequence[Expr], dims: Sequence[Dim]) -> None:
        self.dims, self._evaluator = dims, Evaluator(symbols, dims)

    def __contains__(self, point: Point) -> bool:
        try:
            return min(self._evaluator.evaluate(list(point.values())), default=0) >= 0
        except OverflowError:
            return False


class _Search:
    def __init__(self, executable: Executable, specs: Specs) -> None:
        self.executable, self.specs = executable, specs
        self.symbols = [size for size in _sizes(specs) if type(size) is Expr]
        self.traces: list[Trace] = []
        # Where each attempt was made, and the guards that it met, whether or not it then failed.
        self.attempts: list[tuple[Point, _Region]] = []
        self.failure: Exception | None = None

    def run(self, calls: list[Point]) -> list[Trace]:
        self._attempt(dict.fromkeys(self.symbols, _TYPICAL_SIZE))
        for origin, region in self.attempts:  # which grows meanwhile
            for point in self._neighbours(origin, region.dims):
                if len(self.attempts) == MAX_TRACES:
                    break
                if not any(point in explored for _, explored in self.attempts):
                    self._attempt(point)
        for point in calls:
            self._serve(point)
        # A negative index or slice bound is another path, which operators take without a guard.
        for point, spec in product(calls, self.specs):
            if spec.size is not None:
                with contextlib.suppress(Exception):
                    self._serve(point | {spec.size: -point[spec.size] or -1})
        if not self.traces:
            raise GraphError(
                "it cannot be traced with its sizes left open, so call it with the sizes that "
                f"the file is to serve before saving it: {self.failure}"
            ) from self.failure
        return self.traces

    def _serve(self, point: Point) -> None:
        """Traces as a call would, with exact sizes of 0 and 1, unless a trace already serves."""
        for trace in self.traces:
            sizes = [substitute(size, point) for size in _sizes(trace.specs)]
            if sizes == [substitute(size, point) for size in _sizes(self.specs)] and (
                point in _Region(self.symbols, trace.guards + trace.requirements)
            ):
                return
        exact = {size: extent for size, extent in point.items() if extent < 2}
        specs = tuple(
            spec._replace(dims=tuple(substitute(dim, exact) for dim in spec.dims))
            for spec in self.specs
        )
        self._trace(specs, SizeContext(point))

    def _neighbours(self, origin: Point, guards: Sequence[Dim]) -> Iterator[Point]:
        """Points that differ from `origin` in one size that the guards mention."""
        mentioned = frozenset().union(*map(symbols_of, guards))
        offsets = sorted(set(_offsets(guards)))
        edges = [sign * n + step for n, sign, step in product(offsets, (1, -1), (0, 1, -1))]
        for size in self.symbols:
            if size in mentioned:
                least = size.atom.left  # type: ignore[union-attr]
                values = (value for value in (*_PROBES, *edges) if least is None or value >= least)
                yield from (origin | {size: value} for value in values)

    def _attempt(self, point: Point) -> None:
        sizes = SizeContext(point, trusting=True)
        try:
            self._trace(self.specs, sizes)
        except Exception as error:  # the function is free to refuse sizes that nobody gave it
            self.failure = self.failure or error
        self.attempts.append((point, _Region(self.symbols, self._about_inputs(sizes.guards))))

    def _trace(self, specs: Specs, sizes: SizeContext) -> None:
        traced = trace_function(self.executable.function, specs, sizes, self.executable.node)
        traced.graph.finished = True
        assumed = [*_assumptions(traced.graph.operators), *sizes.assumptions]
        guards, requirements = self._about_inputs(sizes.guards), self._about_inputs(assumed)
        self.traces.append(Trace(specs, traced, guards, requirements))

    def _about_inputs(self, dims: Iterable[Dim]) -> list[Dim]:
        return [dim for dim in dict.fromkeys(dims) if symbols_of(dim).issubset(self.symbols)]


def _offsets(dims: Iterable[Any]) -> Iterator[int]:
    """The numbers that sizes are compared with."""
    for dim in dims:
        if type(dim) is Expr:
            yield abs(dim.constant)
            for atoms, _ in dim.terms:
                yield from _offsets(side for atom in atoms for side in (atom.left, atom.right))


def _assumptions(operators: Iterable[Operator]) -> Iterator[Dim]:
    """Those that hold for every run. A branch's own are checked only if it is taken."""
    for op in operators:
        yield from op.assumptions
        if op.primitive.kind is Kind.COMPOSITE:
            yield from _assumptions(op.attributes[-1].operators)
