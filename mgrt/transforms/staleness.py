"""Sees to it that a trace of a user's function is never used after what it read has changed."""

from __future__ import annotations

import io
import itertools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mgrt._core.array import Array
from mgrt._core.bindings import Binding, frozen
from mgrt._core.guards import TraceError
from mgrt._core.program import Results
from mgrt._core.tracing import current_graph
from mgrt._core.var import Var
from mgrt.transforms.captures import CapturingGraph, shares_elements
from mgrt.transforms.freezing import Freezer
from mgrt.transforms.repeating import repeats
from mgrt.transforms.scanning import PLAIN_TYPES, Scan
from mgrt.transforms.taking import refusing_takes

# Functions that may give something new at each call, from state that no scan can see.
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_VOLATILE = {
    *("next", "default_rng", "RandomState", "Random", "urandom", "uuid4", "secrets"),
    *("now", "today", *_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS)),
}


def watched_call(
    call: Callable[..., Results],
    leaves: Sequence[Var],
    function: Any,
    static: list[Any],
    freezer: Freezer,
    watched: list[Binding],
) -> Results:
    """One trace, by `call(*leaves)`. Freezes the arrays that it may read, and fills `watched`."""
    graph = current_graph()
    assert isinstance(graph, CapturingGraph)
    for binding in watched:
        if not binding.holds():  # this trace would not match the executable's others
            raise TraceError(
                f"{_place(binding)} has changed since this executable was made; "
                "take a new one from the compiled function"
            )
    inlined = len(graph.operators) > len(leaves)
    before = Scan(function, static)
    # Frozen from the start, since a write by the function itself would happen only this once.
    during = Freezer()
    during.hold(before.arrays)
    forms = frozen(before.arrays)
    try:
        generators = _generators(before)
        states = [_state_of(generator) for generator in generators]
        with refusing_takes(before.objects):
            results = call(*leaves)
        if states != [_state_of(generator) for generator in generators]:
            raise TraceError(
                "the function draws from a NumPy or Python random generator, and every call would "
                "repeat that one draw; use mgrt.random.default_rng, or pass the numbers in"
            )
        if not forms.holds():
            raise TraceError(
                "the function sets the shape, dtype or flags of a captured NumPy array, which only "
                "its first call would do; take a view with reshape or view, or make it a Tensor"
            )
        stale = [binding for binding in before.bindings if not binding.holds()]
        for binding in stale:
            _refuse_lost_update(binding)
        changed = list(filter(before.may_change, stale))
        after = Scan(function, static) if stale else before
        places = set(map(_identity, changed))
        touched = [binding for binding in after.bindings if _identity(binding) in places]
        # What another thread has changed meanwhile makes the next call trace again.
        overtaken = [binding for binding in stale if _identity(binding) not in places]
        if (changed or _is_volatile(before)) and not (inlined or overtaken):
            _refuse_unrepeatable(call, leaves, results, graph, touched)
        _refuse_written_constants(graph)
        arrays = {id(array): array for array in (*after.arrays, *graph.surviving_arrays())}
        freezer.hold(arrays.values())
        # What the function only logs to, such as a count of its traces, is not one of its inputs.
        logs = {_identity(each) for each in changed if _is_plain(each.current())}
        watched[:] = overtaken + [each for each in after.bindings if _identity(each) not in logs]
        watched += after.outlines() + ([frozen(arrays.values())] if arrays else [])
    finally:
        during.release()
    return results


def _is_volatile(scan: Scan) -> bool:
    return not _VOLATILE.isdisjoint(scan.attributes | scan.globals) or any(
        isinstance(item, Iterator) and not isinstance(item, io.IOBase) for item in scan.objects
    )


def _refuse_unrepeatable(
    call: Callable[..., Results],
    leaves: Sequence[Var],
    results: Results,
    graph: CapturingGraph,
    changed: list[Binding],
) -> None:
    """`self.t += 1` is harmless in a log, but not if the next call would compute with it."""
    cause = f"changes {_place(changed[0])}" if changed else "reads an iterator, a clock or entropy"
    refusal = TraceError(
        f"the function {cause}, so that its next call would compute something else; "
        "keep such state in a Tensor and write to it in place, or pass it as an argument"
    )
    try:
        same = repeats(call, leaves, results, graph)
    except Exception as error:  # most likely from a Var that it kept
        raise refusal from error
    finally:
        for binding in changed:
            binding.restore()
    if not same:
        raise refusal


def _refuse_written_constants(graph: CapturingGraph) -> None:
    written = [s.tensor for s in graph.state if s.written and s.tensor.device.host_memory]
    if any(shares_elements(*pair) for pair in itertools.product(written, graph.surviving_arrays())):
        raise TraceError(
            "the function writes to a Tensor, and also uses a NumPy array of the same memory, "
            "which is a constant; use the Tensor for both"
        )


def _identity(binding: Binding) -> tuple[int, Any]:
    return id(binding.holder), binding.key


def _place(binding: Binding) -> str:
    return "a captured variable or item" if binding.key is None else repr(binding.key)


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, PLAIN_TYPES)
    )


def _refuse_lost_update(binding: Binding) -> None:
    """`self.h = self.h + x` would rebind `h` once, to a Var, and then never again."""
    pairs = [(binding.value, binding.current())]
    if all(isinstance(side, tuple) for side in pairs[0]):
        pairs = list(zip(*pairs[0], strict=False))
    for old, new in pairs:
        stateful = isinstance(old, Array | np.ndarray | float) and not isinstance(old, Var)
        if stateful and isinstance(new, Var):
            raise TraceError(
                f"the function rebinds {_place(binding)} to a traced value, which later calls "
                "would not do; keep a Tensor there and write to it, as in `h[...] = new`"
            )


def _generators(scan: Scan) -> list[Any]:
    kinds: list[type] = [random.Random]
    candidates = list(scan.objects)
    # Another thread may draw from a global generator at any time, so with several threads those
    # count only if the function can name them.
    named = "random" in scan.attributes
    alone = threading.active_count() == 1
    if named or "numpy.random" in sys.modules:
        kinds += [np.random.Generator, np.random.RandomState, np.random.BitGenerator]
        if named or alone or any(item is np.random for item in candidates):
            candidates.append(np.random.random.__self__)  # type: ignore[attr-defined]
    if named or alone or any(item is random for item in candidates):
        candidates.append(random.random.__self__)  # type: ignore[attr-defined]
    found = [item for item in candidates if isinstance(item, tuple(kinds))]
    return [item for item in found if not isinstance(item, random.SystemRandom)]


def _state_of(generator: Any) -> Any:
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)
