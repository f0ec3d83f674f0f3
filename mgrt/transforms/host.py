"""Calls from a running program to Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mgrt._core.array import Array
from mgrt._core.guards import Size
from mgrt._core.intake import as_tensor
from mgrt._core.tensor import Tensor
from mgrt._core.trees import flatten, unflatten
from mgrt._core.var import as_var, graph_of
from mgrt.ops.primitives import control

_ARRAY = object()


def is_array(leaf: Any) -> bool:
    """Whether a leaf's value may be known only when a program runs."""
    return isinstance(leaf, Array | Size | np.ndarray)


def call_host(function: Callable[..., Any], arrays: Sequence[Any]) -> None:
    """Calls `function` with a Tensor for each array: now, or whenever a run gets here."""
    graph = graph_of(arrays)
    if graph is None:
        function(*map(as_tensor, arrays))
    else:
        inputs = tuple(as_var(array, graph).value for array in arrays)
        graph.insert_unique(control.host_call, inputs, (function, ()))


@dataclass(frozen=True, eq=False)
class _Callback:
    function: Callable[..., Any]
    structure: Any
    leaves: tuple[Any, ...]  # with _ARRAY in the place of each array

    def __call__(self, *tensors: Tensor) -> None:
        arrays = (np.array(tensor.numpy()) for tensor in tensors)
        leaves = tuple(next(arrays) if leaf is _ARRAY else leaf for leaf in self.leaves)
        arguments, keywords = unflatten(self.structure, leaves)
        self.function(*arguments, **keywords)


def callback(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
    """Calls `function` with NumPy copies of the arrays among the arguments, which may be nested.

    In a compiled function that happens at each run that gets here, on the calling thread, and what
    it raises ends the run.
    """
    if not callable(function):
        raise TypeError(f"callback takes a function, got {type(function).__name__}")
    leaves: list[Any] = []
    structure = flatten((arguments, keywords), leaves)
    fixed = tuple(_ARRAY if is_array(leaf) else leaf for leaf in leaves)
    call_host(_Callback(function, structure, fixed), list(filter(is_array, leaves)))
