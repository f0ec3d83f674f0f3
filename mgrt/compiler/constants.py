"""The values of constant nodes, for the passes that look at them."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgrt._core.constant import Constant
from mgrt._core.graph import symbols_in
from mgrt._core.primitive import CONSTANT
from mgrt._core.sizes import product
from mgrt.compiler.flow import Node


def single_number(node: Node) -> Any:
    """The value of a constant of one element, or None."""
    array = constant_array(node) if product(node.dims) == 1 else None
    return None if array is None else array.reshape(())[()]


def constant_array(node: Node) -> np.ndarray | None:
    """The elements of a constant, or of one view of it, or two."""
    views: list[Node] = []
    while len(views) < 2 and node.primitive.on_tensor and not symbols_in(node.attributes):
        views.append(node)
        (node,) = node.inputs
    if node.primitive is not CONSTANT:
        return None
    tensor = node.attributes[0].tensor
    for view in reversed(views):
        tensor = view.primitive.on_tensor(tensor, *view.attributes)
    array: np.ndarray = (Constant.sharing(tensor) if views else node.attributes[0]).array
    return array


def number_node(value: int, dtype: np.dtype) -> Node:
    """A new constant with no axes."""
    return Node(CONSTANT, [], (Constant(np.array(value, dtype)),), (), dtype)
