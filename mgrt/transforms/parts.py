"""Partial execution. The parts are one program, whose run pauses after each of them."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.executable import Executable
from mgrt._core.forking import new_lock
from mgrt._core.graph import Operator, Value
from mgrt._core.intake import as_tensor
from mgrt._core.ndarrays import check_unmasked
from mgrt._core.ports import Port, convert
from mgrt._core.primitive import Kind
from mgrt._core.tensor import Tensor
from mgrt._core.var import Var, as_var
from mgrt.ops.arguments import copied
from mgrt.ops.primitives.control import Pause
from mgrt.ops.primitives.ordering import needed_operators
from mgrt.transforms.host import call_host
from mgrt.transforms.replay import Recording, Replay

if TYPE_CHECKING:
    from mgrt.transforms.explicit import Graph


def compile_parts(graph: Graph, parts: Iterable[Var | Iterable[Var]]) -> tuple[Part, ...]:
    """A `Part` for each list of outputs."""
    lists = [[part] if isinstance(part, Var) else list(part) for part in parts]
    if not lists:
        raise GraphError("compile_parts needs a list of outputs for at least one part")
    whole = graph.compile([output for outputs in lists for output in outputs])
    results = [[as_var(output, graph).value for output in outputs] for outputs in lists]
    run, function = _SharedRun(), copy.copy(whole.function)
    function.recording = _PartedRecording(graph, function.recording, results, run)
    executable = Executable(
        function, node=whole.node, inputs=whole.inputs, options=whole.options, graph=graph
    )
    return tuple(Part(executable, run, number, len(lists)) for number in range(len(lists)))


class _SharedRun:
    """The run that the parts take turns to advance."""

    def __init__(self) -> None:
        self.lock = new_lock(threading.RLock)
        self.clear()

    def clear(self) -> None:
        self.next_part = 0
        self.inputs: list[Any] = []  # copies, which later parts may read
        self.results: list[Any] = []
        self.resume: Callable[[], Any] | None = None

    def suspend(self, resume: Callable[[], Any]) -> None:
        self.resume = resume


class Part:
    """Computes one list of outputs. The first part takes the inputs, and may restart at any time.

    Each other part takes none, and runs once, after the one before it.
    """

    def __init__(self, executable: Executable, run: _SharedRun, number: int, count: int) -> None:
        self._executable, self._run, self._number, self._count = executable, run, number, count
        self.inputs: tuple[Port, ...] = () if number else executable.inputs

    def __call__(self, /, *arguments: Any, **named: Any) -> tuple[Any, ...]:
        run, inputs = self._run, self._snapshots(arguments, named)
        with run.lock:
            if self._number not in (0, run.next_part):
                raise GraphError(
                    f"part {self._number} cannot run now: part {run.next_part} is next"
                )
            try:
                return self._advance(inputs)
            except BaseException:
                run.clear()
                raise

    def memory_plan(self, *shapes: Sequence[int]) -> Any:
        """The one plan of all the parts."""
        return self._executable.memory_plan(*shapes)

    def _advance(self, inputs: list[Any]) -> tuple[Any, ...]:
        run = self._run
        if self._number == 0:
            run.clear()
            run.inputs = inputs
            self._executable(*inputs)
        else:
            assert run.resume is not None
            run.resume()
        as_numpy = not any(isinstance(x, Tensor) for x in run.inputs)
        results, run.results, run.next_part = run.results, [], self._number + 1
        if run.next_part == self._count:
            assert run.resume is not None
            run.resume()  # the remaining writes
            run.clear()
        return tuple(x.numpy() if as_numpy else x for x in results)

    def _snapshots(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        names = [port.name for port in self.inputs]
        if len(arguments) > len(names) or named.keys() != set(names[len(arguments) :]):
            raise TypeError(f"part {self._number} takes the inputs {names}")
        given = (*arguments, *(named[name] for name in names[len(arguments) :]))
        return [_snapshot(x, port) for x, port in zip(given, self.inputs, strict=True)]


def _snapshot(x: Any, port: Port) -> Any:
    check_unmasked(x)
    if isinstance(x, np.ndarray | np.generic):
        return np.array(x, x.dtype.newbyteorder("="), order="C")
    return copied(as_tensor(x)) if hasattr(x, "__dlpack__") else np.array(convert(x, port))


class _EndOfPart(Pause):
    """Takes a part's results, and then the new values of the state that it writes."""

    def __init__(self, run: _SharedRun, state: list[Tensor]) -> None:
        self.run, self.state = run, state

    def __call__(self, *tensors: Tensor) -> Callable[..., None]:
        count = len(tensors) - len(self.state)
        self.run.results = [copied(tensor) for tensor in tensors[:count]]
        for target, value in zip(self.state, tensors[count:], strict=True):
            target._assign(value)
        return self.run.suspend


class _PartedRecording(Recording):
    """It replays part by part, and hands each part's results to the host.

    A write belongs to the first part that needs its value and after which nothing reads the old
    one. The other writes, and the callbacks, belong to the last part.
    """

    def __init__(
        self, graph: Graph, whole: Recording, results: list[list[Value]], run: _SharedRun
    ) -> None:
        if not whole.updates.keys() <= whole.state.keys():
            raise GraphError("parts work on copies of their inputs, so they cannot write to them")
        super().__init__(graph, whole.inputs, whole.state, [], dict(whole.updates))
        self.parts: list[tuple[list[Operator], list[Value], _EndOfPart]] = []
        done: set[Operator] = set()
        for number, outputs in enumerate(results, 1):
            last = number == len(results)
            needed = whole.operators if last else needed_operators(graph, None, outputs)
            operators = [op for op in needed if op not in done]
            done.update(operators)
            later = [value for op in whole.operators if op not in done for value in op.inputs]
            later += [value for rest in results[number:] for value in rest]
            read = set(map(_under_views, (*later, *self.updates.values())))
            written = [old for old, new in self.updates.items() if new.op in done and not last]
            written = [old for old in written if old not in read]
            end = _EndOfPart(run, [self.state[old] for old in written])
            self.parts.append((operators, outputs + list(map(self.updates.pop, written)), end))

    def copy_operators(self, replay: Replay) -> None:
        for operators, handed, end in self.parts:
            replay.copy(operators)
            call_host(end, [Var(replay.value(value)) for value in handed])


def _under_views(value: Value) -> Value:
    while value.op.primitive.kind is Kind.VIEW and value.op.inputs:
        value = value.op.inputs[0]
    return value
