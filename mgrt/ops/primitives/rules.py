"""Pieces that several shape rules and gradients share."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgrt._core.errors import GraphError
from mgrt._core.graph import Value, primitives
from mgrt._core.var import Var
from mgrt.kernel import Index

Inferred = tuple[Index, np.dtype]


def common_dtype(*values: Value) -> np.dtype:
    """The one dtype of the operands. Promotion is the caller's job."""
    if any(value.dtype != values[0].dtype for value in values):
        raise GraphError(f"expected one dtype, got {', '.join(str(v.dtype) for v in values)}")
    return values[0].dtype


def zeros(like: Var, dims: tuple[Any, ...] | None = None) -> Var:
    """Zeros of the dtype of `like`, and by default of its shape. They take no memory."""
    zero = like.graph.lift(like.dtype.type(0))
    # By name, since the module that defines it has gradients that need this one.
    result: Var = primitives["broadcast"].apply((zero,), (like.dims if dims is None else dims,))
    return result


def flat(*arguments: Any) -> None:
    """The `vjp` of a primitive whose gradient is zero wherever it has one."""
