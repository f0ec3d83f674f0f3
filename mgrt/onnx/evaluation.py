"""Computing, while tracing, a value that a shape depends on."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgrt._core.executable import Executable
from mgrt._core.graph import Operator, Value, symbols_in
from mgrt._core.primitive import CONSTANT, Kind
from mgrt._core.tracing import current_graph, untraced
from mgrt._core.var import Var
from mgrt.transforms.options import GraphOptions
from mgrt.transforms.replay import Replay


def evaluate(x: Var) -> np.ndarray | None:
    """The elements of `x`, or None if they depend on data. Sizes that they depend on are pinned."""
    if x.constant is not None:
        return np.asarray(x.constant.array)
    operators, context = _ancestors(x.value), x.graph.sizes
    if operators is None:
        return None
    symbols = symbols_in([(op.attributes, *(v.dims for v in op.outputs)) for op in operators])
    if not symbols <= context.hints.keys():
        return None
    sizes = {symbol: context.specialize(symbol) for symbol in symbols}

    def function() -> list[Var]:
        graph = current_graph()
        assert graph is not None
        replay = Replay(graph, {}, sizes)
        # An enclosing block's operators may be younger than some of an inner one's.
        for block in sorted({op.block for op in operators}, key=_depth):
            replay.run([v for op in operators if op.block is block for v in op.outputs], block)
        return [Var(replay.values[x.value])]

    with untraced():
        return np.asarray(Executable(function, node="cpu", options=GraphOptions())()[0])


def _ancestors(value: Value) -> set[Operator] | None:
    """The operators that compute a value, if they are plain and start from constants alone."""
    found: set[Operator] = set()
    pending = [value]
    while pending:
        op = pending.pop().op
        if op.primitive is not CONSTANT and op not in found:
            if op.primitive.kind in (Kind.LEAF, Kind.HOST, Kind.CONTROL):
                return None
            found.add(op)
            pending += op.inputs
    return found


def _depth(block: Any) -> int:
    return 0 if block is None else 1 + _depth(block.parent)
