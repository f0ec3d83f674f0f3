"""Control flow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from mgrt._core.errors import GraphError
from mgrt.onnx.known import Edge, Known, as_var
from mgrt.onnx.registry import Operand, converter
from mgrt.ops.arguments import Array
from mgrt.transforms.control import cond

Branch = Callable[[], Sequence[Edge]]


@converter("If", since=1, outputs=None)
def if_(condition: Operand, *, then_branch: Branch, else_branch: Branch) -> Sequence[Edge]:
    if math.prod(condition.shape) != 1:
        raise GraphError(f"the condition must have one element, got the shape {condition.shape}")
    if isinstance(condition, Known):
        return then_branch() if condition.elements.item() else else_branch()
    return list(
        cond(condition.reshape(()), partial(_trace, then_branch), partial(_trace, else_branch))
    )


def _trace(branch: Branch) -> list[Array]:
    return [as_var(edge) for edge in branch()]
