"""Sees to it that a trace of a user's function is never used after what it read has changed."""

from __future__ import annotations

import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mgrt._core.array import Array
from mgrt._core.bindings import Binding
from mgrt._core.guards import TraceError
from mgrt._core.var import Var
from mgrt.transforms.captures import CapturingGraph
from mgrt.transforms.freezing import Freezer
from mgrt.transforms.scanning import PLAIN_TYPES, Scan


@contextmanager
def watching(
    function: Any,
    static: list[Any],
    graph: CapturingGraph,
    freezer: Freezer,
    watched: list[Binding],
) -> Iterator[None]:
    """Surrounds one trace. Freezes the arrays that it may read, and fills `watched`."""
    before = Scan(function, static)
    # Frozen from the start, since a write by the function itself would happen only this once.
    during = Freezer()
    during.hold(before.arrays)
    try:
        generators = _generators(before)
        states = [_state_of(generator) for generator in generators]
        yield
        if states != [_state_of(generator) for generator in generators]:
            raise TraceError(
                "the function draws from a NumPy or Python random generator, and every call would "
                "repeat that one draw; draw outside it and pass the numbers as an argument"
            )
        changed = [binding for binding in before.bindings if not binding.holds()]
        for binding in changed:
            _refuse_lost_update(binding)
        # What the function only logs to, such as a count of its traces, is not one of its inputs.
        logs = {(id(each.holder), each.key) for each in changed if _is_plain(each.current())}
        after = Scan(function, static) if changed else before
        freezer.hold([*after.arrays, *graph.surviving_arrays()])
        watched[:] = [each for each in after.bindings if (id(each.holder), each.key) not in logs]
    finally:
        during.release()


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
            place = "a captured variable or item" if binding.key is None else repr(binding.key)
            raise TraceError(
                f"the function rebinds {place} to a traced value, which later calls would not do; "
                "keep a Tensor there and write to it in place, as in `h[...] = new`"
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
